"""How values and folder names are encoded. A change to either needs a new `stores.base.FORMAT`."""

import hashlib
import json
from typing import Any
from uuid import uuid4


def folder_of(kind: str, *identity: str) -> str:
    """A folder name of fixed length that gives away neither the owner nor a caller's text."""
    return f"{kind}:{hashlib.sha256(encode(identity)).hexdigest()[:32]}"


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid4().hex}"


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "surrogatepass")


def decode(stored: bytes) -> Any:
    """Replaces invalid UTF-8.

    The first release could store half of a surrogate pair, which is not valid in a reply or a prompt.
    """
    return json.loads(stored.decode(errors="replace"))
