"""The file that a command writes or reads, where `-` is standard output or input."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkstemp
from typing import IO

from turnstile.cli.errors import Failure

STANDARD = "-"


@contextmanager
def reading(name: str) -> Iterator[tuple[IO[bytes], str]]:
    """The file, and what to call it at the start of a sentence."""
    label = "Standard input" if name == STANDARD else f"The file {_path(name)}"
    try:
        if name == STANDARD:
            yield sys.stdin.buffer, label
        else:
            with _path(name).open("rb") as file:
                yield file, label
    except OSError as error:
        raise Failure(f"{label} cannot be read: {error.strerror}.") from None


@contextmanager
def writing(name: str, *, overwrite: bool) -> Iterator[IO[bytes]]:
    try:
        with _standard_output() if name == STANDARD else _whole_or_absent(_path(name), overwrite) as file:
            yield file
    except OSError as error:
        label = "Standard output" if name == STANDARD else f"The file {_path(name)}"
        raise Failure(f"{label} cannot be written: {error.strerror}.") from None


@contextmanager
def _standard_output() -> Iterator[IO[bytes]]:
    # With a buffer of its own, so that Python has nothing to flush into a broken pipe as it exits.
    with open(sys.stdout.fileno(), "wb", closefd=False) as file:
        yield file


@contextmanager
def _whole_or_absent(path: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    """The file is private, and gets its name only once all of it is on the disk."""
    if path.exists() and not path.is_file():
        raise Failure(f"{path} is not an ordinary file; name one, or - for standard output.")
    if path.exists() and not overwrite:
        raise Failure(f"The file {path} exists; give --force to replace it.")
    path = path.resolve()
    descriptor, partial = mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


def are_one(first: str, second: str) -> bool:
    try:
        return Path(first).samefile(second)
    except OSError:
        return False


def _path(name: str) -> Path:
    if "://" in name:  # It may hold a password, so no message may quote it.
        raise Failure("A URL stands where a file's name should; a store is named with --store.")
    return Path(name)
