"""An agent's turn that outgrows the context."""

import pytest

from tests.support.apis import assistant, post, user
from tests.support.loops import TASK, step, steps
from tests.support.prompts import DROP, END, KEEP, SAMPLED, prompt_for
from tests.support.script import say


def truncated(server, api, messages, **fields):
    """The prompt, and how many turns and steps it left out."""
    script = say("Not yet.", END)
    response = post(server, api, script, messages=messages, truncation="auto", **fields)
    assert response.status_code == 200, response.text
    turns, dropped = (int(response.headers[f"Turnstile-Dropped-{what}"]) for what in ("Turns", "Steps"))
    assert (f'"dropped_steps":{dropped}' in response.text) == (api != "messages")
    return server.given(script)["prompt"], turns, dropped


def test_the_task_and_the_newest_steps_stay(server, chat_api, stream):
    messages = [user("Hello"), assistant("Hi"), TASK, *steps(chat_api)]
    given, turns, dropped = truncated(server, chat_api, messages, stream=stream)
    assert (turns, 10 < dropped < 25) == (1, True)
    assert given == prompt_for(server, [TASK, *steps(chat_api, dropped)], chat_api)
    assert f"dropped_turns=1 dropped_steps={dropped}" in server.log


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("history", [{}, KEEP, DROP], ids=["template", "keep", "drop"])
def test_a_stored_loop_is_remembered_when_its_user_says_continue(server, api, history):
    fields = {"conversation": server.openai().conversations.create().id, "history": history}
    *_, dropped = truncated(server, api, [TASK, *steps(api)], **fields)
    given, *gone = truncated(server, api, [user("continue")], **fields)
    assert gone == [0, dropped]
    resent = [TASK, *steps(api, dropped), assistant("Not yet."), user("continue")]
    assert given == prompt_for(server, resent, api, history=history)


def test_sampled_ids_extend_the_shorter_prompt_and_report_what_it_lacks(server):
    fields = {"conversation": server.openai().conversations.create().id, "history": SAMPLED}
    first, _, dropped = truncated(server, "chat", [TASK, *steps("chat")], **fields)
    second, *gone = truncated(server, "chat", [user("continue")], **fields)
    assert (second[: len(first)], gone) == (first, [0, dropped])
    third, _, more = truncated(server, "chat", [user("And?"), *steps("chat", 30, 60)], **fields)
    assert third == prompt_for(server, [user("And?"), *steps("chat", 30 + more, 60)])


def test_a_newest_step_that_cannot_fit_is_still_refused(server):
    messages = [TASK, *steps("chat", stop=2), *step("chat", 2, words=9000)]
    error = post(server, "chat", say(), messages=messages, truncation="auto").json()["error"]
    assert error["code"] == "context_length_exceeded"
