"""Telling the numbers that only count from the numbers that say something.

A number's *place* is the few characters before it in its sentence, such as `"age": `, or none at the start
of a line. It is compared with the last numbers in the same place.
"""

import re

from turnstile.stops.prose import FULL_STOPS

UP, SAME, DOWN = "\x01", "\x02", "\x03"

_STEPS = {1: UP, 0: SAME, -1: DOWN}
_NUMBER = re.compile(r"(\d{1,18})")
_ROMAN, _CHINESE = "[IVXLCDM]+", "[〇零一二三四五六七八九十百千]+"
_LIST_NUMERAL = re.compile(rf"^([^\w\n]{{0,8}})(?:{_ROMAN}(?=[.)] )|第{_CHINESE}|{_CHINESE}(?=、))", re.M)
_SENTENCE_BREAK = re.compile(rf"[\n{FULL_STOPS}]|[.!?] ")

_PLACE_LENGTH = 8
_MOST_PLACES = 1024
_VALUES_IN_A_PLACE = 4
"""A thought that goes round in circles comes back to a few values. A die has more, and so has a sensor."""


class Numbers:
    def __init__(self) -> None:
        self._values: dict[str, list[int]] = {}  # By place.
        self._gap = ""

    def read(self, text: str) -> tuple[str, bool]:
        """Take the next text, which does not end within a number.

        Returns it with `UP`, `SAME` or `DOWN` for each number that is within one of the last in its place,
        and whether any other number is new there.
        """
        parts, has_news = _NUMBER.split(_LIST_NUMERAL.sub(rf"\1{UP}", text)), False
        gaps = [gap[-_PLACE_LENGTH:] for gap in (self._gap + parts[0], *parts[2::2])]
        self._gap = gaps.pop()
        places = {gap: _SENTENCE_BREAK.split(gap)[-1] for gap in set(gaps)}
        for index, gap in enumerate(gaps):
            number = int(parts[2 * index + 1])
            values = self._values.setdefault(places[gap], [number])
            if step := _STEPS.get(number - values[-1]):
                parts[2 * index + 1] = step
            if number in values:
                values.remove(number)
            elif not step and number > 1:  # A list within a list starts again at 0 or 1.
                has_news = True
            values.append(number)
            del values[:-_VALUES_IN_A_PLACE]
        if len(self._values) > _MOST_PLACES:
            self._values.clear()
        return "".join(parts), has_news
