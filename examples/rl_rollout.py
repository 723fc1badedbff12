"""A token-exact rollout: several turns as one sequence of ids, with a mask over those the model sampled.

Tokenizing a transcript again need not give the ids that were sampled, and a trainer would then score
tokens that the policy never chose. Under `tokens: sampled`, each prompt extends the last turn's ids.

Run it as `python examples/rl_rollout.py [URL]`, with any API key in VLLM_API_KEY.
"""

import json
import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("VLLM_API_KEY", "none"))
model = client.models.list().data[0].id

conversation = client.conversations.create()
ids: list[int] = []
mask: list[int] = []
logprobs: list[float] = []

for observation in ("Make up a word.", "Make up a longer one.", "Now join the two."):
    reply = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": observation}],
        temperature=1,
        seed=0,
        max_tokens=16,
        logprobs=True,
        extra_body={
            "conversation": conversation.id,
            "history": {"tokens": "sampled"},
            "return_token_ids": True,
        },
    )
    prompt, choice = reply.prompt_token_ids, reply.choices[0]
    # A stop string inside a token, or a budget that ends inside a character, has that token replaced.
    if prompt[: len(ids)] != ids:
        sys.exit("The prompt does not extend the last turn's ids, so this rollout cannot be trained on.")
    given = len(prompt) - len(ids)
    ids = prompt + choice.token_ids
    mask += [0] * given + [1] * len(choice.token_ids)
    logprobs += [0.0] * given + [token.logprob for token in choice.logprobs.content]

client.conversations.delete(conversation.id)
print(json.dumps({"ids": ids, "mask": mask, "logprobs": logprobs}))
