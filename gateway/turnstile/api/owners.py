"""Whose request it is."""

from starlette.datastructures import Headers

from turnstile.gateway import Gateway
from turnstile.sessions import owners


def owner_of(headers: Headers, gateway: Gateway) -> str:
    """A hash of the header that `owner_header` names, or else of the API key.

    If the server does not check API keys, anyone could send any key, so the owner is anonymous.
    """
    if (header := gateway.settings.owner_header) and (value := headers.get(header)):
        return owners.of_header(value)
    if gateway.keyed:
        return owners.of_key(headers.get("authorization", "").partition(" ")[2], gateway.settings)
    return owners.ANONYMOUS
