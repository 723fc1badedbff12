"""The export file: JSON Lines, with a header, a line for each folder, and a last line.

Each folder's line has a checksum, so that a damaged one is never stored, even from a pipe. The last line
has a checksum of those, which shows that none is missing. They cover what the lines mean and not how they
are spelled, so a file survives a change of line ends.
"""

import json
import math
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import IO, Any

from turnstile.cli.errors import Failure
from turnstile.cli.store.folders import Folder, kind_of
from turnstile.sessions.stores.base import FORMAT

_LONGEST_HEADER = 4096
"""Some other large file may have no line ends at all."""


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._count = self._checksum = 0
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self._write({"turnstile": "export", "format": FORMAT, "exported_at": now})

    def add(self, folder: Folder) -> None:
        text, packed = {}, {}
        for name, value in folder.values.items():
            if kind_of(name) == "ids":  # Token ids are packed integers, and all else is JSON or text.
                packed[name] = b64encode(value).decode()
            else:
                text[name] = value.decode("utf-8", "surrogateescape")
        line = {"folder": folder.name, "ttl": math.ceil(folder.ttl), "text": text, "base64": packed}
        checksum = _checksum_of(line)
        self._write({**line, "crc32": checksum})
        self._count, self._checksum = self._count + 1, _chained(self._checksum, checksum)

    def finish(self) -> None:
        self._write({"turnstile": "end", "folders": self._count, "crc32": self._checksum})

    def _write(self, line: dict[str, Any]) -> None:
        # A byte that was not UTF-8 is a lone surrogate by now, and Python's escape for that is JSON's too.
        self._file.write(json.dumps(line, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n")


class Reader:
    """Reads the header at once, and the folders as it is iterated."""

    def __init__(self, file: IO[bytes], label: str) -> None:
        """`label` names the file at the start of a sentence."""
        self._file = file
        self._label = label
        self.exported_at = self._read_header()

    def _read_header(self) -> datetime:
        match _parsed(self._file.readline(_LONGEST_HEADER)):
            case {"turnstile": "export", "format": int(found)} if found > FORMAT:
                raise Failure(
                    f"{self._label} has format {found}, but this release reads only up to {FORMAT}; "
                    "upgrade Turnstile."
                )
            case {"turnstile": "export", "format": int(), "exported_at": str(time)}:
                try:
                    return datetime.fromisoformat(time)
                except ValueError:
                    raise self._damaged(1) from None
        raise Failure(f"{self._label} is not a Turnstile export: line 1 is not an export's header in UTF-8.")

    def __iter__(self) -> Iterator[Folder]:
        lines = ((number, line) for number, line in enumerate(self._file, 2) if not line.isspace())
        number, count, checksum = 1, 0, 0
        for number, line in lines:
            match _parsed(line):
                case {"folder": str(), "crc32": int(found)} as parsed if found == _checksum_of(parsed):
                    yield _folder_in(parsed)
                    count, checksum = count + 1, _chained(checksum, found)
                case {"turnstile": "end", "folders": int(written), "crc32": found}:
                    if (written, found) != (count, checksum):
                        raise Failure(
                            f"{self._label} is damaged: lines before line {number} are missing, "
                            "repeated or out of order."
                        )
                    if surplus := next(lines, None):
                        raise Failure(f"{self._label} goes on after the export's end, at line {surplus[0]}.")
                    return
                case None if not line.endswith(b"\n"):
                    raise Failure(f"{self._label} is cut short in line {number}.")
                case _:
                    raise self._damaged(number)
        raise Failure(f"{self._label} is cut short after line {number}.")

    def _damaged(self, number: int) -> Failure:
        return Failure(f"{self._label} is damaged at line {number}.")


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None


def _folder_in(line: dict[str, Any]) -> Folder:
    text = {name: value.encode("utf-8", "surrogateescape") for name, value in line["text"].items()}
    packed = {name: b64decode(value) for name, value in line["base64"].items()}
    return Folder(line["folder"], line["ttl"], text | packed)


def _checksum_of(line: dict[str, Any]) -> int:
    covered = [line.get(field) for field in ("folder", "ttl", "text", "base64")]
    return zlib.crc32(json.dumps(covered, sort_keys=True).encode())


def _chained(earlier: int, checksum: int) -> int:
    return zlib.crc32(checksum.to_bytes(4), earlier)
