"""The ids that close a reply's open thought.

They are looked for only once a reply has looped, with a parser that reads it whole. So a reply that does
not loop costs nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.reasoning import ReasoningParser
from vllm.tokenizers import TokenizerLike

from turnstile.inflight.engine import Choice
from turnstile.vocabulary import Vocabulary

FindMarker = Callable[[Choice, dict[str, Any] | None], Sequence[int]]
"""Given a choice and vLLM's arguments for its reasoning parser. Empty if the choice is not in a thought,
or if no marker is known."""


def parsed_marker(
    parser: Callable[..., ReasoningParser] | None, tokenizer: TokenizerLike | None, vocabulary: Vocabulary
) -> FindMarker:
    def find(choice: Choice, arguments: dict[str, Any] | None) -> Sequence[int]:
        if parser is None or tokenizer is None or arguments is None:
            return ()
        reader, prompt, tokens = parser(tokenizer, **arguments), choice.prompt, choice.reply.tokens
        if not ((end := reader.reasoning_end_str) and _is_thinking(reader, choice)):
            return ()
        # Mistral's tokenizers encode the spelling of a control token as text.
        whole = vocabulary.id_of(end)
        marker = tokenizer.encode(end, add_special_tokens=False) if whole is None else [whole]
        # A marker that the parser does not take for one would leave the answer inside the thought.
        closes = max(marker) < vocabulary.size and reader.is_reasoning_end([*prompt, *tokens, *marker])
        return marker if closes else ()

    return find


def _is_thinking(parser: ReasoningParser, choice: Choice) -> bool:
    prompt, tokens = choice.prompt, choice.reply.tokens
    parser.set_prompt_token_ids(prompt)
    if parser.is_reasoning_end(prompt) or parser.is_reasoning_end([*prompt, *tokens]):
        return False
    parser.adjust_initial_state_from_prompt(prompt)
    # That no thought has ended is not enough: the model may never have opened one. A parser holds white
    # space back, so it is given one more word, which it has to place.
    text = f"{choice.reply.text} so"
    tokens = [*tokens, *parser.model_tokenizer.encode(" so", add_special_tokens=False)]
    delta = parser.extract_reasoning_streaming("", text, text, [], tokens, tokens)
    return not (delta and delta.content)
