"""Telling counters, such as the numbers of list items, from numbers that carry information.

A number's *place* is the few characters before it in its sentence, such as `"age": `. At the start of a line,
the place is empty. Each number is compared with the last few numbers that had the same place.
"""

import re
from collections import defaultdict

from turnstile.stops.prose import FULL_STOPS

COUNTER = "\x01"
"""Replaces a number that is one more than the last in its place, or a numeral that begins a list item."""
COUNTDOWN = "\x02"
"""Replaces a number that is one less than the last in its place."""
_SAME = "\x03"
"""Replaces a number that equals the last in its place, or is the first there."""
_STEPS = {1: COUNTER, -1: COUNTDOWN}

# In a field of a record, `20.1` is one measurement. Elsewhere it may be the number of a section, in which
# both parts are counters.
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
"""How many recent values each place remembers.

Reasoning that goes round in circles keeps returning to a few values. Real data, such as the rolls of a die or
the readings of a sensor, has more.
"""


class Numbers:
    def __init__(self) -> None:
        self._values = defaultdict[str, list[str]](list)  # By place, newest last.
        self._gap = "\n"

    def read(self, text: str) -> tuple[str, bool]:
        """Take the next text, which must not end in the middle of a number.

        Returns the text with its counters masked, and whether any other number is new in its place.
        """
        before = self._gap[-1:]  # The previous character shows whether the text begins a line.
        text = _LIST_NUMERAL.sub(rf"\1{COUNTER}", before + text).removeprefix(before)
        parts = _NUMBER.split(text)  # The text between numbers alternates with the numbers.
        *gaps, self._gap = (gap[-_PLACE_LENGTH:] for gap in (self._gap + parts[0], *parts[2::2]))
        places = {gap: self._values[_SENTENCE_BREAK.split(gap)[-1]] for gap in set(gaps)}
        masked, has_news = [], False
        for gap, number in zip(gaps, parts[1::2], strict=True):
            values = places[gap]
            if not values or number == values[-1]:
                masked.append(_SAME)  # For example, a counter that is written twice.
            elif number in values:
                masked.append(number)
            elif step := _step(values[-1], number):
                masked.append(step)
            else:
                masked.append(number)
                # 0 and 1 are not news, because the counter of a nested list keeps restarting there.
                has_news |= number not in ("0", "1")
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
