"""A PostgreSQL URL. The driver reads its options; this reads its hosts and hides its password."""

from collections import deque
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from turnstile.sessions.stores.base import unreadable

_DEFAULT_PORT = 5432


class Url:
    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        # `urlsplit` cannot read a list of hosts with an IPv6 address in it, so it gets one host at a time.
        authority = rest.split("/")[0].split("?")[0].split("#")[0]
        user, at, hosts = authority.rpartition("@")
        self._head = f"{scheme}://{user.replace('@', '%40')}{at}"
        self._hosts = deque(hosts.split(","))
        try:
            tail = urlsplit(rest.removeprefix(authority))
            options = parse_qs(tail.query, strict_parsing=True)
            parts = [urlsplit(f"//{host}") for host in self._hosts]
            addresses = [(unquote(part.hostname or ""), part.port or _DEFAULT_PORT) for part in parts]
        except ValueError:
            raise unreadable() from None
        if "@" in tail.path + tail.fragment + "".join(options):
            # An unescaped character in the password ended the host early.
            raise unreadable()
        self.location = f"{scheme}://{hosts}{tail.path}"
        self.addresses = [(host, port) for host, port in addresses if host and not host.startswith("/")]
        """The hosts that are reached by TCP."""
        options.setdefault("application_name", ["turnstile"])
        if "," in hosts + "".join(options.get("host", [])):
            options.setdefault("target_session_attrs", ["read-write"])
        self._tail = f"{tail.path}?{urlencode(options, doseq=True)}"

    def for_the_driver(self) -> str:
        return self._head + ",".join(self._hosts) + self._tail

    def try_next_host_first(self) -> None:
        """Rotate the hosts. The driver skips one that refuses, but waits for ever for one that is silent."""
        self._hosts.rotate(-1)
