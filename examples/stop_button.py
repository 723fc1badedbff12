"""A Stop button, with the Enter key as the button. The conversation keeps exactly what the user saw.

Run it as `.venv/bin/python examples/stop_button.py [URL]`, with any API key in VLLM_API_KEY.
"""

import os
import sys
from contextlib import suppress
from threading import Thread

from openai import NotFoundError, OpenAI

url = sys.argv[1].rstrip("/").removesuffix("/v1") if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("VLLM_API_KEY", "none"))


def button(conversation_id: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    with suppress(NotFoundError):  # The reply ended first.
        client.post(f"/conversations/{conversation_id}/cancel", cast_to=object)


conversation = client.conversations.create()
stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Tell me a long story."}],
    stream=True,
    extra_body={
        "conversation": conversation.id,
        "on_disconnect": "keep",  # Ctrl-C closes the connection. Store the turn in that case too.
        "min_tokens": 1000,  # Makes the reply long, so that there is time to stop it.
    },
)
print("Press Enter to stop.", file=sys.stderr)
Thread(target=button, args=[conversation.id], daemon=True).start()

# Keep reading after the cancel. The stream then ends normally, and has delivered all the text that is stored.
for chunk in stream:
    choice = chunk.choices[0]
    print(choice.delta.content or "", end="", flush=True)

stored = client.conversations.items.list(conversation.id, limit=1).data[0]
print(f"\n\nfinish_reason: {choice.finish_reason}, stop_reason: {choice.stop_reason}")
print(f"stored as {stored.status}: {stored.content[0].text!r}")
