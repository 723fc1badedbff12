"""A running server, as a command sees it: every way in which a call can go wrong is a `Failure`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

import httpx

from turnstile.cli.errors import Failure, sentence
from turnstile.cli.terminal import printable

# A reply may wait in the queue for as long as the server is busy.
_TIMEOUT = httpx.Timeout(10, read=600)


class Remote:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http
        self.url = str(http.base_url.copy_with(userinfo=b"")).rstrip("/")

    def profile(self) -> dict[str, Any]:
        with self._reaching():
            response = self._http.get("/v1/turnstile/profile")
        if response.status_code == HTTPStatus.NOT_FOUND:
            raise Failure(f"The server at {self.url} does not run Turnstile; start it with turnstile serve.")
        return self._read(response)

    def model(self, name: str | None) -> str:
        """`name` if it is served, and without one the first that is."""
        served: list[str] = [model["id"] for model in self.get("/v1/models")["data"]]
        if name is not None and name not in served:
            raise Failure(f"The server has no model {name}, only {', '.join(served)}.")
        return name or served[0]

    def get(self, path: str) -> dict[str, Any]:
        with self._reaching():
            return self._read(self._http.get(path))

    def post(self, path: str, body: Mapping[str, Any]) -> dict[str, Any]:
        with self._reaching():
            return self._read(self._http.post(path, json=body))

    def events(self, path: str, body: Mapping[str, Any], request_id: str) -> Iterator[dict[str, Any]]:
        headers = {"X-Request-Id": request_id}
        with self._reaching(), self._http.stream("POST", path, json=body, headers=headers) as response:
            self._check(response)
            # httpx's own lines also break at U+2028 and its like, which JSON leaves unescaped.
            unread = b""
            for chunk in response.iter_bytes():
                *lines, unread = (unread + chunk).split(b"\n")
                yield from (json.loads(line[5:]) for line in lines if line.startswith(b"data: {"))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Failure(f"No server answers at {self.url}: {sentence(error)}") from None
        except httpx.HTTPError as error:
            raise Failure(f"The connection to {self.url} failed: {sentence(error)}") from None

    def _read(self, response: httpx.Response) -> dict[str, Any]:
        self._check(response)
        try:
            return dict(response.json())
        except (TypeError, ValueError):
            raise Failure(f"The server at {self.url} does not answer as vLLM does.") from None

    def _check(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        if response.status_code == HTTPStatus.UNAUTHORIZED:
            raise Failure("The server wants a valid API key; give one with --api-key or VLLM_API_KEY.")
        try:
            reason = json.loads(response.read())["error"]["message"]
        except (KeyError, TypeError, ValueError):
            reason = response.reason_phrase
        raise Failure(f"The server answered {response.status_code}: {printable(sentence(reason))}")


@contextmanager
def connect(url: str, api_key: str | None) -> Iterator[Remote]:
    """`url` may lack its scheme, and may end in the /v1 that OpenAI's clients want."""
    try:
        base = httpx.URL((url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1"))
    except httpx.InvalidURL:
        base = httpx.URL()
    if base.scheme not in ("http", "https") or not base.host or (base.port or 0) >= 2**16:
        raise Failure(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000.")
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise Failure("The API key holds a character that cannot go in a header.")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with httpx.Client(base_url=base, headers=headers, timeout=_TIMEOUT) as http:
        yield Remote(http)
