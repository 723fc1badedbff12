"""Which settings there are, with their types and defaults."""

import os
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ByteSize, ConfigDict, Field, PositiveInt, field_validator, model_validator
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from turnstile.escaping.scope import Escape
from turnstile.history.policy import CONFLICT, Policy, StopWords, Tokens
from turnstile.settings.values import Ids, Rotations, Seconds, Secrets, Texts, Timeout, list_if_json
from turnstile.stops.loops import LoopRule
from turnstile.stops.patterns import Pattern, PatternError, compile_all

PREFIX = "TURNSTILE_"
LISTS_OF_TEXTS = ("stop", "stop_regex", "end_of_turn", "encryption_keys")
_OPENS_A_LIST = re.compile(r'\s*\[\s*("|\]|\d+\s*[,\]])')
"""Matches the start of a list of strings, of an empty list, or of a list of token ids.

Token ids match so that they are refused as stop strings. Other JSON, such as `[-1]`, is a single stop.
"""


def _default_store() -> str:
    folder = Path(os.environ.get("XDG_DATA_HOME") or Path("~/.local/share").expanduser())
    return f"sqlite:///{folder / 'turnstile' / 'store.db'}"


class _Variables(EnvSettingsSource):
    """Reads the variables. For a list of texts, a value that is not such a list in JSON is the only entry."""

    def decode_complex_value(self, field_name: str, field: FieldInfo, value: Any) -> Any:
        if field_name not in LISTS_OF_TEXTS:
            return super().decode_complex_value(field_name, field, value)
        may_be_a_list = field_name == "encryption_keys" or _OPENS_A_LIST.match(value)
        return list_if_json(value) if may_be_a_list else value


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
        env_prefix=PREFIX, env_nested_delimiter="__", env_ignore_empty=True, extra="forbid", frozen=True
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
    rotated_keys: Annotated[Rotations, Field(repr=False)] = {}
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
        """The loop guard's rule.

        By default, a cycle of data or code may run for longer than one of prose. But a setting that the
        operator has given applies to every exact cycle, whatever its text.
        """
        rule, given = LoopRule(self.loop_span, self.loop_copies, self.loop_max_period), self.model_fields_set
        if "loop_span" in given:
            rule = replace(rule, data_span=rule.span)
        # The guard also cuts text that says nothing new, and a cycle is such text. So shorten how far back
        # that test looks, until it cannot cut a cycle that these two settings allow.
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
        # `load` passes the file's values as arguments. The first source wins, so a variable beats the file.
        return _Variables(settings_cls), init_settings


def keys() -> list[str]:
    """Every setting's name. One in a section is named as in `history.tokens`."""
    found = []
    for name, setting in Settings.model_fields.items():
        section = type(setting.default).model_fields if isinstance(setting.default, _Section) else None
        found += [f"{name}.{key}" for key in section] if section else [name]
    return found
