"""`turnstile store`: count, back up, restore, move and erase what is stored."""

from collections.abc import Coroutine
from typing import Annotated, Any

import typer

from turnstile.cli.options import AsJson

app = typer.Typer(rich_markup_mode=None)


def _not_empty(value: str | None) -> str | None:
    """A script's variable that is not set must not come to mean some other owner or store."""
    if value is not None and not value.strip():
        raise typer.BadParameter("it is empty.")
    return value


_Store = Annotated[
    str | None,
    typer.Option(metavar="URL", callback=_not_empty, help="The store; by default the server's setting."),
]
_Owner = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", callback=_not_empty, help="Only this owner's: an API key, or an owner header's value."
    ),
]
_Replace = Annotated[
    bool, typer.Option("--replace", help="Also update what is there already, unless it has moved on there.")
]
_Yes = Annotated[bool, typer.Option("--yes", help="Do not ask before erasing.")]


@app.callback(invoke_without_command=True)
def _store(context: typer.Context) -> None:
    """Count, back up, restore, move and erase what is stored."""
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command("stats")
def _stats(
    store: _Store = None,
    owner: _Owner = None,
    sizes: Annotated[
        bool, typer.Option("--sizes", help="Also add up their bytes, which reads them all.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Count conversations and responses, and show how full the store is."""
    from turnstile.cli.store import actions

    _run(actions.stats(store, owner, sizes=sizes, as_json=as_json))


@app.command("export")
def _export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Where to write, or - for standard output.")],
    store: _Store = None,
    owner: _Owner = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE, once the export is whole.")] = False,
) -> None:
    """Write what is stored to a file of JSON Lines."""
    from turnstile.cli.store import actions

    _run(actions.export(store, owner, file, force=force))


@app.command("import")
def _import(
    file: Annotated[str, typer.Argument(metavar="FILE", help="An export, or - for standard input.")],
    store: _Store = None,
    owner: _Owner = None,
    replace: _Replace = False,
    keep_expiry: Annotated[
        bool, typer.Option("--keep-expiry", help="Count the time since the export against each lifetime.")
    ] = False,
) -> None:
    """Add what an export holds to the store.

    Each conversation and response gets the time that it had left when it was exported.
    """
    from turnstile.cli.store import actions

    _run(actions.import_(store, owner, file, replace=replace, keep_expiry=keep_expiry))


@app.command("copy")
def _copy(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The URL of the store to read.")],
    destination: Annotated[
        str, typer.Argument(metavar="DESTINATION", help="The URL of the store to add to.")
    ],
    owner: _Owner = None,
    replace: _Replace = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Then erase from DESTINATION what SOURCE lacks.")
    ] = False,
    yes: _Yes = False,
) -> None:
    """Add what one store holds to another."""
    from turnstile.cli.store import actions

    _run(actions.copy(source, destination, owner, replace=replace, prune=prune, yes=yes))


@app.command("erase")
def _erase(
    context: typer.Context,
    store: _Store = None,
    owner: _Owner = None,
    everything: Annotated[bool, typer.Option("--all", help="Erase what every owner has stored.")] = False,
    yes: _Yes = False,
) -> None:
    """Delete all that one owner has stored, or everything."""
    if everything == (owner is not None):
        context.fail("Give either --owner or --all.")
    from turnstile.cli.store import actions

    _run(actions.erase(store, owner, yes=yes))


def _run(action: Coroutine[Any, Any, None]) -> None:
    import asyncio

    asyncio.run(action)
