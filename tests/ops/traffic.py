"""Replies that last until the test lets go of them."""

from contextlib import contextmanager

from tests.support.apis import PATHS, request_body


@contextmanager
def streaming(server, script, api="chat", max_tokens=4000, **fields):
    """Gives the stream's lines, and hangs up on leaving."""
    body = request_body(api, script, stream=True, max_tokens=max_tokens, **fields)
    with server.http.stream("POST", PATHS[api], json=body) as response:
        assert response.status_code == 200, response.read()
        yield response.iter_lines()


def read_until(lines, text):
    assert any(text in line for line in lines), f"the stream ended without {text}"
