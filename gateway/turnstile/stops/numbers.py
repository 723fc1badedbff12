"""Telling the numbers that only count from the numbers that say something.

A number's *place* is the few characters before it in its sentence, such as `"age": `, or none at the start
of a line. It is compared with the last numbers in the same place.
"""

import re
from collections import defaultdict

from turnstile.stops.prose import FULL_STOPS

COUNTER = "\x01"
"""Stands for a number that is one more than the last, or for a numeral that begins a list item."""
COUNTDOWN = "\x02"
_SAME = "\x03"
_STEPS = {1: COUNTER, -1: COUNTDOWN}

# In a field, `20.1` is one measurement. Elsewhere it may be a clause, whose two parts both count.
_NUMBER = re.compile(r"((?<=[,:|=$\t]) ?\d{1,18}\.\d{1,18}|\d{1,18})")
_CHINESE = "[〇零一二三四五六七八九十百千]+"
_LIST_NUMERAL = re.compile(
    rf"""(\n[^\w\n]{{0,8}})(?:
        (?:[IVXLCDM]+|[ivxlcdm]+|[A-Z]{{1,2}}|[a-z]{{1,2}})(?=[.)]\ )
      | [A-Z][a-z]+\ [IVXLCDM]+(?=[.:])
      | 第{_CHINESE} | {_CHINESE}(?=[、)）])
    )""",
    re.VERBOSE,
)
_SENTENCE_BREAK = re.compile(rf"[\n{FULL_STOPS}]|.[.!?] ")

_PLACE_LENGTH = 8
_MOST_PLACES = 1024
_VALUES_IN_A_PLACE = 4
"""A thought that goes round in circles comes back to a few values. A die has more, and so has a sensor."""


class Numbers:
    def __init__(self) -> None:
        self._values = defaultdict[str, list[str]](list)  # By place, newest last.
        self._gap = "\n"

    def read(self, text: str) -> tuple[str, bool]:
        """Take the next text, which does not end within a number.

        Returns it with its counters masked, and whether any other number is new in its place.
        """
        before = self._gap[-1:]  # It shows whether the text begins a line.
        text = _LIST_NUMERAL.sub(rf"\1{COUNTER}", before + text).removeprefix(before)
        parts = _NUMBER.split(text)  # Gaps and numbers, in turn.
        *gaps, self._gap = (gap[-_PLACE_LENGTH:] for gap in (self._gap + parts[0], *parts[2::2]))
        places = {gap: self._values[_SENTENCE_BREAK.split(gap)[-1]] for gap in set(gaps)}
        masked, has_news = [], False
        for gap, number in zip(gaps, parts[1::2], strict=True):
            values = places[gap]
            if not values or number == values[-1]:
                masked.append(_SAME)  # Such as a counter that is given twice.
            elif number in values:
                masked.append(number)
            elif step := _step(values[-1], number):
                masked.append(step)
            else:
                masked.append(number)
                has_news |= number not in ("0", "1")  # A list within a list starts again.
            if number in values:
                values.remove(number)
            values.append(number)
            del values[:-_VALUES_IN_A_PLACE]
        parts[1::2] = masked
        if len(self._values) > _MOST_PLACES:
            self._values.clear()
        return "".join(parts), has_news


def _step(last: str, number: str) -> str | None:
    return _STEPS.get(int(number) - int(last)) if (last + number).isdecimal() else None
