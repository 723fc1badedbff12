"""What a check finds."""

from dataclasses import dataclass
from enum import StrEnum


class CheckOutcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_SEEN = "not seen"


@dataclass(frozen=True, slots=True)
class CheckResult:
    outcome: CheckOutcome
    detail: str
    """What was observed."""
    advice: str | None = None
    """What to do about a failure, or how to see what was not seen."""
    unseen: str | None = None
    """The part of a passed check that could not be seen."""


@dataclass(frozen=True, slots=True)
class Report:
    url: str
    model: str
    results: dict[str, CheckResult]
    seconds: float
    signal: int | None = None
    """The signal that interrupted the run, if any did."""

    @property
    def status(self) -> int:
        if self.signal:
            return 128 + self.signal
        return int(any(result.outcome is CheckOutcome.FAILED for result in self.results.values()))


def passed(detail: str, unseen: str | None = None, advice: str | None = None) -> CheckResult:
    return CheckResult(CheckOutcome.PASSED, detail, advice, unseen)


def failed(detail: str, advice: str) -> CheckResult:
    return CheckResult(CheckOutcome.FAILED, detail, advice)


def not_seen(detail: str, advice: str) -> CheckResult:
    return CheckResult(CheckOutcome.NOT_SEEN, detail, advice)


def quoted(text: object) -> str:
    """Of a long text this quotes only the end, since that is where a stop acts."""
    return repr(f"...{text[-37:]}" if isinstance(text, str) and len(text) > 40 else text)


MORE_TIME = "Run the check again when the server is less busy, or with a larger --timeout."
START_TURNSTILE = (
    "Start the server with turnstile serve, or with VLLM_PLUGINS=turnstile. "
    "If it runs Turnstile already, have the proxy pass on every path under /v1."
)
TRY_WITHOUT_PROXY = (
    "Check the server directly, with no proxy between. If that passes, have the proxy leave requests and "
    "replies as they are. If it fails too, report it with the server's log and turnstile --version."
)
PASS_TOKEN_IDS = (
    "Check the server directly, or have the proxy pass on return_token_ids and the ids that it adds."
)
