"""Telling the scripted worker what to say."""

from uuid import uuid4

from tests.support.checkpoint import tokenizer

FILLER = (260, 905, 314, 253, 1123, 1379, 284, 288, 282, 281, 327, 351)
"""Short English words, each with a space before it."""


def ids(*pieces):
    """Each piece is an id, or a text that is tokenized by itself."""
    return [
        token
        for piece in pieces
        for token in (
            [piece] if isinstance(piece, int) else tokenizer().encode(piece, add_special_tokens=False)
        )
    ]


def spelled(text):
    """The ids of `text` a character at a time, so that no control token is among them."""
    return ids(*text)


def say(*pieces, **how):
    """The `vllm_xargs` of a request; `tests.support.puppet` lists what `how` can hold."""
    return {"say": ids(*pieces), "tag": uuid4().hex, **how}


def looping(thought, answer, **how):
    """The ids of `thought` for ever, and those of `answer` if the engine is asked to go on from them."""
    return say(
        *thought, **{"cycle": 1, "burst": 64, "then_say": answer, "then_cycle": 0, "then_burst": 1} | how
    )
