"""Loading the settings, and naming a wrong or misspelt one in a single sentence."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_settings import SettingsError

from turnstile.errors import StartError
from turnstile.settings.schema import LISTS_OF_TEXTS, PREFIX, Settings, keys


def load() -> Settings:
    """Raises `StartError`, naming the key, for anything that is not understood."""
    _refuse_misspelt_variables()
    path = os.environ.get(f"{PREFIX}CONFIG")
    try:
        return Settings(**(_read(Path(path).expanduser()) if path else {}))
    except SettingsError as error:
        raise StartError(f"A {PREFIX}* variable could not be read: {error}.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(str(part) for part in fault["loc"] if isinstance(part, str))
        if fault["type"] == "extra_forbidden":
            raise _unknown(key) from None
        if fault["type"] == "string_type" and key.rpartition(".")[2] in LISTS_OF_TEXTS:
            fault["msg"] = """each entry should be in quotes, as in ["END", "[0,1]"]"""
        raise StartError(
            f"The setting {key} is wrong: {fault['msg'].removeprefix('Value error, ')}."
        ) from None


class _Loader(yaml.SafeLoader):
    """Refuses a key that is set twice. PyYAML would silently use the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        for key, count in Counter(str(key.value) for key, _ in node.value).items():
            if count > 1:
                raise StartError(f"The settings file sets {key} twice.")
        return super().construct_mapping(node, deep)


def _read(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), _Loader)  # Given bytes, it understands a BOM and UTF-16.
    except OSError as error:
        raise StartError(f"The settings file {path} cannot be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise StartError(f"The settings file {path} is not YAML: {' '.join(str(error).split())}.") from None
    if not isinstance(values, Mapping | None):
        raise StartError(f"The settings file {path} should hold keys and values.")
    for key in values or ():
        if key not in Settings.model_fields:
            raise _unknown(str(key))
    return {key: value for key, value in (values or {}).items() if value is not None}


def _unknown(key: str) -> StartError:
    nearest = _nearest(key, [*keys(), *Settings.model_fields], 0.6)
    return StartError(f"There is no setting {key}" + (f"; did you mean {nearest}?" if nearest else "."))


def _refuse_misspelt_variables() -> None:
    # For a service named turnstile, Kubernetes sets TURNSTILE_PORT and the like in every pod. So an unknown
    # variable is an error only if its name is close to a setting's.
    known = {key.replace(".", "__") for key in (*keys(), *Settings.model_fields, "config")}
    for variable in os.environ:
        name = variable.removeprefix(PREFIX).lower()
        if variable.startswith(PREFIX) and name not in known and (nearest := _nearest(name, known, 0.8)):
            raise StartError(f"There is no setting {variable}; did you mean {PREFIX}{nearest.upper()}?")


def _nearest(name: str, known: Iterable[str], likeness: float) -> str | None:
    return next(iter(get_close_matches(name.lower(), list(known), 1, likeness)), None)
