"""Comparing the streams of two servers."""

import re

from tests.support.apis import post
from tests.support.script import say

AWKWARD = (
    'a "quoted"} \\',
    "\n\t\x1f\x7f\u2028",
    "é🦜",
    "<|user|>",
    '"delta":{"content":',
    "100%s %(delta)s",
)

_MADE_UP = re.compile(
    r'[0-9a-f]{16,}|"(created|created_at|completed_at)":[\d.]+|"system_fingerprint":"[^"]*"'
)


def _blank(found):
    return f"{found[0].partition(':')[0]}:0" if ":" in found[0] else ""


def written_alike(servers, api, pieces, view=str, **fields):
    """Chunks merge if a server falls behind, so streams that differ are asked for again."""
    for _ in range(5):
        streams = (post(server, api, say(*pieces, step_ms=20), stream=True, **fields) for server in servers)
        one, other = (view(_MADE_UP.sub(_blank, stream.raise_for_status().text)) for stream in streams)
        if one == other:
            break
    assert one == other
    return bool(one)
