"""The forms in which a time, a size and a store may be written."""

import pytest

from turnstile.settings import Settings


@pytest.mark.parametrize(
    ("written", "seconds"), [("500ms", 0.5), ("30s", 30), ("5m", 300), ("2h", 7200), ("7d", 604_800)]
)
def test_a_time_may_carry_a_unit(written, seconds):
    assert Settings(store_ttl=written).store_ttl == seconds


@pytest.mark.parametrize(("written", "size"), [("1000", 1000), (1000, 1000), ("2GiB", 2**31)])
def test_a_size_is_in_bytes_unless_it_carries_a_unit(written, size):
    assert Settings(max_body_size=written).max_body_size == size


@pytest.mark.parametrize(
    "url",
    [
        "sqlite:///a.db",
        "sqlite:////a.db",
        "postgresql://h/d",
        "valkey://h",
        "valkeys://h",
        "redis://h",
        "rediss://h",
    ],
)
def test_each_kind_of_store_is_known_by_its_url(url):
    assert Settings(store=url).store == url


@pytest.mark.parametrize(("data_home", "folder"), [("/data", "/data"), ("", "/home/someone/.local/share")])
def test_the_default_store_is_in_the_users_data_folder(monkeypatch, data_home, folder):
    monkeypatch.delenv("TURNSTILE_STORE", raising=False)
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("XDG_DATA_HOME", data_home)
    assert Settings().store == f"sqlite:///{folder}/turnstile/store.db"
