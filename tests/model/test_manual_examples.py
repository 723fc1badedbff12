"""The manual's examples print what the manual says, on the model of `make serve`."""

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


@pytest.fixture
def printed(real_server, capsys):
    def run(program):
        for written, ours in (("http://127.0.0.1:8000", real_server.url), (MODEL, NAME), ("unused", KEY)):
            program = program.replace(written, ours)
        exec(program, {})
        return capsys.readouterr().out

    return run


def test_each_print_in_the_readme_gives_the_comment_beside_it(printed):
    program = "".join(block.text for block in blocks(ROOT / "README.md") if block.language == "python")
    comments = re.findall(r"^print\(.*  # (.*)", program, re.MULTILINE)
    assert (len(comments), printed(program).splitlines()) == (2, comments)


@pytest.mark.parametrize(("program", "output"), WITH_OUTPUT)
def test_a_program_prints_the_block_below_it(printed, program, output):
    assert printed(program) == output
