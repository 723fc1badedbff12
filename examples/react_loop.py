"""A ReAct loop: stop the model before it makes up an observation, give it the real one, and go on.

Run it as `.venv/bin/python examples/react_loop.py [URL]`, with any API key in VLLM_API_KEY.
"""

import os
import re
import sys

from openai import OpenAI

url = sys.argv[1].rstrip("/").removesuffix("/v1") if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("VLLM_API_KEY", "none"))
model = client.models.list().data[0].id

STOCK = {"bolts": 12, "nails": 40, "hinges": 7, "screws": 358}
OBSERVATION = "\nObservation:"


def question(part: str) -> dict[str, str]:
    return {"role": "user", "content": f"How many {part} are in stock?"}


def worked_example(part: str) -> list[dict[str, str]]:
    steps = f"Action: count[{part}]{OBSERVATION} {STOCK[part]}\nAnswer: There are {STOCK[part]} {part}."
    return [question(part), {"role": "assistant", "content": f"Thought: I should count the {part}.\n{steps}"}]


messages = [*worked_example("bolts"), *worked_example("nails"), *worked_example("hinges"), question("screws")]
steps = "Thought:"
for _ in range(5):
    choice = client.chat.completions.create(
        model=model,
        messages=[*messages, {"role": "assistant", "content": steps}],
        stop=OBSERVATION,
        temperature=0,
        max_tokens=64,
        extra_body={"continue_final_message": True, "add_generation_prompt": False},
    ).choices[0]
    steps += choice.message.content
    # `finish_reason` is "stop" both at our stop and at the model's end of turn. `stop_reason` says which.
    if choice.stop_reason != OBSERVATION:
        break
    action = re.search(r"count\[(\w+)\]\s*$", steps)
    steps += f"{OBSERVATION} {STOCK.get(action[1], 0) if action else 'There is no such action.'}"

print(steps)
