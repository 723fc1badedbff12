"""Reading questions and printing replies, until the user leaves."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from io import TextIOWrapper
from typing import Any
from uuid import uuid4

from rich.console import Console

from turnstile.cli import terminal
from turnstile.cli.chat.interrupts import cancelling
from turnstile.cli.chat.summary import summary
from turnstile.cli.errors import Failure, sentence
from turnstile.cli.remote import Remote

# The Responses API, because only there does vLLM always say how much came from its cache.
_PATH = "/v1/responses"
_ALWAYS = {"stream": True, "store": False, "truncation": "auto"}
_STYLES = {"response.output_text.delta": "none", "response.reasoning_text.delta": "dim italic"}


def converse(remote: Remote, fields: Mapping[str, Any]) -> None:
    """Replies go to standard output and all else to standard error, so that a pipe gets only replies."""
    replies, aside, typed = terminal.console(), terminal.console(stderr=True), sys.stdin.isatty()

    def remark(text: str, style: str = "dim") -> None:
        aside.print(text, style=style, soft_wrap=True)

    if isinstance(sys.stdin, TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # A stray byte should not end the chat.
    if typed:
        remark(f"{fields['model']} at {remote.url}. Ctrl-C cancels a reply, and Ctrl-D leaves.")
    for question in filter(str.strip, _typed_lines() if typed else sys.stdin):
        try:
            response = _turn(remote, {**fields, "input": question.rstrip("\r\n")}, replies)
            remark(f"[{summary(response)}]")
        except (Failure, KeyboardInterrupt) as error:
            if not typed:
                raise
            remark(str(error) or "[hung up without waiting for the server]", "red")
    remark(f"To go on later, add --conversation {fields['conversation']}")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  # Importing it gives `input` editing and history.

    while True:
        try:
            print(file=sys.stderr)
            yield input("> ")
        except KeyboardInterrupt:
            print("\n(Ctrl-D leaves.)", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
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
