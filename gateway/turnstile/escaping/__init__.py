"""Keeping a message's text as text, even where it spells a control token. Values in, values out; no I/O.

Once a chat is rendered, nothing tells the template's `<|im_end|>` from one that a message spelled. So

    before rendering, a *mark* is put inside each such spelling in the request      marks.py, chats.py
    the template carries the marks along, as it would any other characters
    the rendering is tokenized in stretches from mark to mark, without the marks    stretches.py

No stretch holds a marked spelling whole, so no tokenizer can read it as the token.
"""
