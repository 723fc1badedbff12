"""What PostgreSQL's errors mean: for one call, and for the start."""

import asyncio
import re
import ssl
from contextlib import closing

import asyncpg

from turnstile.errors import StartError
from turnstile.sessions.stores.guard import Fault
from turnstile.sessions.stores.postgres.url import Url

_LASTING_CLASSES = ("0A", "22", "28", "3D", "3F", "42", "55P02")
"""SQLSTATEs: an unsupported feature, a bad option, a failed login, no such database, schema or right."""

_LASTING_WORDS = re.compile(
    "rejected SSL upgrade|authentication failed|no such (database|user)|unsupported startup parameter"
)
"""For the errors that have no SQLSTATE of their own: the driver's, and PgBouncer's."""


def fault_of(error: Exception) -> Fault | None:
    match error:
        case asyncpg.InvalidAuthorizationSpecificationError():
            return Fault.REFUSED
        # These end the connection or the call, which can happen after its commit.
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
        case FileNotFoundError() | IsADirectoryError():  # A certificate, unless it is a server's socket.
            return bool(url.addresses)
        case asyncpg.PostgresError(sqlstate=str(code)) if code.startswith(_LASTING_CLASSES):
            return True
    return bool(_LASTING_WORDS.search(str(error)))


async def strange_answer(host: str, port: int, timeout: float) -> bytes:  # noqa: ASYNC109
    """What the port says to a line of text, if that shows it not to be PostgreSQL.

    Valkey and many web servers say nothing until a line ends, so to the driver they seem to be down.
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
