import pytest

from turnstile.errors import Refusal
from turnstile.sessions.items import from_messages, normalised, to_messages

AUDIO = {"type": "input_audio", "input_audio": {"data": "AA==", "format": "wav"}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
QUESTION = {"role": "user", "content": "Q"}


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": [{"type": "text", "text": "Hear this."}, AUDIO]}],
        [{"role": "user", "content": [{"image_url": "data:image/png;base64,AA=="}]}],
        [{"role": "assistant", "content": ""}, {"role": "assistant", "content": "B"}],
        [{"role": "assistant", "content": "A", "reasoning": "Hmm.", "tool_calls": [CALL, CALL]}],
        [{"role": "user", "content": [{"type": "input_image", "image_url": None, "uuid": "seen before"}]}],
        [{"role": "assistant", "content": "A", "reasoning": {"type": "prompt_embeds", "data": "AA=="}}],
    ],
    ids=[
        "audio",
        "a part with no type",
        "two replies in a row",
        "a whole reply",
        "a cached image",
        "embeddings",
    ],
)
def test_messages_come_back_from_the_store_as_they_went_in(messages):
    assert to_messages(from_messages(messages)) == messages


def test_a_reference_to_an_item_is_refused():
    with pytest.raises(Refusal, match="by reference"):
        normalised({"type": "item_reference", "id": "msg_1"}, "input")


@pytest.mark.parametrize(
    ("message", "read"),
    [
        ({**QUESTION, "reasoning": "Hmm.", "tool_calls": [CALL]}, QUESTION),
        (
            {"role": "assistant", "tool_calls": [{**CALL, "function": {**CALL["function"], "type": "odd"}}]},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
        ),
    ],
    ids=["a reply's on a question", "an unknown one in a call"],
)
def test_a_field_that_vllm_passes_over_makes_no_item(message, read):
    assert to_messages(from_messages([message])) == [read]


def test_a_call_that_was_streamed_without_an_id_can_be_read_back():
    (reply,) = to_messages(from_messages([{"role": "assistant", "tool_calls": [{**CALL, "id": None}]}]))
    assert reply["tool_calls"] == [{**CALL, "id": ""}]
