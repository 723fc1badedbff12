"""Telling prose from data and code, in any script. A doubtful text counts as data, which is cut later."""

import re
from itertools import pairwise

LETTERS = "A-Za-z\u00c0-\u0963\u0971-\u0dff\u10a0-\u177f\u1e00-\u1fff\uac00-\ud7a3"
"""Of the scripts that put spaces between words. `\\w` would leave out their vowel signs."""

WORD = re.compile(rf"[{LETTERS}]+|[^\W\d_]")
"""In Chinese, Japanese or Thai, each letter counts as a word."""

FULL_STOPS = "。！？।॥؟۔։።။។"
"""Of other scripts. Unlike a period, they end a sentence whatever follows them."""

_SYNTAX = re.compile(
    r"""
      [\t|]                             # Columns.
    | ,(?:[^\s\d"'”’*]|\d+,|["']\w)     # A comma between fields.
    | ["'][:;)\]}] | [(\[{=]\ ?["']     # A string in code.
    | </ | /> | \\[n"] | ```            # Markup, escapes and fences.
    | [;{]\s*$                          # A statement or a block.
    """,
    re.VERBOSE,
)
_FIELD = re.compile(r"[\s-]*(?:[{<]|[a-z]\w*:|//)")
_SENTENCE_END = re.compile(rf"""[{FULL_STOPS}]|(?<=[{LETTERS})])[.!?…]+["'”’*]*\ |[.!?…:]["'”’*)]*\s*$""")
_SEPARATOR = re.compile(r"[,，、:：;=(\[/\\_.@]|\s-")
_UNSPACED = re.compile(rf"[^\W\d_{LETTERS}]")
_LITERAL = re.compile(r"(?i:true|false|null|none|nan|nil|f+)|[A-Z]|[A-Z]{20,}")


def is_prose_line(line: str) -> bool:
    """It has no syntax, and either ends a sentence or has four words to a comma."""
    if _SYNTAX.search(line) or _FIELD.match(line) or not WORD.search(line):
        return False
    if _SENTENCE_END.search(line):
        return True
    words = WORD.findall(line)
    pairs = [*pairwise(words[:12])]  # They repeat in a row of tiles or moves.
    return len(set(pairs)) > 0.8 * len(pairs) and _words_to_a_comma(line, words) >= 4


def is_prose(cycles: str) -> bool:
    """For some copies of one cycle, cut anywhere."""
    if _SYNTAX.search(cycles.rstrip(";{ ")):
        return False
    lines = cycles.split("\n")[1:-1]
    if not lines:
        return is_prose_line(cycles.strip("-<{.!?…: ")) or _runs_on(cycles)
    if any(_SYNTAX.search(line) or _FIELD.match(line) for line in lines):
        return False
    return 3 * sum(map(len, filter(is_prose_line, lines))) > 2 * sum(map(len, lines))


def _runs_on(text: str) -> bool:
    """Such as "the the the", but not "NaN NaN NaN" or "0x00 0x00"."""
    words = WORD.findall(text)
    return (
        2 * sum(map(len, words)) >= len(text) - 1
        and _words_to_a_comma(text, words) >= min(len(words), 2.5)
        and not all(map(_LITERAL.fullmatch, set(words[1:-1] or words)))
    )


def _words_to_a_comma(line: str, words: list[str]) -> float:
    unspaced = len(_UNSPACED.findall(line))  # It takes about two such letters to make a word.
    return (len(words) - unspaced / 2) / (len(_SEPARATOR.findall(line.rstrip(",， "))) + 1)
