"""The address at which a client reaches this server, through whatever proxies lie between."""

import re

from starlette._utils import get_route_path
from starlette.requests import Request

_DEFAULT_PORTS = {"http": "80", "https": "443"}


def public_url(request: Request) -> str:
    """What stands before `/v1` in the URL that the client used.

    uvicorn believes a proxy's headers only on loopback, which an ingress never is. We believe anyone's,
    because the result goes back to the sender and nowhere else.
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

    # A proxy either passes its prefix on in the path, or strips it. Then it may name it, or the operator has.
    passed_on = request.scope["path"].removesuffix(get_route_path(request.scope))
    prefix = first("x-forwarded-prefix").rstrip("/").removesuffix(passed_on) + passed_on
    return f"{scheme}://{host}{prefix or (request.scope.get('root_path') or '').rstrip('/')}"
