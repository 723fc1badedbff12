"""The whole path on SmolLM2-135M-Instruct, as `make serve` runs it."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.apis import ask, assistant, user
from tests.support.checkpoint import MODEL
from tests.support.processes import eventually
from tests.support.server import KEY, NAME, ROOT
from tests.support.trajectories import Trajectory

COUNT = [user("Count from 1 to 10, separated by commas.")]


@pytest.fixture(scope="module")
def chat(real_server):
    def create(messages, extra=None, **fields):
        fields = {"temperature": 0, "max_tokens": 40} | fields
        return real_server.openai().chat.completions.create(
            model=NAME, messages=messages, extra_body=extra, **fields
        )

    return create


def test_a_stop_cuts_the_text_that_the_model_would_have_written(chat):
    whole = chat(COUNT, max_tokens=20).choices[0].message.content
    stop = whole[len(whole) // 2 :][:6]
    streamed = chat(COUNT, stop=["", *(f"never {n}" for n in range(5)), stop], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in streamed) == whole[: whole.index(stop)]


def test_an_end_of_text_left_in_history_changes_nothing(chat):
    def recall(leftover):
        history = [user("My name is Ada."), assistant(f"Hello, Ada!{leftover}"), user("What is my name?")]
        answer = chat(history, {"return_token_ids": True}, max_tokens=12)
        return answer.prompt_token_ids, answer.choices[0].message.content

    assert recall("<|endoftext|>") == recall("")


def test_a_hang_up_frees_the_engine(real_server, chat):
    before = real_server.metric("turnstile_aborts_total", cause="disconnect")
    with chat(COUNT, {"ignore_eos": True}, stream=True, max_tokens=4000) as chunks:
        next(chunks)
    eventually(lambda: real_server.metric("turnstile_aborts_total", cause="disconnect") == before + 1)
    eventually(lambda: real_server.metric("vllm:num_requests_running") == 0)


def test_a_json_schema_holds_beside_stops(chat):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    choice = chat([user("Is water wet? Answer in JSON.")], response_format=wanted, stop='"no').choices[0]
    assert (list(json.loads(choice.message.content)), choice.finish_reason) == (["ok"], "stop")


@pytest.mark.parametrize("penalty", [{"no_repeat_ngram_size": 2}, {"repetition_penalty": 1.5}])
def test_penalties_give_the_same_tokens_as_transformers(chat, penalty):
    messages = [user("Say 'the cat sat' five times.")]
    prompt = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    expected, plain = (
        model.generate(**prompt, do_sample=False, max_new_tokens=16, **fields)[
            0, prompt["input_ids"].shape[1] :
        ].tolist()
        for fields in (penalty, {})
    )
    assert expected != plain
    assert (
        chat(messages, {"return_token_ids": True, **penalty}, max_tokens=16).choices[0].token_ids == expected
    )


def test_a_trajectorys_logprobs_are_those_of_one_forward_pass_over_its_ids(real_server):
    episode, messages = Trajectory(real_server), []
    for question, fields in (
        ("Make up a word.", {"stream": True}),
        ("Count from 1 to 10, separated by commas.", {"stop": "3", "temperature": 0}),
        ("Make up a longer one.", {"temperature": 1.5, "top_k": 20}),
    ):
        messages.append(user(question))
        fields = {"temperature": 1, "seed": 0, "max_tokens": 12} | fields
        messages.append(assistant(ask(episode, "chat", None, messages=messages, **fields).text))
    (rollout,) = episode.rollouts()

    ids, sampled = torch.tensor(rollout["token_ids"]), torch.tensor(rollout["loss_mask"]).bool()
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(ids[None]).logits[0, :-1]
    expected = logits.log_softmax(-1).gather(1, ids[1:, None])[sampled[1:], 0].tolist()
    recorded = [logprob for logprob in rollout["logprobs"] if logprob is not None]
    assert (len(rollout["turns"]), recorded) == (3, pytest.approx(expected, abs=0.001))


def test_the_readmes_example_runs(real_server, capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    example = (
        example.replace("http://127.0.0.1:8000", real_server.url).replace(MODEL, NAME).replace("unused", KEY)
    )
    exec(example, {})
    printed = capsys.readouterr().out
    assert printed.strip() in (ROOT / "README.md").read_text().replace("# ", "")
    assert printed.strip()
