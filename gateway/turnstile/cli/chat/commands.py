"""Telling the chat's own commands from messages for the model."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from enum import StrEnum

HELP = """\
/help          Show this list.
/new           Start a new conversation, with the same system message.
/exit, /quit   Leave.
//word         Send /word to the model, as in //no_think.

Enter          Send the message. A pasted block is one message.
Alt-Enter      Add a line to the message.
Up, Down       Recall earlier messages that begin with what you have typed.
Ctrl-R         Search earlier messages.
Ctrl-C         Cancel the reply, or discard what you have typed.
Ctrl-D         Leave, if you have typed nothing."""


class ChatCommand(StrEnum):
    HELP = "/help"
    NEW = "/new"
    EXIT = "/exit"
    QUIT = "/quit"


@dataclass(frozen=True, slots=True)
class Mistake:
    """What looks like a command but is none. It is not sent."""

    hint: str


# One line that is either a single /word, or a command with more after it. Further slashes may come first.
_LIKE_A_COMMAND = re.compile(rf"/+[\w?-]*|/*(?:{'|'.join(ChatCommand)})[ \t].*", re.IGNORECASE)


def interpret(typed: str) -> ChatCommand | Mistake | str:
    """A plain string is the message to send."""
    text = typed.strip()
    if not _LIKE_A_COMMAND.fullmatch(text):
        return typed
    if text.startswith("//"):
        return text[1:]
    word, *more = text.lower().split()
    escape = f"To send it to the model, begin with /{text.split()[0]}."
    if more:
        return Mistake(f"{word} takes nothing after it. {escape}")
    try:
        return ChatCommand(word)
    except ValueError:
        close = get_close_matches(word, list(ChatCommand), n=1)
        advice = f"Did you mean {close[0]}?" if close else "/help lists the commands."
        return Mistake(f"There is no command {text}. {advice} {escape}")
