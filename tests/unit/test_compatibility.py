"""A program that was written against the first release's Python interface must still run."""

import griffe
from griffe import BreakageKind

from tests.support.first_release import first_release
from tests.support.server import ROOT


def interface(folder):
    """Read from the source, because two versions of one package cannot both be imported."""
    return griffe.load("turnstile", search_paths=[folder], allow_inspection=False)


def is_harmless(change):
    """griffe reports a private base class that has only moved. It checks inherited members separately."""
    is_about_bases = change.kind is BreakageKind.CLASS_REMOVED_BASE
    return is_about_bases and all(base.canonical_name.startswith("_") for base in change.old_value)


def test_every_released_name_and_argument_is_still_there(tmp_path):
    released, current = interface(first_release(tmp_path, "gateway")), interface(ROOT / "gateway")
    changes = griffe.find_breaking_changes(released, current)
    assert [(change.obj.path, change.kind.value) for change in changes if not is_harmless(change)] == []
