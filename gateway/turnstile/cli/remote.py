"""A running server, as a command sees it: every way in which a call can go wrong is a `Failure`."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import httpx

from turnstile.cli.errors import Failure, Refused, sentence
from turnstile.cli.terminal import printable

# A reply may wait in the queue for as long as the server is busy.
_TIMEOUT = httpx.Timeout(10, read=600)
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([ -~]*)", re.ASCII)


@dataclass(frozen=True, slots=True, repr=False)
class Address:
    """Where a server is, what to send it, and how to read its answers. It makes no call itself."""

    base: httpx.URL
    headers: httpx.Headers

    @classmethod
    def parse(cls, url: str, api_key: str | None, headers: Iterable[str] = ()) -> "Address":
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
        sent = httpx.Headers({"Authorization": f"Bearer {key}"} if key else {})
        for header in headers:
            if not (parts := _HEADER.fullmatch(header.strip())):  # It is not quoted, as it may be a secret.
                raise Failure("A --header has to be 'Name: value', in printable ASCII.")
            sent[parts[1]] = parts[2].strip()
        return cls(base, sent)

    @property
    def url(self) -> str:
        return str(self.base.copy_with(userinfo=b"")).rstrip("/")

    @contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Failure(f"No server answers at {self.url}: {self.quote(error)}") from None
        except httpx.HTTPError as error:
            raise Failure(f"The connection to {self.url} failed: {self.quote(error)}") from None

    def read(self, response: httpx.Response) -> dict[str, Any]:
        self.check(response)
        try:
            return dict(response.json())
        except (TypeError, ValueError):
            raise self.stranger() from None

    def check(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        status = response.status_code
        if status == HTTPStatus.UNAUTHORIZED:
            raise Refused(
                "The server wants a valid API key; give one with --api-key or VLLM_API_KEY.", status
            )
        try:
            reason = json.loads(response.read())["error"]["message"]
        except (KeyError, TypeError, ValueError):
            reason = response.reason_phrase
        raise Refused(f"The server answered {status}: {self.quote(reason)}", status)

    def stranger(self) -> Failure:
        return Failure(f"The server at {self.url} does not answer as vLLM does.")

    def quote(self, message: object) -> str:
        """A server's words, without the key or any other header of ours, which some gateways repeat."""
        text = printable(sentence(message))
        for value in self.headers.values():
            if secret := value.removeprefix("Bearer "):
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", text)
        return text


class Events:
    """Finds the events in a stream. httpx's own lines also break at U+2028, which JSON leaves unescaped."""

    def __init__(self) -> None:
        self._unread = b""

    def feed(self, chunk: bytes) -> list[dict[str, Any]]:
        *lines, self._unread = (self._unread + chunk).split(b"\n")
        return [json.loads(line[5:]) for line in lines if line.startswith((b"data: {", b"data:{"))]


def choose_model(models: Sequence[Mapping[str, Any]], name: str | None) -> str:
    """`name` if it is served, and without one the first that is."""
    served: list[str] = [model["id"] for model in models]
    if name is not None and name not in served:
        raise Failure(f"The server has no model {name}, only {', '.join(served)}.")
    return name or served[0]


class Remote:
    def __init__(self, http: httpx.Client, address: Address | None = None) -> None:
        self._http = http
        self._address = address or Address(http.base_url, httpx.Headers())
        self.url = self._address.url

    def profile(self) -> dict[str, Any]:
        with self._address.reaching():
            response = self._http.get("/v1/turnstile/profile")
        if response.status_code == HTTPStatus.NOT_FOUND:
            raise Failure(f"The server at {self.url} does not run Turnstile; start it with turnstile serve.")
        return self._address.read(response)

    def model(self, name: str | None) -> str:
        return choose_model(self.get("/v1/models")["data"], name)

    def get(self, path: str) -> dict[str, Any]:
        with self._address.reaching():
            return self._address.read(self._http.get(path))

    def post(self, path: str, body: Mapping[str, Any]) -> dict[str, Any]:
        with self._address.reaching():
            return self._address.read(self._http.post(path, json=body))

    def events(self, path: str, body: Mapping[str, Any], request_id: str) -> Iterator[dict[str, Any]]:
        headers, events = {"X-Request-Id": request_id}, Events()
        with (
            self._address.reaching(),
            self._http.stream("POST", path, json=body, headers=headers) as response,
        ):
            self._address.check(response)
            for chunk in response.iter_bytes():
                yield from events.feed(chunk)


@contextmanager
def connect(url: str, api_key: str | None) -> Iterator[Remote]:
    address = Address.parse(url, api_key)
    with httpx.Client(base_url=address.base, headers=address.headers, timeout=_TIMEOUT) as http:
        yield Remote(http, address)
