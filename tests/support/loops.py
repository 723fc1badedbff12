"""An agent's transcript, in the shape of each API."""

from tests.support.apis import user

TASK = user("Find the parrot.")


def step(api, number, words=400):
    """A thought, two calls and their results."""
    thought, names = f"Thought {number}.", [f"call_{number}_{side}" for side in "ab"]
    results = {name: f"Result {name}:" + " word" * (words // 2) for name in names}
    if api == "responses":
        content = [{"type": "reasoning_text", "text": thought}]
        return [
            {"type": "reasoning", "id": f"rs_{number}", "summary": [], "content": content},
            *(
                {"type": "function_call", "call_id": name, "name": "look", "arguments": "{}"}
                for name in names
            ),
            *({"type": "function_call_output", "call_id": name, "output": results[name]} for name in names),
        ]
    if api == "messages":
        calls = [{"type": "tool_use", "id": name, "name": "look", "input": {}} for name in names]
        return [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": thought}, *calls]},
            user([{"type": "tool_result", "tool_use_id": name, "content": results[name]} for name in names]),
        ]
    calls = [
        {"id": name, "type": "function", "function": {"name": "look", "arguments": "{}"}} for name in names
    ]
    return [
        {"role": "assistant", "content": None, "reasoning": thought, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": results[name]} for name in names),
    ]


def steps(api, start=0, stop=30):
    return [message for number in range(start, stop) for message in step(api, number)]
