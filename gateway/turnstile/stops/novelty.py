"""Whether a reply still says anything new, read a block of text at a time.

A number that counts up or down says nothing. With those set aside, a reply has stopped saying anything new
if it is a short cycle, or if block after block is *stale*:

- Most of its phrases have been said before.
- It has no new number.
- Each line of data equals the last line with the same punctuation. So rows that differ are always news,
  even if they are all drawn from a few values: that is what a list of labels looks like.

A new word is too little to start the count of stale blocks afresh, and only sets it back by one.
"""

import re
from collections import deque

from turnstile.stops.numbers import DOWN, SAME, UP, Numbers
from turnstile.stops.prose import LETTERS, WORD, is_prose_line

_UNFINISHED_WORD = re.compile(rf"[{LETTERS}\d]*\Z")
_ALL_BUT_PUNCTUATION = re.compile(rf"[\w\s{LETTERS}{UP}{SAME}{DOWN}]+")
_FENCE = re.compile(r"^ *```", re.M)

_PHRASE_LENGTH = 16
_PHRASES_TRIED = 12
_FEWEST_WORDS = 6
"""A block with fewer different words is a list of labels, moves or tiles, in which the order is the news."""
_FEWEST_COPIES = 8
"""Of a cycle with a counter in it. Made-up records often take their values in turn from a longer list."""
_MOST_REMEMBERED = 2048


class Novelty:
    """`patience` is how many blocks may say nothing new, and `memory` how many they are compared with."""

    def __init__(self, patience: int, memory: int) -> None:
        self.is_in_fence = False
        self._patience = patience
        self._longest_cycle = min(1 / _FEWEST_COPIES, memory / patience)  # As a share of `patience`.
        self._stale = 0
        self._unread = ""
        self._open_line = ""
        self._numbers = Numbers()
        self._texts = deque[str](maxlen=patience)
        self._wordings = deque[str](maxlen=memory)
        self._words: set[str] = set()
        self._rows: dict[str, str] = {}  # By their punctuation.

    def has_run_out(self, block: str) -> bool:
        """Take the next block. True if the reply has said nothing new for too long."""
        text, has_new_number = self._numbers.read(self._whole_lines(block))
        self._texts.append(text)
        self.is_in_fence ^= len(_FENCE.findall(text)) % 2 == 1
        lines = (self._open_line + text).split("\n")
        self._open_line = lines[-1][-80:]  # Enough to tell what kind of line the next block goes on with.

        words = WORD.findall(text.lower())
        distinct, wording = set(words), " ".join(words)
        if (
            has_new_number
            or len(distinct) < _FEWEST_WORDS
            or self._has_new_phrases(wording)
            or self._has_new_row(lines)
        ):
            self._stale = 0
        elif new_words := distinct - self._words:
            self._stale = max(self._stale - len(new_words), 0)
        else:
            self._stale += 1
        self._remember(distinct, wording)
        return self._stale >= self._patience or self._is_a_counted_cycle()

    def _whole_lines(self, block: str) -> str:
        """Hold back an unfinished line or, if that is all there is, an unfinished word."""
        text = self._unread + block
        end = text.rfind("\n") + 1
        if not end and (word := _UNFINISHED_WORD.search(text, len(text) - 32)):
            end = word.start()
        self._unread = text[end:]
        return text[:end]

    def _has_new_phrases(self, wording: str) -> bool:
        before, new = " ".join(self._wordings), 0
        for tried in range(_PHRASES_TRIED):
            start = (len(wording) - _PHRASE_LENGTH) * tried // _PHRASES_TRIED
            new += wording[start : start + _PHRASE_LENGTH] not in before
            if 2 * new > _PHRASES_TRIED:
                return True
        return False

    def _has_new_row(self, lines: list[str]) -> bool:
        rows, found = {line for line in set(lines) if line.strip() and not is_prose_line(line)}, False
        for row in filter(rows.__contains__, lines):
            punctuation = _ALL_BUT_PUNCTUATION.sub("", row)
            found |= self._rows.get(punctuation) != row
            self._rows[punctuation] = row
        return found

    def _remember(self, words: set[str], wording: str) -> None:
        self._wordings.appendleft(wording)
        self._words |= words
        for table in self._words, self._rows:
            if len(table) > _MOST_REMEMBERED:
                table.clear()

    def _is_a_counted_cycle(self) -> bool:
        if len(self._texts) < self._patience:
            return False
        text = "".join(self._texts)
        if UP not in text and DOWN not in text:
            return False  # A cycle with no counter in it is found among the tokens.
        longest = int(len(text) * self._longest_cycle)
        period = text.find(text[:longest], 1, 2 * longest)
        return period > 0 and text.startswith(text[period:])
