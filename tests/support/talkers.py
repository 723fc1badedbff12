"""Clients that talk to a server as applications do, and write down what they were told."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count

import httpx
import openai

from tests.support.apis import assistant, user
from tests.support.processes import eventually
from tests.support.prompts import END
from tests.support.script import say
from tests.support.server import KEY, NAME

ACKNOWLEDGED, REFUSED, UNKNOWN = "acknowledged", "refused", "unknown"

REPLY = "Re: "
"""Begins every reply, so a call to the store that holds it is a commit."""


@dataclass
class Turn:
    """Every way of storing something stores two messages: the turn's name, and a reply that repeats it."""

    name: str
    way: str
    stream: bool = False
    keyed: bool = False
    conversation: str | None = None
    previous: "Turn | None" = field(default=None, repr=False)
    outcome: str | None = None
    id: str | None = None
    """Of the response, or of the conversation that it created."""
    error: str | None = None
    answer: httpx.Response | None = None
    """The last that had an error for its status."""

    def __post_init__(self):
        self.messages = [user(self.name), assistant(REPLY + self.name)]
        self.script = say(REPLY + self.name, END, step_ms=5)


def listed(server, key=KEY):
    """The ids on every page of `GET /v1/conversations`, which the SDK lacks."""
    found, page = [], {"has_more": True}
    while page["has_more"]:
        query = {"limit": 100, "after": found[-1]} if found else {"limit": 100}
        answer = server.http.get(
            "/v1/conversations", params=query, headers={"Authorization": f"Bearer {key}"}
        )
        page = answer.raise_for_status().json()
        found += [conversation["id"] for conversation in page["data"]]
    return found


class Failed(Exception):
    """A response that ended as `failed`."""


def take(client, turn):
    """With a key it is sent until that works, as it safely can be. Otherwise only the SDK sends it again."""
    while turn.outcome is None:
        try:
            turn.outcome = _send(client, turn)
        except openai.APIConnectionError:
            raise
        except (openai.APIError, Failed) as error:
            turn.error = str(error)
            if isinstance(error, openai.APIStatusError):
                if error.status_code not in (409, 503):
                    raise
                turn.answer = error.response
                in_doubt = error.response.headers.get("x-should-retry") == "false"
            else:  # In a stream, only the words can say so.
                in_doubt = "did not say whether" in turn.error
            if not turn.keyed:
                turn.outcome = UNKNOWN if in_doubt else REFUSED
    return turn


def _send(client, turn):
    headers = {"Idempotency-Key": turn.name} if turn.keyed else {}
    if turn.way == "create":
        made = client.conversations.create(items=turn.messages, extra_headers=headers)
        turn.id = turn.conversation = made.id
    elif turn.way == "items":
        client.conversations.items.create(turn.conversation, items=turn.messages, extra_headers=headers)
    else:
        fields = {"vllm_xargs": turn.script}
        fields |= {"conversation": turn.conversation} if turn.conversation else {}
        fields |= {"previous_response_id": turn.previous.id} if turn.previous else {}
        common = {"model": NAME, "stream": turn.stream, "extra_body": fields, "extra_headers": headers}
        text = (_chat if turn.way == "chat" else _respond)(client, turn, common)
        if text is None:
            return REFUSED
        assert text == REPLY + turn.name, (text, turn)
    return ACKNOWLEDGED


def _chat(client, turn, common):
    answer = client.chat.completions.create(messages=turn.messages[:1], **common)
    if not turn.stream:
        return answer.choices[0].message.content
    choices = [choice for chunk in answer for choice in chunk.choices]
    assert choices[-1].finish_reason == "stop", turn
    return "".join(choice.delta.content or "" for choice in choices)


def _respond(client, turn, common):
    """The text, or None if a background response is stored as failed."""
    background = turn.way == "background"
    response = client.responses.create(input=turn.name, background=background, **common)
    if turn.stream:
        events, response = response, None
        try:
            for event in events:
                if event.type == "error":
                    raise Failed(event.message)
                response = getattr(event, "response", response)
        except (openai.APIError, Failed):
            if not (background and response):
                raise
    turn.id = response.id

    def ended():
        with suppress(openai.InternalServerError):
            polled = client.responses.retrieve(turn.id)
            return polled.status not in ("queued", "in_progress") and polled

    if background and response.status != "completed":
        response = eventually(ended, 120)
        if response.status == "failed":
            turn.error = response.error.message
            return None
    if response.status == "failed":
        raise Failed(response.error.message)
    assert response.status == "completed", turn
    return response.output_text


class Talkers:
    """Each begins a conversation or a chain, or joins one that all share, and adds a few turns."""

    def __init__(self, client, seed):
        self.turns = []
        """Each talker's are in the order in which it sent them."""
        self._client = client
        self._seed = seed
        self._enough = threading.Event()
        self._running = []
        self._shared = self.take(Turn("shared turn 0", "create")).conversation

    @contextmanager
    def talking(self, talkers):
        with ThreadPoolExecutor(talkers) as threads:
            self._running = [threads.submit(self._talk, number) for number in range(talkers)]
            try:
                yield
            finally:
                self._enough.set()
        for talker in self._running:
            talker.result()

    def count(self, outcome):
        return sum(turn.outcome == outcome for turn in self.turns)

    def wait_for(self, more):
        """Until so many more turns have been acknowledged."""

        def reached():
            for talker in self._running:
                assert not talker.done(), talker.result()
            return self.count(ACKNOWLEDGED) >= goal

        goal = self.count(ACKNOWLEDGED) + more
        eventually(reached, 120)

    def take(self, turn):
        self.turns.append(turn)
        return take(self._client, turn)

    def _talk(self, talker):
        dice, numbers = random.Random(f"{self._seed} {talker}"), count()

        def turn(*ways, **where):
            time.sleep(dice.random() / 10)
            name = f"talker {talker} turn {next(numbers)}"
            return self.take(
                Turn(name, dice.choice(ways), dice.random() < 0.5, dice.random() < 0.25, **where)
            )

        while not self._enough.is_set():
            place = dice.choice(["conversation", "conversation", "shared", "chain", "chain"])
            conversation = turn("create").conversation if place == "conversation" else self._shared
            previous = None
            for _ in range(dice.randint(2, 6)):
                if self._enough.is_set() or not conversation:
                    break
                if place == "chain":
                    taken = turn("responses", "responses", "background", previous=previous)
                    previous = taken if taken.outcome == ACKNOWLEDGED else previous
                else:
                    turn("chat", "chat", "responses", "background", "items", conversation=conversation)
