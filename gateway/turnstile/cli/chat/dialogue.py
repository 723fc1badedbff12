"""Reading the user's messages and printing replies, until the user leaves."""

import sys
from collections.abc import Callable, Iterator, Mapping
from io import TextIOWrapper
from itertools import takewhile
from typing import Any
from uuid import uuid4

from rich.console import Console

from turnstile.cli import terminal
from turnstile.cli.chat.commands import HELP, ChatCommand, Mistake, interpret
from turnstile.cli.chat.editor import editing
from turnstile.cli.chat.interrupts import cancelling
from turnstile.cli.chat.summary import summary
from turnstile.cli.errors import Failure, sentence
from turnstile.cli.remote import Remote

# The chat uses the Responses API, because only there does vLLM always report cached prompt tokens.
_PATH = "/v1/responses"
_ALWAYS = {"stream": True, "store": False, "truncation": "auto"}
_STYLES = {"response.output_text.delta": "none", "response.reasoning_text.delta": "dim italic"}


def converse(remote: Remote, fields: Mapping[str, Any], *, history_file: bool = True) -> None:
    """Replies go to standard output and all else to standard error, so that a pipe gets only replies."""
    chat = _Dialogue(remote, fields)
    if sys.stdin.isatty():
        with editing(history_file=history_file) as read:
            _read_keyboard(chat, read)
    else:
        _read_pipe(chat)
    chat.remark(f"To go on later, run turnstile chat with --conversation {chat.conversation}")


class _Dialogue:
    def __init__(self, remote: Remote, fields: Mapping[str, Any]) -> None:
        self.title = f"{fields['model']} at {remote.url}"
        self.conversation: str = fields["conversation"]
        self._remote = remote
        self._fields = fields
        self._replies = terminal.console()
        self._remarks = terminal.console(stderr=True)

    def remark(self, text: str, style: str = "dim") -> None:
        self._remarks.print(text, style=style, soft_wrap=True)

    def send(self, message: str) -> None:
        fields = {**self._fields, "conversation": self.conversation, "input": message.rstrip("\r\n")}
        self.remark(f"[{summary(_turn(self._remote, fields, self._replies))}]")

    def system_messages(self) -> list[dict[str, Any]]:
        """The system messages with which the stored conversation begins."""
        items = self._remote.get(f"/v1/conversations/{self.conversation}/items?order=asc")["data"]
        leading = takewhile(lambda item: item.get("role") in ("system", "developer"), items)
        return [{"role": item["role"], "content": item["content"]} for item in leading]

    def start_anew(self, items: list[dict[str, Any]]) -> None:
        previous = self.conversation
        self.conversation = self._remote.post("/v1/conversations", {"items": items})["id"]
        self.remark(f"This is a new conversation. To go back to the last one, use --conversation {previous}")


def _read_pipe(chat: _Dialogue) -> None:
    if isinstance(sys.stdin, TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # A stray byte should not end the chat.
    for line in filter(str.strip, sys.stdin):
        chat.send(line)


def _read_keyboard(chat: _Dialogue, read: Callable[[], str]) -> None:
    # Fetched now, so that /new still works after the conversation has expired or been deleted.
    system_messages = chat.system_messages()
    chat.remark(f"{chat.title}\nCtrl-C cancels a reply, Ctrl-D leaves, and /help lists the commands.")
    for typed in filter(str.strip, _until_ctrl_d(read)):
        try:
            match interpret(typed):
                case ChatCommand.EXIT | ChatCommand.QUIT:
                    return
                case ChatCommand.HELP:
                    chat.remark(HELP, "none")
                case ChatCommand.NEW:
                    chat.start_anew(system_messages)
                case Mistake(hint):
                    chat.remark(hint, "yellow")
                case message:
                    chat.send(message)
        except (Failure, KeyboardInterrupt) as error:
            chat.remark(str(error) or "[hung up without waiting for the server]", "red")


def _until_ctrl_d(read: Callable[[], str]) -> Iterator[str]:
    while True:
        try:
            print(file=sys.stderr)
            yield read()
        except KeyboardInterrupt:
            print("(Ctrl-D leaves.)", file=sys.stderr)
        except EOFError:
            return


def _turn(remote: Remote, fields: Mapping[str, Any], console: Console) -> dict[str, Any]:
    """Print the reply as it comes, and return the finished response."""
    request_id, response, style = uuid4().hex, None, None
    try:
        with cancelling(remote, request_id):
            for event in remote.events(_PATH, {**fields, **_ALWAYS}, request_id):
                if error := event.get("error") or event.get("response", {}).get("error"):
                    raise Failure(f"The reply failed: {terminal.printable(sentence(error['message']))}")
                if event["type"] in _STYLES:
                    if style not in (None, _STYLES[event["type"]]):
                        console.out()
                    style = _STYLES[event["type"]]
                    terminal.write(console, event["delta"], style)
                elif event["type"] in ("response.completed", "response.incomplete"):
                    response = event["response"]
    finally:
        console.out()
    if response is None:
        raise Failure("The server closed the stream before the reply had ended.")
    return dict(response)
