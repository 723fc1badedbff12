"""What each command does, step by step."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import replace as with_fields

from turnstile import settings
from turnstile.cli.errors import Failure
from turnstile.cli.store import archive, files, progress, report, walk
from turnstile.cli.store.connection import connect
from turnstile.cli.store.erasure import Erasure
from turnstile.cli.store.folders import Folder, Tally, counted, in_words
from turnstile.cli.store.pruning import Pruning
from turnstile.cli.store.selection import Selection
from turnstile.cli.store.stats import measure
from turnstile.cli.store.transfer import Transfer
from turnstile.sessions.owners import candidates


async def stats(url: str | None, owner: str | None, *, sizes: bool, as_json: bool) -> None:
    async with connect(_or_the_servers(url)) as store:
        found = await measure(store, Selection(_owners(owner)), with_sizes=sizes)
    if as_json:
        print(json.dumps(found.public, indent=2))
    else:
        report.show_stats(found)


async def export(url: str | None, owner: str | None, name: str, *, force: bool) -> None:
    tally = Tally()
    async with connect(_or_the_servers(url)) as store:
        if files.are_one(name, store.location):
            raise Failure(f"The file {name} is the store itself.")
        with files.writing(name, overwrite=force) as file:
            writer = archive.Writer(file)
            async for folder in walk.contents(store, Selection(_owners(owner)), "Exporting"):
                writer.add(folder)
                tally[folder.group] += 1
            writer.finish()
    report.say(f"Exported {in_words(tally)} from the store at {store.location}.")


async def import_(url: str | None, owner: str | None, name: str, *, replace: bool, keep_expiry: bool) -> None:
    with files.reading(name) as (file, label):
        total = None
        if name != files.STANDARD and file.seekable():
            total = await _check(archive.Reader(file, label))
            file.seek(0)
        reader = archive.Reader(file, label)
        async with connect(_or_the_servers(url), create=True) as store:
            transfer = Transfer(store, replace=replace)
            await transfer.run(_restored(reader, Selection(_owners(owner)), total, keep_expiry))
    report.show_transfer(transfer.tallies, store.location, replace=replace)


async def _check(reader: archive.Reader) -> int:
    """Read a file through before anything is stored, and count its folders."""
    total = 0
    with progress.bar("Checking", None) as advance:
        for _ in reader:
            total += 1
            advance(1)
            await asyncio.sleep(0)  # Ctrl-C takes effect only where a task waits.
    return total


async def _restored(
    reader: archive.Reader, selection: Selection, total: int | None, keep_expiry: bool
) -> AsyncIterator[Folder]:
    with progress.bar("Importing", total) as advance:
        for folder in reader:
            if selection.takes(folder.name, folder.values):
                age = max(0, time.time() - reader.exported_at.timestamp()) if keep_expiry else 0
                yield with_fields(folder, ttl=folder.ttl - age)
            advance(1)


async def copy(
    source_url: str, destination_url: str, owner: str | None, *, replace: bool, prune: bool, yes: bool
) -> None:
    owners = _owners(owner)
    async with connect(source_url) as source, connect(destination_url, create=True) as destination:
        if source_url == destination_url or files.are_one(source.location, destination.location):
            raise Failure("The source and the destination are the same store.")
        transfer, pruning = Transfer(destination, replace=replace), Pruning(Selection(owners))
        folders = walk.contents(source, Selection(owners), "Copying")
        await transfer.run(pruning.noting(folders) if prune else folders)
        report.show_transfer(transfer.tallies, destination.location, replace=replace)
        if prune:
            erasure = Erasure()
            await erasure.mark(pruning.surplus(destination))
            report.say(f"Found {in_words(erasure.tally)} there that the source does not have.")
            if not yes:
                erasure.confirm()
            await pruning.trim(source, destination)
            await erasure.run(destination)
            report.say("Erased them." if erasure.tally else "There is nothing to erase.")


async def erase(url: str | None, owner: str | None, *, yes: bool) -> None:
    selection, erasure = Selection(_owners(owner), with_ownerless_notes=True), Erasure()
    async with connect(_or_the_servers(url)) as store:
        await erasure.mark(walk.outlines(store, selection, "Searching"))
        report.say(f"Found {in_words(erasure.tally)} in the store at {store.location}.")
        if selection.ownerless_notes:
            report.say(
                f"That includes {counted(selection.ownerless_notes, 'note')} from the first release, which "
                "name no owner and may spell out this one's prompts. They are only a cache."
            )
        if not yes:
            erasure.confirm()
        await erasure.run(store)  # Even for nothing, to finish the sweep of a run that was interrupted.
    report.say("Erased them." if erasure.tally else "There is nothing to erase.")


def _or_the_servers(url: str | None) -> str:
    return settings.load().store if url is None else url


def _owners(name: str | None) -> Collection[str] | None:
    return None if name is None else candidates(name, settings.load())
