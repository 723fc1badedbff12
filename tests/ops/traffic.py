"""Replies that last until the test lets go of them, and what a conversation holds."""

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


def stored_texts(server, conversation):
    texts, page = [], {"order": "asc", "limit": 100}
    while True:
        found = server.http.get(f"/v1/conversations/{conversation}/items", params=page).json()
        texts += [item["content"][0]["text"] for item in found["data"]]
        if not found["has_more"]:
            return texts
        page["after"] = found["last_id"]
