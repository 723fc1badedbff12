"""What the commands share for printing: tables, progress bars, counts, and text that is not ours."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.segment import Segment, Segments
from rich.table import Table

_CONTROLS = {code: None for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def console(*, stderr: bool = False) -> Console:
    """Rich's markup is off, because it would take a model's `[INST]` and `[/INST]` for its own tags."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def table(*headings: str) -> Table:
    """On a narrow terminal a cell wraps. By default it would be truncated, and half a token misleads."""
    made = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headings))
    for heading in headings:
        made.add_column(heading, overflow="fold")
    return made


def shows_progress() -> bool:
    return sys.stderr.isatty()


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A progress bar on standard error. Gives a function that advances it by some number of steps."""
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
    """Print a piece of a streamed reply. Rich's ordinary printing would turn its tabs into spaces."""
    console.print(Segments([Segment(printable(text), console.get_style(style))]), end="", crop=False)


def printable(text: str) -> str:
    """`text` without the control characters that a terminal would obey."""
    return text.translate(_CONTROLS)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"
