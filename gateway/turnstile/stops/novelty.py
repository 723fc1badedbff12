"""Telling whether a reply still says anything new, from one block of its text at a time.

A counter, such as the number of a list item, changes without saying anything. So counters are masked first. A
block is then *stale* unless it has *news*, which is any of these:

- More than half of the phrases that we sample from it are new.
- It has a new number, or at least two sentences with new combinations of names.
- It has a row with new punctuation, or one that differs from the last row with the same punctuation. A *row*
  is a line that is not prose, or that has a counter inside its sentence, such as "Test 7 passed." Such a
  row is news even if all rows are drawn from a few values, because a list of labels looks like that.
- It has fewer than `_FEWEST_WORDS` different words.

News resets the count of stale blocks to zero. A new word is weaker evidence, and lowers the count by one.

Rows that differ from their neighbours can still form a cycle, so the text is also searched for cycles.
"""

import re
from collections import deque
from functools import cache
from itertools import islice

from turnstile.stops.numbers import COUNTDOWN, COUNTER, Numbers
from turnstile.stops.prose import LETTERS, WORD, is_prose_line

_UNFINISHED_WORD = re.compile(rf"[{LETTERS}\d.]*\Z")
_ESCAPED_NEWLINE = re.compile(r"\\n(?![a-z])")
"""Matches an escaped newline in a JSON string, but not the start of a LaTeX command such as `\\neq`."""
_FENCE = re.compile(r"^ *(?:```|~~~)", re.MULTILINE)
_NAME_OR_END = re.compile(r"[A-Z][a-z]+|[.!?\n]")
_INNER_COUNTER = re.compile(rf"\w [{COUNTER}{COUNTDOWN}](?!\**[:)])")
_ALL_BUT_PUNCTUATION = re.compile(r"[^!-/:-@\[-`{-~]+")

_PHRASE_LENGTH = 16
_PHRASES_TRIED = 12
_FEWEST_WORDS = 4
"""A block with fewer different words is a list of labels, moves or tiles, whose order is what is new."""
_COUNTED_COPIES = 8
"""How many copies of a cycle with a counter in it make a loop.

It is high because made-up records often take their values in rotation from a list.
"""

# A table that is full is emptied. That bounds its memory, and at worst makes old text look new once more.
_MOST_WORDS = _MOST_ROWS = 2048
_MOST_NAMES = 64


class Novelty:
    """`span` is how many blocks may say nothing new, and `look_back` how many they are compared with."""

    def __init__(self, span: int, look_back: int) -> None:
        self.is_in_fence = False
        self._span = span
        self._look_back = look_back
        self._stale = 0
        self._unread = ""
        self._open_line = ""
        self._numbers = Numbers()
        self._backwards = deque[str](maxlen=span + look_back)
        self._masked = deque[str](maxlen=span)  # The masked blocks since the last new number.
        self._wordings = deque[str](maxlen=look_back)
        self._words: set[str] = set()
        self._names: set[str] = set()
        self._rows: dict[str, str] = {}  # The latest row with each pattern of punctuation.

    def has_run_out(self, block: str) -> bool:
        """Take the next block. True if the reply has said nothing new for too long."""
        self._backwards.appendleft(block[::-1])
        text, has_new_number = self._numbers.read(self._whole_lines(block))
        self._masked.append(text)
        if has_new_number:
            self._masked.clear()
        self.is_in_fence ^= len(_FENCE.findall(text)) % 2 == 1
        self._count_stale(text, has_new_number)
        return self._stale >= self._span or self._is_a_counted_cycle() or self._is_a_long_cycle()

    def _whole_lines(self, block: str) -> str:
        """The text that is ready to read. An unfinished last line is held back for the next block.

        If there is no line break at all, only an unfinished last word is held back.
        """
        text = _ESCAPED_NEWLINE.sub("\n", self._unread + block)
        end = text.rfind("\n") + 1
        if not end and (word := _UNFINISHED_WORD.search(text, len(text) - 32)):
            end = word.start()
        self._unread = text[end:]
        return text[:end]

    # Stale blocks

    def _count_stale(self, text: str, has_new_number: bool) -> None:
        lines = (self._open_line + text).split("\n")
        self._open_line = lines[-1][-80:]  # Enough to tell what kind of line the next block goes on with.
        words = WORD.findall(text.lower())
        distinct, wording = set(words), " ".join(words)
        if (
            has_new_number
            or len(distinct) < _FEWEST_WORDS
            or self._has_new_phrases(wording)
            # `|` and not `or`, because both calls have to record what the block holds.
            or self._has_new_names(text) | self._has_new_row(lines)
        ):
            self._stale = 0
        elif new_words := distinct - self._words:
            self._stale = max(self._stale - len(new_words), 0)
        else:
            self._stale += 1
        self._wordings.appendleft(wording)
        if len(self._words) > _MOST_WORDS:
            self._words.clear()
        self._words |= distinct

    def _has_new_phrases(self, wording: str) -> bool:
        before, new = " ".join(self._wordings), 0
        for tried in range(_PHRASES_TRIED):
            start = (len(wording) - _PHRASE_LENGTH) * tried // _PHRASES_TRIED
            new += wording[start : start + _PHRASE_LENGTH] not in before
            if 2 * new > _PHRASES_TRIED:
                return True
        return False

    def _has_new_names(self, text: str) -> bool:
        # A block may begin and end in the middle of a sentence, so its first and last sentences are left out.
        sentences = re.split(r"[.!?\n]", "".join(_NAME_OR_END.findall(text)))[1:-1]
        # Every sentence begins with a capital, so one capitalised word alone does not count as a name.
        new = {names for names in sentences if not names.istitle()} - self._names
        self._names = new if len(self._names) > _MOST_NAMES else self._names | new
        return len(new) > 1

    def _has_new_row(self, lines: list[str]) -> bool:
        known = len(self._rows)
        for row in map(str.strip, filter(cache(_is_row), lines)):
            last = self._rows.setdefault(_ALL_BUT_PUNCTUATION.sub("", row), row)
            if row != last or len(self._rows) > _MOST_ROWS:
                # We skip the rest of the block, so the recorded rows would no longer be the latest ones.
                self._rows.clear()
                return True
        return len(self._rows) > known

    # Cycles that the tokens do not show

    def _is_a_counted_cycle(self) -> bool:
        """Whether the last `span` blocks repeat one cycle, in which only counters change."""
        if len(self._masked) < self._span:
            return False
        text = "".join(self._masked)
        longest = min(len(text) // _COUNTED_COPIES, len(text) * self._look_back // self._span)
        period = text.find(text[:longest], 1, 2 * longest)
        return (COUNTER in text or COUNTDOWN in text) and period > 0 and text.startswith(text[period:])

    def _is_a_long_cycle(self) -> bool:
        """Whether the last `span` blocks are an exact copy of text that began more than a block earlier."""
        if len(self._backwards) <= self._span:
            return False
        distance = "".join(self._backwards).find("".join(islice(self._backwards, self._span)), 1)
        return distance > len(self._backwards[0]) > 0


def _is_row(line: str) -> bool:
    return bool(line.strip()) and (bool(_INNER_COUNTER.search(line)) or not is_prose_line(line))
