"""A rolling upgrade: the first release and this one serve one Valkey, and turns alternate between them."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from itertools import product
from uuid import uuid4

import pytest

from tests.support.apis import ask, events_of, post, user
from tests.support.episodes import Episode
from tests.support.first_release import FIRST_RELEASE, first_release
from tests.support.live import Running
from tests.support.open_responses import assert_conforms
from tests.support.processes import Valkey, eventually
from tests.support.prompts import END, SAMPLED
from tests.support.script import ids, say
from tests.support.server import FORKED, OTHER_KEY, ROOT, Server
from tests.support.talkers import listed
from turnstile.api.open_responses import conforming_response

OLD, NEW = 0, 1

CANONICAL, AS_SAID = ids("hello"), ids("hel", "lo")
"""The model always says the second, so a prompt shows whether the other release's notes were used."""


def unpack_the_first_release(folder):
    if not version("vllm").startswith("0.35."):
        pytest.skip("the first release runs on vLLM 0.35 alone")
    parts = [first_release(folder, part) for part in ("gateway", "plugins")]
    return os.pathsep.join(map(str, [*parts, ROOT]))


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    """The old one and the new one."""
    path = unpack_the_first_release(tmp_path_factory.mktemp(FIRST_RELEASE))
    with ExitStack() as running:
        valkey = running.enter_context(Valkey(tmp_path_factory.mktemp("valkey")))
        servers = [
            running.push(Server(tmp_path_factory.mktemp(name), TURNSTILE_STORE=valkey.url, **FORKED, **code))
            for name, code in (("old", {"PYTHONPATH": path}), ("new", {}))
        ]
        listings = [server.ready().http.get("/v1/conversations").is_success for server in servers]
        assert listings == [False, True], "only the new release lists conversations"
        yield servers


@pytest.fixture(params=[(OLD, NEW), (NEW, OLD)], ids=["old first", "new first"])
def pair(request, replicas):
    return [replicas[side] for side in request.param]


class Talk:
    """A conversation or a chain, which checks the prompt of each turn that it takes."""

    def __init__(self, conversation=None, tokens="canonical"):
        self.conversation, self.tokens = conversation, tokens
        self.questions, self.responses = [], []

    def turn(self, server, api="responses", instructions=None, **fields):
        question, script = f"Question {len(self.responses)}", say("hel", "lo", END, step_ms=2)
        if self.conversation:
            fields["conversation"] = self.conversation
        elif self.responses:
            fields["previous_response_id"] = self.responses[-1]
        fields |= {"history": SAMPLED} if self.tokens == "sampled" else {}
        fields |= {"instructions": instructions} if instructions else {}
        self.responses.append(ask(server, api, script, messages=[user(question)], **fields).id)

        # Other instructions have the earlier replies tokenized afresh. So does a patch, on the old release.
        count = len(self.questions)
        afresh = [count] if self.tokens == "canonical" else range(count + 1) if instructions else [0]
        allowed = [self._history(instructions, replies) + asking(question) for replies in afresh]
        assert server.given(script)["prompt"] in allowed
        self.questions.append(question)

    def _history(self, instructions, afresh):
        history = ids(f"<|im_start|>system\n{instructions}{END}\n") if instructions else []
        for number, earlier in enumerate(self.questions):
            history += asking(earlier) + (CANONICAL if number < afresh else AS_SAID) + ids(f"{END}\n")
        return history


def asking(question):
    return ids(f"<|im_start|>user\n{question}{END}\n<|im_start|>assistant\n")


def new_conversation(server, **fields):
    return server.openai().conversations.create(**fields).id


def items_in(server, conversation):
    return list(server.openai().conversations.items.list(conversation, order="asc"))


def status(server, path):
    return server.http.get(f"/v1/{path}").status_code


def test_under_load_turns_alternate_between_the_releases_and_every_prompt_is_right(replicas):
    def talk(plan):
        first, chained, (tokens, clock) = plan
        talk = Talk(None if chained else new_conversation(replicas[first]), tokens)
        # A chain's links name 32 ancestors, so this one needs more than one link.
        for number in range(36 if chained and first == OLD else 10):
            api = "responses" if chained or clock or number % 3 else "chat"
            instructions = f"It is {number // 3} o'clock." if clock else None
            talk.turn(replicas[(first + number) % 2], api, instructions, stream=number % 4 < 2)
        return talk

    policies = [("canonical", False), ("sampled", False), ("sampled", True)]
    with ThreadPoolExecutor(12) as clients:
        talks = list(clients.map(talk, product([OLD, NEW], [False, True], policies)))

    old, new = replicas
    for talk in talks:
        if talk.conversation:
            assert items_in(old, talk.conversation) == items_in(new, talk.conversation)
            assert len(items_in(old, talk.conversation)) == 2 * len(talk.questions)
        else:
            for response in talk.responses[-2:]:
                stored, given = (one.http.get(f"/v1/responses/{response}").json() for one in replicas)
                assert conforming_response(stored) == given


def test_what_the_old_release_stored_conforms_and_can_be_streamed(replicas):
    old, new = replicas
    path = f"/v1/responses/{ask(old, 'responses', say('Hi', END), background=True, stream=True).id}"
    events = events_of(new.http.get(path, params={"stream": True}).text)
    assert [event["delta"] for event in events if "delta" in event] == ["Hi"]
    assert_conforms(*events, new.http.get(path).json(), new.http.post(f"{path}/cancel").json())


def test_a_resent_transcript_finds_the_notes_of_either_release(pair, chat_api):
    episode = Episode(chat_api, user(uuid4().hex), history=SAMPLED, tools=None)
    assert [episode.turn(server, "hel", "lo") for server in pair * 2] == [(True, None)] * 4


@pytest.mark.parametrize(("pieces", "outcome"), [("hel lo", (True, None)), ("he llo", (False, "ambiguous"))])
def test_a_note_of_the_old_release_counts_among_its_siblings(pair, replicas, pieces, outcome):
    question = user(uuid4().hex)
    first, second = (Episode("chat", question, history=SAMPLED, tools=None) for _ in range(2))
    first.turn(pair[0], "hel", "lo")
    second.turn(pair[1], *pieces.split())
    assert first.turn(replicas[NEW], "Done.") == outcome
    assert second.turn(replicas[OLD], "Over.") == (True, None)


def test_a_note_of_the_old_release_is_not_used_for_other_reasoning(replicas):
    """These servers parse no reasoning, so the client says which part of the reply it was."""
    for thought, outcome in [("hello", (True, None)), ("other", (False, "no_note"))]:
        episode = Episode("chat", user(uuid4().hex), history=SAMPLED, tools=None)
        episode.turn(replicas[OLD], "hel", "lo")
        episode.replies[0]["reasoning"] = thought
        assert episode.turn(replicas[NEW], "Done.") == outcome


def test_a_turn_on_one_release_locks_the_other_out_and_can_be_cancelled_from_it(pair):
    here, there = pair
    conversation = new_conversation(there)
    running = Running(here, conversation=conversation)
    running.entry()
    assert post(there, "chat", say(END), conversation=conversation).status_code == 409
    assert running.cancel(there).stop == "cancelled"
    assert post(there, "chat", say(END), conversation=conversation).status_code == 200


def test_a_deleted_item_leaves_the_prompts_of_both_releases(pair):
    deleter, other = pair
    talk = Talk(new_conversation(other))
    for server in pair * 2:
        talk.turn(server)
    for item in items_in(other, talk.conversation)[2:4]:
        deleter.openai().conversations.items.delete(item.id, conversation_id=talk.conversation)
    del talk.questions[1]
    for server in (other, deleter):
        assert status(server, f"responses/{talk.responses[1]}") == 404
        talk.turn(server)


@pytest.mark.parametrize("link", [0, 1, 2])
def test_a_deleted_response_leaves_its_chain_on_both_releases(pair, link):
    deleter, other = pair
    talk = Talk()
    for server in pair * 2:
        talk.turn(server)
    deleter.openai().responses.delete(talk.responses[link])
    del talk.questions[link]
    for server in (other, deleter):
        assert status(server, f"responses/{talk.responses[link]}") == 404
        talk.turn(server)


def test_a_deleted_conversation_is_gone_from_both_releases_with_its_responses(pair, replicas):
    deleter, other = pair
    talk = Talk(new_conversation(other))
    for server in pair * 2:
        talk.turn(server)
    deleter.openai().conversations.delete(talk.conversation)
    for server in pair:
        paths = [f"conversations/{talk.conversation}", *(f"responses/{made}" for made in talk.responses)]
        assert {status(server, path) for path in paths} == {404}
        assert post(server, "chat", say(END), conversation=talk.conversation).status_code == 404
    assert talk.conversation not in listed(replicas[NEW])


def test_all_that_the_old_release_stored_is_listed_for_its_owner_alone(replicas):
    old, new = replicas
    made = {new_conversation(server) for server in (old, old, new) * 40}
    theirs = old.openai(OTHER_KEY).conversations.create().id
    # The new release looks for the old one's conversations now and then, and not at every request.
    eventually(lambda: made <= set(listed(new)), 600)
    ours = listed(new)
    assert (len(ours), theirs in ours) == (len(set(ours)), False)
    assert eventually(lambda: listed(new, OTHER_KEY), 600) == [theirs]


def test_neither_release_has_failed_a_request(replicas):
    for server in replicas:
        assert not re.search(r'HTTP/1.1" 5\d\d|Traceback', server.log.partition('/ready HTTP/1.1" 200')[2])
        assert server.metric("turnstile_store_errors_total") == 0
