"""Finding the items of a request that its stored history already has.

Clients often send a stored call again along with its result. Vercel's AI SDK sends the question and the
earlier results again with each step. The prompt must hold each of them only once.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from turnstile.history.messages import text_of
from turnstile.sessions.items import CALLS, RESULTS, Item, function_name, is_reply, normalised


def originals(given: Sequence[Item], history: Sequence[Item]) -> list[Item | None]:
    """For each of the `given` items, the stored one that it repeats, or None if it is new."""
    if not history:
        return [None] * len(given)
    by_id = {item["id"]: item for item in history}
    found = [_unless_edited(item, by_id.get(str(item.get("id")))) for item in given]
    for index, original in (*_declared_again(given, history), *_steps_again(given, history, found)):
        found[index] = found[index] or original
    return found


def without_repeats(given: Sequence[Item], history: Sequence[Item]) -> list[Item]:
    return [item for item, original in zip(given, originals(given, history), strict=True) if not original]


def _unless_edited(item: Item, stored: Item | None) -> Item | None:
    """The `stored` item with the same id as `item`, unless the client has edited it.

    Only a message's text is compared. A client may serialize a call's arguments differently, or leave out a
    thought's text, without meaning to edit it.
    """
    if stored is None or stored["type"] != (item.get("type") or "message"):
        return None
    return stored if stored["type"] != "message" or text_of(stored) == text_of(item) else None


def _declared_again(given: Sequence[Item], history: Sequence[Item]) -> Iterable[tuple[int, Item]]:
    """Each `additional_tools` item that only repeats the latest declaration, by its index in `given`."""
    latest = next((item for item in reversed(history) if item["type"] == "additional_tools"), None)
    for index, item in enumerate(given):
        if latest and item.get("type") == "additional_tools":
            if latest.get("tools") != item.get("tools"):
                return
            yield index, latest


def _steps_again(
    given: Sequence[Item], history: Sequence[Item], by_id: Sequence[Item | None]
) -> Iterable[tuple[int, Item]]:
    """The repeated calls and results, and the messages resent with them, each by its index in `given`.

    Some clients number their calls afresh in each reply, so a `call_id` is not unique in a history. It is
    therefore matched only with a call that is still waiting for its result.
    """
    waiting, (question, steps) = _waiting_calls(history), _last_turn(history)
    positions = {id(item): position for position, item in enumerate(history)}
    results = {item.get("call_id"): item for item in steps if item["type"] in RESULTS}
    for index, item in enumerate(given):
        call_id = item.get("call_id")
        if item.get("type") in CALLS:
            results.pop(call_id, None)
            if call := by_id[index] or _same_call(item, waiting.get(call_id)):
                yield index, call
                yield from _back_through_a_reply(given, index, history, positions[id(call)])
                if result := _result_of(call, history[positions[id(call)] :]):
                    results[call_id] = result
        elif item.get("type") in RESULTS:
            result, call = results.pop(call_id, None), waiting.pop(call_id, None)
            if call:
                # A new question cannot come between a call and its result, so the same question before this
                # result is a repeat.
                yield from _same_messages(given[:index], question)
                question = ()
            elif result and result.get("output") == item.get("output"):
                yield index, result


def _waiting_calls(history: Iterable[Item]) -> dict[str | None, Item]:
    waiting: dict[str | None, Item] = {}
    for item in history:
        if item["type"] in CALLS and item.get("call_id"):
            waiting[item["call_id"]] = item
        elif item["type"] in RESULTS:
            waiting.pop(item.get("call_id"), None)
    return waiting


def _last_turn(history: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item]]:
    """The messages that opened the history's last turn, and the replies and results that followed them."""

    def is_step(item: Item) -> bool:
        return is_reply(item) or item["type"] in RESULTS

    steps = list(takewhile(is_step, reversed(history)))[::-1]
    before = reversed(history[: len(history) - len(steps)])
    return list(takewhile(lambda item: not is_step(item), before)), steps


def _same_messages(given: Sequence[Item], stored: Sequence[Item]) -> Iterable[tuple[int, Item]]:
    by_text = {(item.get("role"), text_of(item)): item for item in stored if item["type"] == "message"}
    for index, item in enumerate(given if by_text else ()):
        original = by_text.get((item["role"], text_of(item))) if "role" in item else None
        if original and original["content"] == normalised(item, "input").get("content"):
            yield index, original


def _same_call(item: Item, stored: Item | None) -> Item | None:
    name = item.get("name")
    return stored if stored and name in (stored.get("name"), function_name(stored)) else None


def _result_of(call: Item, later: Iterable[Item]) -> Item | None:
    results = (item for item in later if item["type"] in RESULTS)
    return next((item for item in results if item.get("call_id") == call.get("call_id")), None)


def _back_through_a_reply(
    given: Sequence[Item], index: int, history: Sequence[Item], position: int
) -> Iterable[tuple[int, Item]]:
    """The text and thoughts just before a repeated call, where the call's stored reply has the same ones."""
    stored = {}
    while (position := position - 1) >= 0 and is_reply(history[position]):
        stored[history[position]["type"], text_of(history[position]).strip()] = history[position]
    while (index := index - 1) >= 0 and is_reply(item := given[index]) and item.get("type") not in CALLS:
        if original := stored.get((item.get("type") or "message", text_of(item).strip())):
            yield index, original
