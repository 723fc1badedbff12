"""Reading a checkpoint as vLLM would, but through transformers alone and without its weights."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnstile.cli.errors import Failure, sentence
from turnstile.cli.inspect.template import LocalTemplate
from turnstile.history.profile import CONFIG
from turnstile.templates import SHIPPED
from turnstile.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    tokenizer: Any
    vocabulary: Vocabulary
    eos: Mapping[str, list[int]]
    """The ids that each file names as its EOS."""
    template: LocalTemplate


def load(
    name: str, template: str | None, arguments: Mapping[str, Any], revision: str | None, trust_code: bool
) -> Checkpoint:
    given = None if template is None else _template_text(template)
    files = _Files(_place(name), revision, trust_code)
    config, tokenizer = files.config(), files.tokenizer()
    text_config = config.get_text_config()
    config_eos = getattr(config, "eos_token_id", getattr(text_config, "eos_token_id", None))
    generation = files.json("generation_config.json")
    eos = {
        "tokenizer": tokenizer.eos_token_id,
        CONFIG: config_eos,
        # Without a generation_config.json, vLLM derives one from config.json.
        "generation_config": config_eos if generation is None else generation.get("eos_token_id"),
    }
    if given is None and not tokenizer.chat_template:
        given = (files.json("chat_template.json") or {}).get("chat_template")  # As a processor saves it.
    return Checkpoint(
        name,
        tokenizer,
        Vocabulary.of(tokenizer, getattr(text_config, "vocab_size", None) or len(tokenizer)),
        {file: _ids(file, named) for file, named in eos.items()},
        LocalTemplate(tokenizer, given, arguments),
    )


def _place(name: str) -> str:
    """The folder or the hub name to give to transformers."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111  # pathlib's would raise for an unknown ~user.
    if name and path.is_dir():
        return str(path)
    if path.is_file():
        raise Failure(f"{name} is a file; give the checkpoint's folder.")
    if not name or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise Failure(f"There is no folder {name!r}.")
    return name


def _template_text(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        path = Path(template)
        return (path if path.is_file() else SHIPPED.get(template, path)).read_text(encoding="utf-8")
    except (OSError, UnicodeError):
        raise Failure(
            f"--chat-template {template} is neither a readable text file nor one of {', '.join(SHIPPED)}."
        ) from None


def _ids(file: str, named: Any) -> list[int]:
    ids = named if isinstance(named, list | tuple) else [] if named is None else [named]
    if not all(isinstance(token, int) for token in ids):
        raise Failure(f"The {file} gives {named!r} as eos_token_id, which should be an id or a list of ids.")
    return list(ids)


class _Files:
    """A checkpoint's files. transformers raises many kinds of error for a broken one, so we catch all."""

    def __init__(self, place: str, revision: str | None, trust_code: bool) -> None:
        import transformers

        self._transformers: Any = transformers
        self._transformers.logging.set_verbosity_error()
        self._place = place
        self._revision = revision
        self._options = {"revision": revision, "trust_remote_code": trust_code}

    def json(self, name: str) -> dict[str, Any] | None:
        try:
            path = self._transformers.utils.cached_file(self._place, name, revision=self._revision)
        except Exception:
            return None
        try:
            return dict(json.loads(Path(path).read_bytes())) if path else None
        except (OSError, TypeError, ValueError) as error:
            raise Failure(f"The {name} of {self._place} cannot be read: {sentence(error)}") from None

    def config(self) -> Any:
        if (written := self.json("config.json")) is None:
            if Path(self._place).is_dir():
                raise Failure(f"The folder {self._place} has no config.json.")
            raise Failure(
                f"{self._place} is neither a folder nor a model that the hub will give; "
                "check the name, the revision, the network and, for a gated model, HF_TOKEN."
            )
        try:
            return self._transformers.AutoConfig.from_pretrained(self._place, **self._options)
        except Exception:
            # vLLM knows architectures that transformers does not. We need only two values, so read those.
            text = written.get("text_config") or written
            return self._transformers.PreTrainedConfig(
                eos_token_id=written.get("eos_token_id", text.get("eos_token_id")),
                vocab_size=text.get("vocab_size"),
            )

    def tokenizer(self) -> Any:
        try:
            tokenizer = self._transformers.AutoTokenizer.from_pretrained(self._place, **self._options)
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise Failure(
                    f"{self._place} has its own tokenizer code, which only --trust-remote-code will run."
                ) from None
            raise Failure(f"The tokenizer of {self._place} cannot be loaded: {sentence(error)}") from None
        # Given no files, transformers can make a tokenizer of nothing but special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise Failure(f"{self._place} has no tokenizer files.")
        return tokenizer
