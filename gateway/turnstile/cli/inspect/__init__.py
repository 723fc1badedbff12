"""`turnstile inspect`: what a checkpoint will do, with no weights and no server."""

import json
from typing import Annotated, Any

import typer

from turnstile.cli.errors import Failure
from turnstile.cli.options import AsJson
from turnstile.stops.spec import MAX_STOP_LENGTH
from turnstile.templates import SHIPPED


def inspect(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A model's name on the Hugging Face Hub, or its folder.")
    ],
    chat_template: Annotated[
        str | None,
        typer.Option(
            metavar="TEMPLATE",
            help=f"Use this chat template: a file, Jinja text, or one of {', '.join(SHIPPED)}.",
        ),
    ] = None,
    default_chat_template_kwargs: Annotated[
        str, typer.Option(metavar="JSON", help='Template arguments, such as {"enable_thinking": false}.')
    ] = "{}",
    revision: Annotated[str | None, typer.Option(metavar="REF", help="A branch, tag or commit.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own tokenizer code.")
    ] = False,
    stop: Annotated[
        str, typer.Option(metavar="TEXT", help="The stop string to use in the example conversation.")
    ] = "STOP",
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with status 1 if the checkpoint has a fault.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show what ends a model's turn, and what history keeps.

    Reads only the tokenizer and the configs. TURNSTILE_PROFILE__* settings apply, as in the server.
    """
    import asyncio

    from turnstile import settings
    from turnstile.cli.inspect import checkpoint, inspection, report

    if not 0 < len(stop) <= MAX_STOP_LENGTH:
        raise Failure(f"--stop takes 1 to {MAX_STOP_LENGTH} characters.")
    overrides, arguments = settings.load().profile, _arguments(default_chat_template_kwargs)
    loaded = checkpoint.load(model, chat_template, arguments, revision, trust_remote_code)
    found = asyncio.run(inspection.inspect(loaded, overrides, stop))
    if as_json:
        print(json.dumps(found.as_dict(), indent=2))
    else:
        report.show(found)
    if strict and (count := len(found.findings.faults)):
        raise Failure(f"{model} has {count} fault{'s' * (count > 1)}.")


def _arguments(text: str) -> dict[str, Any]:
    try:
        if isinstance(arguments := json.loads(text), dict):
            return arguments
    except ValueError:
        pass
    raise Failure("--default-chat-template-kwargs takes a JSON object.")
