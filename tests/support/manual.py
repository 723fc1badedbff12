"""Reading the manual, so that tests can hold the product to it."""

import re
from dataclasses import dataclass

from tests.support.server import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass
class Block:
    language: str
    text: str


def blocks(page):
    """The fenced code blocks of a page, in order."""
    return [Block(*found) for found in _FENCED.findall(page.read_text())]


def prose(page):
    return _FENCED.sub("", page.read_text())


def rows(text):
    """The cells of every row of every table."""
    lines = re.findall(r"^\|(.*)\|$", text, re.MULTILINE)
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)] for line in lines]
