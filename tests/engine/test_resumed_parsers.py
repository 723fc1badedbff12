"""vLLM's parsers, given a reply in two parts, make the same of it as when it comes whole."""

import json

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.tokenizers.hf import get_cached_tokenizer

from tests.engine.test_endings import CALLS, TOOLS
from tests.support.checkpoint import tokenizer
from tests.support.script import ids
from turnstile.sessions.continuation import Continuation, as_message
from turnstile.sessions.items import from_messages
from turnstile.stops.reply import Span
from turnstile_vllm.assembled import Assembled
from turnstile_vllm.resuming import Resumed

PROMPT = ids("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n")
TOKENIZER = get_cached_tokenizer(tokenizer())
MARKERS = {id_: text for text, id_ in tokenizer().get_added_vocab().items()}
REQUEST = ChatCompletionRequest(messages=[], tools=TOOLS["chat"], tool_choice="auto")


def parsed(parser, prompt, tokens, stream):
    """The items that a client gets."""
    parser.set_prompt_token_ids(prompt)
    if not stream:
        reasoning, content, calls = parser.parse(tokenizer().decode(tokens), REQUEST, True, tokens)
        calls = [
            {"id": "call", "function": call.model_dump(include={"name", "arguments"})} for call in calls or ()
        ]
        message = {"role": "assistant", "reasoning": reasoning, "content": content, "tool_calls": calls}
        return from_messages([message])
    reply = Assembled()
    for count, token in enumerate(tokens, 1):
        text = tokenizer().decode([token])
        if delta := parser.parse_delta(text, [token], REQUEST, prompt, finished=count == len(tokens)):
            reply.add(delta)
    return from_messages([reply.message()])


def meaning(items):
    message = as_message(items)
    calls = [json.loads(call["function"]["arguments"]) for call in message["tool_calls"]]
    return message["reasoning"].strip(), message["content"].strip(), calls


@pytest.mark.parametrize("reasoning", ["qwen3", "deepseek_r1"])
@pytest.mark.parametrize(("tool_parser", "form"), [("hermes", "hermes"), ("qwen3_xml", "xml")])
@pytest.mark.parametrize("streams", [(False, False), (True, True), (False, True), (True, False)])
def test_wherever_the_cut_is(reasoning, tool_parser, form, streams):
    kind = ParserManager.get_parser(tool_parser, reasoning, enable_auto_tools=True)
    calls = [CALLS[form].replace("WORDS", words) for words in ("one two", "three")]
    thought = ids("<think>\nLet me see.\n</think>")
    whole = thought + ids("\n\nOne moment.\n", *calls)
    for count in range(1, len(whole)):
        begun = parsed(kind(TOKENIZER, REQUEST.tools), PROMPT, whole[:count], streams[0])
        begun[-1]["status"] = "incomplete"
        cut = Continuation([Span(tokenizer().decode(whole[:count]))], begun)
        parser = Resumed(kind(TOKENIZER, REQUEST.tools), cut, MARKERS)
        rest = parsed(parser, PROMPT + whole[:count], whole[count:], streams[1])
        expected = ("Let me see.", "One moment.", [{"word": "one two"}, {"word": "three"}])
        assert meaning(cut.whole(rest)) == expected, cut.text
        assert parser.count_reasoning_tokens(whole[count:]) <= max(len(thought) - count, 0)
