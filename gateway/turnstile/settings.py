"""The operator's settings: `TURNSTILE_*` variables, over a YAML file named by `TURNSTILE_CONFIG`."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from turnstile.errors import StartError
from turnstile.escaping.scope import Escape
from turnstile.history.policy import CONFLICT, Policy, StopWords, Tokens
from turnstile.stops.loops import LoopRule
from turnstile.stops.patterns import Pattern, PatternError, compile_all
from turnstile.stops.spec import MAX_STOP_IDS, MAX_STOP_LENGTH, MAX_STOPS

logger = logging.getLogger(__name__)

_PREFIX = "TURNSTILE_"
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_JSON_LIST = TypeAdapter(list[Any])
_LISTS_OF_TEXTS = ("stop", "stop_regex", "end_of_turn", "encryption_keys")
_LIKE_A_LIST = re.compile(r"""\s*\[\s*(["']).+\1[\s,]*\]?\s*""", re.DOTALL)


def _seconds(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a time such as 30, 30s or 5m")
    if isinstance(value, str) and (found := re.fullmatch(r"([\d.]+) *([a-z]+)", value.strip().lower())):
        if found[2] not in _SECONDS_IN:
            raise ValueError(f"should be in one of the units {', '.join(_SECONDS_IN)}")
        return float(found[1]) * _SECONDS_IN[found[2]]
    return value


def _list_if_json(value: object) -> object:
    with suppress(ValueError):
        return _JSON_LIST.validate_json(value) if isinstance(value, str) else value
    return value


def _entries(value: object, about: ValidationInfo) -> object:
    """A list, or its only entry. Empty entries are dropped."""
    if isinstance(value, str) and _LIKE_A_LIST.fullmatch(value):
        if about.field_name == "encryption_keys":  # As one key, it would decrypt nothing.
            raise ValueError("should be one key or a list: in JSON in a variable, and unquoted in the file")
        logger.warning("The setting %s looks like a list, but is read as one entry.", about.field_name)
    entries = value if isinstance(value, list | tuple) else [value]
    return [entry for entry in entries if entry not in (None, "")]


def _rotations(value: object) -> dict[str, str]:
    """Each new key, and the first of the keys that came before it. No error may quote a key."""
    keys = json.loads(value) if isinstance(value, str) else value
    if not isinstance(keys, dict) or not all(isinstance(key, str) for key in (*keys, *keys.values())):
        raise ValueError('should map each new API key to the one that it replaces, as in {"NEW": "OLD"}')
    first = dict(keys)
    for _ in keys:
        first = {new: keys.get(old, old) for new, old in first.items()}
    if not keys.keys().isdisjoint(first.values()):
        raise ValueError("a key replaces itself")
    return first


def _default_store() -> str:
    folder = Path(os.environ.get("XDG_DATA_HOME") or Path("~/.local/share").expanduser())
    return f"sqlite:///{folder / 'turnstile' / 'store.db'}"


Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_seconds)]
Timeout = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_seconds)]
Texts = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(_entries),
]
Secrets = Annotated[list[Annotated[str, Field(min_length=32)]], BeforeValidator(_entries)]
Ids = Annotated[
    list[NonNegativeInt],
    Field(max_length=MAX_STOP_IDS),
    BeforeValidator(
        lambda value, about: _entries(_list_if_json(value), about)
    ),  # "[1, 2]" cannot be meant as one id.
    NoDecode,
]


class _Variables(EnvSettingsSource):
    """A variable holds a list of texts as JSON. One that holds anything else is the list's only entry."""

    def decode_complex_value(self, field_name: str, field: FieldInfo, value: Any) -> Any:
        if field_name not in _LISTS_OF_TEXTS:
            return super().decode_complex_value(field_name, field, value)
        return _list_if_json(value)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class HistorySettings(_Section):
    stop_words: StopWords = StopWords.TEMPLATE
    tokens: Tokens = Tokens.CANONICAL
    strict: bool = False

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if (self.stop_words, self.tokens) == (StopWords.DROP, Tokens.SAMPLED):
            raise ValueError(CONFLICT.rstrip("."))
        return self


class ProfileSettings(_Section):
    end_of_turn: Texts | None = None
    closer: str | None = None
    keeps_eos: bool | None = None
    trims_replies: bool | None = None
    drops_reasoning: bool | None = None
    prints_date: bool | None = None


class Settings(BaseSettings):
    """docs/settings.md says what each one does."""

    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, env_nested_delimiter="__", env_ignore_empty=True, extra="forbid", frozen=True
    )

    stop: Texts = Field(default_factory=list)
    stop_regex: Texts = Field(default_factory=list)
    stop_token_ids: Ids = Field(default_factory=list)

    history: HistorySettings = HistorySettings()
    profile: ProfileSettings = ProfileSettings()
    escape_control_tokens: Escape = Escape.TURNS

    store: str = Field(default_factory=_default_store)
    store_ttl: Timeout = 30 * 86400
    store_cache_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(512 * 2**20)
    lock_time: Timeout = 15
    commit_time: Seconds = 30
    max_conversation_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(64 * 2**20)
    max_conversation_items: PositiveInt = 16384
    owner_header: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    rotated_keys: Annotated[dict[str, str], BeforeValidator(_rotations), NoDecode, Field(repr=False)] = {}
    encryption_keys: Secrets = Field(default_factory=list, repr=False)

    token_cache_size: ByteSize = ByteSize(256 * 2**20)

    max_time: Timeout | None = None
    on_disconnect: Literal["discard", "keep"] = "discard"
    stall_time: Timeout = 60
    drain_time: Seconds = 30
    stuck_time: Timeout = 120

    loop_guard: Literal["cut", "count", "off"] = "cut"
    loop_in_reasoning: Literal["cut", "close"] = "cut"
    loop_span: Annotated[int, Field(ge=32, le=65536)] = LoopRule().span
    loop_copies: Annotated[int, Field(ge=3, le=64)] = LoopRule().copies
    loop_max_period: Annotated[int, Field(ge=1, le=8192)] = LoopRule().max_period

    max_body_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(32 * 2**20)
    max_body_time: Timeout = 60
    max_json_depth: Annotated[int, Field(ge=8, le=256)] = 64
    max_json_containers: PositiveInt = 500_000
    max_json_values: PositiveInt = 5_000_000
    max_messages: PositiveInt = 32768
    max_tools: PositiveInt = 8192
    max_choices: PositiveInt = 8192

    speedups: bool = True
    cpu_fallback: bool = True
    allow_untested_vllm: bool = False

    @cached_property
    def policy(self) -> Policy:
        return Policy(self.history.stop_words, self.history.tokens, strict=self.history.strict)

    @cached_property
    def patterns(self) -> tuple[Pattern, ...]:
        return compile_all(self.stop_regex)

    @cached_property
    def loop_rule(self) -> LoopRule:
        """A setting that the operator has given holds for every exact cycle, whatever its text."""
        rule, given = LoopRule(self.loop_span, self.loop_copies, self.loop_max_period), self.model_fields_set
        if "loop_span" in given:
            rule = replace(rule, data_span=rule.span)
        # A cycle also says nothing new, so it must be out of sight unless these two let it be cut.
        if "loop_copies" in given:
            rule = replace(rule, look_back=rule.stale_span // (rule.copies - 1))
        if "loop_max_period" in given:
            rule = replace(rule, look_back=min(rule.look_back, rule.max_period))
        return rule

    @field_validator("loop_guard", mode="before")
    @classmethod
    def _switch(cls, value: object) -> object:
        # YAML reads a bare `off` as false.
        word = str(value).lower()
        return {"false": "off", "true": "cut", "on": "cut"}.get(word, word)

    @field_validator("stop_regex")
    @classmethod
    def _compile(cls, sources: list[str]) -> list[str]:
        try:
            compile_all(sources)
        except PatternError as error:
            raise ValueError(f"a pattern {error}") from None
        return sources

    @field_validator("store")
    @classmethod
    def _known_store(cls, url: str) -> str:
        if url.lower() == "none":
            return "none"
        if not re.match(r"sqlite:///.|(valkey|redis)s?://|postgresql://|postgres://.*/.", url):
            raise ValueError(
                "should be sqlite:///PATH, postgresql://HOST/NAME, valkey://HOST, redis://HOST or none"
            )
        return url

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return _Variables(settings_cls), init_settings  # The file arrives as arguments. A variable beats it.


def load() -> Settings:
    """Raises `StartError`, naming the key, for anything that is not understood."""
    _refuse_misspelt_variables()
    path = os.environ.get(f"{_PREFIX}CONFIG")
    try:
        return Settings(**(_read(Path(path).expanduser()) if path else {}))
    except SettingsError as error:
        raise StartError(f"A {_PREFIX}* variable could not be read: {error}.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(str(part) for part in fault["loc"] if isinstance(part, str))
        if fault["type"] == "extra_forbidden":
            raise _unknown(key) from None
        if fault["type"] == "string_type" and key.rpartition(".")[2] in _LISTS_OF_TEXTS:
            fault["msg"] = """each entry should be in quotes, as in ["END", "[0,1]"]"""
        raise StartError(
            f"The setting {key} is wrong: {fault['msg'].removeprefix('Value error, ')}."
        ) from None


def keys() -> list[str]:
    """Every setting's name, with a dot after its section."""
    found = []
    for name, setting in Settings.model_fields.items():
        section = type(setting.default).model_fields if isinstance(setting.default, _Section) else None
        found += [f"{name}.{key}" for key in section] if section else [name]
    return found


class _Loader(yaml.SafeLoader):
    """PyYAML would let the last of two equal keys win in silence."""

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
    # Kubernetes injects TURNSTILE_PORT and the like for a service of that name, so only near misses count.
    known = {key.replace(".", "__") for key in (*keys(), *Settings.model_fields, "config")}
    for variable in os.environ:
        name = variable.removeprefix(_PREFIX).lower()
        if variable.startswith(_PREFIX) and name not in known and (nearest := _nearest(name, known, 0.8)):
            raise StartError(f"There is no setting {variable}; did you mean {_PREFIX}{nearest.upper()}?")


def _nearest(name: str, known: Iterable[str], likeness: float) -> str | None:
    return next(iter(get_close_matches(name.lower(), list(known), 1, likeness)), None)
