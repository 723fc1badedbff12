"""With vLLM's own tool parsers and a stop on each token in turn: which calls count as finished."""

import json
import re
from collections import defaultdict
from copy import deepcopy
from functools import cache
from types import SimpleNamespace

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.tokenizers.hf import get_cached_tokenizer

from tests.support import checkpoint
from turnstile.inflight.turn import Api, Choice, Options, Turn
from turnstile.stops.matcher import Plan
from turnstile.stops.reply import Reply
from turnstile.stops.spec import EndOfTurn, Stops
from turnstile.vocabulary import Vocabulary
from turnstile_vllm.calls import Calls, is_json

ARGUMENTS = {"word": "one two", "n": 12}
JSON = json.dumps(ARGUMENTS)
PROPERTIES = {"word": {"type": "string"}, "n": {"type": "integer"}}
TOOL = {
    "type": "function",
    "function": {"name": "look", "parameters": {"type": "object", "properties": PROPERTIES}},
}

HERMES = f'<tool_call>\n{{"name": "look", "arguments": {JSON}}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=look>\n<parameter=word>\none two\n</parameter>\n"
    "<parameter=n>\n12\n</parameter>\n</function>\n</tool_call>"
)
REPLIES = {
    "hermes": HERMES + HERMES,
    "qwen3_xml": XML + XML,
    "glm47": "<tool_call>look<arg_key>word</arg_key><arg_value>one two</arg_value>"
    "<arg_key>n</arg_key><arg_value>12</arg_value></tool_call>",
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.look:0"
    f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|><|tool_calls_section_end|>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>look<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>",
    "mistral": f"[TOOL_CALLS]look[ARGS]{JSON}\n",
    "llama3_json": f'{{"name": "look", "parameters": {JSON}}}\n',
    "pythonic": '[look(word="one two", n=12)]\n',
    "olmo3": '<function_calls>look(word="one two", n=12)</function_calls>',
    "gemma4": '<|tool_call>call:look{word:<|"|>one two<|"|>,n:12}<tool_call|>',
}


@cache
def tokenizer():
    markers = r"<[|｜][^<>]*>|<\w+\|>|\[[A-Z_]+\]|</?(?:arg_\w+|function_calls)>"
    loaded = deepcopy(checkpoint.tokenizer())
    loaded.add_tokens(sorted({*re.findall(markers, "".join(REPLIES.values())), "<|python_tag|>"}))
    loaded.add_tokens(["<|channel>", "<channel|>", "<｜tool▁calls▁end｜>"])
    return get_cached_tokenizer(loaded)


def stopped(tokens):
    """A choice whose last token is a caller's stop. Only the end has that id, however often it occurs."""
    stop, texts = -1, iter(tokenizer().decode([token]) for token in tokens)
    reply = Reply(Plan(Stops(ids=(stop,)), EndOfTurn(), Vocabulary(0)), lambda token: next(texts))
    reply.advance([*tokens[:-1], stop])
    reply.tokens[-1] = tokens[-1]
    return Choice(0, [1, 2], reply, "", "", ending=reply.ending)


def told(parser, request, tokens, stream):
    """The arguments of each call that the client gets."""
    texts = [*(tokenizer().decode([token]) for token in tokens[:-1]), ""]
    if not stream:
        return [call.arguments for call in parser.parse("".join(texts), request, True, tokens)[2] or ()]
    calls = defaultdict(str)
    for text, token in zip(texts, tokens, strict=True):
        delta = parser.parse_delta(text, [token], request, [1, 2], finished=not text)
        for part in delta.tool_calls if delta else ():
            calls[part.index] += (part.function and part.function.arguments) or ""
    return list(calls.values())


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        *(pytest.param(name, reply, ARGUMENTS, id=name) for name, reply in REPLIES.items()),
        *(
            pytest.param(name, reply.replace(JSON, "{}"), {}, id=f"{name} with no arguments")
            for name, reply in REPLIES.items()
            if JSON in reply
        ),
    ],
)
def test_only_a_call_with_all_its_arguments_is_finished(name, reply, expected, stream):
    kind = ParserManager.get_parser(name, enable_auto_tools=True, model_name="model")
    online = SimpleNamespace(
        parser=kind,
        renderer=SimpleNamespace(get_tokenizer=tokenizer),
        model_config=None,
        use_harmony=False,
        effective_chat_template_kwargs=lambda request: {},
    )
    turn, whole = Turn(Api.CHAT, None, Options()), tokenizer().encode(reply, add_special_tokens=False)
    finished = {}
    for count in range(2, len(whole) + 1):
        request = ChatCompletionRequest(messages=[], tools=[TOOL], tool_choice="auto")
        calls = told(kind(tokenizer(), request.tools), request, whole[:count], stream)
        arguments = calls and is_json(calls[-1]) and json.loads(calls[-1])
        if calls and not Calls(online, ()).last_is_cut(turn, stopped(whole[:count]), request, calls):
            finished[count] = arguments
    assert {count: given for count, given in finished.items() if given != expected} == {}
    # A stop on the very last token cuts nothing, unless the parser cannot do without that token.
    assert (len(whole) in finished) == (arguments == expected)
