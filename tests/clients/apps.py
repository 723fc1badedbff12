"""The same small chat app on each agent SDK, written as the SDK's own guide has it.

An app asks its questions in order, keeps the history as its SDK does, and gives the text of each reply.
It has one tool, `look`. Its options are the SDK's own, and there are none unless a test gives some.
"""

import asyncio
import json
import subprocess
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tests.support.processes import lacking, program
from tests.support.server import KEY, NAME

AI_SDK = Path(__file__).parent / "ai_sdk"

INSTRUCTIONS = "Keep your thoughts in view."
"""At these words the test template shows earlier reasoning."""
FOUND = {"stile": "Steps over a fence.", "fence": "A barrier."}


@dataclass
class Chat:
    url: str
    questions: list
    stream: bool = False
    stop: str | None = None
    """The user presses Stop on seeing this in a streamed reply."""
    options: dict = field(default_factory=dict)


def look(word: str) -> str:
    """Looks a word up."""
    return FOUND[word]


def agents_sdk(chat):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    options = dict(chat.options)
    conversation = options.pop("conversation_id", None)
    memory = {"conversation_id": conversation} if conversation else {"session": agents.SQLiteSession("chat")}

    async def reply(agent, question):
        if not chat.stream:
            return (await agents.Runner.run(agent, question, **memory)).final_output
        run, shown = agents.Runner.run_streamed(agent, question, **memory), ""
        async for event in run.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                shown += event.data.delta
            if chat.stop and chat.stop in shown:
                run.cancel()
        return shown

    async def talk():
        async with AsyncOpenAI(base_url=chat.url, api_key=KEY) as client:
            agent = agents.Agent(
                name="Assistant",
                instructions=INSTRUCTIONS,
                model=agents.OpenAIResponsesModel(NAME, client),
                tools=[agents.function_tool(look)],
                model_settings=agents.ModelSettings(**options),
            )
            return [await reply(agent, question) for question in chat.questions]

    return asyncio.run(talk())


def pydantic_ai_agent(url, **settings):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIResponsesModel(NAME, provider=OpenAIProvider(base_url=url, api_key=KEY))
    agent = Agent(model, instructions=INSTRUCTIONS, tools=[look], model_settings=settings)
    agent.instrument = False
    return agent


def pydantic_ai(chat):
    async def reply(agent, question, history):
        if not chat.stream:
            run = await agent.run(question, message_history=history)
            return run.output, run.all_messages()
        async with agent.run_stream(question, message_history=history) as run:
            async for shown in run.stream_text(debounce_by=None):
                if chat.stop and chat.stop in shown:
                    await run.cancel()
                    break
        return shown, run.all_messages()

    async def talk():
        replies, history = [], []
        async with pydantic_ai_agent(chat.url, **chat.options) as agent:
            for question in chat.questions:
                text, history = await reply(agent, question, history)
                replies.append(text)
        return replies

    return asyncio.run(talk())


def run_node(*arguments, **variables):
    """Runs Node.js where it finds the AI SDK, and gives what it printed."""
    node = program("node")
    if not (AI_SDK / "node_modules").exists():
        lacking(f"Vercel's AI SDK (npm ci --prefix {AI_SDK})")
    # Its telemetry is off unless a call asks for it. With no other variables, it finds no account elsewhere.
    ran = subprocess.run(
        [node, *arguments], cwd=AI_SDK, env=variables, capture_output=True, text=True, timeout=120
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def ai_sdk(chat):
    task = asdict(chat) | {"key": KEY, "model": NAME, "instructions": INSTRUCTIONS, "found": FOUND}
    return json.loads(run_node("chat.js", json.dumps(task)).splitlines()[-1])
