"""The request fields that Turnstile reads, in every spelling. docs/api.md describes them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    model_validator,
)

from turnstile.errors import Refusal
from turnstile.history.policy import StopWords, Tokens
from turnstile.stops.spec import MAX_STOP_IDS, MAX_STOP_LENGTH, MAX_STOPS

ModelT = TypeVar("ModelT", bound=BaseModel)

_MAX_ENTRIES = 1024
"""The longest list that is accepted, counting its repeated and empty entries."""

LIST_SPELLINGS = {
    "stop": ("stop", "stop_sequences", "stop_strings", "stop_words", "stop_str", "stop_token"),
    "stop_regex": ("stop_regex",),
    "stop_token_ids": ("stop_token_ids", "eos_token_id"),
}
_LIST_LIMITS = {"stop": MAX_STOPS, "stop_regex": MAX_STOPS, "stop_token_ids": MAX_STOP_IDS}


def _listed(value: object) -> object:
    entries = value if isinstance(value, list) else [value]
    if len(entries) > _MAX_ENTRIES:
        raise ValueError("it has too many entries")
    return [entry for entry in entries if entry is not None and entry != ""]


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _id_of(value: object) -> object:
    return value.get("id", value) if isinstance(value, dict) else value


_Text = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_Id = Annotated[int, BeforeValidator(_no_boolean)]
_Texts = Annotated[list[_Text], BeforeValidator(_listed, json_schema_input_type=_Text | list[_Text] | None)]
_Ids = Annotated[
    list[_Id], BeforeValidator(_listed, json_schema_input_type=StrictInt | list[StrictInt] | None)
]
_Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_no_boolean)]
_Seconds = Annotated[float, Field(gt=0, le=1e9, allow_inf_nan=False), BeforeValidator(_no_boolean)]
_Name = Annotated[str, Field(min_length=1, max_length=256)]


class History(BaseModel):
    model_config = ConfigDict(extra="forbid")

    stop_words: StopWords | None = Field(
        default=None,
        description="What follows an earlier reply in the prompt. `template`: only what the chat template "
        "writes after a reply. `keep`: the stop that ended it too. `drop`: no end of turn at all.",
    )
    tokens: Tokens | None = Field(
        default=None,
        description="How earlier replies become tokens. `canonical`: their text is tokenized again. "
        "`sampled`: the ids that the model generated are reused.",
    )
    strict: bool | None = Field(
        default=None, description="Refuse the request if its prompt cannot be built under this policy."
    )

    @model_validator(mode="before")
    @classmethod
    def _is_an_object(cls, value: object) -> object:
        """pydantic's own message would name this class, which means nothing to a caller."""
        if not isinstance(value, Mapping | History):
            raise ValueError(f"it should be an object, with any of the keys {', '.join(cls.model_fields)}")
        return value


class Fields(BaseModel):
    stop: _Texts = Field(default_factory=list, description="End the reply at any of these strings.")
    stop_sequences: _Texts = Field(default_factory=list, description="Another spelling of `stop`.")
    stop_strings: _Texts = Field(default_factory=list, description="Another spelling of `stop`.")
    stop_words: _Texts = Field(default_factory=list, description="Another spelling of `stop`.")
    stop_str: _Texts = Field(default_factory=list, description="Another spelling of `stop`.")
    stop_token: _Texts = Field(default_factory=list, description="Another spelling of `stop`.")
    stop_regex: _Texts = Field(
        default_factory=list,
        description="End the reply at a match of any of these regular expressions. "
        "The length of a match must be bounded, so `*` and `+` are not allowed.",
    )
    stop_token_ids: _Ids = Field(default_factory=list, description="End the reply at any of these token ids.")
    eos_token_id: _Ids = Field(default_factory=list, description="Another spelling of `stop_token_ids`.")
    include_stop_str_in_output: bool | None = Field(
        None, description="Include the stop that ended the reply in its text."
    )
    no_stop_trim: bool | None = Field(None, description="Another spelling of `include_stop_str_in_output`.")
    stop_in_reasoning: bool | None = Field(
        None, description="Let stops match inside the model's reasoning too."
    )
    max_new_tokens: _Count | None = Field(None, description="Another spelling of `max_tokens`.")
    max_time: _Seconds | None = Field(
        None, description="Cut the reply after this many seconds, and return the text so far."
    )
    loop_guard: bool | None = Field(
        None,
        description="Whether to cut a reply that keeps repeating itself. The server sets the default.",
    )
    loop_in_reasoning: Literal["cut", "close"] | None = Field(
        None,
        description="What to do when reasoning loops: `close` ends the reasoning and lets the model answer, "
        "and `cut` ends the reply.",
    )
    no_repeat_ngram_size: _Count | None = Field(
        None, description="Never repeat a sequence of this many tokens."
    )
    history: History | None = Field(None, description="How earlier replies are written into the prompt.")
    conversation: Annotated[_Name | None, BeforeValidator(_id_of)] = Field(
        None, description="The id of a stored conversation to continue. Send only the new messages."
    )
    on_disconnect: Literal["discard", "keep"] | None = Field(
        None,
        description="If the client hangs up, `keep` stores the turn with the reply so far, "
        "and `discard` stores nothing.",
    )
    truncation: Literal["auto", "disabled"] | None = Field(
        None,
        description="If the prompt does not fit the context, `auto` drops the oldest turns and tool steps, "
        "and `disabled` refuses the request.",
    )

    def merged(self, name: str) -> list[Any]:
        """The distinct entries of a list under all its spellings, in order."""
        entries: dict[Any, None] = {}
        for spelling in LIST_SPELLINGS[name]:
            entries |= dict.fromkeys(getattr(self, spelling))
            if len(entries) > _LIST_LIMITS[name]:
                raise Refusal(f"`{spelling}` takes the request past {_LIST_LIMITS[name]} entries.", spelling)
        return list(entries)


class VllmFields(BaseModel):
    """vLLM's own request fields that Turnstile also reads."""

    store: bool | None = None
    background: bool | None = None
    previous_response_id: _Name | None = None
    n: int | None = None
    cache_salt: str | None = None
    use_beam_search: bool | None = None
    return_prompt_text: bool | None = None
    enable_response_messages: bool | None = None
    kv_transfer_params: dict[str, Any] | None = None

    @property
    def is_prefill(self) -> bool:
        """Whether this is the first leg of a request whose reply another server will decode."""
        return bool((self.kv_transfer_params or {}).get("do_remote_decode"))

    @property
    def is_decode(self) -> bool:
        return bool((self.kv_transfer_params or {}).get("do_remote_prefill"))


def read(model: type[ModelT], body: Mapping[str, Any]) -> ModelT:
    """Validate `body` as `model`. Raises a `Refusal` that names the first invalid field."""
    try:
        return model.model_validate(body)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.50}" for part in fault["loc"])[1:]
        reason = fault["msg"].removeprefix("Value error, ")
        raise Refusal(f"`{place}` is not valid: {reason}.", str(fault["loc"][0])) from None
