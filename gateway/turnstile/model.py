"""The served model, as far as the gateway needs to know it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from turnstile.history.profile import Profile
from turnstile.sessions.items import Item
from turnstile.vocabulary import Vocabulary

MediaFault = Callable[[Item], Awaitable[str | None]]


async def no_fault(item: Item) -> None:
    return None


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
    """vLLM builds a Harmony prompt without its renderer, so no history policy applies to it."""
    bans_repeated_ngrams: bool = False
    media_fault: MediaFault = no_fault
    """Says why the model can never accept an item's media, or gives None. It does not fetch any URL."""
