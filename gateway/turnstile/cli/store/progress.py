"""A bar on standard error, if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from turnstile.cli import terminal


def is_shown() -> bool:
    return sys.stderr.isatty()


@contextmanager
def bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of folders that is done."""
    with Progress(
        label,
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=terminal.console(stderr=True),
        transient=True,
        redirect_stdout=False,  # An export may be going there.
        disable=not is_shown(),
    ) as progress:
        task = progress.add_task(label, total=total)
        yield lambda done: progress.advance(task, done)
