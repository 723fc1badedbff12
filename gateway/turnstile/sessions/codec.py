"""How values and folder names are written. Changing either is a new `FORMAT`."""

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
    """The first release could store half a surrogate pair, which neither a reply nor a prompt can hold."""
    return json.loads(stored.decode(errors="replace"))
