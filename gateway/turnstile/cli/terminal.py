"""Showing progress, and printing text that a model, a checkpoint or a server wrote."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.segment import Segment, Segments
from rich.table import Table

_CONTROLS = {code: None for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def console(*, stderr: bool = False) -> Console:
    """Markup is off, because `[INST]` and `[/INST]` are a model's words here."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def table(*headings: str) -> Table:
    """Too narrow a terminal folds a cell, since half a token would mislead."""
    made = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headings))
    for heading in headings:
        made.add_column(heading, overflow="fold")
    return made


def shows_progress() -> bool:
    return sys.stderr.isatty()


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on standard error. Gives a function to call with each number of steps that is done."""
    with Progress(
        label,
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,  # The command's result may be going there.
        disable=not shows_progress(),
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.advance(task, done)


def write(console: Console, text: str, style: str) -> None:
    """A piece of a stream. Rich's own printing would turn its tabs into spaces."""
    console.print(Segments([Segment(printable(text), console.get_style(style))]), end="", crop=False)


def printable(text: str) -> str:
    """Without the characters that a terminal would obey."""
    return text.translate(_CONTROLS)
