"""Finding the ids that close a reply's open thought.

We look for them only after a reply has looped, by running a new parser over the whole reply. So a reply that
does not loop costs nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.reasoning import ReasoningParser
from vllm.tokenizers import TokenizerLike

from turnstile.inflight.engine import Choice
from turnstile.vocabulary import Vocabulary

FindMarker = Callable[[Choice, dict[str, Any] | None], Sequence[int]]
"""Takes a choice and vLLM's arguments for its reasoning parser, and returns the marker's ids.

They are empty if the choice is not inside a thought, or if no marker is known.
"""


def parsed_marker(
    parser: Callable[..., ReasoningParser] | None, tokenizer: TokenizerLike | None, vocabulary: Vocabulary
) -> FindMarker:
    def find(choice: Choice, arguments: dict[str, Any] | None) -> Sequence[int]:
        if parser is None or tokenizer is None or arguments is None:
            return ()
        reader, prompt, tokens = parser(tokenizer, **arguments), choice.prompt, choice.reply.tokens
        if not ((end := reader.reasoning_end_str) and _is_thinking(reader, choice)):
            return ()
        # Look the id up first, because Mistral's tokenizers encode a control token's spelling as text.
        whole = vocabulary.id_of(end)
        marker = tokenizer.encode(end, add_special_tokens=False) if whole is None else [whole]
        # If the parser did not recognise the marker, it would treat the answer as part of the thought.
        closes = max(marker) < vocabulary.size and reader.is_reasoning_end([*prompt, *tokens, *marker])
        return marker if closes else ()

    return find


def _is_thinking(parser: ReasoningParser, choice: Choice) -> bool:
    prompt, tokens = choice.prompt, choice.reply.tokens
    parser.set_prompt_token_ids(prompt)
    if parser.is_reasoning_end(prompt) or parser.is_reasoning_end([*prompt, *tokens]):
        return False
    parser.adjust_initial_state_from_prompt(prompt)
    # No thought has ended, but the model may never have opened one. So see whether the parser treats the
    # reply as content. A parser holds white space back, so we add a word to make it decide.
    text = f"{choice.reply.text} so"
    tokens = [*tokens, *parser.model_tokenizer.encode(" so", add_special_tokens=False)]
    delta = parser.extract_reasoning_streaming("", text, text, [], tokens, tokens)
    return not (delta and delta.content)
