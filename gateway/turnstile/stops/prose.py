"""Telling prose from data and code, in any script.

A doubtful text counts as data, because the loop guard waits longer before it cuts a loop of data.
"""

import re
from itertools import pairwise

LETTERS = "A-Za-z\u00c0-\u0963\u0971-\u0dff\u10a0-\u177f\u1e00-\u1fff\uac00-\ud7a3"
"""The letters of the scripts that put spaces between words. `\\w` would leave out their vowel signs."""

WORD = re.compile(rf"[{LETTERS}]+|[^\W\d_]")
"""In Chinese, Japanese or Thai, each letter counts as a word."""

FULL_STOPS = "。！？।॥؟۔։።။។"
"""The marks that end a sentence in non-Latin scripts. Unlike a period, they do so whatever follows them."""

_SYNTAX = re.compile(
    r"""
      [\t|] | \S\ {3}                           # Columns.
    | ,(?:[^\s\d"'”’*ぁ-鿿]|\d+,|["']\w)        # A comma between fields.
    | ["'](?:[:;)\]}]|,\s*["']|,\s*$)           # The end of a string in code,
    | [(\[{=]\ ?["']                            # and its start.
    | </ | /> | \\[n"] | ```                    # Markup, escapes and fences.
    | [;{]\s*$                                  # A statement or a block.
    """,
    re.VERBOSE,
)
_START_OF_CODE = re.compile(
    r"""
      [\s-]*(?:[{<]|[a-z]\w*:) | \ +\w+:        # An object, a tag or a key.
    | \ *// | \ +\#                             # A comment.
    | \ *(?:[a-z]+|[A-Z]{2,})\ ["']             # A command with a string.
    | \[?(?:INFO|WARN|ERROR|DEBUG|\d{4}-\d\d-)  # A log entry.
    """,
    re.VERBOSE,
)
_MATHEMATICS = re.compile(
    r"""
      \$[A-Za-z\\(|][^$\n]{0,80}\$(?!\w) | \\\(.{1,80}?\\\)         # LaTeX.
    | \(\w,\w\) | (?<=\ )(?:\|\w\||\d{1,3}(?:,\d{3})+)(?=\ )        # (x,y), |x| and 1,000,000.
    """,
    re.VERBOSE,
)
"""Mathematics looks like the syntax of code, but stands in a sentence as a word does."""
_SENTENCE_END = re.compile(
    rf"""[{FULL_STOPS}]|(?:[{LETTERS})\]]|[a-z] \d+)[.!?…]+["'”’*]* |[.!?…:]["'”’*)]*\s*$"""
)
_SEPARATOR = re.compile(r"[,，、:：;=(\[/\\_.@]|\s-")
_UNSPACED = re.compile(rf"[^\W\d_{LETTERS}]")
_VALUE = re.compile(
    r"(?i:true|false|null|none|nan|nil|f+)|[A-Z]{1,3}|(?!a+$)(?:[A-Z]+|[a-f]+|[acgtu]+)(?<=.{20})"
)
"""A literal, a short code, or a long run of capitals, hexadecimal or DNA."""


def is_prose_line(line: str) -> bool:
    """Whether `line` has no syntax of code, and ends a sentence or has enough words between its commas."""
    line = _MATHEMATICS.sub("x", line)
    if _is_code(line) or not WORD.search(line):
        return False
    if _SENTENCE_END.search(line):
        return True
    words = WORD.findall(line)
    if line.endswith(",") and len(set(words)) > 3:  # A line of verse.
        return _words_per_clause(line, words) >= 3
    pairs = [*pairwise(words[:12])]  # Pairs of words repeat in a row of tiles or moves, and seldom in prose.
    return len(set(pairs)) > 0.8 * len(pairs) and _words_per_clause(line, words) >= 4


def is_prose(cycles: str) -> bool:
    """Whether `cycles`, which holds several copies of one cycle, is prose.

    It can begin and end anywhere in a line, so its two ends are not judged.
    """
    if lines := cycles.split("\n")[1:-1]:
        is_indented = all(line.startswith("  ") for line in lines if line)
        if is_indented or any(_is_code(_MATHEMATICS.sub("x", line)) for line in lines):
            return False
        return 3 * sum(map(len, filter(is_prose_line, lines))) > 2 * sum(map(len, lines))
    middle = _MATHEMATICS.sub("x", cycles)[len(cycles) // 8 : -len(cycles) // 8]
    line = f"… {middle} -"  # Neither end may pass for the start of code or the end of a sentence.
    return not _is_code(line) and (is_prose_line(line) or _runs_on(middle))


def _is_code(line: str) -> bool:
    return bool(_SYNTAX.search(line) or _START_OF_CODE.match(line))


def _runs_on(text: str) -> bool:
    """Whether `text` is a stream of words, such as "the the the" or "hahaha".

    A stream of values, such as "NaN NaN NaN" or "0x00 0x00", is not.
    """
    words = WORD.findall(text)
    return (
        2 * sum(map(len, words)) >= len(text) - 1
        and _words_per_clause(text, words) >= min(len(words), 2.5)
        and not all(map(_VALUE.fullmatch, set(words[1:-1] or words)))
    )


def _words_per_clause(line: str, words: list[str]) -> float:
    """The average number of words between commas and other separators."""
    unspaced = len(_UNSPACED.findall(line))  # In a script with no spaces, about two letters make a word.
    return (len(words) - unspaced / 2) / (len(_SEPARATOR.findall(line.rstrip(",， "))) + 1)
