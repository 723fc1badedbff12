"""A harness that resends its transcript on any chat API, with as much of each reply as it is told to keep."""

import json
from copy import deepcopy

from tests.support.apis import events_of, post, user
from tests.support.prompts import END, TOOLS
from tests.support.script import say

CALL = '<tool_call>{"name":"look","arguments":{"word":"owl"}}</tool_call>'
HEADER = "Turnstile-History-Fallback"

_TOOLS = {
    "chat": TOOLS,
    "responses": [{"type": "function", **TOOLS[0]["function"]}],
    "messages": [{"name": "look", "input_schema": {"type": "object"}}],
}


class Episode:
    """`keeps` holds `reasoning`, `calls` (their ids) and `items` (theirs), or some of them."""

    def __init__(self, api, question, keeps=("reasoning", "calls", "items"), **fields):
        self.api, self.keeps, self.fields = api, keeps, {"tools": _TOOLS[api], **fields}
        self.question, self.replies = question, []
        self.tokens = []
        """The last prompt, and what was sampled after it but for the end of the turn."""

    def turn(self, server, *pieces, **fields):
        """The model says `pieces`. Returns whether the prompt went on from `tokens`, and the fallback."""
        script, fields = say(*pieces, END), self.fields | fields
        response = post(server, self.api, script, messages=self.transcript(), **fields)
        assert response.status_code == 200, response.text
        events = events_of(response.text) if fields.get("stream") else [response.json()]
        self.replies.append(
            {"chat": choices_in, "responses": _output, "messages": _blocks}[self.api](events)[0]
        )
        prompt, earlier = server.given(script)["prompt"], self.tokens
        self.tokens = prompt + script["say"][:-1]
        return prompt[: len(earlier)] == earlier, response.headers.get(HEADER)

    def transcript(self):
        resend = {"chat": self._as_chat, "responses": self._as_items, "messages": self._as_blocks}[self.api]
        return [self.question, *(entry for reply in deepcopy(self.replies) for entry in resend(reply))]

    def _id(self, given):
        return given if "calls" in self.keeps else "call_0"

    def _as_chat(self, reply):
        if "reasoning" not in self.keeps:
            del reply["reasoning"]
        calls = reply.pop("tool_calls", None) or []
        for call in calls:
            call["id"] = self._id(call["id"])
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "a bird"} for call in calls]
        return [{**reply, "tool_calls": calls}, *results] if calls else [reply, user("Go on.")]

    def _as_items(self, items):
        items = [item for item in items if item["type"] != "reasoning" or "reasoning" in self.keeps]
        results = []
        for item in items:
            if "items" not in self.keeps:
                del item["id"]
            if item["type"] == "function_call":
                item["call_id"] = self._id(item["call_id"])
                results.append(
                    {"type": "function_call_output", "call_id": item["call_id"], "output": "a bird"}
                )
        return [*items, *(results or [user("Go on.")])]

    def _as_blocks(self, blocks):
        blocks = [block for block in blocks if block["type"] != "thinking" or "reasoning" in self.keeps]
        results = []
        for block in blocks:
            if block["type"] == "tool_use":
                block["id"] = self._id(block["id"])
                results.append({"type": "tool_result", "tool_use_id": block["id"], "content": "a bird"})
        return [{"role": "assistant", "content": blocks}, user(results or "Go on.")]


def choices_in(events):
    """The message of each choice, streamed or not."""
    messages = {}
    for choice in (choice for event in events for choice in event["choices"]):
        part = choice.get("message") or choice["delta"]
        blank = {"role": "assistant", "content": "", "reasoning": "", "tool_calls": []}
        message = messages.setdefault(choice["index"], blank)
        for name in ("content", "reasoning"):
            message[name] += part.get(name) or ""
        for call in part.get("tool_calls") or ():
            if call.get("id"):
                function = {"name": call["function"]["name"], "arguments": ""}
                message["tool_calls"].append({"id": call["id"], "type": "function", "function": function})
            message["tool_calls"][-1]["function"]["arguments"] += call["function"].get("arguments") or ""
    return [messages[index] for index in sorted(messages)]


def _output(events):
    return [events[-1].get("response", events[-1])["output"]]


def _blocks(events):
    if "content" in events[0]:
        return [events[0]["content"]]
    blocks = []
    for event in events:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            for name in event["delta"].keys() - {"type"}:
                blocks[-1][name] = blocks[-1].get(name, "") + event["delta"][name]
    for block in blocks:
        if "partial_json" in block:
            block["input"] = json.loads(block.pop("partial_json"))
    return [blocks]
