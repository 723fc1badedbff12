"""The manual's links lead somewhere, and its reference tables agree with the code."""

import re

import pytest

from tests.support.manual import PAGES, prose, rows
from tests.support.server import ROOT
from turnstile import settings
from turnstile.api.fields import LIST_SPELLINGS, Fields
from turnstile.history.policy import Fallback


def links(page):
    """Each link into the repository, as a file and an anchor."""
    targets = [target.partition("#") for target in re.findall(r"\]\((?!https:)([^)]+)\)", prose(page))]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in targets]


def anchors(page):
    """The ids that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def section(name, heading):
    return prose(ROOT / "docs" / name).split(f"\n## {heading}\n")[1].split("\n## ")[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) - {path for path, _ in links(readme)} == set()


def test_every_source_file_that_the_manual_names_exists():
    files = [
        path.as_posix()
        for top in ("gateway", "plugins", "tests", "benchmarks")
        for path in (ROOT / top).rglob("*.py")
    ]
    named = {name for page in PAGES for name in re.findall(r"`([\w/]+\.py)`", prose(page))}
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_every_default_in_the_manual_is_the_settings_own(monkeypatch):
    keys = settings.keys()
    for key in keys:
        monkeypatch.delenv(f"TURNSTILE_{key.replace('.', '__').upper()}", raising=False)
    defaults = settings.Settings().model_dump()
    table = {row[0].strip("`"): row[1].strip("`") for row in rows(prose(ROOT / "docs/settings.md"))}
    # These two are described in words, because they depend on the machine and on the store.
    for key in set(keys) - {"store", "encryption_keys"}:
        group, _, name = key.rpartition(".")
        if table[key] in ("none", "derived"):
            assert (defaults[group] if group else defaults)[name] in (None, [], {}), key
        else:
            given = {group: {name: table[key]}} if group else {name: table[key]}
            assert settings.Settings(**given).model_dump() == defaults, key


def test_the_table_of_request_fields_has_every_field_under_every_spelling():
    table = {
        row[0].strip("`"): re.findall(r"`(\w+)`", row[2])
        for row in rows(section("api.md", "Request fields"))
        if len(row) == 3 and row[0].startswith("`")
    }
    vllms_own = {"max_tokens", "max_completion_tokens", "max_output_tokens"}
    assert {*table, *(name for others in table.values() for name in others)} == {
        *Fields.model_fields,
        *vllms_own,
    }
    assert {name: (name, *table[name]) for name in LIST_SPELLINGS} == LIST_SPELLINGS


def test_every_reason_for_a_fallback_is_explained():
    explained = [
        row[0].strip("`") for row in rows(section("history.md", "Fallbacks")) if row[0].startswith("`")
    ]
    assert sorted(explained) == sorted(Fallback)
