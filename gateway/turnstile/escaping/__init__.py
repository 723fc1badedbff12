"""Keeping a message's text as text, even where it spells a control token. Values in, values out; no I/O.

Once a chat is rendered, an `<|im_end|>` that the template wrote looks just like one that a message spelled
out. So escaping takes three steps:

    before rendering, a *mark* is put inside each such spelling in the request      marks.py, chats.py
    the template copies the marks, as it would any other characters
    the rendering is split at the marks, and each *stretch* is tokenized alone      stretches.py

No stretch holds the whole of a marked spelling, so no tokenizer can read it as the control token.
"""
