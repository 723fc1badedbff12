"""The address at which a client reaches this server, through whatever proxies lie between."""

import re

from starlette._utils import get_route_path
from starlette.requests import Request

_DEFAULT_PORTS = {"http": "80", "https": "443"}


def public_url(request: Request) -> str:
    """The part before `/v1` of the URL that the client used.

    By default uvicorn trusts forwarding headers only from loopback, so it ignores those of an ingress. We
    trust them from anyone. That is safe because the result is only ever returned to the sender.
    """

    def first(header: str) -> str:
        """Each proxy may add a value. The first is from the one nearest the client."""
        return request.headers.get(header, "").partition(",")[0].strip()

    pairs = re.findall(r'(\w+)="?([^";]*)', first("forwarded"))
    forwarded = {name.lower(): value for name, value in pairs}
    scheme = (first("x-forwarded-proto") or forwarded.get("proto") or request.url.scheme).lower()
    host = first("x-forwarded-host") or forwarded.get("host") or request.url.netloc
    port = first("x-forwarded-port")
    if port and port != _DEFAULT_PORTS.get(scheme) and not re.search(r":\d+$", host):
        host = f"{host}:{port}"

    # A proxy either leaves its prefix in the path or strips it. A stripped prefix is known only from
    # `X-Forwarded-Prefix`, or from the operator's `--root-path`.
    passed_on = request.scope["path"].removesuffix(get_route_path(request.scope))
    prefix = first("x-forwarded-prefix").rstrip("/").removesuffix(passed_on) + passed_on
    return f"{scheme}://{host}{prefix or (request.scope.get('root_path') or '').rstrip('/')}"
