"""The OpenAI Agents SDK, pydantic-ai and Vercel's AI SDK, as they come, on a reasoning model.

A dialogue is a list of roles and their words, in which the model's words are as it writes them.
"""

import asyncio
import json
from uuid import uuid4

import pytest
from openai import AsyncOpenAI
from websockets import InvalidStatus

from tests.clients.apps import (
    FOUND,
    INSTRUCTIONS,
    Chat,
    agents_sdk,
    ai_sdk,
    look,
    pydantic_ai,
    pydantic_ai_agent,
)
from tests.support.apis import ask, assistant, user
from tests.support.checkpoint import prompt_ids, tokenizer
from tests.support.prompts import END
from tests.support.script import say
from tests.support.server import KEY, NAME

ANSWER = ("assistant", "<think>I know that.</think>A way over.")
NEXT_QUESTION, NEXT_ANSWER = ("user", "Who uses one?"), ("assistant", "<think>Easy.</think>Walkers.")

every_app = pytest.mark.parametrize("app", [agents_sdk, pydantic_ai, ai_sdk])
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def question():
    """Each test has its own, or the server's notes from one could make up for what is lost in another."""
    return ("user", f"What is a stile? ({uuid4().hex[:8]})")


def step(word):
    call = json.dumps({"name": "look", "arguments": {"word": word}})
    return [
        ("assistant", f"<think>Look up {word}.</think><tool_call>{call}</tool_call>"),
        ("tool", FOUND[word]),
    ]


def tool_loop(question):
    return [question, *step("stile"), *step("fence"), ANSWER]


def prompt(*dialogue):
    turns = [("system", "Tools: look"), ("system", INSTRUCTIONS), *dialogue]
    return "".join(f"<|im_start|>{role}\n{words}{END}\n" for role, words in turns) + "<|im_start|>assistant\n"


def prompts_for(dialogue):
    """Each reply's prompt is all that came before it."""
    return [prompt(*dialogue[:place]) for place, (role, _) in enumerate(dialogue) if role == "assistant"]


def scripts_for(dialogue):
    return [say(words, END) for role, words in dialogue if role == "assistant"]


def prompts_given(server, scripts):
    return [tokenizer().decode(server.given(script)["prompt"]) for script in scripts]


def play(server, app, first_turn, **how):
    """Has the app take this turn and another, checks every prompt, and gives the replies that it showed."""
    dialogue = [*first_turn, NEXT_QUESTION, NEXT_ANSWER]
    questions, scripts = [words for role, words in dialogue if role == "user"], scripts_for(dialogue)
    with server.cued({questions[0]: scripts}):
        replies = app(Chat(f"{server.url}/v1", questions, **how))
    assert prompts_given(server, scripts) == prompts_for(dialogue)
    return replies


@every_app
@whole_and_streamed
def test_the_second_turn_sees_the_first(tuned, app, question, stream):
    assert play(tuned, app, [question, ANSWER], stream=stream) == ["A way over.", "Walkers."]


@every_app
@whole_and_streamed
def test_each_step_of_a_tool_loop_sees_the_reasoning_calls_and_results_before_it(
    tuned, app, question, stream
):
    assert play(tuned, app, tool_loop(question), stream=stream) == ["A way over.", "Walkers."]


@every_app
def test_so_it_does_with_the_default_history_policy_and_no_reasoning_parser(server, app, question):
    assert play(server, app, tool_loop(question)) == [ANSWER[1], NEXT_ANSWER[1]]


@whole_and_streamed
@pytest.mark.parametrize(
    ("app", "option"), [(agents_sdk, "store"), (pydantic_ai, "openai_store"), (ai_sdk, "store")]
)
def test_so_it_does_when_nothing_is_stored(tuned, app, option, question, stream):
    replies = play(tuned, app, tool_loop(question), stream=stream, options={option: False})
    assert replies == ["A way over.", "Walkers."]


@pytest.mark.parametrize(
    ("app", "option"), [(agents_sdk, "conversation_id"), (pydantic_ai, "openai_conversation_id")]
)
def test_so_it_does_on_a_stored_conversation(tuned, app, option, question):
    options = {option: tuned.openai().conversations.create().id}
    assert play(tuned, app, tool_loop(question), options=options) == ["A way over.", "Walkers."]


def test_so_it_does_on_a_chain_that_pydantic_ai_follows_by_itself(tuned, question):
    options = {"openai_previous_response_id": "auto"}
    assert play(tuned, pydantic_ai, tool_loop(question), options=options) == ["A way over.", "Walkers."]


def test_where_the_ai_sdk_resends_the_question_and_results_with_each_step(tuned, question):
    dialogue, options = tool_loop(question), {"conversation": tuned.openai().conversations.create().id}
    with tuned.cued({question[1]: (scripts := scripts_for(dialogue))}):
        ai_sdk(Chat(f"{tuned.url}/v1", [question[1]], options=options))
    assert prompts_given(tuned, scripts) == prompts_for(dialogue)


def test_what_is_not_offered_says_so(server):
    compact = server.http.post("/v1/responses/compact", json={"input": "Hello"})
    assert (compact.status_code, "truncation" in compact.json()["error"]["message"]) == (405, True)
    with pytest.raises(InvalidStatus) as refused, server.openai().responses.connect():
        pass
    answer = refused.value.response
    assert (answer.status_code, b"no WebSocket mode" in answer.body) == (426, True)


def test_context_management_is_accepted_and_compacts_nothing(server):
    messages, script = [user("word " * 2000), assistant("Yes."), user("And?")], say(END)
    wish = [{"type": "compaction", "compact_threshold": 1000}]
    ask(server, "responses", script, messages=messages, context_management=wish)
    assert server.given(script)["prompt"] == prompt_ids(messages)


def stop_and_go_on(server, app, question, **options):
    """Gives what the user saw of the first reply, what the engine made of it, and the second's prompt."""
    stopped, second = say("<think>Hm.</think>Well, now", step_ms=20), say(NEXT_ANSWER[1], END)
    chat = Chat(f"{server.url}/v1", [question[1], NEXT_QUESTION[1]], stream=True, stop="now", options=options)
    hang_ups = server.metric("turnstile_aborts_total", cause="disconnect")
    with server.cued({question[1]: [stopped], NEXT_QUESTION[1]: [second]}):
        seen, reply = app(chat)
    made = tokenizer().decode(server.made(stopped))
    assert server.metric("turnstile_aborts_total", cause="disconnect") == hang_ups + 1
    first_prompt, second_prompt = prompts_given(server, [stopped, second])
    assert (first_prompt, reply) == (prompt(question), "Walkers.")
    return f"<think>Hm.</think>{seen}", made, second_prompt


def assert_kept(question, seen, made, second_prompt):
    """The reply stands as far as it got, which may be a little further than the user saw."""
    kept = second_prompt.removeprefix(prompt(question)).partition(END)[0]
    assert second_prompt == prompt(question, ("assistant", kept), NEXT_QUESTION)
    assert kept.startswith(seen)
    assert made.startswith(kept)


@pytest.mark.parametrize(
    ("app", "options"),
    [(pydantic_ai, {}), (ai_sdk, {"store": False}), (ai_sdk, {"extra_body": {"on_disconnect": "keep"}})],
)
def test_stop_frees_the_engine_and_the_chat_goes_on_from_the_half_reply(tuned, app, options, question):
    assert_kept(question, *stop_and_go_on(tuned, app, question, **options))


@pytest.mark.parametrize("app", [agents_sdk, ai_sdk])
def test_or_from_the_question_if_the_sdk_does_not_resend_that_half(tuned, app, question):
    *_, second_prompt = stop_and_go_on(tuned, app, question)
    assert second_prompt == prompt(question, NEXT_QUESTION)


@pytest.mark.parametrize(
    ("app", "option"), [(agents_sdk, "conversation_id"), (pydantic_ai, "openai_conversation_id")]
)
def test_a_stored_conversation_can_keep_a_turn_that_was_stopped(tuned, app, option, question):
    options = {option: tuned.openai().conversations.create().id, "extra_body": {"on_disconnect": "keep"}}
    assert_kept(question, *stop_and_go_on(tuned, app, question, **options))


def test_by_default_a_stored_conversation_has_nothing_of_a_turn_that_was_stopped(tuned, question):
    conversation = tuned.openai().conversations.create().id
    *_, second_prompt = stop_and_go_on(tuned, agents_sdk, question, conversation_id=conversation)
    assert second_prompt == prompt(NEXT_QUESTION)


def test_pydantic_ais_count_before_each_request_is_the_length_of_its_prompt(tuned, question):
    from pydantic_ai import UsageLimitExceeded, UsageLimits

    def run_within(tokens, scripts):
        limits = UsageLimits(input_tokens_limit=tokens, count_tokens_before_request=True)
        with tuned.cued({question[1]: scripts}):
            return pydantic_ai_agent(f"{tuned.url}/v1").run_sync(question[1], usage_limits=limits)

    free, limited = scripts_for(tool_loop(question)), scripts_for(tool_loop(question))
    assert run_within(None, free).output == "A way over."
    needed = sum(len(tuned.given(script)["prompt"]) for script in free)
    with pytest.raises(UsageLimitExceeded, match=f"next request would exceed .*input_tokens={needed}\\b"):
        run_within(needed - 1, limited)
    assert [len(tuned.events(script, "start")) for script in limited] == [1, 1, 0]


@pytest.mark.parametrize("mode", ["ToolOutput", "NativeOutput", "PromptedOutput"])
def test_pydantic_ai_gets_its_output_type_in_each_mode(tuned, question, mode):
    import pydantic_ai as sdk
    from pydantic import BaseModel

    class Meaning(BaseModel):
        text: str

    answer = {"text": "A way over."}
    said = {"name": "final_result", "arguments": answer} if mode == "ToolOutput" else answer
    words = f"<tool_call>{json.dumps(said)}</tool_call>" if mode == "ToolOutput" else json.dumps(said)
    with tuned.cued({question[1]: [say(f"<think>I know that.</think>{words}", END)]}):
        agent = pydantic_ai_agent(f"{tuned.url}/v1")
        assert agent.run_sync(question[1], output_type=getattr(sdk, mode)(Meaning)).output == Meaning(
            **answer
        )


def hand_off(server, question, scripts, memory):
    """One agent hands the question to another, which then takes a second turn. Gives every prompt."""
    import agents

    agents.set_tracing_disabled(True)

    async def talk():
        async with AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            shared = {"instructions": INSTRUCTIONS, "model": agents.OpenAIResponsesModel(NAME, client)}
            expert = agents.Agent(name="expert", tools=[agents.function_tool(look)], **shared)
            how = {
                "client": {"session": agents.SQLiteSession("chat")},
                "conversation": {"conversation_id": (await client.conversations.create()).id},
                "chain": {"auto_previous_response_id": True},
                "session": {"session": agents.OpenAIConversationsSession(openai_client=client)},
            }[memory]
            desk = agents.Agent(name="desk", handoffs=[expert], **shared)
            first = await agents.Runner.run(desk, question[1], **how)
            how |= {"previous_response_id": first.last_response_id} if memory == "chain" else {}
            await agents.Runner.run(expert, NEXT_QUESTION[1], **how)

    with server.cued({question[1]: scripts}):
        asyncio.run(talk())
    return prompts_given(server, scripts)


@pytest.mark.parametrize("memory", ["client", "conversation", "chain", "session"])
def test_a_handoff_gives_the_same_prompts_wherever_the_agents_sdk_keeps_its_history(tuned, question, memory):
    call = json.dumps({"name": "transfer_to_expert", "arguments": {}})
    transfer = ("assistant", f"<think>Not for me.</think><tool_call>{call}</tool_call>")
    result = ("tool", json.dumps({"assistant": "expert"}))
    dialogue = [question, transfer, result, *tool_loop(question)[1:], NEXT_QUESTION, NEXT_ANSWER]
    first, *later = prompts_for(dialogue)
    expected = [first.replace("Tools: look", "Tools: transfer_to_expert"), *later]
    assert hand_off(tuned, question, scripts_for(dialogue), memory) == expected


def test_the_agents_sdks_pop_item_takes_a_replys_reasoning_with_its_message(tuned, question):
    import agents

    client = tuned.openai()
    conversation = client.conversations.create().id
    ask(tuned, "responses", say(ANSWER[1], END), messages=[user(question[1])], conversation=conversation)

    def kinds():
        return [item.type for item in client.conversations.items.list(conversation, order="asc")]

    async def pop():
        async with AsyncOpenAI(base_url=f"{tuned.url}/v1", api_key=KEY) as own:
            session = agents.OpenAIConversationsSession(conversation_id=conversation, openai_client=own)
            return await session.pop_item()

    assert kinds() == ["message", "reasoning", "message"]
    assert (asyncio.run(pop())["role"], kinds()) == ("assistant", ["message"])
