"""The operator's settings: `TURNSTILE_*` variables, over a YAML file named by `TURNSTILE_CONFIG`."""

from turnstile.settings.loading import load
from turnstile.settings.schema import HistorySettings, ProfileSettings, Settings, keys
from turnstile.settings.values import Ids, Seconds, Texts, Timeout

__all__ = [
    "HistorySettings",
    "Ids",
    "ProfileSettings",
    "Seconds",
    "Settings",
    "Texts",
    "Timeout",
    "keys",
    "load",
]
