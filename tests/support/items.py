"""Items of the Responses API, and what a scripted model says to make them."""

import json

from tests.support.apis import post
from tests.support.checkpoint import tokenizer
from tests.support.prompts import END, prompt_for
from tests.support.script import say

SHOWN = {"chat_template_kwargs": {"show_reasoning": True}}
"""Has the template write out earlier reasoning."""


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": {"type": "object"}, **fields}


def calling(name="look", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def result_of(call, output="Found."):
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


def respond(server, items, *pieces, **fields):
    """The unstreamed response to `items`, as JSON."""
    response = post(server, "responses", say(*pieces, END), messages=items, max_tokens=200, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def prompt_text(server, items, api="responses", **fields):
    return tokenizer().decode(prompt_for(server, items, api, **fields))


def new_conversation(server, *items):
    response = server.http.post("/v1/conversations", json={"items": items})
    assert response.status_code == 200, response.text
    return response.json()["id"]


def listed(server, conversation):
    return server.http.get(f"/v1/conversations/{conversation}/items?order=asc&limit=100").json()["data"]


def without_ids(items):
    return [{name: value for name, value in item.items() if name not in ("id", "call_id")} for item in items]
