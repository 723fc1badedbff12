import pytest

from tests.unit.history.chats import assistant, calling, result, system, user
from turnstile.history.messages import has_media
from turnstile.history.transcript import reply_keys

CHAT = [user("Q"), calling(), result("Rain"), assistant("It rains.")]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def last_key(messages, scope="owner"):
    return list(reply_keys(scope, messages))[-1]


def with_arguments(arguments):
    return {**assistant(""), "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("at", "messages", "same"),
    [
        (0, [user([{"type": "input_text", "text": "Q"}])], True),
        (1, [calling(call_id="another")], True),
        (1, [with_arguments('{ "city":"Oslo" }')], True),
        (1, [with_arguments({"city": "Oslo"})], True),
        (1, [assistant("\n\n"), calling()], True),
        (2, [{"role": "tool", "content": "Rain"}], True),
        (3, [{**assistant("It rains."), "reasoning": "Hm."}], True),
        (3, [assistant("It "), assistant([{"type": "output_text", "text": "rains."}])], True),
        (0, [user("q")], False),
        (0, [system("Q")], False),
        (0, [system("S"), user("Q")], False),
        (0, [{**user("Q"), "name": "Ann"}], False),
        (0, [user([{"type": "text", "text": "Q"}, IMAGE])], False),
        (1, [calling("Bergen")], False),
        (1, [with_arguments('{"city": ')], False),
        (2, [result("Sun")], False),
        (3, [assistant("It rains. ")], False),
    ],
)
def test_a_replys_key_changes_only_with_what_the_client_saw(at, messages, same):
    assert (last_key([*CHAT[:at], *messages, *CHAT[at + 1 :]]) == last_key(CHAT)) == same


def test_a_key_belongs_to_its_scope_and_outlives_later_turns():
    assert last_key(CHAT, "another") != last_key(CHAT)
    assert reply_keys("owner", [*CHAT, user("R"), assistant("B")])[last_key(CHAT)] == range(3, 4)


@pytest.mark.parametrize(
    ("content", "media"),
    [("Q", False), (None, False), (["Q", {"type": "refusal", "refusal": "No"}], False), (["Q", IMAGE], True)],
)
def test_only_parts_that_are_not_words_are_media(content, media):
    assert has_media([user(content)]) == media
