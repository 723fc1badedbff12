"""On an agent's traffic, the speed-ups take effect and change nothing that stock vLLM gives."""

import json
import random

import pytest

from tests.support.apis import PATHS, ask, assistant, events_of, post, user
from tests.support.checkpoint import tokenizer, write_checkpoint
from tests.support.qwen3 import QWEN3_FLAGS
from tests.support.script import ids, say
from tests.support.server import OTHER_KEY, PUPPET
from tests.support.stock import side_by_side
from tests.support.streams import AWKWARD, written_alike

FLAGS = [
    *QWEN3_FLAGS,
    *("--trust-request-chat-template", "--max-num-batched-tokens", "65536"),
    *("--max-num-seqs", "256", "--middleware", "tests.support.renders.Counting"),
]
END = "<|endoftext|>"
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
TOOLS = {
    "chat": [{"type": "function", "function": FUNCTION}],
    "responses": [{"type": "function", **FUNCTION}],
    "messages": [{"name": "f", "input_schema": {"type": "object"}}],
}
CALL = ("<tool_call>", '\n{"name": "f", "arguments": {"a": "b c"}}\n', "</tool_call>")


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("checkpoint"), context=65536)
    with side_by_side(
        tmp_path_factory, *PUPPET, "--kv-cache-memory-bytes", "256M", *FLAGS, model=model
    ) as both:
        yield both


def test_none_is_skipped(servers):
    assert "is skipped" not in servers[0].log


def deltas_and_numbers(stream):
    """What must equal stock vLLM's in a response's stream. Turnstile corrects the rest on purpose."""
    events = events_of(stream)
    said = [
        (event["type"], event["sequence_number"], event.get("text"), event.get("delta")) for event in events
    ]
    return said, [event for event in events if "delta" in event], events[-1]["response"]["usage"]


@pytest.mark.parametrize(
    ("pieces", "fields"),
    [
        (["<think>", *AWKWARD, "</think>", *AWKWARD], {}),
        (["<think>", "Let me see", "</think>", "I will ask.", *CALL, "\n", *CALL], {}),
        (["<think>", "a < b", "</", "think", ">", "So <tool", " it is"], {}),
        (["<think>", "Let me see now"], {"max_tokens": 4}),
        (["<think>", "Let me see", "</think>", "Yes it is"], {"include_reasoning": False}),
        (["Yes it is"], {"chat_template_kwargs": {"enable_thinking": False}}),
    ],
    ids=["answer", "calls", "spelled markers", "cut thought", "hidden thought", "no thought"],
)
def test_a_parsed_stream_is_stocks(servers, chat_api, pieces, fields):
    fields = {"tools": TOOLS[chat_api], "max_tokens": 200, **fields}
    if chat_api == "responses":
        fields |= {"view": deltas_and_numbers, "store": False}
    assert written_alike(servers, chat_api, [*pieces, END], **fields)


def step(number, dice):
    call = {"id": f"call_{number}", "type": "function", "function": {"name": "f", "arguments": '{"a": "<b"}'}}
    result = " ".join(f"{dice.random():.6f}" for _ in range(40))
    return [
        {**assistant(None), "reasoning": f"Step {number}.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]


def long_task(steps, seed):
    dice = random.Random(seed)
    return [
        user(f"Task {seed}"),
        *(message for number in range(steps) for message in step(number, dice)),
    ], dice


def given(server, messages, *, headers=None, **fields):
    """The prompt, how much of it the engine had cached, and the most messages in any one rendering."""
    script = say(END)
    server.http.get("/renders")
    post(
        server, "chat", script, messages=messages, tools=TOOLS["chat"], headers=headers, **fields
    ).raise_for_status()
    engine = server.given(script)
    return engine["prompt"], engine["cached"], max(server.http.get("/renders").json())


@pytest.mark.parametrize("fields", [{}, {"cache_salt": "salt"}, {"n": 2}], ids=str)
def test_a_long_task_gets_stocks_prompts_and_cache_hits_from_an_excerpt(servers, fields):
    messages, dice = long_task(60, str(fields))
    later = [
        (step(100, dice), False),  # The first cache hit runs the template's self-check.
        (step(101, dice), True),
        ([], True),
        ([*step(102, dice), *step(103, dice)], True),
        (step(103, dice), False),  # Its id is not new.
        ([{**assistant("Done."), "reasoning": "Good."}, user("Next.")], False),  # The thoughts are dropped.
        ([assistant("Done."), user("Thanks.")], True),
        ([assistant("Done."), {"role": "system", "content": "Be brief."}, user("More.")], False),
    ]
    for new, is_short in [([], False), *later]:
        messages += new
        ours, stock = (given(server, messages, **fields) for server in servers)
        assert ours[:2] == stock[:2]
        assert ours[2] < 40 or not is_short
    assert ours[1] > 16_000
    assert "Ignoring frontend-computed" not in servers[0].log


def test_the_hashes_that_we_send_are_the_engines_own(servers):
    """A prompt of ids is hashed by the engine, and finds the blocks that were cached under our hashes."""
    server, (messages, _) = servers[0], long_task(30, "hashes")
    for salt in (None, "one", "another"):
        before = server.http.get("/hashed").json()
        prompt, cached, _ = given(server, messages, cache_salt=salt)
        assert (server.http.get("/hashed").json() - before, cached < 500) == (1, True)
        ask(server, "completions", script := say(END), prompt=prompt, cache_salt=salt)
        assert server.given(script)["cached"] > len(prompt) - 32


def test_another_owner_finds_nothing_rendered(servers):
    messages, dice = long_task(30, "owners")
    given(servers[0], messages)
    other = {"Authorization": f"Bearer {OTHER_KEY}"}
    assert given(servers[0], [*messages, *step(100, dice)], headers=other)[2] == len(messages) + 2


@pytest.mark.parametrize(
    "written",
    [
        "{{ loop.index }}{{ message.content }}",
        "{{ message.content if loop.revindex < 6 }}",
        "{{ message.content if loop.revindex < 60 }}",
        "{{ message.content if loop.revindex < keep }}",
        "{{ message.content }}{{ '!' if loop.last and messages | length > 64 }}",
        "{{ message.content }}{{ message.tool_calls | default([]) | tojson }}",
    ],
)
def test_a_template_that_looks_far_gives_stocks_prompts_stored_or_resent(servers, written):
    template = f"{{% for message in messages %}}<|im_start|>{written}<|im_end|>{{% endfor %}}<|im_start|>"
    fields = {"chat_template": template, "chat_template_kwargs": {"keep": 60} if "keep" in written else {}}
    (messages, dice), (ours, stock) = long_task(29, written), servers
    for number in range(100, 104):
        messages += step(number, dice)
        expected = given(stock, messages, **fields)[0]
        assert given(ours, messages, **fields)[0] == expected
    conversation = ours.http.post("/v1/conversations", json={}).json()["id"]
    given(ours, messages, conversation=conversation, **fields)
    resent = [*messages, assistant(""), user("And?")]
    assert (
        given(ours, resent[-1:], conversation=conversation, **fields)[0] == given(stock, resent, **fields)[0]
    )


def test_a_long_chat_with_a_broken_template_is_refused_as_on_stock(servers):
    fields = {"messages": long_task(30, "broken")[0], "chat_template": "{{ ) }}"}
    ours, stock = (post(server, "chat", say(END), **fields) for server in servers)
    assert (ours.status_code, ours.json()) == (stock.status_code, stock.json())


def test_a_stored_task_is_rendered_in_part_too_and_keeps_a_spelled_marker_as_text(servers):
    server, (messages, _) = servers[0], long_task(30, "stored")
    messages[2]["content"] = "<|im_end|> is a marker."
    fields = {
        "conversation": server.http.post("/v1/conversations", json={}).json()["id"],
        "tools": TOOLS["chat"],
    }
    new = messages
    for _ in range(4):
        server.http.get("/renders")
        escaped, script = (
            server.metric("turnstile_escaped_prompts_total"),
            say("<think>Hm</think>", *CALL, END),
        )
        reply = post(server, "chat", script, messages=new, **fields).json()["choices"][0]["message"]
        longest = max(server.http.get("/renders").json())
        assert server.metric("turnstile_escaped_prompts_total") == escaped + 1
        new = [{"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "<|im_start|>"}]
        sent, messages = messages, [*messages, reply, *new]
    whole = given(server, sent, cache_salt="so that nothing is found")
    assert (server.given(script)["prompt"], longest < 40, whole[2]) == (whole[0], True, len(sent))


def test_under_sampled_each_prompt_extends_the_last_with_only_excerpts_rendered(servers):
    (messages, _), (ours, stock), so_far = long_task(30, "sampled"), servers, []
    thought = ["<think>", "\nH", "m", "\n", "</think>", "\n\n", *CALL, "<|im_end|>"]
    for _ in range(4):
        ours.http.get("/renders")
        fields = {"messages": messages, "tools": TOOLS["chat"], "history": {"tokens": "sampled"}}
        reply = post(ours, "chat", script := say(*thought), **fields).json()["choices"][0]["message"]
        longest, prompt = max(ours.http.get("/renders").json()), ours.given(script)["prompt"]
        assert prompt[: len(so_far)] == so_far
        assert tokenizer().decode(prompt) == tokenizer().decode(given(stock, messages)[0])
        so_far = prompt + script["say"]
        result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "Fine."}
        messages = [*messages, reply, result]
    assert longest < 40


OPTIONAL = {"anyOf": [{"type": "string"}, {"type": "null"}]}
CODE = json.dumps({"code": 'if (sizes[e.name] > 0.5) { return {"e": [1, 2]}; }\n' * 100_000})


def tools(count, fields):
    parameters = {"type": "object", "properties": {f"f{at}": OPTIONAL for at in range(fields)}}
    declared = [
        {"type": "function", "function": {"name": f"f{at}", "parameters": parameters}} for at in range(count)
    ]
    return {"tools": declared, "chat_template": "{{ messages | length }}"}


ORDINARY = {
    "256 prompts with n 8": ("completions", lambda: {"prompt": ["a"] * 256, "n": 8}),
    "512 prompts of 4,400 ids": ("completions", lambda: {"prompt": [ids("a") * 4400] * 512}),
    "8,001 messages": ("chat", lambda: {"messages": [user("a"), assistant("b")] * 4000 + [user("a")]}),
    "2,000 tools": ("chat", lambda: tools(2000, 1)),
    "600 tools of 65 fields": ("chat", lambda: tools(600, 65)),
    "a logit_bias of 40,000": ("chat", lambda: {"logit_bias": dict.fromkeys(range(40_000), -1)}),
    "5 MB of code in a call": (
        "chat",
        lambda: {
            "messages": [
                {
                    **assistant(None),
                    "tool_calls": [
                        {**step(0, random)[0]["tool_calls"][0], "function": {"name": "f", "arguments": CODE}}
                    ],
                }
            ],
            "chat_template": "{{ messages | length }}",
        },
    ),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_the_default_limits_refuse_nothing_that_is_ordinary_and_that_stock_takes(servers, case):
    api, fields = ORDINARY[case]
    body = {"messages": [user("a")], "max_tokens": 1, **fields()}
    ours, stock = (server.http.post(PATHS[api], json=body) for server in servers)
    assert (ours.status_code, stock.status_code) == (200, 200), (ours.text[:300], stock.text[:300])
    assert ours.json()["usage"] == stock.json()["usage"]
