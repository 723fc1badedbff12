"""What each request adds to our metrics, and to vLLM's own."""

import pytest

from tests.support.apis import PATHS, ask, post, user
from tests.support.inside import POISON
from tests.support.live import Running, engine_full, hanging_up
from tests.support.processes import eventually
from tests.support.prompts import END, prompt_for
from tests.support.script import say


def settle(server):
    eventually(lambda: not any(server.http.get("/tables").json().values()))


@pytest.fixture
def added(server):
    """Gives what a metric has gained since the test began."""
    settle(server)
    before = server.metrics()
    return lambda name, **labels: server.metric(name, **labels) - before(name, **labels)


@pytest.mark.parametrize(("cause", "pieces"), [("end_of_turn", [END]), ("length", []), ("error", [POISON])])
def test_an_ending_is_counted_once_by_its_cause_and_is_no_abort(server, added, cause, pieces):
    post(server, "chat", say("A", *pieces), max_tokens=8)
    assert (added("turnstile_endings_total", cause=cause), added("turnstile_endings_total")) == (1, 1)
    assert added("turnstile_aborts_total") == 0


def test_the_prompt_of_an_aborted_reply_counts_though_the_engine_never_reached_it(server, added):
    length = len(prompt_for(server, [user("Hello")]))
    with engine_full(server):
        queued = Running(server)
        queued.entry(tokens=0)
        queued.cancel()
        assert added("turnstile_aborted_prompt_tokens_total", cause="cancelled") == length
        assert added("turnstile_aborted_generated_tokens_total", cause="cancelled") == 0


@pytest.mark.parametrize(("on_disconnect", "count"), [("discard", 0), ("keep", 1)])
def test_vllm_counts_a_hang_up_only_if_its_turn_is_kept(server, added, on_disconnect, count):
    with hanging_up(server, "responses", say(step_ms=20), on_disconnect=on_disconnect):
        pass
    settle(server)
    assert added("turnstile_aborts_total", cause="disconnect") == 1
    assert added("vllm:request_success_total") == count


@pytest.mark.parametrize(("fields", "count"), [({"stop_regex": "("}, 0), ({"model": "another"}, 1)])
def test_vllms_http_metrics_miss_what_intake_refuses(server, added, fields, count):
    assert post(server, "chat", say(), **fields).is_client_error
    assert added("http_requests_total", handler=PATHS["chat"], status="4xx") == count


def test_the_cached_share_is_observed_for_a_chat_and_not_for_a_raw_prompt(server, added, api):
    ask(server, api, say(), max_tokens=1)
    assert added("turnstile_prompt_cached_ratio_count") == (api != "completions")


def test_the_stores_reads_and_writes_are_timed(server, added):
    conversations = server.openai().conversations
    conversations.retrieve(conversations.create().id)
    for operation in ("read", "write"):
        assert added("turnstile_store_latency_seconds_count", operation=operation) > 0


def test_the_stores_size_and_capacity_are_reported(server):
    eventually(lambda: server.metric("turnstile_store_capacity_bytes"))
    assert 0 < server.metric("turnstile_store_size_bytes") < server.metric("turnstile_store_capacity_bytes")
