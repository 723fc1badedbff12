"""One engine on the real model, compared with transformers."""

import json
from collections import Counter

import numpy as np
import pytest

from tests.cpu import remote

CONTEXT = 128
CHUNK = 32
END_OF_TURN = 2
STORY = (
    "Ada kept the lighthouse for thirty years. Every night she climbed the stairs, trimmed the wick and "
    "wrote the weather in a green book. One winter a ship came too close to the rocks, and "
)


@pytest.fixture(scope="module")
def start_log(plugin):
    # Small enough that a few short prompts are prefilled in chunks and run the cache out of blocks.
    yield plugin(
        remote.start_engine,
        max_model_len=CONTEXT,
        max_num_batched_tokens=CHUNK,
        max_num_seqs=CHUNK,
        num_gpu_blocks_override=11,
    )
    plugin(remote.stop_engine)


@pytest.fixture(scope="module")
def generate(plugin, start_log):
    return lambda *requests, **options: plugin(remote.generate, requests, **options)


@pytest.fixture(scope="module")
def reference(spawn):
    return spawn()


@pytest.fixture(scope="module")
def story(reference):
    return reference(remote.encode, STORY)


@pytest.fixture(scope="module")
def question(reference):
    return reference(remote.encode_chat, "What is the capital of France?")


@pytest.fixture(scope="module")
def opening(reference):
    """A prompt that many words may follow."""
    return reference(remote.encode, "My favourite animal is the")


def greedy(max_tokens, **params):
    return {"temperature": 0, "max_tokens": max_tokens, **params}


def test_a_start_says_once_that_the_plugin_is_on(start_log):
    [line] = [line for line in start_log if "CPU plugin is on" in line]
    assert "no accelerator" in line
    assert "trying and testing" in line


def test_greedy_output_equals_transformers(generate, reference, question):
    [reply] = generate((question, greedy(32)))
    assert reply.ids == reference(remote.greedy, question, 32)
    assert reply.ids[-1] == END_OF_TURN


def test_a_mixed_batch_equals_transformers_through_chunks_and_preemption(plugin, generate, reference, story):
    prompts = [story, story[:1], story[3:20], story[5:], story[20:36]]
    assert len(story) > CHUNK
    before = plugin(remote.preemptions)
    replies = generate(*[(prompt, greedy(20)) for prompt in prompts])
    assert plugin(remote.preemptions) > before
    assert [reply.ids for reply in replies] == [reference(remote.greedy, prompt, 20) for prompt in prompts]


def test_a_prefix_cache_hit_equals_transformers(generate, reference, story):
    [first] = generate((story, greedy(12)))
    longer = story + first.ids + story[:5]
    [second] = generate((longer, greedy(12)), fresh=False)
    assert first.cached_tokens == 0
    assert second.cached_tokens > len(story)
    assert second.ids == reference(remote.greedy, longer, 12)


def test_a_reply_may_fill_the_context(generate, reference, story):
    prompt = (story * 4)[: CONTEXT - 3]
    [reply] = generate((prompt, greedy(None, prompt_logprobs=0)))
    assert reply.ids == reference(remote.greedy, prompt, 3)


def test_logprobs_equal_transformers(generate, reference, story, opening):
    params = greedy(4, logprobs=3, prompt_logprobs=2)
    for prompt, reply in zip((opening, story), generate((opening, params), (story, params)), strict=True):
        ids = prompt + reply.ids
        steps = reply.prompt_logprobs + reply.logprobs
        for step, token, expected in zip(steps, ids[1:], reference(remote.logprobs, ids[:-1]), strict=True):
            assert {token, expected.argmax()} <= step.keys()
            assert step == pytest.approx({token: expected[token] for token in step}, abs=1e-3)


def test_no_request_waits_for_a_compiler(plugin, generate, opening):
    generate((opening, {"max_tokens": 1, "logprobs": 1, "prompt_logprobs": 1, "min_p": 0.1}))
    assert plugin(remote.compiled_graphs) == 0


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"extra_args": {"no_repeat_ngram_size": 1}}, {"no_repeat_ngram_size": 1}),
        ({"extra_args": {"no_repeat_ngram_size": 2}}, {"no_repeat_ngram_size": 2}),
        ({"extra_args": {"no_repeat_ngram_size": 4}}, {"no_repeat_ngram_size": 4}),
        ({"repetition_penalty": 2.0}, {"repetition_penalty": 2.0}),
    ],
)
def test_repetition_controls_equal_transformers_and_spare_a_neighbour(generate, reference, ours, theirs):
    prompt = reference(remote.encode, "red green blue red green blue red green")
    controlled, neighbour = generate((prompt, greedy(12, **ours)), (prompt, greedy(12)))
    assert controlled.ids == reference(remote.greedy, prompt, 12, **theirs)
    assert neighbour.ids == reference(remote.greedy, prompt, 12)
    assert controlled.ids != neighbour.ids


@pytest.mark.parametrize("size", [3, 2**31 - 1])
def test_an_ngram_may_be_longer_than_the_history(generate, reference, story, size):
    [reply] = generate((story[:1], greedy(5, extra_args={"no_repeat_ngram_size": size})))
    assert reply.ids == reference(remote.greedy, story[:1], 5, no_repeat_ngram_size=min(size, CONTEXT))


@pytest.mark.parametrize("size", [-1, 2**31, 2.5, "2", True, [2]])
def test_a_bad_ngram_size_is_refused_before_it_reaches_the_engine(generate, opening, size):
    with pytest.raises(remote.RemoteError, match="VLLMValidationError: no_repeat_ngram_size"):
        generate((opening, greedy(1, extra_args={"no_repeat_ngram_size": size})))
    assert generate((opening, greedy(1)))[0].ids


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_a_penalty_counts_the_reply_so_far(generate, reference, opening, penalty):
    token = int(reference(remote.logprobs, opening)[-1].argmax())
    scores = reference(remote.logprobs, [*opening, token])[-1]
    rival = int(scores.argmax())
    # With this bias, saying the token again leads its rival by less than the penalty.
    params = greedy(2, logit_bias={token: float(scores[rival] - scores[token]) + 1})
    plain, penalised = generate((opening, params), (opening, {**params, penalty: 2.0}))
    assert (plain.ids, penalised.ids) == ([token, token], [token, rival])


def test_a_seed_fixes_the_reply_whatever_shares_the_batch(generate, opening, story):
    def seeded(seed):
        return opening, {"seed": seed, "max_tokens": 8}

    [alone] = generate(seeded(7))
    _, negative, same, other = generate((story, {"max_tokens": 8}), seeded(-7), seeded(7), seeded(8))
    assert same.ids == alone.ids
    assert alone.ids not in (negative.ids, other.ids)


def test_each_position_gets_fresh_noise(generate, opening):
    # With a bias this large, float32 rounds the model's own logits away, so every step is a uniform draw.
    flat = dict.fromkeys(range(1000, 1100), 1e12)
    [reply] = generate((opening, {"seed": 0, "max_tokens": 8, "logit_bias": flat}))
    assert len(set(reply.ids)) > 4


def test_the_choices_of_one_request_differ(generate, opening):
    first, second = generate((opening, {"n": 2, "seed": 0, "max_tokens": 8}))
    assert first.ids != second.ids


@pytest.mark.parametrize(
    ("params", "keep"),
    [
        ({"temperature": 0.4}, lambda p: p > 0),
        ({"top_k": 3}, lambda p: np.arange(len(p)) < 3),
        ({"top_p": 0.15}, lambda p: p.cumsum() - p < 0.15),
        ({"min_p": 0.5}, lambda p: p >= 0.5 * p[0]),
    ],
    ids=["temperature", "top_k", "top_p", "min_p"],
)
def test_samples_follow_the_distribution_asked_for(generate, reference, opening, params, keep):
    draws = 100
    scores = reference(remote.logprobs, opening)[-1].astype(float) / params.get("temperature", 1)
    tokens = np.argsort(-scores)
    chances = np.exp(scores[tokens]) / np.exp(scores).sum()
    chances *= keep(chances)
    chances /= chances.sum()

    replies = generate(*[(opening, {"seed": seed, "max_tokens": 1, **params}) for seed in range(draws)])
    counts = Counter(reply.ids[0] for reply in replies)
    assert counts.keys() <= set(tokens[chances > 0])
    assert [counts[token] / draws for token in tokens[:3]] == pytest.approx(chances[:3], abs=0.15)


def test_allowed_ids_and_bias_steer_only_their_own_request(generate, reference, opening):
    allowed = [500, 600, 700]
    limited, biased, plain = generate(
        (opening, greedy(1, allowed_token_ids=allowed)),
        (opening, greedy(1, logit_bias={800: 100})),
        (opening, greedy(1)),
    )
    scores = reference(remote.logprobs, opening)[-1]
    assert limited.ids == [max(allowed, key=lambda token: scores[token])]
    assert biased.ids == [800]
    assert plain.ids == [scores.argmax()]


def test_a_bad_word_is_never_said(generate, question):
    plain, censored = generate((question, greedy(10)), (question, greedy(10, bad_words=["Paris"])))
    assert "Paris" in plain.text
    assert "Paris" not in censored.text


def test_min_tokens_holds_the_end_back_exactly_that_long(generate, opening):
    [reply] = generate((opening, greedy(8, min_tokens=3, logit_bias={END_OF_TURN: 100})))
    assert reply.ids.index(END_OF_TURN) == 3


@pytest.mark.parametrize(("pattern", "text"), [("a", "a"), ("(a,){1,2}", "a,a,")])
def test_min_tokens_yields_only_when_a_grammar_allows_nothing_else(generate, opening, pattern, text):
    params = greedy(12, min_tokens=10, logit_bias={END_OF_TURN: 100}, grammar={"regex": pattern})
    [reply] = generate((opening, params))
    assert (reply.text, reply.finish_reason, reply.ids[-1]) == (text, "stop", END_OF_TURN)


def test_a_reply_follows_a_json_schema(generate, question):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    [reply] = generate((question, greedy(32, grammar={"json": schema})))
    assert json.loads(reply.text) == {"city": "Paris"}
