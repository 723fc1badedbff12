"""Classifying PostgreSQL's errors: what one means for a call, and whether it should stop the start."""

import asyncio
import re
import ssl
from contextlib import closing

import asyncpg

from turnstile.errors import StartError
from turnstile.sessions.stores.guard import Fault
from turnstile.sessions.stores.postgres.url import Url

_LASTING_CLASSES = ("0A", "22", "28", "3D", "3F", "42", "55P02")
"""SQLSTATE prefixes: an unsupported feature, a bad option, a failed login, or no database, schema or right.
"""

_LASTING_WORDS = re.compile(
    "rejected SSL upgrade|authentication failed|no such (database|user)|unsupported startup parameter"
)
"""Matches the lasting errors that have no SQLSTATE of their own: those of the driver and of PgBouncer."""


def fault_of(error: Exception) -> Fault | None:
    match error:
        case asyncpg.InvalidAuthorizationSpecificationError():
            return Fault.REFUSED
        # These can interrupt a call after it has committed, so a write may have been applied.
        case (
            asyncpg.PostgresError(severity_en="FATAL" | "PANIC")
            | asyncpg.PostgresConnectionError()
            | asyncpg.OperatorInterventionError()
        ):
            return Fault.BROKEN
        case asyncpg.DiskFullError():
            return Fault.FULL
        case asyncpg.InsufficientPrivilegeError():
            return Fault.FORBIDDEN
        # A former primary, or a database that was replaced by an empty one.
        case (
            asyncpg.ReadOnlySQLTransactionError()
            | asyncpg.UndefinedTableError()
            | asyncpg.UndefinedFunctionError()
        ):
            return Fault.STALE
        case asyncpg.PostgresError() | asyncpg.ClientConfigurationError() | StartError():
            return Fault.REFUSED
        case OSError() | asyncpg.InterfaceError() | asyncpg.InternalClientError():
            return Fault.BROKEN
    return None


def is_lasting(error: Exception, url: Url) -> bool:
    """Whether the URL can never work, as opposed to leading to a server that is down, starting or busy."""
    match error:
        case ssl.SSLEOFError() | ssl.SSLZeroReturnError():
            return False
        case ssl.SSLError() | asyncpg.ClientConfigurationError():
            return True
        # Over TCP, the missing file is a certificate. Otherwise it may be the socket of a server that has not
        # started yet.
        case FileNotFoundError() | IsADirectoryError():
            return bool(url.addresses)
        case asyncpg.PostgresError(sqlstate=str(code)) if code.startswith(_LASTING_CLASSES):
            return True
    return bool(_LASTING_WORDS.search(str(error)))


async def non_postgres_answer(host: str, port: int, timeout: float) -> bytes:  # noqa: ASYNC109
    """Send the port a line of text. Returns its answer if that shows it is not PostgreSQL, or else nothing.

    Valkey and many web servers say nothing until they have read a whole line. The driver sends none, so it
    cannot tell them from a PostgreSQL that is down.
    """
    try:
        async with asyncio.timeout(timeout):
            reader, writer = await asyncio.open_connection(host, port)
            with closing(writer):
                writer.write(b"turnstile\r\n\r\n")
                answer = await reader.read(80)
    except OSError:
        return b""
    return b"" if answer.startswith(b"E") else answer  # PostgreSQL hangs up, or sends an error.
