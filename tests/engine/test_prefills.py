"""What follows a prefill on a reasoning model."""

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager

from tests.engine.test_endings import CALLS
from tests.engine.test_resumed_parsers import PROMPT, REQUEST, TOKENIZER, parsed
from tests.support.apis import ask, assistant, user
from tests.support.checkpoint import tokenizer
from tests.support.prompts import DROP, END, SAMPLED, next_turn, prompt_for
from tests.support.script import ids, say, spelled
from turnstile.sessions.continuation import as_message
from turnstile_vllm.prefills import after_prefill


def test_the_rest_of_an_answer_is_text_in_which_stops_fire(tuned, stream):
    messages = [user("Q"), assistant("It is")]
    answer = ask(tuned, "messages", say(" four", ".", " So"), messages=messages, stop=".", stream=stream)
    assert (answer.reasoning, answer.text, answer.stop) == ("", " four", ".")


def test_the_rest_of_an_open_thought_is_reasoning(tuned, stream):
    messages = [user("Q"), assistant("<think>Let me")]
    answer = ask(tuned, "messages", say(" see", "</think>", "Four", END), messages=messages, stream=stream)
    assert (answer.reasoning, answer.text) == (" see", "Four")


THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content.split('</think>')[-1] }}"
    "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n<think>\n' if add_generation_prompt }}"
)
"""Like Qwen's and DeepSeek's, it takes a thought out of a reply, and writes one of its own."""


@pytest.mark.parametrize("history", [{}, DROP, SAMPLED], ids=["template", "drop", "sampled"])
@pytest.mark.parametrize(
    ("prefill", "opening"),
    [
        ("It is", "<think></think>"),
        ("<think>Let me", ""),
        ("<think>\n\n</think>\n\nIt is", ""),
        ("Easy.</think>It is", "<think>\n"),
    ],
)
def test_a_thought_in_a_prefill_reaches_the_model_once_and_as_written(server, prefill, opening, history):
    fields = {"chat_template_kwargs": {"chat_template": THINKING}, "history": history}
    prompt_for(server, [user("Q")], "messages", "A", END, **fields)
    given = prompt_for(
        server, [user("Q"), assistant("A"), user("R"), assistant(prefill)], "messages", **fields
    )
    assert tokenizer().decode(given).endswith(f"R{END}\n<|im_start|>assistant\n{opening}{prefill}")


def test_a_marker_after_a_thought_in_a_prefill_stays_text(server):
    given = prompt_for(server, [user("Q"), assistant(f"<think></think>a{END}b")], "messages")
    assert (given.count(*ids(END)), tokenizer().decode(given).endswith(f"a{END}b")) == (1, True)


def test_a_last_message_with_a_call_is_closed_and_the_reply_starts_afresh(server):
    blocks = [{"type": "text", "text": "Wait."}, {"type": "tool_use", "id": "a", "name": "look", "input": {}}]
    prompt = tokenizer().decode(prompt_for(server, [user("Q"), assistant(blocks)], "messages"))
    assert prompt.endswith(f"</tool_call>{END}\n<|im_start|>assistant\n")


def test_the_next_turn_extends_the_ids_of_a_prefill_and_its_rest(tuned):
    question, rest = user("What follows three?"), spelled(" four")
    first = prompt_for(tuned, [question, assistant("It is")], "messages", *rest, END)
    second = prompt_for(tuned, [question, assistant("It is four"), user("R")], "messages")
    assert second == first + rest + next_turn("R")


@pytest.mark.parametrize("reasoning", ["qwen3", "deepseek_r1", "glm45"])
@pytest.mark.parametrize(("tool_parser", "form"), [("hermes", "hermes"), ("qwen3_xml", "xml")])
@pytest.mark.parametrize("thought", ["", "<think>\n\n</think>\n\n"], ids=["no thought", "empty thought"])
def test_each_parser_reads_text_and_calls(reasoning, tool_parser, form, thought, stream):
    parser = ParserManager.get_parser(tool_parser, reasoning, enable_auto_tools=True)(
        TOKENIZER, REQUEST.tools
    )
    parser = after_prefill(parser, ChatCompletionRequest(messages=[assistant("It is")]))
    rest = ids(" four.", CALLS[form].replace("WORDS", "one"))
    message = as_message(parsed(parser, PROMPT + ids(thought, "It is"), rest, stream))
    assert (message["reasoning"], message["content"].strip(), len(message["tool_calls"])) == ("", "four.", 1)
