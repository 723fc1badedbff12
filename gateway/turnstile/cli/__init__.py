"""The `turnstile` command. Each subcommand imports what it needs when it runs, so that help is instant."""

import sys

import typer

from turnstile.cli import serve
from turnstile.errors import StartError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(serve.serve)


@app.callback()
def turnstile() -> None:
    """Stop, abort and remember each turn correctly, inside vLLM."""


def main() -> None:
    try:
        app()
    except StartError as error:
        sys.exit(f"turnstile: {error}")
