"""A reply ends on the right token, and its usage, ids and logprobs end there too."""

import pytest

from tests.support.apis import ask_later, ended, user
from tests.support.checkpoint import prompt_ids
from tests.support.prompts import END, EOS
from tests.support.script import ids, say
from tests.support.shapes import BLOCK, BLOCKS, SENTENCE, SLOPE, logprobs, talking, text_of

TAIL = " one two three four five six"
(THREE,) = ids(" three")

ENDINGS = {
    "string": (TAIL, {"stop": "o thr"}, " one tw", "stop", "o thr"),
    "pattern": (TAIL, {"stop_regex": "th[a-z]e"}, " one two ", "stop", "thre"),
    "token id": (TAIL, {"stop_token_ids": [THREE]}, " one two", "stop", THREE),
    "end of turn": (f" one two{END}\n", {}, " one two", "turn", None),
}
"""The script's end, the request's fields, what is shown of that end, and why. Each takes three tokens."""

WAYS = [("chat", False), ("chat", True), ("completions", True), ("responses", True), ("messages", False)]


def quoting(api, tail):
    """A prompt that has the end of the reply in it, which is where an n-gram proposer looks for drafts."""
    quote = text_of(SENTENCE) + tail.partition(END)[0]
    return {"prompt": quote} if api == "completions" else {"messages": [user(quote)]}


@pytest.mark.parametrize(("api", "stream"), WAYS)
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_reply_is_cut_exactly(shape, ending, api, stream):
    tail, fields, shown, why, stop = ENDINGS[ending]
    lead = talking(shape.lead)
    script = say(*lead, tail.replace(END, EOS) if api == "completions" else tail, burst=5, step_ms=2)
    answer = shape.ask(api, script, stream=stream, **quoting(api, tail), **fields)
    assert (answer.text.lstrip(), answer.tokens) == ((text_of(lead) + shown).lstrip(), len(lead) + 3)
    unnamed = (api, ending) == ("messages", "token id")  # There, only a string is a stop sequence.
    assert (answer.finish, answer.stop) == ended(api, "turn" if unnamed else why, stop)
    assert shape.server.emitted(script) < 1800


@pytest.mark.parametrize("ending", [*ENDINGS, "length"])
def test_what_a_step_made_past_the_end_is_dropped(shape, ending):
    tail, fields, *_ = ENDINGS.get(ending, (TAIL, {}))
    in_mid_step = []
    for shift in range(3):
        lead = talking(shape.lead + shift)
        said, script = [*lead, *ids(tail)[:3]], say(*lead, tail, burst=5, slope=SLOPE)
        asked = quoting("chat", tail) | fields | ({"max_tokens": len(said)} if ending == "length" else {})
        events = shape.ask(
            "chat", script, stream=shift == 1, logprobs=True, return_token_ids=True, **asked
        ).events
        choices = [choice for event in events for choice in event["choices"]]
        entries = [entry for choice in choices for entry in (choice["logprobs"] or {}).get("content", ())]
        assert [token for choice in choices for token in choice.get("token_ids") or ()] == said
        assert [entry["logprob"] for entry in entries] == logprobs(len(said))
        usage = events[-1]["usage"]
        prompt = prompt_ids(asked["messages"])
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), len(said))
        shape.server.emitted(script)
        in_mid_step.append(len(said) not in shape.server.events(script, "end")[0]["step_ends"])
    assert any(in_mid_step)


def test_a_load_that_the_cache_cannot_hold_is_cut_and_counted_exactly(shape):
    """Each has its own prompt and length. The prompts fit in the caches together, and the replies do not."""
    server, before, places = shape.server, shape.server.metrics(), range(8 * shape.engines)
    length = (BLOCKS // 8 - 2) * BLOCK
    prompts = [[1000 + place] * length for place in places]
    leads = [talking(6 * BLOCK + place) for place in places]
    scripts = [say(*lead, TAIL, burst=3, step_ms=50) for lead in leads]
    answers = [
        ask_later(server, "completions", script, prompt=prompt, max_tokens=1000, stop="o thr", stream=True)
        for script, prompt in zip(scripts, prompts, strict=True)
    ]
    assert [(answer.result().text, answer.result().tokens) for answer in answers] == [
        (f"{text_of(lead)} one tw", len(lead) + 3) for lead in leads
    ]
    after = server.metrics()
    expected = {
        "vllm:request_success_total": len(leads),
        "vllm:prompt_tokens_total": sum(map(len, prompts)),
        "vllm:generation_tokens_total": sum(len(lead) + 3 for lead in leads),
        "turnstile_endings_total": len(leads),
        "turnstile_aborts_total": 0,
    }
    assert {name: after(name) - before(name) for name in expected} == expected
    assert after("vllm:num_preemptions_total") > before("vllm:num_preemptions_total")
    assert {server.given(script)["engine"] for script in scripts} == set(range(shape.engines))


@pytest.mark.parametrize("shape", ["speculating"], indirect=True)
def test_drafts_are_accepted_and_rejected(shape):
    """The proposer expects the sentence to go on, and the reply breaks off in the middle of it."""
    before, said = shape.server.metrics(), [*SENTENCE * 4, *SENTENCE[:3], *ids(" no", END)]
    answer = shape.ask("chat", say(*said))
    assert (answer.text.lstrip(), answer.tokens) == (text_of(said[:-1]).lstrip(), len(said))
    after = shape.server.metrics()
    drafted, accepted = (
        after(name) - before(name)
        for name in ("vllm:spec_decode_num_draft_tokens_total", "vllm:spec_decode_num_accepted_tokens_total")
    )
    assert 2 * len(SENTENCE) <= accepted < drafted
