"""Validating an object only against those members of a union that its `type` or `role` allows.

An item of the Responses API may be one of eighty classes. pydantic tries them all and records why each one
failed. For a long history, that takes longer than all the rest of the request.
"""

from typing import Any

from pydantic_core import core_schema

Schema = Any

# These tags are in brackets because vLLM then leaves them out of the path that an error shows.
_ABSENT, _NULL, _ANY = "(absent)", "(null)", "(any)"


def members_of(schema: Schema) -> list[Schema]:
    """The members of a plain union, with nested unions flattened. Any other schema is its own only member."""
    if isinstance(schema, dict) and schema.keys() == {"type", "choices"} and schema["type"] == "union":
        return [member for choice in schema["choices"] for member in members_of(choice)]
    return [schema]


def chosen_by(key: str, members: list[Schema]) -> Schema:
    """A union of `members` that dispatches on `key`. It accepts the same values, with the same results."""
    typed = [(member, values_of(key, member)) for member in members]
    allowed = {
        name: [member for member, names in typed if name in names or not names]
        for _, known in typed
        for name in known
    }

    def choose(value: object) -> str:
        name = value.get(key, _ABSENT) if isinstance(value, dict) else getattr(value, key, _ANY)
        if name is None:
            name = _NULL
        return name if isinstance(name, str) and name in allowed else _ANY

    allowed[_ANY] = members
    return core_schema.tagged_union_schema(
        {name: core_schema.union_schema(some) for name, some in allowed.items()}, choose
    )


def values_of(key: str, member: Schema) -> list[str]:
    """The values of the field `key` that `member` accepts. Empty if its schema does not list them."""
    match member:
        case {"fields": fields} | {"type": "model", "schema": {"fields": fields}} if key in fields:
            field = fields[key]
            absent = [] if field.get("required", True) else [_ABSENT]
            match field["schema"]:
                case {"type": "literal", "expected": names}:
                    return [*names, *absent]
                case {"type": "nullable", "schema": {"type": "literal", "expected": names}}:
                    return [*names, _NULL, *absent]
    return []
