"""A set of folders' names that spills to disk, since a store may have more than fit in memory."""

import sqlite3
import weakref
from collections.abc import Iterator

from turnstile.cli.errors import Failure, sentence


class Names:
    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)  # With no path, it uses a temporary file.
        self._db.execute("CREATE TABLE names (name TEXT UNIQUE)")
        weakref.finalize(self, self._db.close)

    def add(self, *names: str) -> bool:
        """Whether any of them is new."""
        try:
            return self._db.executemany("INSERT OR IGNORE INTO names VALUES (?)", zip(names)).rowcount > 0
        except sqlite3.OperationalError as error:
            raise Failure(f"A temporary file cannot be written in TMPDIR: {sentence(error)}") from None

    def __contains__(self, name: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM names WHERE name = ?", (name,)).fetchone())

    def last_first(self, page_size: int) -> Iterator[list[str]]:
        rows = self._db.execute("SELECT name FROM names ORDER BY rowid DESC")
        while page := rows.fetchmany(page_size):
            yield [name for (name,) in page]
