"""The `turnstile` command. Each subcommand imports what it needs when it runs, so that help is instant."""

import re
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from turnstile.cli import audit, chat, check, inspect, serve, store
from turnstile.cli.errors import Failure, sentence
from turnstile.errors import StartError

# Typer does not export its `UsageError`, and only in its older releases is that click's class.
_UsageError: Any = typer.BadParameter.__base__


class _ServeCommand(TyperCommand):
    """Leaves `--help=all` and its like to vLLM. Typer would refuse a value for its own `--help`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        asks_vllm = any(word.startswith("--help=") for word in args)
        return super().parse_args(ctx, ["--", *args] if asks_vllm else args)


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(cls=_ServeCommand, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    serve.serve
)
app.command()(inspect.inspect)
app.command()(check.check)
app.command()(audit.audit)
app.command()(chat.chat)
app.add_typer(store.app, name="store")


def _show_versions(asked: bool) -> None:
    """The versions come from the packages' metadata, because importing vLLM takes seconds."""
    if not asked:
        return
    from importlib.metadata import PackageNotFoundError, version

    for name, package in (("turnstile", "vllm-turnstile"), ("vllm", "vllm")):
        try:
            print(name, version(package))
        except PackageNotFoundError:
            print(name, "is not installed")
    raise typer.Exit


_Version = Annotated[
    bool,
    typer.Option(
        "--version", callback=_show_versions, is_eager=True, help="Print Turnstile's and vLLM's versions."
    ),
]


@app.callback()
def turnstile(version: _Version = False) -> None:
    """Stop, abort and remember each turn correctly, inside vLLM."""


def main() -> None:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="turnstile", standalone_mode=False))
    except _UsageError as error:
        # Typer's message quotes any unexpected argument, which may be a store's URL with a password in it.
        message = re.sub(r"://.*[@?][^\s)]*", "://...", error.format_message())
        print(f"turnstile: {sentence(message)}", file=sys.stderr)
        sys.exit(2)
    except (Failure, StartError) as error:
        sys.exit(f"turnstile: {error}")
