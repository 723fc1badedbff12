"""Marking the places at which a text spells a control token.

A *mark* is a secret string that is put inside the spelling. But a spelling can also be divided between two
texts that the template then joins. So a text that ends with the start of a spelling is followed by a second
secret string, a *seam*. After rendering, each seam is *settled*: it becomes a mark if it lies inside a whole
spelling, and is removed otherwise.
"""

import re
import secrets
from collections.abc import Iterable, Iterator
from itertools import groupby


def _secret(first: str) -> str:
    """A random string of digits, because digits pass unchanged through `tojson`, `repr`, `upper` and `trim`.

    Its `first` digit occurs nowhere else in it. So digits next to it in a text cannot make a search find it
    at the wrong place.
    """
    return first + "".join(secrets.choice("01234567") for _ in range(19))


MARK = _secret("9")
"""Stands inside a spelling that must stay text. No caller can know it."""

_SEAM = _secret("8")
"""Follows a text that ends with the start of a spelling. Only the rendering shows if the rest comes next."""

_SLICE = 2**17
"""The most characters that one search covers. A search holds the GIL, which blocks the event loop."""

_LAST_WORD = re.compile(r".*[^\W_](?=\W)", re.DOTALL)


def unmarked(text: str) -> str:
    """`text` without its marks and seams."""
    kept, start = [], 0
    while start < len(text):
        end = start + _SLICE
        for secret in (MARK, _SEAM):  # A slice must not end inside a mark or a seam.
            if (across := text.find(secret, max(end - len(secret) + 1, start), end + len(secret) - 1)) >= 0:
                end = across + len(secret)
        kept.append(text[start:end].replace(MARK, "").replace(_SEAM, ""))
        start = end
    return "".join(kept)


class Spellings:
    """The spellings of a set of control tokens."""

    def __init__(self, tokens: Iterable[str]) -> None:
        # If a token begins or ends with white space, the template could supply that part. So we look for the
        # spelling without it.
        spellings = sorted(filter(_can_be_marked, {token.strip() for token in tokens}))
        self._marked = {spelling: _with_mark(spelling) for spelling in spellings}
        self._openings = {spelling[:end] for spelling in spellings for end in range(1, len(spelling))}
        self._longest = max(map(len, spellings), default=0)
        self._firsts = sorted({spelling[0] for spelling in spellings})
        self._first = re.compile(_any_of(self._firsts))
        self._whole = re.compile(_any_of(spellings))

    def occur_in(self, text: str) -> bool:
        return any(
            self._whole.search(text, start, start + _SLICE + self._longest)
            for start in range(0, len(text), _SLICE)
        )

    def mark(self, text: str) -> str:
        """`text` with its marks and seams, or the same object if it needs none.

        Any rendering of the result must be passed to `settle`.
        """
        if not any(map(text.__contains__, self._firsts)):  # Many times faster than a pattern.
            return text
        if len(text) > _SLICE:
            slices = [text[start : start + _SLICE] for start in range(0, len(text), _SLICE)]
            marked = list(map(self._mark_slice, slices))
            return text if marked == slices else "".join(marked)
        # Templates compare words such as a role or a type with constants. A seam would make such a comparison
        # fail, so a single word gets none.
        return text if text.isidentifier() and not self.occur_in(text) else self._mark_slice(text)

    def _mark_slice(self, text: str) -> str:
        while found := set(self._whole.findall(text)):  # Repeat, because spellings can overlap.
            for spelling in sorted(found):
                text = text.replace(spelling, self._marked[spelling])
        end = len(text.rstrip())  # The template may trim trailing white space.
        starts = self._first.finditer(text, max(end - self._longest, 0), end)
        if any(text[first.start() : end] in self._openings for first in starts):
            return text[:end] + _SEAM + text[end:]
        return text

    def settle(self, rendering: str) -> str:
        """Turn each seam that has ended up inside a spelling into a mark, and remove the other seams."""
        settled, start = [], 0
        for seam in _seams_in(rendering):
            settled.append(rendering[start:seam])
            start = seam + len(_SEAM)
            if self._spans(rendering, seam):
                settled.append(MARK)
        return "".join([*settled, rendering[start:]])

    def _spans(self, rendering: str, seam: int) -> bool:
        """Whether a spelling runs across the seam at this offset."""
        reach = self._longest * (1 + len(_SEAM))  # A seam may follow every character of a spelling.
        before = rendering[max(seam - reach, 0) : seam].replace(_SEAM, "")[-self._longest :]
        text = before + rendering[seam : seam + reach].replace(_SEAM, "")
        matches = (self._whole.match(text, first.start()) for first in self._first.finditer(before))
        return any(match and match.end() > len(before) for match in matches)


def _seams_in(text: str) -> Iterator[int]:
    for start in range(0, len(text), _SLICE):
        seam, end = start - 1, start + _SLICE + len(_SEAM) - 1
        while (seam := text.find(_SEAM, seam + 1, end)) >= 0:
            yield seam


def _can_be_marked(spelling: str) -> bool:
    """Whether a mark can keep this spelling out of the text.

    A single character has no inside to put the mark in. And a mark consists of digits, so a digit at either
    end of a spelling could match a digit of a mark.
    """
    return len(spelling) > 1 and not (spelling[0].isdigit() or spelling[-1].isdigit())


def _with_mark(spelling: str) -> str:
    """`spelling` with a mark after its last word that punctuation follows, or else after its first character.

    Tokenizers split a word from the punctuation after it anyway, so a mark there seldom changes the ids.
    """
    word = _LAST_WORD.match(spelling)
    place = word.end() if word else 1
    return spelling[:place] + MARK + spelling[place:]


def _any_of(texts: list[str]) -> str:
    """A pattern for the longest of the sorted `texts`. It is a trie, since there can be thousands."""
    branches = [
        re.escape(first) + _any_of([text[1:] for text in group]) if first else ""
        for first, group in groupby(texts, lambda text: text[:1])
    ]
    if len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(reversed(branches))})" if branches else "(?!)"
