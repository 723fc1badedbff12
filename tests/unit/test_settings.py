"""Settings as people really write them."""

import os
import re

import pytest

from tests.support.server import ROOT
from turnstile import settings
from turnstile.errors import StartError
from turnstile.settings import values


@pytest.fixture
def load(monkeypatch, tmp_path):
    values._warn_of_one_entry.cache_clear()

    def load_with(file=None, **variables):
        for name in [name for name in os.environ if name.startswith("TURNSTILE_")]:
            monkeypatch.delenv(name)
        if file is not None:
            (tmp_path / "settings.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            variables["CONFIG"] = str(tmp_path / "settings.yaml")
        for name, value in variables.items():
            monkeypatch.setenv(f"TURNSTILE_{name}", value)
        return settings.load()

    return load_with


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("drain_time: 45", "drain_time", 45),
        ("drain_time: 45s", "drain_time", 45),
        ("drain_time: 1.5 min", "drain_time", 90),
        ("\ufeffdrain_time: 45s\r\nstop: a\r\n", "drain_time", 45),
        ("drain_time: 45s".encode("utf-16"), "drain_time", 45),
        (
            "rotated_keys: {third: second, second: first}",
            "rotated_keys",
            {"third": "first", "second": "first"},
        ),
        ("", "drain_time", 30),
        ("# nothing yet\n", "drain_time", 30),
        ("drain_time:\nhistory:\n", "drain_time", 30),
        ("stop: END", "stop", ["END"]),
        ("stop: '[INST]'", "stop", ["[INST]"]),
        ('stop: ["", "\\n", \'\\n\']', "stop", ["\n", "\\n"]),
        ('stop: "[]"', "stop", ["[]"]),
        ("stop: '[1]'", "stop", ["[1]"]),
        ("""stop: '["a", "b"]'""", "stop", ['["a", "b"]']),
        ("stop: []", "stop", []),
        ("stop_regex: '[0,1]{8}'", "stop_regex", ["[0,1]{8}"]),
        ("stop_regex: '[0,1]'", "stop_regex", ["[0,1]"]),
        ("stop_token_ids: 7", "stop_token_ids", [7]),
        ("stop_token_ids: '[7, 8]'", "stop_token_ids", [7, 8]),
        ("loop_guard: off", "loop_guard", "off"),
        ("loop_guard: True", "loop_guard", "cut"),
        ("max_body_size: 8MiB", "max_body_size", 8 * 2**20),
        ("store: None", "store", "none"),
    ],
)
def test_a_file_is_read_as_it_was_meant(load, file, key, value):
    assert getattr(load(file), key) == value


@pytest.mark.parametrize(
    ("variables", "key", "value"),
    [
        ({"DRAIN_TIME": "2m"}, "drain_time", 120),
        ({"DRAIN_TIME": ""}, "drain_time", 45),
        ({"STOP": "END"}, "stop", ["END"]),
        ({"STOP": "42"}, "stop", ["42"]),
        ({"STOP": '["a", "\\n"]'}, "stop", ["a", "\n"]),
        ({"STOP_REGEX": "[0-9]"}, "stop_regex", ["[0-9]"]),
        ({"STOP_REGEX": "[0,1]{8}"}, "stop_regex", ["[0,1]{8}"]),
        ({"STOP_REGEX": """["']!"""}, "stop_regex", ["""["']!"""]),
        ({"STOP_REGEX": "[-1,1]"}, "stop_regex", ["[-1,1]"]),
        ({"STOP": "[1.5]"}, "stop", ["[1.5]"]),
        ({"STOP": "[true]"}, "stop", ["[true]"]),
        ({"STOP": "[]"}, "stop", []),
        ({"STOP": ' ["a"]\n'}, "stop", ["a"]),
        ({"STOP": '"a"'}, "stop", ['"a"']),
        ({"STOP": '{"a": 1}'}, "stop", ['{"a": 1}']),
        ({"STOP": "null"}, "stop", ["null"]),
        ({"STOP_TOKEN_IDS": "7"}, "stop_token_ids", [7]),
        ({"STOP_TOKEN_IDS": "[1, 2]"}, "stop_token_ids", [1, 2]),
        ({"LOOP_GUARD": "False"}, "loop_guard", "off"),
        (
            {"PORT": "tcp://10.0.0.1:80", "SERVICE_HOST": "10.0.0.1", "STORE_PORT": "tcp://a:1"},
            "drain_time",
            45,
        ),
    ],
)
def test_a_variable_beats_the_file(load, variables, key, value):
    assert getattr(load("drain_time: 45\nstop: x", **variables), key) == value


def test_a_variable_sets_one_key_of_a_section(load):
    loaded = load("history: {stop_words: keep}", HISTORY__TOKENS="sampled", PROFILE__END_OF_TURN="</s>")
    assert (loaded.policy.stop_words, loaded.policy.tokens) == ("keep", "sampled")
    assert loaded.profile.end_of_turn == ["</s>"]


@pytest.mark.parametrize(
    ("file", "variables", "ends"),
    [
        ("profile: {end_of_turn: '[]'}", {}, ["[]"]),
        (None, {"PROFILE__END_OF_TURN": '["a", "b"]'}, ["a", "b"]),
        (None, {"PROFILE__END_OF_TURN": "[/INST]"}, ["[/INST]"]),
        (None, {"PROFILE": '{"end_of_turn": "[]"}'}, ["[]"]),
    ],
)
def test_a_list_in_a_section_is_read_as_any_other(load, file, variables, ends):
    assert load(file, **variables).profile.end_of_turn == ends


@pytest.mark.parametrize(
    ("value", "warns"), [(r'["\d"]', True), ("['a', 'b']", True), ('["a", "b"', True), ("[ab]", False)]
)
def test_a_variable_that_only_looks_like_a_list_is_one_entry_and_the_log_says_so(load, caplog, value, warns):
    assert load(STOP=value).stop == [value]
    assert ("stop looks like a list" in caplog.text) is warns


def test_a_process_gives_that_warning_once_for_each_setting(load, caplog):
    for _ in range(3):
        load(STOP="['once']", STOP_REGEX="['once']")
    assert re.findall(r"(\w+) looks like a list", caplog.text) == ["stop", "stop_regex"]


@pytest.mark.parametrize(
    ("file", "variables", "message"),
    [
        ("drain_tme: 3", {}, "no setting drain_tme; did you mean drain_time?"),
        ("history: {token: sampled}", {}, "no setting history.token; did you mean history.tokens?"),
        ("_env_prefix: x", {}, "no setting _env_prefix"),
        ("drain_time: soon", {}, "drain_time is wrong"),
        ("drain_time: 3 years", {}, "drain_time is wrong"),
        ("drain_time: yes", {}, "drain_time is wrong"),
        ("drain_time: 1\ndrain_time: 2", {}, "drain_time twice"),
        ("stop: no", {}, "stop is wrong"),
        (None, {"STOP": "[1, 2]"}, "stop is wrong: each entry should be in quotes"),
        (f"""encryption_keys: '["{"secret" * 6}"]'""", {}, "encryption_keys is wrong"),
        (None, {"ENCRYPTION_KEYS": f'[["{"secret" * 6}"]]'}, "encryption_keys is wrong"),
        (None, {"ENCRYPTION_KEYS": f'["{"secret" * 6}" "b"]'}, "encryption_keys is wrong"),
        ("stop_regex: a+", {}, "stop_regex is wrong"),
        ("store: postgres://user:secret@db", {}, "store is wrong"),
        ("history: {stop_words: drop, tokens: sampled}", {}, "history is wrong"),
        ("rotated_keys: [secret]", {}, "rotated_keys is wrong"),
        ("rotated_keys: {secret: 7}", {}, "rotated_keys is wrong"),
        ("rotated_keys: {secret: old secret, old secret: secret}", {}, "a key replaces itself"),
        (None, {"ROTATED_KEYS": "secret=old secret"}, "rotated_keys is wrong"),
        ("- a", {}, "should hold keys and values"),
        ("a: [", {}, "is not YAML"),
        (None, {"CONFIG": "/no/such/file"}, "cannot be read"),
        (None, {"DRAIN_TIMEE": "3"}, "did you mean TURNSTILE_DRAIN_TIME?"),
        (None, {"HISTORY_TOKENS": "sampled"}, "did you mean TURNSTILE_HISTORY__TOKENS?"),
        (None, {"HISTORY": "keep"}, "history"),
    ],
)
def test_a_bad_setting_is_named_in_one_line(load, file, variables, message):
    with pytest.raises(StartError, match=re.escape(message)) as raised:
        load(file, **variables)
    assert not re.search("\n|secret", str(raised.value))


def test_the_manual_lists_every_setting_and_no_other():
    documented = re.findall(r"^\| `([a-z_.]+)` \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(settings.keys())
