"""Checking that the installed vLLM has every name that a plugin uses, and accepts every call that it makes.

The check needs no model and no instance of any class, so a start fails before the weights are loaded.
"""

import dis
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pkgutil import resolve_name
from types import FunctionType
from typing import Any

from turnstile.errors import StartError
from turnstile_vllm.releases import ABSENT

_SHOWN = 5


def require(faults: Iterable[str]) -> None:
    """Raise `StartError` if there are any `faults`."""
    if found := list(faults):
        more = f"; and {len(found) - _SHOWN} more" if len(found) > _SHOWN else ""
        raise StartError(f"This vLLM lacks what Turnstile needs: {'; '.join(found[:_SHOWN])}{more}.")


def faults(uses: str) -> Iterator[str]:
    """Describe each use that this vLLM does not allow. `turnstile_vllm.names` gives the format of `uses`."""
    for line in uses.strip().splitlines():
        path, *used = line.split()
        try:
            owner = resolve_name(path)
        except (ImportError, AttributeError):
            yield f"there is no {path}"
            continue
        for use in used:
            name, _, arguments = use.removesuffix(")").partition("(")
            full_name = f"{path}{'.' if ':' in path else ':'}{name}"
            if full_name in ABSENT:
                continue
            if not _has(owner, name):
                yield f"there is no {full_name}"
            elif "(" in use and (error := _call_error(owner, name, list(filter(None, arguments.split(","))))):
                yield f"{full_name} cannot be called with ({arguments}): {error}"


def _has(owner: Any, name: str) -> bool:
    if isinstance(owner, FunctionType):
        return name in inspect.unwrap(owner).__code__.co_names
    if isinstance(owner, type):
        return hasattr(owner, name) or any(name in _instance_attributes(base) for base in owner.__mro__)
    is_package = hasattr(owner, "__path__")
    return hasattr(owner, name) or (is_package and find_spec(f"{owner.__name__}.{name}") is not None)


@cache
def _instance_attributes(cls: type) -> set[str]:
    """The attributes that the class declares, and those that its methods assign."""
    methods = [inspect.unwrap(one) for one in vars(cls).values() if isinstance(one, FunctionType)]
    steps = (step for method in methods for step in dis.get_instructions(method))
    return {*inspect.get_annotations(cls), *(step.argval for step in steps if step.opname == "STORE_ATTR")}


def _call_error(owner: Any, name: str, arguments: list[str]) -> str | None:
    """Why a call with these arguments would raise `TypeError`. None if it would not, or if we cannot tell."""
    try:
        signature = inspect.signature(getattr(owner, name, None))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # It is an instance attribute or a built-in, so it has no signature here.
        return None
    needs_self = isinstance(owner, type) and isinstance(inspect.getattr_static(owner, name), FunctionType)
    positional = [None] * (arguments.count("_") + needs_self)
    keywords = dict.fromkeys(argument for argument in arguments if argument not in ("_", "*"))
    try:
        (signature.bind_partial if "*" in arguments else signature.bind)(*positional, **keywords)
    except TypeError as error:
        return str(error)
    return None


def can_replace(handler: Callable[..., Any], target: Callable[..., Any]) -> bool:
    """Whether a hook's handler accepts every argument of its target, each under the right name."""
    ours = inspect.signature(handler)
    own = [name for name in ours.parameters if name in ("self", "turn")] + ["the original"]
    theirs = inspect.signature(target).parameters
    positional = [name for name, one in theirs.items() if one.kind <= one.POSITIONAL_OR_KEYWORD]
    keywords = [name for name, one in theirs.items() if one.kind is one.KEYWORD_ONLY]
    # A handler gets the target's `self` only if it is installed on the class, so try with and without. vLLM
    # may pass any number of the last arguments by keyword, so try each number.
    for start in range(1 + (positional[:1] == ["self"])):
        for end in range(start, len(positional) + 1):
            with suppress(TypeError):
                named = {name: name for name in (*positional[end:], *keywords)}
                bound = ours.bind(*own, *positional[start:end], **named).arguments
                if all(bound[name] == name for name in bound.keys() & theirs.keys() if name in positional):
                    return True
    return False
