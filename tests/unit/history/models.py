"""A template with a tokenizer and EOS ids, standing in for a checkpoint that vLLM has loaded."""

import asyncio
import json
import re
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cache, cached_property
from pathlib import Path

import pytest

from tests.support import checkpoint
from turnstile.history.profile import derive
from turnstile.settings import ProfileSettings
from turnstile.templates import SHIPPED
from turnstile.vocabulary import Vocabulary

SHARED = Path(__file__).parents[3].parent / "shared" / "templates"
TODAY = date(2031, 3, 17)

_FIXED_CLOCK = f"{{% macro strftime_now(form) %}}{TODAY}{{% endmacro %}}"
_MARKER = (
    r"<\|[^|\s<>]+\|>|<｜[^｜\s]+｜>|</?s>|<(?:start|end)_of_turn>|<[be]os>|<reserved_\d+>|\[/?[A-Z_]{3,}\]"
)


def _turns(message, prompt):
    """A template that writes `message` for each `m`, and then the generation `prompt`."""
    return (
        f"{{% for m in messages %}}{{{{ {message} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {prompt!r} }}}}{{% endif %}}"
    )


@dataclass(frozen=True)
class Model:
    source: str = field(repr=False)
    eos: str
    bos: str = "<s>"
    missing: tuple = ()
    """Markers that the vocabulary lacks."""
    overrides: tuple = ()

    def overridden(self, **facts):
        return replace(self, overrides=tuple(facts.items()))

    @cached_property
    def vocabulary(self):
        whole = _vocabulary()
        if not self.missing:
            return whole
        gone = {whole.ids.get(marker) for marker in self.missing}
        added, special = (
            {token: text for token, text in tokens.items() if token not in gone}
            for tokens in (whole.added, whole.special)
        )
        return Vocabulary(whole.size, {text: token for token, text in added.items()}, added, special)

    @cached_property
    def profile(self):
        return self.derive({"tokenizer": [id_of(self.eos)]})

    def derive(self, eos, **arguments):
        async def probe(messages, *, prompt, tools=None):
            return self.try_render(messages, add_generation_prompt=prompt, tools=tools, **arguments)

        overrides = ProfileSettings(**dict(self.overrides))
        return asyncio.run(derive(probe, self.vocabulary, eos, overrides, TODAY))

    def render(self, messages, **arguments):
        """What stock vLLM renders."""
        arguments.setdefault("add_generation_prompt", not arguments.get("continue_final_message"))
        return tokenizer().apply_chat_template(
            [_as_vllm_passes(message) for message in messages],
            chat_template=_FIXED_CLOCK + self.source,
            tokenize=False,
            bos_token=self.bos,
            eos_token=self.eos,
            **arguments,
        )

    def try_render(self, messages, **arguments):
        try:
            return self.render(messages, **arguments)
        except Exception:
            return None


def _as_vllm_passes(message):
    message = deepcopy(dict(message))
    content = message.get("content") or ""
    message["content"] = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


CHATML = Model(checkpoint.TEMPLATE, "<|im_end|>")
BAICHUAN = Model(SHIPPED["baichuan2"].read_text(), "</s>")
VICUNA = Model(SHIPPED["vicuna"].read_text(), "</s>")
ALPACA = Model(SHIPPED["alpaca"].read_text(), "</s>")
GLM = Model(
    _turns(
        "'<|' ~ m.role | replace('tool', 'observation') ~ '|>\\n' ~ m.content"
        " ~ m.tool_calls | default([]) | map(attribute='function.arguments') | join(' ')",
        "<|assistant|>\n",
    ),
    "<|endoftext|>",
)
SPACED = Model(
    _turns(
        "' ' ~ m.content | trim ~ ' ' ~ eos_token if m.role == 'assistant'"
        " else '[INST] ' ~ m.content ~ ' [/INST]'",
        "",
    ),
    "</s>",
)
TWO_CLOSERS = Model(
    _turns(
        "'<|' ~ m.role ~ '|>' ~ m.content ~ ('<|said|>' if m.role == 'assistant' else '') ~ '<|over|>'",
        "<|assistant|>",
    ),
    "<|endoftext|>",
)
OTHER_STOP = Model(
    _turns(
        "'<|start|>' ~ m.role ~ '<|message|>' ~ m.content"
        " ~ ('<|return|>' if loop.last and not add_generation_prompt else '<|end|>')",
        "<|start|>assistant<|message|>",
    ),
    "<|endoftext|>",
)
_OWN = (CHATML, BAICHUAN, VICUNA, GLM, SPACED, TWO_CLOSERS, OTHER_STOP)
_BUILT_MARKERS = "<|system|> <|observation|> <|eom_id|>"


@cache
def index():
    path = SHARED / "index.json"
    return {entry["name"]: entry for entry in json.loads(path.read_text())} if path.exists() else {}


@cache
def shared(name):
    entry = index()[name]
    source = (SHARED / f"{name}.jinja").read_text()
    return Model(source, entry["eos_token"] or "<|endoftext|>", entry["bos_token"] or "")


each_shared_template = pytest.mark.parametrize(
    "name",
    list(index()) or [pytest.param(None, marks=pytest.mark.skip(reason=f"no templates in {SHARED}"))],
)


MOVE_THEIR_TOOLS = {"mistral_v0_3", "mistral_nemo", "mistral_small_3_2"}
"""These write the tools before the last question, and the first two the system message as well."""


def markers_in(text):
    return re.findall(_MARKER, text)


@cache
def tokenizer():
    """SmolLM2's, with the markers of every template here as special tokens."""
    texts = [_BUILT_MARKERS, *(model.source for model in (*_OWN, *map(shared, index())))]
    texts += [value for entry in index().values() for value in entry.values() if isinstance(value, str)]
    loaded = deepcopy(checkpoint.tokenizer())
    loaded.add_tokens(sorted(set(markers_in(" ".join(texts)))), special_tokens=True)
    return loaded


@cache
def _vocabulary():
    return Vocabulary.of(tokenizer(), len(tokenizer()))


def id_of(token):
    return _vocabulary().ids[token]


def encode(text):
    return tokenizer().encode(text, add_special_tokens=False)


def decode(ids):
    return tokenizer().backend_tokenizer.decode(ids, skip_special_tokens=False)
