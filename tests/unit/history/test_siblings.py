"""Which note a resent reply is recognised by, when several share its key."""

import asyncio
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.unit.history.chats import Chat, assistant, calling, user
from tests.unit.history.models import BAICHUAN, CHATML, GLM, OTHER_STOP, SPACED, TWO_CLOSERS, VICUNA, encode
from turnstile.errors import Refusal
from turnstile.history.notes import Note, Sample, decisive_ids
from turnstile.history.policy import Fallback, Policy, StopWords, Tokens
from turnstile.history.siblings import ItemIds, recognise, with_likeness
from turnstile.history.transcript import reply_keys
from turnstile.stops.reply import Prefix

NO_NOTE, AMBIGUOUS = Fallback.NO_NOTE, Fallback.AMBIGUOUS


class Group:
    """Episodes that begin with the same question. This object also serves as their `Notes`."""

    def __init__(self):
        self.notes, self.tokens = {}, {}

    async def find(self, keys):
        return {name: note for name, note in self.notes.items() if name.partition("/")[0] in keys}

    async def ids(self, key):
        return self.tokens[key]

    def _recognised(self, replies, items=(), fingerprint="tools", decode=None):
        named = ItemIds(items, [*[()] * (len(replies) - 1), items])
        messages = [message for reply in replies for message in (user("Q"), reply)]
        keys = reply_keys("owner", messages)
        return (
            messages,
            keys,
            asyncio.run(recognise(messages, keys, self, named, CHATML.profile, fingerprint, decode)),
        )

    def note(self, *replies, ids, items=(), fingerprint="tools", stop_word="", **changes):
        """Write the note of the last of the `replies`, sampled as `ids` after the others were resent."""
        messages, keys, _ = self._recognised(replies)
        earlier = self._recognised(replies[:-1])[2].notes
        note = Note(stop_word, Sample(fingerprint, Prefix(len(ids)), Prefix(len(ids)), None))
        name = f"{list(keys)[-1]}/{len(self.notes)}"
        self.notes[name] = replace(with_likeness(note, ids, messages, keys, earlier, items), **changes)
        self.tokens[name] = ids

    def resend(self, *replies, **how):
        """The ids that the last reply is recognised as, or why it is not."""
        _, (*_, key), known = self._recognised(replies, **how)
        return known.missing.get(key) or self.tokens[known.names[key]]


def reply(reasoning=None, call="mine"):
    """A number stands for an id that the server made."""
    return {**calling(call_id=f"call_{call:016x}" if isinstance(call, int) else call), "reasoning": reasoning}


@pytest.fixture
def group():
    group = Group()
    group.note(reply("A", 1), ids=[1], items=["fc_1"])
    group.note(reply("B", 2), ids=[2], items=["fc_2"])
    return group


@pytest.mark.parametrize(
    ("resent", "items", "outcome"),
    [
        (reply("A", 1), ["fc_1"], [1]),
        (reply("A"), [], [1]),
        (reply("\nA\n"), [], [1]),
        ({**reply(), "reasoning_content": "A"}, [], [1]),
        ({**reply(), "content": [{"type": "thinking", "thinking": "A"}]}, [], [1]),
        (reply("", 1), [], [1]),
        (reply(), ["fc_1", "made up"], [1]),
        (reply(), [], AMBIGUOUS),
        (reply(), ["fc_1", "fc_2"], AMBIGUOUS),
        (reply("edited"), [], NO_NOTE),
        (reply("edited", 1), [], NO_NOTE),
        (reply("B", 1), [], NO_NOTE),
        (reply(None, 3), [], NO_NOTE),
        (reply("A"), [f"fc_{3:016x}"], NO_NOTE),
        (reply("A"), [f"fc_{3:016x}_resp_1"], NO_NOTE),
        (reply("A"), [f"fc_{3:032x}"], [1]),
        (reply(None, 1), [f"fc_{3:016x}"], [1]),
    ],
)
def test_a_sibling_is_known_by_whatever_was_resent(group, resent, items, outcome):
    assert group.resend(resent, items=items) == outcome


@pytest.mark.parametrize(
    ("first", "outcome"),
    [(reply("A"), [1, 3]), (reply(None, 2), [2, 3]), (reply(), AMBIGUOUS), (reply("edited", 1), NO_NOTE)],
)
def test_an_earlier_sibling_leads_to_its_own_later_notes(group, first, outcome):
    later = [assistant("Well."), assistant("Done.")]
    for number, thought in enumerate("AB", 1):
        group.note(reply(thought, number), later[0], ids=[number, 0])
        group.note(reply(thought, number), *later, ids=[number, 3])
    assert group.resend(first, *later) == outcome


def test_ids_that_a_client_made_up_tell_its_episodes_apart_from_then_on(group):
    for number, call in enumerate(["one", "two"]):
        group.note(reply(None, call), assistant("Done."), ids=[number])
    assert [group.resend(reply(None, call), assistant("Done.")) for call in ("one", "two")] == [[0], [1]]


@pytest.mark.parametrize("model", [CHATML, BAICHUAN, VICUNA, GLM, SPACED, TWO_CLOSERS, OTHER_STOP])
@pytest.mark.parametrize("stop_words", ["template", "keep"])
def test_siblings_with_the_same_decisive_ids_give_the_same_prompt(model, stop_words):
    prompts, endings = {}, [[], *([token] for token in model.profile.end.ids)]
    for ending in endings:
        chat = Chat(model, stop_words, "sampled")
        chat.ask(user("Q"))
        chat.answer([*encode("Hi."), *ending])
        ((key, note),) = chat.notes.notes.items()
        decisive, prompt = decisive_ids(note, chat.notes.tokens[key], model.profile), chat.ask(user("R"))
        assert prompts.setdefault(tuple(decisive), prompt) == prompt
    assert len(prompts) < len(endings) or model in (SPACED, TWO_CLOSERS)


def test_a_note_that_was_sampled_with_other_tools_causes_no_ambiguity():
    group = Group()
    for number, fingerprint in enumerate(["tools", "others"]):
        group.note(assistant("A"), ids=[number], fingerprint=fingerprint)
    assert group.resend(assistant("A")) == [0]


@pytest.mark.parametrize(("stop_word", "outcome"), [("X", [2]), ("Y", AMBIGUOUS)])
def test_under_keep_alone_siblings_differ_only_by_their_stop_words(stop_word, outcome):
    group = Group()
    group.note(assistant("A"), ids=[1], stop_word="X")
    group.note(assistant("A"), ids=[2], stop_word=stop_word)
    assert group.resend(assistant("A"), fingerprint=None) == outcome


@pytest.mark.parametrize(
    ("changes", "outcomes"),
    [
        ({"likeness": None}, [[1], [1], [2], NO_NOTE, AMBIGUOUS]),
        ({"lost": True, "sample": None}, [NO_NOTE, NO_NOTE, [2], NO_NOTE, AMBIGUOUS]),
    ],
    ids=["of the first release", "lost"],
)
def test_a_note_that_says_less_is_still_a_sibling(changes, outcomes):
    group = Group()
    group.note(reply("A", 1), ids=[1], **changes)
    group.note(reply("B", 2), ids=[2])
    resent = [reply("A"), reply(None, 1), reply("B"), reply("edited", 2), reply()]
    assert list(map(group.resend, resent)) == outcomes


def test_a_numbered_call_id_does_not_match_a_reply_whose_item_ids_differ():
    group, ours, theirs = Group(), f"fc_{1:016x}", f"fc_{2:016x}"
    group.note(reply("A", "look:0"), ids=[1], items=[ours])
    assert [group.resend(reply(None, "look:0"), items=[id_]) for id_ in (ours, theirs)] == [[1], NO_NOTE]


@pytest.mark.parametrize(
    ("thoughts", "believed"),
    [
        (("Plan 12", "Go"), True),
        ((None, "Go"), True),
        ((None, None), True),
        (("Plan 12", "Stay"), False),
        (("Plan 3", "Go"), False),
        (("Plan 1", None), False),
    ],
)
def test_a_note_of_the_first_release_must_spell_out_the_resent_reasoning(thoughts, believed):
    group, ids = Group(), list(b"<think>Plan 12</think> <think>Go</think>")
    group.note(reply("Plan 12"), ids=ids[:22], likeness=None)
    group.note(reply("Plan 12"), reply("Go"), ids=ids, likeness=None)
    outcome = group.resend(*map(reply, thoughts), decode=lambda ids: bytes(ids).decode())
    assert outcome == (ids if believed else NO_NOTE)


@given(st.data())
def test_an_episode_is_never_given_the_ids_of_another(data):
    """Every reply of a turn looks the same. The client leaves out parts of each at random."""
    group, calls, episodes = Group(), count(1), [([], [])]
    for _ in range(data.draw(st.integers(2, 12))):
        replies, ids = data.draw(st.sampled_from(episodes))
        thought = data.draw(st.integers(0, 3))  # Two ways to tokenize each of two thoughts.
        replies, ids = [*replies, ("AB"[thought % 2], next(calls))], [*ids, thought]
        group.note(*(reply(*each) for each in replies), ids=ids)
        episodes.append((replies, ids))
    for replies, ids in episodes[1:]:
        kept = [(data.draw(st.booleans()), data.draw(st.booleans())) for _ in replies]
        resent = [
            reply(thought if thinks else None, call if names else "mine")
            for (thought, call), (thinks, names) in zip(replies, kept, strict=True)
        ]
        assert group.resend(*resent) in ([ids] if kept[-1][1] else [ids, AMBIGUOUS])


@pytest.mark.parametrize(("default", "asked"), [(True, None), (False, True)])
def test_a_strict_policy_never_falls_back(default, asked):
    policy = Policy(StopWords.TEMPLATE, Tokens.SAMPLED, strict=default).asking(None, None, asked)
    assert policy.facing(Fallback.CONFLICT).fallback is None
    assert policy.asking(None, None, strict=False).facing(Fallback.MEDIA).fallback is Fallback.MEDIA
    with pytest.raises(Refusal, match="`media`"):
        policy.facing(Fallback.MEDIA)
    for reason in Fallback:
        with pytest.raises(Refusal, match=f"`{reason}`"):
            policy.allow(reason)
