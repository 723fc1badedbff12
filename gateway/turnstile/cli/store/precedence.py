"""Whether one store's copy of a folder may replace another's, so that nothing is ever rolled back."""

from collections.abc import Mapping

from turnstile.cli.store.folders import Folder, kind_of
from turnstile.sessions.codec import decode
from turnstile.sessions.responses import RUNNING


def supersedes(folder: Folder, present: Mapping[str, bytes]) -> bool:
    if folder.kind == "conversation":
        turns = [name for name in present if kind_of(name) == "turn"]
        return all(_follows(folder.values.get(name), present[name]) for name in turns)
    if folder.kind == "response":
        return folder.is_gap or ("gap" not in present and _stage(folder.values) >= _stage(present))
    return True


def _follows(turn: bytes | None, earlier: bytes) -> bool:
    """Once a turn is stored, it can lose items but never gain any."""
    return turn == earlier or (turn is not None and _item_ids(turn) <= _item_ids(earlier))


def _item_ids(turn: bytes) -> set[str]:
    return {item["id"] for item in decode(turn)["items"]}


def _stage(values: Mapping[str, bytes]) -> tuple[float, bool]:
    """A response goes from running to finished, and a caller may then use its id for a later one."""
    response = decode(values["response"])
    return response.get("created_at", 0), response["status"] not in RUNNING
