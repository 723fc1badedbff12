"""A client that misbehaves, which an HTTP library would not."""

import json
import socket
from contextlib import contextmanager
from http.client import HTTPResponse

from tests.support.server import KEY


@contextmanager
def raw_request(server, path, body, *, headers=(), receive_buffer=None):
    """Sends the request, reads nothing, and hangs up on leaving. `body` may be bytes, or JSON."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    given = {"Host": "test", "Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    given |= (
        dict(headers) if "Transfer-Encoding" in headers else {"Content-Length": len(content), **dict(headers)}
    )
    head = "".join(f"{name}: {value}\r\n" for name, value in given.items())
    with socket.socket() as connection:
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(120)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + content)
        yield connection


def read_response(connection):
    """The status and the whole body."""
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read().decode()
