"""Whose request it is."""

from starlette.datastructures import Headers

from turnstile.gateway import Gateway
from turnstile.sessions import owners


def owner_of(headers: Headers, gateway: Gateway) -> str:
    """A hash of the trusted header, or else of the API key. A key that nobody checks names nobody."""
    if (header := gateway.settings.owner_header) and (value := headers.get(header)):
        return owners.of_header(value)
    if gateway.keyed:
        return owners.of_key(headers.get("authorization", "").partition(" ")[2], gateway.settings)
    return owners.ANONYMOUS
