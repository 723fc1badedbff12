"""A running server, as a command sees it: every way in which a call can go wrong is a `Failure`."""

import json
import re
import ssl
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import httpx

from turnstile.cli.errors import Failure, Refused, sentence
from turnstile.cli.terminal import printable

# A reply may wait in the queue for as long as the server is busy.
_TIMEOUT = httpx.Timeout(10, read=600)
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([ -~]*)", re.ASCII)

_Http = TypeVar("_Http", httpx.Client, httpx.AsyncClient)


@dataclass(frozen=True, slots=True, repr=False)
class Address:
    """Where a server is, what to send it, and how to read its answers. It makes no call itself."""

    base: httpx.URL
    headers: httpx.Headers

    @classmethod
    def parse(cls, url: str, api_key: str | None, headers: Iterable[str] = ()) -> "Address":
        """`url` may lack its scheme, and may end in the /v1 that OpenAI's clients want."""
        base = _base(url.strip())
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise Failure("The API key holds a character that cannot go in a header.")
        sent = httpx.Headers({"Authorization": f"Bearer {key}"} if key else {})
        for header in headers:
            if not (parts := _HEADER.fullmatch(header.strip())):  # Not echoed, since it may be a secret.
                raise Failure("A --header has to be 'Name: value', in printable ASCII.")
            sent[parts[1]] = parts[2].strip()
        return cls(base, sent)

    @property
    def url(self) -> str:
        return str(self.base.copy_with(userinfo=b"")).rstrip("/")

    def tls(
        self, *, verify: bool = True, cert: Path | None = None, key: Path | None = None
    ) -> ssl.SSLContext:
        is_secure = self.base.scheme == "https"
        if cert and not is_secure:
            raise Failure("--cert needs a URL that begins with https://.")
        try:
            context = httpx.create_ssl_context(verify=verify and is_secure)
        except OSError as error:
            raise Failure(f"SSL_CERT_FILE names no file of certificates: {sentence(error)}") from None
        if cert:
            try:
                context.load_cert_chain(cert, key)
            except OSError as error:
                files = "--cert and --key are" if key else "Without --key, --cert is"
                raise Failure(f"{files} not a certificate and its key, in PEM: {sentence(error)}") from None
        return context

    def client(self, kind: type[_Http], tls: ssl.SSLContext, **options: Any) -> _Http:
        try:
            return kind(base_url=self.base, headers=self.headers, verify=tls, **options)
        except (ImportError, ValueError, httpx.InvalidURL):  # Their messages may hold the proxy's password.
            raise Failure(
                "HTTP_PROXY, HTTPS_PROXY or ALL_PROXY names no HTTP proxy; correct it, or set NO_PROXY=*."
            ) from None

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Turns httpx's errors into a `Failure` that names the server."""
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
            raise self.not_vllm() from None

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
        raise Refused(f"The server answered {status}: {self.quote(reason)}", status, str(reason))

    def not_vllm(self) -> Failure:
        return Failure(f"The server at {self.url} does not answer as vLLM does.")

    def quote(self, message: object) -> str:
        """A server's message, made safe to print. Some gateways echo our headers, so those are masked."""
        text = printable(sentence(message))
        for value in self.headers.values():
            if secret := value.removeprefix("Bearer "):
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", text)
        return text


def _base(url: str) -> httpx.URL:
    try:
        base = httpx.URL((url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1"))
        is_server = base.scheme in ("http", "https") and base.host and 0 <= (base.port or 0) < 2**16
        if is_server and not (base.query or base.fragment):
            return base
    except (httpx.InvalidURL, UnicodeError):
        pass
    # Hide what comes before an @, which may be a password, and the query, which may hold a key.
    shown = re.sub(r"\?.*", "?...", re.sub(r"(?s)^(\w+://)?.*@", r"\1...@", url), flags=re.DOTALL)
    raise Failure(f"{shown!r} is not a server's URL, such as http://127.0.0.1:8000.")


class Events:
    """Parses a stream of server-sent events.

    httpx's `iter_lines` will not do: it also splits lines at U+2028, which JSON leaves unescaped.
    """

    def __init__(self) -> None:
        self._unread = b""

    def feed(self, chunk: bytes) -> list[dict[str, Any]]:
        *lines, self._unread = (self._unread + chunk).split(b"\n")
        return [json.loads(line[5:]) for line in lines if line.startswith((b"data: {", b"data:{"))]


def choose_model(models: Sequence[Mapping[str, Any]], name: str | None) -> str:
    """`name`, which has to be a served model. Without a name, the first served model."""
    served: list[str] = [model["id"] for model in models]
    if name is not None and name not in served:
        raise Failure(f"The server has no model {name}, only {', '.join(served)}.")
    return name or served[0]


class Remote:
    """Makes blocking calls to a server."""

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
    with address.client(httpx.Client, address.tls(), timeout=_TIMEOUT) as http:
        yield Remote(http, address)
