"""The types of settings, and the ways in which an operator may write a value of each."""

import json
import logging
import re
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, TypeAdapter, ValidationInfo
from pydantic_settings import NoDecode

from turnstile.stops.spec import MAX_STOP_IDS, MAX_STOP_LENGTH, MAX_STOPS

logger = logging.getLogger(__name__)

_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_JSON_LIST = TypeAdapter(list[Any])
_HOW_TO_LIST = "write a list as JSON in a variable, or with no quotes around it in the file"
_LIKE_A_LIST = re.compile(r"""\s*\[\s*(["']).+\1[\s,]*\]?\s*""", re.DOTALL)


def _seconds(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a time such as 30, 30s or 5m")
    if isinstance(value, str) and (found := re.fullmatch(r"([\d.]+) *([a-z]+)", value.strip().lower())):
        if found[2] not in _SECONDS_IN:
            raise ValueError(f"should be in one of the units {', '.join(_SECONDS_IN)}")
        return float(found[1]) * _SECONDS_IN[found[2]]
    return value


def list_if_json(value: object) -> object:
    """The list that a string holds as JSON. Any other value is returned as it is."""
    with suppress(ValueError):
        return _JSON_LIST.validate_json(value) if isinstance(value, str) else value
    return value


@cache
def _warn_of_one_entry(name: str, value: str) -> None:
    """A process loads its settings several times. The cache makes it warn only once of each `value`."""
    logger.warning("The setting %s looks like a list, but is read as one entry; %s.", name, _HOW_TO_LIST)


def _entries(value: object, about: ValidationInfo) -> object:
    """Accept a list, or a single value as a list of one. Empty entries are dropped."""
    if isinstance(value, str) and _LIKE_A_LIST.fullmatch(value):
        if about.field_name == "encryption_keys":  # Read as a single key, it would decrypt nothing.
            raise ValueError(f"should be one key or a list of keys; {_HOW_TO_LIST}")
        _warn_of_one_entry(about.field_name, value)
    entries = value if isinstance(value, list | tuple) else [value]
    return [entry for entry in entries if entry not in (None, "")]


def _ids(value: object, about: ValidationInfo) -> object:
    """Unlike a text, an id cannot be "[1, 2]". So that string is a list here, even in the file."""
    return _entries(list_if_json(value), about)


def _rotations(value: object) -> dict[str, str]:
    """Map each new API key to the oldest key in its series of replacements.

    The keys are secret, so no error message may quote one.
    """
    keys = json.loads(value) if isinstance(value, str) else value
    if not isinstance(keys, dict) or not all(isinstance(key, str) for key in (*keys, *keys.values())):
        raise ValueError('should map each new API key to the one that it replaces, as in {"NEW": "OLD"}')
    first = dict(keys)
    for _ in keys:
        first = {new: keys.get(old, old) for new, old in first.items()}
    if not keys.keys().isdisjoint(first.values()):
        raise ValueError("a key replaces itself")
    return first


Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_seconds)]
Timeout = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_seconds)]
Texts = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(_entries),
]
Secrets = Annotated[list[Annotated[str, Field(min_length=32)]], BeforeValidator(_entries)]
Ids = Annotated[list[NonNegativeInt], Field(max_length=MAX_STOP_IDS), BeforeValidator(_ids), NoDecode]
Rotations = Annotated[dict[str, str], BeforeValidator(_rotations), NoDecode]
