"""The manual's examples print what the manual says, on the model of `make serve`."""

import json
import re
from itertools import pairwise

import pytest

from tests.support.checkpoint import MODEL
from tests.support.manual import PAGES, blocks
from tests.support.server import KEY, NAME, ROOT

WITH_OUTPUT = [
    pytest.param(program.text, output.text, id=page.name)
    for page in PAGES
    for program, output in pairwise(blocks(page))
    if (program.language, output.language) == ("python", "text")
]


def program_of(page):
    return "".join(block.text for block in blocks(ROOT / page) if block.language == "python")


@pytest.fixture
def printed(real_server, capsys):
    def run(program):
        for written, ours in (("http://127.0.0.1:8000", real_server.url), (MODEL, NAME), ("unused", KEY)):
            program = program.replace(written, ours)
        exec(program, {})
        return capsys.readouterr().out

    return run


def test_each_print_in_the_readme_gives_the_comment_beside_it(printed):
    program = program_of("README.md")
    comments = re.findall(r"^print\(.*  # (.*)", program, re.MULTILINE)
    assert (len(comments), printed(program).splitlines()) == (2, comments)


@pytest.mark.parametrize(("program", "output"), WITH_OUTPUT)
def test_a_program_prints_the_block_below_it(printed, program, output):
    assert printed(program) == output


def test_the_examples_of_sessions_run_as_one_program(printed):
    forked = "client.conversations.items.list(fork.id).data"
    check = f"print(events[0].sequence_number, events[-1].type, len({forked}))"
    assert printed(program_of("docs/sessions.md") + check) == "4 response.completed 5\n"


def test_the_example_of_keeping_a_turn_is_accepted(printed):
    assert printed(program_of("docs/aborts.md") + "print('done')") == "done\n"


def test_the_example_of_a_trajectory_records_the_rollout_that_is_shown(printed):
    (shown,) = (json.loads(b.text) for b in blocks(ROOT / "docs/trajectories.md") if b.language == "json")
    (rollout,) = json.loads(
        printed(program_of("docs/trajectories.md") + "import json; print(json.dumps(rollouts))")
    )
    assert (rollout["token_ids"], rollout["loss_mask"]) == (shown["token_ids"], shown["loss_mask"])
    assert rollout["logprobs"][-2:] == pytest.approx(shown["logprobs"][-2:], abs=0.001)
