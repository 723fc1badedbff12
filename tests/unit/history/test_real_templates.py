"""Random conversations on each of the real templates."""

import random
import re

from tests.unit.history.chats import TOOLS, Chat, assistant, calling, result, sampling, system, user
from tests.unit.history.models import MOVE_THEIR_TOOLS, decode, each_shared_template, encode, index, shared
from turnstile.history.policy import Fallback

PIECES = ["hel", "lo", " ", "\n", " café", "好", "🙂", "."]
ENDINGS = ["marker", "shown marker", "eos", "stop", "shown stop", "length", "tool call"]
CONVERSATIONS = 8


def conversations(name, *policies):
    """Chats, with a system message and tools where the template takes them, and the turns to play in each."""
    model, chance = shared(name), random.Random(name)
    openings = [opening for opening in ([], [system("Be brief.")]) if model.try_render([*opening, user("Q")])]
    takes_tools = "Rain" in (model.try_render([user("Q"), calling(), result("Rain")], tools=TOOLS) or "")
    for number in range(CONVERSATIONS):
        tools = TOOLS if takes_tools and number // 2 % 2 else None
        endings = chance.sample(ENDINGS, len(ENDINGS))
        turns = [(chance.choices(PIECES, k=chance.randrange(5)), ending) for ending in endings]
        yield Chat(model, *chance.choice(policies), openings[number % len(openings)], tools=tools), turns


def play(chat, turn, pieces, ending):
    """Answer the last prompt. Returns the reply's ids, its visible message, and the next message."""
    model, tokens, text = chat.model, sampling(*pieces), "".join(pieces)
    marker, following = model.profile.end_of_turn[0].text, user(f"Question {turn}?")
    match ending:
        case "tool call" if chat.arguments["tools"]:
            chat.answer(tokens + sampling(model.eos), parsed=calling())
            return tokens, calling(), result(f"Rain {turn}.")
        case "marker":
            text = chat.answer(tokens + sampling(marker))
        case "shown marker" if model.vocabulary.id_of(marker):
            assert chat.answer(tokens + sampling(marker), include=True, shows_special=True) == text + marker
        case "eos":
            chat.answer(tokens + sampling(model.eos))
        case "stop":
            chat.answer(tokens + sampling("ST", "OP"), stop=["STOP"])
        case "shown stop":
            tokens, text = tokens + sampling("ST", "OP"), text + "STOP"
            chat.answer(tokens, stop=["STOP"], include=True)
        case _:
            chat.answer(tokens)
    # A marker of plain text takes the reply's last line break with it.
    return tokens if decode(tokens) == text else tokens[:-1], assistant(text), following


@each_shared_template
def test_under_the_defaults_the_prompt_is_the_rendering_of_the_visible_messages(name):
    model = shared(name)
    for chat, turns in conversations(name, ("template", "canonical")):
        visible = [*chat.messages, user("Hello?")]
        chat.ask(visible[-1])
        for turn, (pieces, ending) in enumerate(turns):
            visible += play(chat, turn, pieces, ending)[1:]
            assert chat.ask(visible[-1]) == encode(model.render(visible, **chat.arguments))
        assert not model.bos or not chat.text.startswith(model.bos * 2)


@each_shared_template
def test_under_sampled_each_prompt_extends_the_last_and_its_reply(name):
    model = shared(name)
    for chat, turns in conversations(name, ("template", "sampled"), ("keep", "sampled")):
        last = chat.ask(user("Hello?"))
        for turn, (pieces, ending) in enumerate(turns):
            tokens, _, following = play(chat, turn, pieces, ending)
            tokens += sampling("ST", "OP") if (ending, chat.policy.stop_words) == ("stop", "keep") else []
            ids = chat.ask(following)
            rendered = model.render(chat.prompt.messages, **chat.arguments)
            moved = re.search(r"AVAILABLE_TOOLS|Be brief", rendered.rpartition("</s>")[2])
            if name in MOVE_THEIR_TOOLS and moved:
                assert (ids, chat.prompt.fallback) == (encode(rendered), Fallback.TEMPLATE)
                last = ids
                continue
            assert (ids[: len(last) + len(tokens)], chat.prompt.fallback) == (last + tokens, None)

            # What is added is the template's own, from the reply's closer on.
            added = decode(ids[len(last) + len(tokens) :])
            plain = chat.messages[-2] if following["role"] == "tool" else assistant("Aye")
            rendered = model.render([*chat.messages[:-2], plain, following], **chat.arguments)
            assert rendered.endswith(added)
            assert following["content"] in added
            if following["role"] == "user":
                skipped = rendered.removesuffix(added).rpartition("Aye")[2]
                assert skipped in ("", model.profile.closer.partition(model.profile.end_of_turn[0].text)[0])
            last = ids


@each_shared_template
def test_keep_and_drop_change_nothing_but_the_end_of_each_reply(name):
    model, texts = shared(name), {}
    for stop_words in ("template", "keep", "drop"):
        chat = Chat(model, stop_words)
        for _ in range(2):
            chat.ask(user("Q"))
            chat.answer(sampling("Aye", "STOP"), stop=["STOP"])
        chat.ask(user("R"))
        texts[stop_words] = chat.text
        assert chat.prompt.fallback is None

    closer, terminator = model.profile.closer, model.profile.layout.terminator
    assert bool(terminator) == (
        index()[name]["end_class"] not in ("next_turn_opener", "eos_not_stored", "plain_text")
    )
    assert texts["template"].count("Aye" + closer) == 2
    assert texts["keep"] == texts["template"].replace("Aye", "AyeSTOP")
    assert texts["drop"] == texts["template"].replace("Aye" + closer, "Aye" + closer.replace(terminator, ""))
