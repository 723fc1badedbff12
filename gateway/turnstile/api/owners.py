"""Whose request it is."""

import hashlib

from starlette.datastructures import Headers

from turnstile.gateway import Gateway


def owner_of(headers: Headers, gateway: Gateway) -> str:
    """A hash of the trusted header, or else of the API key. A key that nobody checks names nobody."""
    name = ""
    if (header := gateway.settings.owner_header) and (value := headers.get(header)):
        name = f"header {value}"
    elif gateway.keyed:
        name = f"key {headers.get('authorization', '').partition(' ')[2]}"
    return hashlib.sha256(name.encode()).hexdigest()
