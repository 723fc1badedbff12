"""The export file: JSON Lines, with a header, a line for each folder, and a last line that counts them.

Each folder's line has a checksum, so that a damaged one is never stored, even from a pipe. It covers what
the line means and not how it is spelled, so a file survives a change of line ends, or a pass through `jq`.
"""

import json
import math
import os
import sys
import zlib
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any

from turnstile.cli.errors import Failure
from turnstile.cli.store.folders import Folder, Tally, kind_of
from turnstile.sessions.stores.base import FORMAT

_LONGEST_HEADER = 4096
"""The limit on the first line, since a large file that is no export may have no line ends at all."""

_BINARY = ("ids", "edition", "request")
"""The kinds of value that are not text."""


async def write(folders: AsyncIterator[Folder], name: str) -> Tally:
    """Write an export to the file `name`, or to standard output for `-`."""
    tally, now = Tally(), datetime.now(UTC).isoformat(timespec="seconds")
    try:
        with _standard_output() if name == "-" else _whole_or_absent(name) as file:
            file.write(_encoded({"turnstile": "export", "format": FORMAT, "exported_at": now}))
            async for folder in folders:
                file.write(_encoded(_line_for(folder)))
                tally[folder.group] += 1
            file.write(_encoded({"turnstile": "end", "folders": tally.total()}))
    except OSError as error:
        raise Failure(f"The export to {name} cannot be written: {error.strerror}.") from None
    return tally


def _standard_output() -> IO[bytes]:
    """Opened anew, so that `sys.stdout` has nothing to flush into a broken pipe when Python exits."""
    return open(sys.stdout.fileno(), "wb", closefd=False)


@contextmanager
def _whole_or_absent(name: str) -> Iterator[IO[bytes]]:
    """The file is private, and gets its name only once all of it is on the disk."""
    path = Path(name).resolve()
    with NamedTemporaryFile(dir=path.parent, prefix=f"{path.name}.", suffix=".partial", delete=False) as file:
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            Path(file.name).replace(path)
        finally:
            Path(file.name).unlink(missing_ok=True)


class Reader:
    """Reads the header at once, and the folders as it is iterated."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.exported_at = self._read_header()

    def _read_header(self) -> datetime:
        match _parsed(self._file.readline(_LONGEST_HEADER)):
            case {"turnstile": "export", "format": int(found)} if found > FORMAT:
                raise self._fault(f"has format {found}, but this release reads only up to {FORMAT}")
            case {"turnstile": "export", "format": int(), "exported_at": str(time)}:
                with suppress(ValueError):
                    return datetime.fromisoformat(time)
        raise self._fault("is not a Turnstile export: line 1 is not an export's header in UTF-8")

    def __iter__(self) -> Iterator[Folder]:
        lines = ((number, line) for number, line in enumerate(self._file, 2) if not line.isspace())
        number, count = 1, 0
        for number, line in lines:
            match _parsed(line):
                case {"folder": str(), "crc32": found} as parsed:
                    if found != _checksum_of(parsed):
                        raise self._fault(f"was edited or damaged at line {number}, whose checksum is wrong")
                    yield _folder_in(parsed)
                    count += 1
                case {"turnstile": "end", "folders": int(written)}:
                    if written != count:
                        raise self._fault(f"has {count} records, but its end at line {number} says {written}")
                    if surplus := next(lines, None):
                        raise self._fault(f"goes on after the export's end, at line {surplus[0]}")
                    return
                case None if not line.endswith(b"\n"):
                    raise self._fault(f"is truncated in line {number}")
                case _:
                    raise self._fault(f"is damaged at line {number}, which is not a record of an export")
        raise self._fault(f"is truncated after line {number}")

    def _fault(self, what: str) -> Failure:
        return Failure(f"The file {self._file.name} {what}.")


def _line_for(folder: Folder) -> dict[str, Any]:
    text, packed = {}, {}
    for name, value in folder.values.items():
        if kind_of(name) in _BINARY:
            packed[name] = b64encode(value).decode()
        else:
            text[name] = value.decode(errors="surrogateescape")
    line = {"folder": folder.name, "ttl": math.ceil(folder.ttl), "text": text, "base64": packed}
    return line | {"crc32": _checksum_of(line)}


def _folder_in(line: dict[str, Any]) -> Folder:
    text = {name: value.encode(errors="surrogateescape") for name, value in line["text"].items()}
    packed = {name: b64decode(value) for name, value in line["base64"].items()}
    return Folder(line["folder"], line["ttl"], text | packed)


def _checksum_of(line: dict[str, Any]) -> int:
    covered = [line.get(field) for field in ("folder", "ttl", "text", "base64")]
    return zlib.crc32(json.dumps(covered, sort_keys=True).encode())


def _encoded(line: dict[str, Any]) -> bytes:
    # A byte that was not UTF-8 is a lone surrogate by now. `backslashreplace` writes it as \udcXX, which is
    # also JSON's escape for it.
    return json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
