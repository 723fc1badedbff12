"""The served model, as far as the gateway needs to know it."""

from collections.abc import Sequence
from dataclasses import dataclass

from turnstile.history.profile import Profile
from turnstile.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Model:
    names: Sequence[str]
    """The names that requests may call it by; any other is a LoRA adapter's."""
    source: str
    """The hub name or folder that it was loaded from."""
    vocabulary: Vocabulary
    profile: Profile
    generates: bool = False
    has_text_template: bool = False
    """False where vLLM builds the prompt's ids without going through a text."""
    is_harmony: bool = False
    """vLLM builds such a prompt without its renderer, so it cannot be truncated or left open."""
    bans_repeated_ngrams: bool = False
