"""A template with a small tokenizer of its own, rendered by vLLM's own functions."""

import asyncio
import json
import re
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cache, cached_property
from importlib.metadata import distribution
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm.renderers import hf
from vllm.renderers.chat_utils.chat_message import parse_chat_messages

from tests.unit.history.models import SHARED
from turnstile.history.profile import derive
from turnstile.settings import ProfileSettings
from turnstile.vocabulary import Vocabulary

OTHER_EOS = "<|unrelated|>"

_TEXT_ONLY = SimpleNamespace(
    multimodal_config=None,
    enable_prompt_embeds=False,
    allowed_local_media_path="",
    allowed_media_domains=None,
)
_SPECIAL = re.compile(
    r"<\|[\w|:]+\|>|<｜[^｜\s]+｜>|<\|\w+>|<\w+\|>|</?s>|<(?:start|end)_of_\w+>|<[be]os>|<sop>|<reserved_\d+>"
    r"|\[/?[A-Z_]{3,}\]|\[gMASK\]|</?assistant>"
)
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>"]
"""Templates often put these together from the name of the role."""
_VISIBLE = re.compile(r"</?(?:think|tool_calls?|tool_response|arg_key|arg_value)>")


@dataclass(frozen=True)
class Checkpoint:
    """A template, and a tokenizer with one token for each byte and one for each marker.

    The markers are `special` and `visible`. Where those are not given, they are found in the template's
    source.
    """

    source: str = field(repr=False)
    eos: tuple = (OTHER_EOS,)
    """What the generation config names."""
    eos_token: str = "</s>"
    bos_token: str = "<s>"
    """`eos_token` and `bos_token` are the values that the template prints."""
    special: tuple | None = None
    visible: tuple | None = None
    content_format: str | None = None
    """As `--chat-template-content-format`. Without it, vLLM detects one."""

    def naming(self, *eos):
        named = replace(self, eos=tuple(dict.fromkeys(eos)))
        named.__dict__.update(tokenizer=self.tokenizer, vocabulary=self.vocabulary)
        return named

    @cached_property
    def tokenizer(self):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        ids = {token: id_ for id_, token in enumerate([*alphabet, "ye"])}
        # The one merge makes `Ay` followed by `e` differ from the tokens of `Aye`.
        backend = Tokenizer(models.BPE(ids, [("y", "e")]))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        special = _SPECIAL.findall(self.source) + _ROLES if self.special is None else self.special
        visible = _VISIBLE.findall(self.source) if self.visible is None else self.visible
        backend.add_special_tokens(
            sorted({*special, *self.eos, self.eos_token, self.bos_token, OTHER_EOS} - {""})
        )
        backend.add_tokens([AddedToken(token, normalized=False) for token in sorted(set(visible))])
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token=self.eos_token, bos_token=self.bos_token or None
        )

    @cached_property
    def vocabulary(self):
        return Vocabulary.of(self.tokenizer, len(self.tokenizer))

    @cached_property
    def profile(self):
        return self.derive({"generation_config": self.eos})

    def derive(self, eos, **overrides):
        async def probe(messages, *, prompt, tools=None):
            return self.render(messages, add_generation_prompt=prompt, tools=tools)

        ids = {file: [self.vocabulary.ids[token] for token in tokens] for file, tokens in eos.items()}
        return asyncio.run(derive(probe, self.vocabulary, ids, ProfileSettings(**overrides), date.today()))

    def render(self, messages, **arguments):
        """What stock vLLM renders, or None where it answers 400."""
        arguments.setdefault("add_generation_prompt", not arguments.get("continue_final_message"))
        content_format = self.content_format or hf._detect_content_format(self.source, default="string")
        conversation, _, _ = parse_chat_messages(deepcopy(list(messages)), _TEXT_ONLY, content_format)
        # These lines do the work of `safe_apply_chat_template`, which would parse the template twice more.
        has_developer = any(message["role"] == "developer" for message in conversation)
        if has_developer and not hf._detect_developer_role_support(self.source):
            conversation = hf._consolidate_system_messages(hf._convert_developer_to_system(conversation))
        try:
            return self.tokenizer.apply_chat_template(
                conversation, chat_template=self.source, tokenize=False, **arguments
            )
        except Exception:
            return None

    def encode(self, text):
        return self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids):
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)


@cache
def labels():
    """The index entry of each shared template, by its path in the folder."""
    entries = {}
    for folder in ("", "more/"):
        if (path := SHARED / folder / "index.json").exists():
            entries |= {folder + entry["name"]: entry for entry in json.loads(path.read_text())}
    return entries


@cache
def _of_trl():
    """The templates that models were released with. The others are trl's own rewrites, for training."""
    folder = distribution("trl").locate_file("trl/chat_templates")
    paths = sorted(path for path in folder.glob("*.jinja") if not path.stem.endswith("_training"))
    assert paths, f"trl no longer keeps its templates in {folder}"
    return {f"trl/{path.stem}": path for path in paths}


def real(name):
    if name in _of_trl():
        return Checkpoint(_of_trl()[name].read_text())
    entry = labels()[name]
    return Checkpoint(
        (SHARED / f"{name}.jinja").read_text(),
        eos_token=entry["eos_token"] or "</s>",
        bos_token=entry["bos_token"] or "",
        special=entry.get("special_tokens"),
        visible=entry.get("added_tokens"),
        content_format=entry.get("content_format"),
    )


def real_names():
    absent = pytest.param(None, marks=pytest.mark.skip(reason=f"no templates in {SHARED}"))
    shared = {(SHARED / f"{name}.jinja").read_text() for name in labels()}
    return [
        *(labels() or [absent]),
        *(name for name, path in _of_trl().items() if path.read_text() not in shared),
    ]
