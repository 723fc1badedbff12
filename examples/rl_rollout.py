"""Recording the exact token ids of an RL episode, from a harness that only deals in messages.

The trainer creates a trajectory for each episode, and gives the trajectory's base URL to the harness.
Afterwards the trainer reads back the ids that the model saw and sampled, a mask that marks the sampled
ones, and their logprobs.

Run it as `.venv/bin/python examples/rl_rollout.py [URL]`, with any API key in VLLM_API_KEY.
"""

import json
import os
import sys

import httpx
from openai import OpenAI

url = sys.argv[1].rstrip("/").removesuffix("/v1") if len(sys.argv) > 1 else "http://127.0.0.1:8000"
key = os.environ.get("VLLM_API_KEY", "none")


def harness(base_url: str) -> None:
    """Any program that calls an OpenAI-compatible server can take this function's place."""
    client = OpenAI(base_url=base_url, api_key=key)
    model = client.models.list().data[0].id
    messages = []
    for observation in ("Make up a word.", "Make up a longer one.", "Now join the two."):
        messages.append({"role": "user", "content": observation})
        reply = client.chat.completions.create(
            model=model, messages=messages, temperature=1, seed=0, max_tokens=16
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})


with httpx.Client(base_url=f"{url}/v1", headers={"Authorization": f"Bearer {key}"}) as server:
    episode = server.post("/trajectories").raise_for_status().json()
    harness(episode["base_url"])
    trajectory = server.get(f"/trajectories/{episode['id']}").raise_for_status().json()
    server.delete(f"/trajectories/{episode['id']}").raise_for_status()

if trajectory["running_turns"] or trajectory["lost_turns"]:
    sys.exit("Not every turn of this episode has been recorded, so it cannot be trained on.")

# A retry or an edit would branch the trajectory into several rollouts. This harness does neither.
(rollout,) = trajectory["rollouts"]
logprobs = [logprob or 0.0 for logprob in rollout["logprobs"]]
print(json.dumps({"ids": rollout["token_ids"], "mask": rollout["loss_mask"], "logprobs": logprobs}))
