"""What each command does. An export may be going to standard output, so messages go to standard error."""

import asyncio
import json
import os
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar

import typer
from rich.filesize import decimal

from turnstile import settings
from turnstile.cli import terminal
from turnstile.cli.errors import Failure
from turnstile.cli.store import archive
from turnstile.cli.store.connection import StoreConnection, connect
from turnstile.cli.store.folders import GROUPS, Folder, Selection, Tally
from turnstile.cli.store.names import Names
from turnstile.cli.store.transfer import TransferOutcome, transfer
from turnstile.cli.store.walk import Walk
from turnstile.cli.terminal import counted
from turnstile.sessions.owners import candidates
from turnstile.sessions.stores import Change

_P = ParamSpec("_P")
_T = TypeVar("_T")

_ERASED_AT_ONCE = 200

_SKIPPED: dict[TransferOutcome, str] = {
    "same": "Skipped {} that it has already.",
    "different": "Skipped {} that it has in another version, which it keeps.",
    "expired": "Skipped {} that have expired.",
}


def _blocking(action: Callable[_P, Coroutine[Any, Any, _T]]) -> Callable[_P, _T]:
    return lambda *arguments, **options: asyncio.run(action(*arguments, **options))


@_blocking
async def stats(url: str | None, owner: str | None, *, sizes: bool, as_json: bool) -> None:
    counts, totals = Tally(dict.fromkeys(GROUPS, 0)), Tally(dict.fromkeys(GROUPS, 0))
    async with connect(url) as store:
        walk = Walk(store, _selection(owner), "Reading")
        async for folder in walk.contents() if sizes else walk.outlines():
            counts[folder.group] += 1
            totals[folder.group] += folder.size
        usage = await store.usage()
    if as_json:
        whole = {"store": store.location, "size": usage.size, "capacity": usage.capacity}
        print(json.dumps(whole | {"counts": counts, "sizes": totals if sizes else None}, indent=2))
        return
    table = terminal.table("", "count", "size" if sizes else "")
    for column in table.columns[1:]:
        column.justify = "right"
    for group in GROUPS:
        table.add_row(group, f"{counts[group]:,}", decimal(totals[group]) if sizes else "")
    capacity = f", and is full at {decimal(usage.capacity)}" if usage.capacity else ""
    size = f"takes {decimal(usage.size)}{capacity}" if usage.size else "does not tell this user its size"
    print(f"The store at {store.location} {size}.\n")
    terminal.console().print(table)


@_blocking
async def export(url: str | None, owner: str | None, name: str, *, force: bool) -> None:
    async with connect(url) as store:
        if name != "-":
            _check_target(Path(name), Path(store.location), force)
        tally = await archive.write(Walk(store, _selection(owner), "Exporting").contents(), name)
    _say(f"Exported {_in_words(tally)} from the store at {store.location}.")


def _check_target(file: Path, store: Path, force: bool) -> None:
    if not os.access(file, os.F_OK):
        return
    if not file.is_file():
        raise Failure(f"{file} is not an ordinary file; name one, or - for standard output.")
    if file.resolve() == store.resolve():
        raise Failure(f"The file {file} is the store itself.")
    if not force:
        raise Failure(f"The file {file} exists; give --force to replace it.")


def import_(url: str | None, owner: str | None, file: IO[bytes], *, keep_expiry: bool) -> None:
    total = _check(file) if file.seekable() else None
    reader, selection = archive.Reader(file), _selection(owner)
    age = max(0, time.time() - reader.exported_at.timestamp()) if keep_expiry else 0

    async def folders() -> AsyncIterator[Folder]:
        with terminal.progress("Importing", total) as advance:
            for folder in reader:
                if selection is None or selection.takes(folder.name, folder.values):
                    yield replace(folder, ttl=folder.ttl - age)
                advance(1)

    asyncio.run(_add(folders(), url))


def _check(file: IO[bytes]) -> int:
    """Read a file through before anything is stored, and count its folders."""
    total = 0
    with terminal.progress("Checking", None) as advance:
        for _ in archive.Reader(file):
            total += 1
            advance(1)
    file.seek(0)
    return total


@_blocking
async def copy(source_url: str, destination_url: str, owner: str | None) -> None:
    async with connect(source_url) as source:
        await _add(Walk(source, _selection(owner), "Copying").contents(), destination_url)


async def _add(folders: AsyncIterator[Folder], url: str | None) -> None:
    async with connect(url, create=True) as store:
        tallies = await transfer(folders, store)
    _say(f"Added {_in_words(tallies.get('added', Tally()))} to the store at {store.location}.")
    for outcome, sentence in _SKIPPED.items():
        if outcome in tallies:
            _say(sentence.format(_in_words(tallies[outcome])))


def erase(url: str | None, owner: str | None, *, yes: bool) -> None:
    """The store is searched again after the user confirms, since it may have changed in the meantime."""
    if not yes:
        if not _preview(url, owner):
            return
        try:
            typer.confirm("Erase them for good?", abort=True, err=True)
        except typer.Abort:
            raise Failure("Nothing was erased; answer y, or give --yes.") from None
    _erase(url, owner)


@_blocking
async def _preview(url: str | None, owner: str | None) -> Tally:
    async with connect(url) as store:
        _, tally, words = await _search(store, owner)
    _say(f"Found {words}")
    return tally


@_blocking
async def _erase(url: str | None, owner: str | None) -> None:
    async with connect(url) as store:
        names, tally, words = await _search(store, owner)
        with terminal.progress("Erasing", tally.total()) as advance:
            # A `reply` pointer's owner is known only from its target. So erase in reverse order, pointers
            # first: an interruption must not leave a pointer whose target is gone.
            for batch in names.last_first(_ERASED_AT_ONCE):
                await store.write([Change(name, clear=True) for name in batch])
                advance(len(batch))
        await store.sweep()
    _say(f"Erased {words}")


async def _search(store: StoreConnection, owner: str | None) -> tuple[Names, Tally, str]:
    """What is to be erased, and the end of a sentence that says so."""
    names, tally, selection = Names(), Tally(), _selection(owner, with_ownerless_notes=True)
    async for folder in Walk(store, selection, "Searching").outlines():
        names.add(folder.name)
        tally[folder.group] += 1
    words = f"{_in_words(tally)} in the store at {store.location}."
    if selection and selection.ownerless_notes:
        words += (
            f"\nThat includes {counted(selection.ownerless_notes, 'note')} from the first release. "
            "Such notes name no owner, and may spell out this one's prompts."
        )
    if selection and tally.total() == selection.ownerless_notes:
        words += "\nNothing is stored for this owner. Check its spelling; a server without keys needs --all."
    return names, tally, words


def _selection(owner: str | None, *, with_ownerless_notes: bool = False) -> Selection | None:
    if owner is None:
        return None
    return Selection(candidates(owner, settings.load()), with_ownerless_notes=with_ownerless_notes)


def _say(line: str) -> None:
    print(line, file=sys.stderr)


def _in_words(tally: Tally) -> str:
    kinds = [counted(tally["conversations"], "conversation"), counted(tally["responses"], "response")]
    if tally["trajectories"]:  # Only a server that is used for training has any.
        kinds.append(counted(tally["trajectories"], "trajectory", "trajectories"))
    return f"{', '.join(kinds)} and {counted(tally['other'], 'other record')}"
