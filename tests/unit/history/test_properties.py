"""What must hold on every real template, against stock vLLM's own rendering of the same messages.

The labels of the shared templates are model-labelled. trl's templates have none, and run in every clone.
"""

import asyncio
import random
import re
from dataclasses import dataclass

import pytest

from tests.unit.history.chats import TOOLS, assistant, system, user
from tests.unit.history.checkpoints import OTHER_EOS, Checkpoint, labels, real, real_names
from tests.unit.history.clients import POLICIES, Client, calls, developer
from turnstile.history.markers import find_markers
from turnstile.tokens import PieceCache

# The markers that real configs name as an EOS, beside the end of a reply.
OPENERS = ("<|user|>", "<|observation|>", "<|im_start|>")


@dataclass(frozen=True)
class Case:
    name: str
    unnamed: Checkpoint
    """No file names the end of a reply."""
    named: Checkpoint
    """The files name several ids, with the ends of a reply among them."""
    fields: dict
    """What the template demands of a reply."""
    tools: list | None

    def says(self, text, **fields):
        return {**assistant(text), **self.fields, **fields}

    def calls(self, *cities, **fields):
        reply, *results = calls(*cities)
        return {**reply, **self.fields, **fields}, *results


@pytest.fixture(scope="module", params=real_names())
def case(request):
    checkpoint, label = real(request.param), labels().get(request.param, {})
    ends = (label["end"], label["tool_end"]) if "end" in label else checkpoint.profile.layout.stops
    eos = [token for token in (checkpoint.eos_token, *ends, *OPENERS) if token in checkpoint.vocabulary.ids]
    fields = {} if checkpoint.render([user("Q"), assistant("A"), user("R")]) else {"reasoning": ""}
    reply, result = calls("Oslo")
    takes_tools = "Rain" in (checkpoint.render([user("Q"), reply | fields, result], tools=TOOLS) or "")
    return Case(request.param, checkpoint, checkpoint.naming(*eos), fields, TOOLS if takes_tools else None)


def ends(checkpoint):
    return [marker.text for marker in checkpoint.profile.end_of_turn]


def test_the_layout_does_not_depend_on_which_ids_are_named_as_eos(case):
    unnamed, named = case.unnamed.profile, case.named.profile
    assert (named.closer, named.layout.terminator) == (unnamed.closer, unnamed.layout.terminator)
    assert set(ends(case.unnamed)) - {OTHER_EOS} <= set(ends(case.named))
    assert unnamed.doubts == unnamed.limits
    assert unnamed.layout.stops or unnamed.doubts


def test_no_stop_stands_inside_a_reply(case):
    replies = [
        [case.says("Part2", reasoning="Part1")],
        [case.says("<think>Part1</think>Part2")],
        case.calls("Part2", "Part3", content="Part1"),
        case.calls("Part2", reasoning="Part1"),
    ]
    for reply in replies:
        text = case.unnamed.render([user("Q"), *reply], tools=case.tools, add_generation_prompt=False) or ""
        inside = re.search(r"Part1.*?Part2(?:.*?Part3)?", text.partition("Rain")[0], re.DOTALL)
        assert not [end for end in ends(case.unnamed) if inside and end in inside[0]]

    if "end" in (label := labels().get(case.name, {})):
        written = {label["end"], label["tool_end"], label["stored"], OTHER_EOS}
        assert {
            marker.text for marker in case.unnamed.profile.end_of_turn if marker.id is not None
        } <= written
        assert label["end"] in ends(case.unnamed) or label["end"] != label["stored"]


def test_drop_removes_the_terminator_of_each_reply_and_nothing_else(case):
    for checkpoint in (case.unnamed, case.named):
        client, closer = Client(checkpoint, "drop"), checkpoint.profile.closer
        text = client.ask(user("Q1"), case.says("A1"), user("Q2"), case.says("A2"), user("Q3"))
        left = closer.replace(checkpoint.profile.layout.terminator, "")
        assert text == re.sub(rf"(?<=A\d){re.escape(closer)}", lambda _, left=left: left, client.stock())
        assert client.prompt.fallback is None
        assert (text == client.stock()) == (left == closer)
        assert not [opener for opener in OPENERS if text.count(opener) != client.stock().count(opener)]

        label = labels().get(case.name, {})
        if label.get("opener"):
            assert text == client.stock()
        elif stored := label.get("stored"):
            assert client.stock().count(stored) - text.count(stored) == 2
        opening, between = text.partition("Q1")[0], client.stock().partition("A1")[2].partition("Q2")[0]
        if last := find_markers(between.rstrip(), checkpoint.vocabulary)[-1:]:
            opener = between[last[0].start() :]
            assert not opening.endswith(opener) or opener + "Q2" in text or last[0][0] == checkpoint.eos_token


def play(case, client, chance, turn):
    """Answer the last prompt. Returns the ids that `sampled` must keep, and the next messages."""
    checkpoint, question = client.checkpoint, user(f"Question {turn}")
    kinds = ["plain", "reasoning", "developer", "system", *["call", "calls"] * bool(case.tools)]
    kind = chance.choice(kinds)
    if kind in ("call", "calls"):
        reply, *new = case.calls(*[f"City{turn}{each}" for each in "ab"[: 1 + (kind == "calls")]])
    else:
        reply = case.says("Aye", **({"reasoning": "Hm"} if kind == "reasoning" else {}))
        instruction = {"developer": developer, "system": system}.get(kind)
        new = [instruction(f"Rule {turn}"), question] if instruction else [question]
    if client.stock(reply, *new) is None:
        reply, new = case.says("Aye"), [question]
    client.answer(reply, "Ay", "e", ends(checkpoint)[0])
    return checkpoint.encode("Ay") + checkpoint.encode("e"), new


@pytest.mark.parametrize("policy", POLICIES, ids="-".join)
def test_the_model_is_told_all_that_stock_tells_it_and_nothing_twice(case, policy):
    chance = random.Random(f"{case.name} {policy}")
    for checkpoint in chance.sample([case.unnamed, case.named], 2 if "sampled" in policy else 1):
        client = Client(checkpoint, *policy, tools=case.tools if chance.random() < 0.7 else None)
        opening = [system("Rule 0"), user("Question 0")]
        client.ask(*(opening if client.stock(*opening) else opening[1:]))
        for turn in range(1, 5 if "sampled" in policy else 3):
            last = client.ids
            sampled, new = play(case, client, chance, turn)
            text, stock = client.ask(*new), client.stock()

            told = [message["content"] for message in client.messages if message["role"] != "assistant"]
            for words in (*told, TOOLS[0]["function"]["description"]):
                assert stock.count(words) <= text.count(words) <= max(stock.count(words), 1), words
            if client.prompt.ids is None:
                assert text == stock or "drop" in policy
                assert (client.prompt.fallback is None) == ("sampled" not in policy)
            else:
                kept = last + sampled
                assert client.ids[: len(kept)] == kept
                assert stock.endswith(checkpoint.decode(client.ids[len(kept) :]))
                assert client.renderings <= 4


def test_sampled_falls_back_in_an_ordinary_conversation_only_where_the_profile_warns_of_it(case):
    client = Client(case.named, tokens="sampled", tools=case.tools)
    client.ask(user("Q"))
    for reply, *new in [*[case.calls("Oslo")] * bool(case.tools), (case.says("Aye"), user("R"))]:
        client.answer(reply, "Aye", ends(case.named)[0])
        client.ask(*new)
        assert client.prompt.fallback is None or "`sampled`" in " ".join(case.named.profile.doubts)


def test_a_question_that_follows_no_reply_reaches_the_model(case):
    policy = random.Random(case.name).choice(POLICIES)
    generation_prompt = case.named.render([user("Said")], tools=case.tools).partition("Said")[2]
    for reply, following in [(case.says("Aye"), user("Said 2")), *[case.calls("Said 2")] * bool(case.tools)]:
        client = Client(case.named, *policy, tools=case.tools)
        client.ask(user("Said 0"), user("Said 1"))
        client.answer(reply, "Aye", ends(case.named)[0])
        text = client.ask(following, user("Said 3"))
        assert list(dict.fromkeys(re.findall(r"Said (\d)", text))) == list("0123")
        if case.named.profile.alternation.mends:
            assert text.endswith("Said 3" + generation_prompt)
        elif policy == POLICIES[0]:
            assert text == client.stock()


def test_the_boundaries_frame_each_turn_and_split_a_prompt_exactly(case):
    checkpoint = case.unnamed
    boundaries, ids = checkpoint.profile.boundaries, checkpoint.vocabulary.ids
    assert not [
        marker for marker in boundaries if re.search("think|tool.?call|arg_|channel", marker, re.IGNORECASE)
    ]

    text = checkpoint.render([user("Q1"), case.says("A1"), user("Q2"), case.says("A2"), user("Q3")])
    opener = text[text.index("A1") + 2 : text.index("Q2")].removeprefix(checkpoint.profile.closer)
    framing = [token for token in checkpoint.vocabulary.special.values() if token in opener]
    assert set(framing) <= set(boundaries)

    tokenized = []

    async def encode(text):
        tokenized.append(text)
        return checkpoint.encode(text)

    async def cached():
        cache = PieceCache({marker: ids[marker] for marker in boundaries}, encode, 2**20)
        await cache.encode(text.replace("Q3", "Other"), "owner")
        return await cache.encode(text, "owner")

    assert asyncio.run(cached()) == checkpoint.encode(text)
    between = text[text.index("Q1") : text.index("Q3")]
    if any(token in between for token in checkpoint.vocabulary.special.values()):
        assert "Q1" not in tokenized[-1]
