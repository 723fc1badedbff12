"""`turnstile chat`: a terminal chat on a stored conversation."""

from typing import Annotated
from urllib.parse import quote

import typer

from turnstile.cli.errors import Failure
from turnstile.cli.options import DEFAULT_URL, ApiKey, ModelName, Url
from turnstile.errors import Refusal
from turnstile.history.policy import Policy, StopWords, Tokens


def chat(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: ModelName = None,
    conversation: Annotated[
        str | None, typer.Option(metavar="ID", help="Continue this stored conversation.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End a reply at this string; may be repeated.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most tokens that a reply may have.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, max=2, metavar="T", help="The sampling temperature; 0 is greedy.")
    ] = None,
    stop_words: Annotated[
        StopWords | None,
        typer.Option(
            help="What history keeps after a reply: the template's closer, the stop too, or neither."
        ),
    ] = None,
    tokens: Annotated[
        Tokens | None,
        typer.Option(help="Whether history encodes a reply's text again, or keeps the sampled token ids."),
    ] = None,
    no_history_file: Annotated[
        bool,
        typer.Option(
            "--no-history-file",
            help="Neither read nor write $XDG_STATE_HOME/turnstile/chat_history (by default under "
            "~/.local/state), which saves what you type for Up and Ctrl-R.",
        ),
    ] = False,
) -> None:
    """Chat with a served model, and see why each reply ended.

    Ctrl-C cancels the reply, Ctrl-D leaves, and /help lists the commands and keys. From a pipe, each line
    is one turn, and none is a command.
    """
    from turnstile.cli.chat.dialogue import converse
    from turnstile.cli.remote import connect

    try:
        Policy().asking(stop_words, tokens)
    except Refusal as refusal:
        raise Failure(str(refusal)) from None
    if conversation and system:
        raise Failure("--system opens a new conversation, so it cannot go with --conversation.")

    with connect(url, api_key) as remote:
        remote.profile()  # If the server lacks Turnstile, this says so. Any later call would only get a 404.
        name = remote.model(model)
        if conversation:
            stored = remote.get(f"/v1/conversations/{quote(conversation, safe='')}")
        else:
            items = [{"role": "system", "content": system}] if system else []
            stored = remote.post("/v1/conversations", {"items": items})
        fields = {
            "model": name,
            "conversation": stored["id"],
            "stop": stop,
            "max_output_tokens": max_tokens,
            "temperature": temperature,
            "history": {"stop_words": stop_words, "tokens": tokens},
        }
        converse(remote, fields, history_file=not no_history_file)
