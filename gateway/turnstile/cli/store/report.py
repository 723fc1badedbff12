"""What the commands say. Only `stats` uses standard output, where an export may be going."""

import sys
from collections.abc import Mapping

from rich.filesize import decimal

from turnstile.cli import terminal
from turnstile.cli.store.folders import GROUPS, Tally, in_words
from turnstile.cli.store.stats import Stats
from turnstile.cli.store.transfer import Outcome


def say(line: str) -> None:
    print(line, file=sys.stderr)


def show_stats(stats: Stats) -> None:
    table = terminal.table("", "count", *(["size"] if stats.sizes is not None else []))
    for column in table.columns[1:]:
        column.justify = "right"
    for group in GROUPS:
        size = [decimal(stats.sizes[group])] if stats.sizes is not None else []
        table.add_row("other records" if group == "other" else group, f"{stats.counts[group]:,}", *size)
    capacity = f" of {decimal(stats.usage.capacity)}" if stats.usage.capacity else ""
    console = terminal.console()
    console.print(
        f"The store at {stats.location} takes {decimal(stats.usage.size)}{capacity}.\n", soft_wrap=True
    )
    console.print(table)


def show_transfer(tallies: Mapping[Outcome, Tally], location: str, *, replace: bool) -> None:
    why = "that have moved on there" if replace else "that differ there; --replace takes those that are newer"
    sentences: dict[Outcome, str] = {
        "updated": "Updated {}.",
        "same": "Skipped {} that it has already.",
        "different": f"Skipped {{}} {why}.",
        "expired": "Skipped {} that have expired.",
    }
    say(f"Added {in_words(tallies.get('added', Tally()))} to the store at {location}.")
    for outcome, sentence in sentences.items():
        if outcome in tallies:
            say(sentence.format(in_words(tallies[outcome])))
