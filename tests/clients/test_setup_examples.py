"""The code with which docs/clients.md sets up each SDK, run as it stands but for the server's address."""

from uuid import uuid4

import pytest

from tests.clients.apps import run_node
from tests.support.manual import blocks
from tests.support.prompts import END
from tests.support.script import say
from tests.support.server import KEY, ROOT

ADDRESS, QUESTION = "http://localhost:8000", "Name a bird."


def example(server, language, package):
    in_language = [block.text for block in blocks(ROOT / "docs/clients.md") if block.language == language]
    (code,) = [text for text in in_language if package in text]
    assert ADDRESS in code
    return code.replace(ADDRESS, server.url)


@pytest.fixture
def reply(server):
    text = f"Wren {uuid4().hex[:8]}."
    with server.cued({QUESTION: [say(text, END)]}):
        yield text


@pytest.mark.parametrize("package", ["import agents", "from pydantic_ai import"])
def test_a_python_example_prints_the_models_reply(server, reply, package, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    exec(example(server, "python", package), {})
    assert capsys.readouterr().out == f"{reply}\n"


def test_the_ai_sdks_example_prints_the_models_reply(server, reply):
    code = example(server, "js", "@ai-sdk/openai")
    assert run_node("--input-type=module", "--eval", code, VLLM_API_KEY=KEY) == f"{reply}\n"
