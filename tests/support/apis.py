"""One way to call all four APIs, streamed or not, and to read what came back."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tests.support.server import NAME

PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
}
CHATS = ["chat", "responses", "messages"]

_background = ThreadPoolExecutor(64)


@dataclass
class Answer:
    """`finish` and `stop` are in the API's own words: on responses, `status` and `stop_reason`."""

    id: str = ""
    pieces: list = field(default_factory=list)
    reasoning: str = ""
    finish: str | None = None
    stop: object = None
    tokens: int | None = None
    error: dict | None = None
    events: list = field(default_factory=list)

    @property
    def text(self):
        return "".join(self.pieces)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def request_body(api, script, *, messages=None, stream=False, max_tokens=64, **fields):
    messages = [user("Hello")] if messages is None else messages
    body = {"model": NAME, "stream": stream, "vllm_xargs": script}
    body["max_output_tokens" if api == "responses" else "max_tokens"] = max_tokens
    body |= (
        {"prompt": "Hello"}
        if api == "completions"
        else {"input" if api == "responses" else "messages": messages}
    )
    if stream and api in ("chat", "completions"):
        body["stream_options"] = {"include_usage": True}
    return body | fields


def post(server, api, script=None, *, headers=None, **fields):
    return server.http.post(PATHS[api], json=request_body(api, script, **fields), headers=headers)


def ask(server, api, script, **fields):
    response = post(server, api, script, **fields)
    assert response.status_code == 200, response.text
    return read(api, events_of(response.text) if fields.get("stream") else [response.json()])


def ask_later(*args, **kwargs):
    """`ask`, as a future."""
    return _background.submit(ask, *args, **kwargs)


def events_of(stream):
    return [json.loads(line[6:]) for line in stream.split("\n") if line.startswith("data: {")]


def read(api, events):
    answer = Answer(events=events)
    for event in events:
        if event.get("error") and event.get("object") != "response":
            answer.error = event["error"]
        else:
            {"responses": _read_response, "messages": _read_message}.get(api, _read_choice)(answer, event)
    answer.pieces = [piece for piece in answer.pieces if piece]
    return answer


def _read_choice(answer, event):
    answer.id = event["id"]
    if event.get("usage"):
        answer.tokens = event["usage"]["completion_tokens"]
    for choice in event["choices"]:
        if choice["index"] == 0:
            message = choice.get("message") or choice.get("delta") or {}
            answer.pieces.append(choice.get("text") or message.get("content"))
            answer.reasoning += message.get("reasoning") or ""
            answer.finish, answer.stop = choice.get("finish_reason"), choice.get("stop_reason")


def _read_response(answer, event):
    if event.get("type") == "response.output_text.delta":
        answer.pieces.append(event["delta"])
    response = event if event.get("object") == "response" else event.get("response")
    if response:
        answer.id = response["id"]
    if response and response["usage"]:
        parts = [part for item in response["output"] for part in item.get("content") or ()]
        answer.reasoning = "".join(part["text"] for part in parts if part["type"] == "reasoning_text")
        text = "".join(part["text"] for part in parts if part["type"] == "output_text")
        assert response is event or text == answer.text, "the last event differs from the deltas"
        answer.pieces = answer.pieces or [text]
        answer.finish, answer.stop = response["status"], response["stop_reason"]
        answer.tokens = response["usage"]["output_tokens"]


def _read_message(answer, event):
    answer.id = event.get("message", event).get("id", answer.id)
    for block in event.get("content") or [event.get("delta", {})]:
        answer.pieces.append(block.get("text"))
        answer.reasoning += block.get("thinking") or ""
    if (ending := event.get("delta", event)).get("stop_reason"):
        answer.finish, answer.stop = ending["stop_reason"], ending.get("stop_sequence")
        answer.tokens = event["usage"]["output_tokens"]


def loop_closed(api, answer):
    """Whether the reply, or its first choice, says so beside its `stop_reason`."""
    if api == "chat":
        choices = [choice for event in answer.events for choice in event["choices"]]
        (told,) = [choice for choice in choices if choice["index"] == 0 and choice["finish_reason"]]
    elif api == "responses":
        told = answer.events[-1].get("response", answer.events[-1])
    else:
        told = answer.events[-2]["delta"] if answer.events[1:] else answer.events[0]
    return told.get("loop_closed", False)


def ended(api, why, stop=None):
    """The `finish` and `stop` that this API gives a reply that ended so."""
    if api == "messages":
        return {"turn": ("end_turn", None), "stop": ("stop_sequence", stop)}.get(why, ("max_tokens", None))
    reason = {"turn": None, "stop": stop, "length": None}.get(why, why)
    if api == "responses":
        return {"turn": "completed", "stop": "completed", "cancelled": "cancelled"}.get(
            why, "incomplete"
        ), reason
    return "stop" if why in ("turn", "stop") else "length", reason
