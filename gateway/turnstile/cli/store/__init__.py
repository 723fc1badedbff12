"""`turnstile store`: count, back up, restore, move and erase what is stored."""

from typing import Annotated

import typer

from turnstile.cli.options import AsJson

app = typer.Typer(rich_markup_mode=None)


def _not_empty(value: str | None) -> str | None:
    """Refuse an empty value, so that an unset variable in a script never selects another owner or store."""
    if value is not None and not value.strip():
        raise typer.BadParameter("it is empty.")
    return value


_Store = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        callback=_not_empty,
        help="The store's URL; by default the one that a server would use (TURNSTILE_STORE).",
    ),
]
_Owner = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        callback=_not_empty,
        help="Only this owner's data. Give an API key, a value of owner_header, or the hash from an export.",
    ),
]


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
    """Count what is stored, and show how full the store is."""
    from turnstile.cli.store import actions

    actions.stats(store, owner, sizes=sizes, as_json=as_json)


@app.command("export")
def _export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Where to write, or - for standard output.")],
    store: _Store = None,
    owner: _Owner = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace FILE, once the export is complete.")
    ] = False,
) -> None:
    """Write what is stored to a file of JSON Lines."""
    if "://" in file:
        raise typer.BadParameter("FILE is a URL; a store is named with --store.")
    from turnstile.cli.store import actions

    actions.export(store, owner, file, force=force)


@app.command("import")
def _import(
    file: Annotated[
        typer.FileBinaryRead, typer.Argument(metavar="FILE", help="An export, or - for standard input.")
    ],
    store: _Store = None,
    owner: _Owner = None,
    keep_expiry: Annotated[
        bool,
        typer.Option(
            "--keep-expiry", help="Let each record expire when it would have in the exported store."
        ),
    ] = False,
) -> None:
    """Add what an export holds to the store.

    Nothing in the store is replaced. By default each record gets the lifetime that it had left when it
    was exported.
    """
    from turnstile.cli.store import actions

    actions.import_(store, owner, file, keep_expiry=keep_expiry)


@app.command("copy")
def _copy(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The URL of the store to read.")],
    destination: Annotated[
        str, typer.Argument(metavar="DESTINATION", help="The URL of the store to add to.")
    ],
    owner: _Owner = None,
) -> None:
    """Add what one store holds to another."""
    from turnstile.cli.store import actions

    actions.copy(source, destination, owner)


@app.command("erase")
def _erase(
    context: typer.Context,
    store: _Store = None,
    owner: _Owner = None,
    everything: Annotated[bool, typer.Option("--all", help="Erase what every owner has stored.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
) -> None:
    """Delete all that one owner has stored, or everything."""
    if everything == (owner is not None):
        context.fail("Give either --owner or --all.")
    from turnstile.cli.store import actions

    actions.erase(store, owner, yes=yes)
