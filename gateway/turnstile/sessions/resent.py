"""Telling which of a request's items the stored history has already.

Clients often send a stored call again along with its result. In the prompt it must stand once.
"""

from collections.abc import Iterable, Sequence

from turnstile.history.messages import text_of
from turnstile.sessions.items import CALLS, RESULTS, Item, function_name, is_reply


def originals(given: Sequence[Item], history: Sequence[Item]) -> list[Item | None]:
    """For each of the `given` items, the stored one that it repeats, or None if it is new."""
    if not history:
        return [None] * len(given)
    by_id = {item["id"]: item for item in history}
    found = [_unless_edited(item, by_id.get(str(item.get("id")))) for item in given]
    declared = [item for item in history if item["type"] == "additional_tools"]
    places = {id(item): place for place, item in enumerate(history)}
    # Some clients number their calls afresh in each reply, so a `call_id` names only a call that is waiting.
    waiting = _calls_in(history)
    results: dict[str | None, Item | None] = {}
    for index, item in enumerate(given):
        call_id = item.get("call_id")
        if item.get("type") == "additional_tools":
            if declared and declared[-1].get("tools") == item.get("tools"):
                found[index] = declared[-1]
            declared.append(found[index] or item)
        elif item.get("type") in RESULTS:
            waiting.pop(call_id, None)
            if (result := results.pop(call_id, None)) and result.get("output") == item.get("output"):
                found[index] = result
        elif item.get("type") in CALLS and (call := found[index] or _same_call(item, waiting.get(call_id))):
            found[index], place = call, places[id(call)]
            results[call_id] = _result_of(call, history[place:])
            for ours, theirs in _back_through_a_reply(given, index, history, place):
                found[ours] = found[ours] or theirs
    return found


def without_repeats(given: Sequence[Item], history: Sequence[Item]) -> list[Item]:
    return [item for item, original in zip(given, originals(given, history), strict=True) if not original]


def _unless_edited(item: Item, stored: Item | None) -> Item | None:
    """A client may write a call's arguments anew, or leave out a thought's text, and mean no edit."""
    if stored is None or stored["type"] != (item.get("type") or "message"):
        return None
    return stored if stored["type"] != "message" or text_of(stored) == text_of(item) else None


def _calls_in(history: Iterable[Item]) -> dict[str | None, Item]:
    """Those that have no result yet."""
    waiting: dict[str | None, Item] = {}
    for item in history:
        if item["type"] in CALLS and item.get("call_id"):
            waiting[item["call_id"]] = item
        elif item["type"] in RESULTS:
            waiting.pop(item.get("call_id"), None)
    return waiting


def _same_call(item: Item, stored: Item | None) -> Item | None:
    name = item.get("name")
    return stored if stored and name in (stored.get("name"), function_name(stored)) else None


def _result_of(call: Item, later: Iterable[Item]) -> Item | None:
    results = (item for item in later if item["type"] in RESULTS)
    return next((item for item in results if item.get("call_id") == call.get("call_id")), None)


def _back_through_a_reply(
    given: Sequence[Item], index: int, history: Sequence[Item], place: int
) -> Iterable[tuple[int, Item]]:
    """The text and the thought that come with a repeated call are repeats too, if its reply had the same."""
    stored = {}
    while (place := place - 1) >= 0 and is_reply(history[place]):
        stored[history[place]["type"], text_of(history[place]).strip()] = history[place]
    while (index := index - 1) >= 0 and is_reply(item := given[index]) and item.get("type") not in CALLS:
        if original := stored.get((item.get("type") or "message", text_of(item).strip())):
            yield index, original
