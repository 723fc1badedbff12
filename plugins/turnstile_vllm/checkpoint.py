"""Reading a checkpoint's vocabulary and EOS ids from what vLLM has loaded."""

import hashlib
from typing import Any

from vllm.config import ModelConfig

from turnstile.history.profile import CONFIG
from turnstile.vocabulary import Vocabulary


def read_vocabulary(tokenizer: Any, config: ModelConfig) -> Vocabulary:
    """`tokenizer` is None under --skip-tokenizer-init."""
    if tokenizer is None:
        return Vocabulary(config.get_vocab_size())
    return Vocabulary.of(tokenizer, config.get_vocab_size())


def read_eos(tokenizer: Any, config: ModelConfig) -> dict[str, list[int]]:
    """The EOS ids that each of the checkpoint's files names."""
    named = {
        "tokenizer": getattr(tokenizer, "eos_token_id", None),
        CONFIG: getattr(
            config.hf_config, "eos_token_id", getattr(config.hf_text_config, "eos_token_id", None)
        ),
        "generation_config": config.try_get_generation_config().get("eos_token_id"),
    }
    return {file: [ids] if isinstance(ids, int) else list(ids or ()) for file, ids in named.items()}


def fingerprint(tokenizer: Any, vocabulary: Vocabulary) -> str:
    """A hash of the vocabulary and of the tokenizer's own chat template."""
    described = (sorted(vocabulary.ids.items()), getattr(tokenizer, "chat_template", None))
    return hashlib.sha256(repr(described).encode()).hexdigest()
