"""Running the checks one after another, within a time, and clearing up after them whatever happens."""

import asyncio
import signal
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from time import monotonic

import httpx

from turnstile.cli import terminal
from turnstile.cli.check.aborts import cancel_frees, hang_up_frees
from turnstile.cli.check.cache import stored_hits_cache
from turnstile.cli.check.client import Client
from turnstile.cli.check.ending import turn_ends
from turnstile.cli.check.history import stored_equals_resent
from turnstile.cli.check.results import (
    MORE_TIME,
    START_TURNSTILE,
    TRY_WITHOUT_PROXY,
    CheckOutcome,
    CheckResult,
    Report,
    failed,
    not_seen,
    passed,
)
from turnstile.cli.check.stops import stop_is_exact
from turnstile.cli.check.streaming import stream_flows
from turnstile.cli.check.subject import Subject
from turnstile.cli.errors import Failure, Refused
from turnstile.cli.remote import Address, choose_model
from turnstile.cli.terminal import counted

_Check = Callable[[Subject], Awaitable[CheckResult]]

_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
"""What our code raises when it reads an answer that does not have the shape of vLLM's."""
_USUAL_CONTEXT = 2048
_CLEANUP_SECONDS = 10
# uvicorn closes an idle connection after 5 s, and by default httpx reuses one for just as long. A request
# sent at that moment would be lost, so we let go of a connection sooner.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)
_READ_THE_LOG = "Look for the cause in the log of the server, and of any proxy before it."


def _needing_a_store(check: _Check) -> _Check:
    async def guarded(subject: Subject) -> CheckResult:
        if not subject.has_store:
            return not_seen("The server has no store.", "Set TURNSTILE_STORE, if you want stored turns.")
        try:
            return await check(subject)
        except Refused as refusal:
            if "no such conversation" in refusal.reason:
                return failed(
                    "A conversation that had just been made was not found.",
                    "Give all replicas the same store. With owner_header, name one owner on every route.",
                )
            if refusal.status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
                return failed(f"There is no route for stored turns. {refusal}", START_TURNSTILE)
            raise

    return guarded


# The end of turn goes first, because it finds out whether the model thinks, and how fast it is.
_CHECKS: dict[str, _Check] = {
    "end of turn": turn_ends,
    "stop": partial(stop_is_exact, stream=False),
    "streamed stop": partial(stop_is_exact, stream=True),
    "stream": stream_flows,
    "cancel": cancel_frees,
    "hang-up": hang_up_frees,
    "stored turn": _needing_a_store(stored_equals_resent),
    "prefix cache": _needing_a_store(stored_hits_cache),
}


async def run(address: Address, model: str | None, seconds: float, tls: ssl.SSLContext) -> Report:
    """Raises `Failure` if there is no server, key or model to check with."""
    began, results = monotonic(), dict[str, CheckResult]()
    async with address.client(httpx.AsyncClient, tls, timeout=None, limits=_LIMITS) as http:
        client = Client(http, address, timeout=max(seconds / 6, 2))
        subject = Subject(client, model or "", _USUAL_CONTEXT)
        checking = asyncio.create_task(_check_all(subject, address, seconds, results))
        signals: list[int] = []

        def interrupt(number: int) -> None:
            signals.append(number)
            checking.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
        await asyncio.wait([checking])
        cleanup = await _clean_up(client)
    if not checking.cancelled():
        checking.result()
    why = "The check was interrupted." if signals else "The server made no token."
    for name in ("server", *_CHECKS):
        results.setdefault(name, not_seen(why, "Run the check again."))
    results["cleanup"] = cleanup
    return Report(address.url, subject.model, results, monotonic() - began, next(iter(signals), None))


async def _check_all(
    subject: Subject, address: Address, seconds: float, results: dict[str, CheckResult]
) -> None:
    end = monotonic() + 0.95 * seconds
    with terminal.progress("Checking", 1 + len(_CHECKS)) as advance:
        try:
            await _find_model(subject, address)
        except _MALFORMED:
            raise address.not_vllm() from None
        results["server"] = await _within(subject, seconds / 2, _greet) or _silent(seconds / 2)
        if not subject.overhead:
            # The server made no token. Then nothing can be checked, which must not count as a success.
            results["server"] = replace(results["server"], outcome=CheckOutcome.FAILED)
            return
        for place, (name, check) in enumerate(_CHECKS.items()):
            advance(1)
            # Most checks take far less than their share, so each may borrow from those to come.
            share = (end - monotonic()) * 3 / (2 + len(_CHECKS) - place)
            share = min(share, seconds / 3)
            result = await _within(subject, share, check)
            results[name] = result or _out_of_time(share)
            await _within(subject, min(end - monotonic(), _CLEANUP_SECONDS), _end_replies)
            timeout = max(seconds / 4, 3 * subject.latency)
            # A check may have seen nothing because the engine has stopped, and that is a failure.
            is_unclear = results[name].outcome is CheckOutcome.NOT_SEEN and monotonic() + timeout < end
            if is_unclear and not await _within(subject, timeout, _ping):
                results[name] = _silent(timeout)
                return


async def _within(subject: Subject, seconds: float, check: _Check) -> CheckResult | None:
    """Run a check, and turn any error into its result. None if the time runs out."""
    if seconds <= 0:
        return None
    subject.deadline = monotonic() + seconds
    try:
        async with asyncio.timeout(seconds):
            return await check(subject)
    except TimeoutError:
        return None
    except Refused as refusal:
        if refusal.status == HTTPStatus.TOO_MANY_REQUESTS:
            return not_seen(str(refusal), "Run the check again when the server is less busy.")
        if "maximum context length" in refusal.reason:
            return not_seen("The context is too small for this check.", "Raise --max-model-len.")
        return failed(str(refusal), _READ_THE_LOG)
    except Failure as failure:
        return failed(str(failure), _READ_THE_LOG)
    except _MALFORMED as error:
        return failed(
            f"An answer does not have the shape of vLLM's ({type(error).__name__}).", TRY_WITHOUT_PROXY
        )


async def _find_model(subject: Subject, address: Address) -> None:
    try:
        models = (await subject.client.call("GET", "/v1/models"))["data"]
    except Failure as failure:
        if "CERTIFICATE_VERIFY_FAILED" in str(failure):
            raise Failure(f"{failure} Name its authority in SSL_CERT_FILE, or add --insecure.") from None
        # A server that turns a client's certificate away may only close the connection.
        if address.base.scheme == "https" and str(failure).startswith("The connection"):
            raise Failure(f"{failure} If it wants a client certificate, give --cert and --key.") from None
        raise
    subject.model = choose_model(models, subject.model or None)
    # An adapter has the context of the model that it adapts.
    contexts = {model["id"]: model.get("max_model_len") for model in models}
    subject.context = int(contexts[subject.model] or next(filter(None, contexts.values()), _USUAL_CONTEXT))


async def _greet(subject: Subject) -> CheckResult:
    try:
        subject.profile = await subject.client.call("GET", "/v1/turnstile/profile")
    except Refused as refusal:
        if refusal.status >= HTTPStatus.TOO_MANY_REQUESTS:  # Overload or an error, not a missing route.
            raise
    try:
        await subject.client.call("GET", "/v1/conversations?limit=1")
    except Failure as failure:  # The checks that use the store will report any other cause.
        subject.has_store = not (isinstance(failure, Refused) and "needs a store" in failure.reason)
    await subject.ping()
    if subject.profile is None:
        return failed("The model answers, but Turnstile does not.", START_TURNSTILE)
    return passed(f"Turnstile answers, and a first token takes {subject.latency:.2f} s.")


async def _ping(subject: Subject) -> CheckResult:
    await subject.ping()
    return passed("")


async def _end_replies(subject: Subject) -> CheckResult:
    await subject.client.end_replies()
    return passed("")


def _out_of_time(share: float) -> CheckResult:
    detail = f"It did not finish within {share:.0f} s." if share >= 1 else "No time was left for it."
    return not_seen(detail, MORE_TIME)


def _silent(seconds: float) -> CheckResult:
    return failed(
        f"The server did not make one token in {seconds:.0f} s.",
        "See GET /ready and the server's log. If its queue is that long, give a larger --timeout.",
    )


async def _clean_up(client: Client) -> CheckResult:
    deleted = 0
    with suppress(TimeoutError):
        async with asyncio.timeout(_CLEANUP_SECONDS):
            deleted, _ = await asyncio.gather(client.delete_conversations(), client.end_replies())
    if client.stored:
        return failed(
            f"Could not delete {' and '.join(client.stored)}.",
            "Delete each with DELETE /v1/conversations/ID, or leave it to expire after store_ttl.",
        )
    if client.unanswered:
        return not_seen(
            "The server did not say whether it made a conversation.",
            "Look in GET /v1/conversations for one with turnstile_check in its metadata.",
        )
    return passed(
        f"Deleted the {counted(deleted, 'conversation')} that it made." if deleted else "Nothing was stored."
    )
