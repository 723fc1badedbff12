import pytest

from turnstile.errors import Refusal
from turnstile.sessions.items import from_messages, normalised, to_messages

AUDIO = {"type": "input_audio", "input_audio": {"data": "AA==", "format": "wav"}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": [{"type": "text", "text": "Hear this."}, AUDIO]}],
        [{"role": "user", "content": [{"image_url": "data:image/png;base64,AA=="}]}],
        [{"role": "assistant", "content": ""}, {"role": "assistant", "content": "B"}],
        [{"role": "assistant", "content": "A", "reasoning": "Hmm.", "tool_calls": [CALL, CALL]}],
    ],
    ids=["audio", "a part with no type", "two replies in a row", "a whole reply"],
)
def test_messages_come_back_from_the_store_as_they_went_in(messages):
    assert to_messages(from_messages(messages)) == messages


def test_a_reference_to_an_item_is_refused():
    with pytest.raises(Refusal, match="by reference"):
        normalised({"type": "item_reference", "id": "msg_1"}, "input")
