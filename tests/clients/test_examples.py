"""The programs in examples/, run as their docstrings say, on the real model."""

import json
import os
import sys
from subprocess import PIPE, Popen

import pytest

from tests.support.checkpoint import tokenizer
from tests.support.server import KEY, ROOT


@pytest.fixture
def example(real_server):
    started = []

    def start(name, path=""):
        command = [sys.executable, ROOT / "examples" / name, real_server.url + path]
        started.append(
            Popen(command, stdin=PIPE, stdout=PIPE, env=os.environ | {"VLLM_API_KEY": KEY}, bufsize=0)
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def output(process, keys=None, already=b""):
    printed, _ = process.communicate(keys, timeout=600)
    assert process.returncode == 0
    return (already + printed).decode()


def test_the_stop_button_cancels_and_the_conversation_keeps_what_was_seen(example):
    process = example("stop_button.py")
    printed = output(process, b"\n", already=process.stdout.read(1))
    seen, _, after = printed.rpartition("\n\nfinish_reason: ")
    assert seen
    assert after == f"length, stop_reason: cancelled\nstored as incomplete: {seen!r}\n"


def test_the_react_loop_answers_from_the_real_observation(example):
    steps, _, answer = output(example("react_loop.py")).partition("Answer:")
    assert steps.endswith("Action: count[screws]\nObservation: 358\n")
    assert "358" in answer


def test_the_rollout_is_one_sequence_with_only_the_replies_unmasked(example):
    rollout = json.loads(output(example("rl_rollout.py")))
    tokens = list(zip(rollout["ids"], rollout["mask"], rollout["logprobs"], strict=True))
    given = tokenizer().decode([token for token, sampled, _ in tokens if not sampled])
    replies = given.split("<|im_start|>assistant\n")[1:]
    assert [reply.removeprefix("<|im_end|>")[:13] for reply in replies] == ["\n<|im_start|>"] * 2 + [""]
    assert sum(logprob for _, sampled, logprob in tokens if sampled) < 0


def test_an_example_takes_the_url_with_v1_too(example):
    assert "Answer:" in output(example("react_loop.py", "/v1/"))
