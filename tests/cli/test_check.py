"""`turnstile check`: no check fails on a healthy server, and each check fails on its own fault."""

import asyncio
import re
import signal
import socket
import sqlite3
import ssl
import subprocess
from contextlib import closing
from itertools import count, cycle

import pytest

from tests.cli.checking import ABORTS, CHECKS, SENTENCE, STOPS, STORED, Checked, Scripted
from tests.ops.chart import certificate
from tests.ops.proxies import Proxy
from tests.support.live import Running
from tests.support.processes import eventually, free_port, program
from tests.support.prompts import END
from tests.support.script import say
from tests.support.server import BIN, KEY, NAME
from turnstile.cli.check import aborts

CHAT = "/v1/chat/completions"

BUFFERING = "proxy_ignore_headers X-Accel-Buffering; gzip on; gzip_types text/event-stream;"
"""Without gzip, nginx passes on each of vLLM's chunks as it comes, even with its buffering on."""

THOUGHT = ("<think>", f"They want this back: {SENTENCE}", "</think>", "\n\n")


@pytest.fixture
def proxy(server):
    with Scripted(server) as started:
        yield started
    eventually(lambda: not live(server))


@pytest.fixture
def thinker(tuned):
    with Scripted(tuned) as started:
        started.says = lambda body: say(*THOUGHT, SENTENCE, END)
        yield started


@pytest.fixture
def impatient(monkeypatch):
    """For a request that is never freed, where waiting as long as the check does shows nothing more."""
    monkeypatch.setattr(aborts, "_STEP_SECONDS", 0.5)


class Ingress(Proxy):
    """nginx, passing on only /v1 below a prefix."""

    def __init__(self, folder, server, directives=""):
        port = free_port()
        paths = "".join(
            f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        passing = f"proxy_pass {server.url}/v1/; proxy_http_version 1.1; {directives}"
        site = f"listen 127.0.0.1:{port}; location /llm/v1/ {{ {passing} }} location / {{ return 404; }}"
        (folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {}\n"
            f"http {{ access_log off; {paths} server {{ {site} }} }}"
        )
        command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        super().__init__(command, folder / "nginx.log", port)
        self.http.base_url = f"http://127.0.0.1:{port}/llm"
        self.url = f"http://127.0.0.1:{port}/llm/v1"
        self.ready()


def live(server):
    return server.http.get("/v1/requests").json()["data"]


def conversations(server):
    listed = server.http.get("/v1/conversations", params={"limit": 100}).json()["data"]
    return [one["id"] for one in listed if "turnstile_check" in one["metadata"]]


def folders(server):
    """All that its store holds, but for the records that the server keeps for itself."""
    with closing(sqlite3.connect(server.folder / "turnstile/store.db")) as store:
        names = {name for (name,) in store.execute("SELECT DISTINCT folder FROM entries")}
    return {name for name in names if not name.startswith(("cancel", "census", "listing", "sealing"))}


def in_replies(change):
    """An `alter` that gives `change` each choice, and its message or delta."""

    def alter(body, answer):
        for choice in answer.get("choices", ()):
            change(choice, choice["message" if "message" in choice else "delta"])

    return alter


# The real model


def test_the_real_model_passes_and_nothing_stays_in_the_store(turnstile, real_server, monkeypatch):
    before = folders(real_server)
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    ran = turnstile("check", real_server.url, "--timeout", 600)
    assert ran.status == 0, ran.out
    assert re.findall(r"^(\w.*?)  +passed  ", ran.out, re.MULTILINE) == ["server", *CHECKS, "cleanup"]
    assert "at <|im_end|>" in ran.out
    assert ran.out.count("the engine fell idle") == 2
    assert (live(real_server), folders(real_server) - before) == ([], set())


def test_the_real_model_passes_through_an_ingress_which_hides_the_engine(check, real_server, tmp_path):
    with Ingress(tmp_path, real_server) as ingress:
        checked = check(ingress.url).expect()
    assert [name for name, row in checked.rows.items() if row["unseen"]] == ABORTS
    assert "/metrics does not answer" in checked.said("cancel")
    assert conversations(real_server) == []


# Healthy servers


def test_a_reasoning_model_passes_under_the_operators_settings(check, tuned, thinker):
    before = folders(tuned)
    checked = check(thinker.url, words=["--header", "X-Tenant: operations", "--model", NAME]).expect()
    assert not [row for row in checked.rows.values() if row["unseen"]]
    assert "ended the reply after 'The qui" in checked.said("stop")  # Though the thought held the stop first.
    assert "under template and sampled" in checked.said("stored turn")
    assert {headers["X-Tenant"] for _, _, headers, _ in thinker.calls} == {"operations"}
    assert not folders(tuned) - before


def test_a_model_that_never_stops_thinking_is_checked_as_far_as_it_goes(check, thinker):
    thinker.says = lambda body: say("<think>", SENTENCE, burst=16)
    checked = check(thinker.url, "end of turn", *STOPS, *STORED).expect(not_seen=["end of turn"])
    assert "tried in the model's reasoning" in checked.said("stop")
    assert "did not get to an answer" in checked.said("stored turn")


@pytest.mark.parametrize("refuses_template_arguments", [False, True])
def test_a_long_thinker_is_asked_to_be_brief(check, thinker, refuses_template_arguments):
    async def as_mistral(method, path, body):
        if refuses_template_arguments and "chat_template_kwargs" in body:
            return 400, {"error": {"message": "chat_template is not supported for Mistral tokenizers."}}
        return None

    thinker.fault = as_mistral
    thinker.says = lambda body: (
        say(*THOUGHT, SENTENCE, END) if "reasoning_effort" in body else say("<think>", burst=16)
    )
    assert check(thinker.url, "end of turn", "stop").expect().rows["stop"]["unseen"] is None


def test_a_default_stop_is_not_taken_for_the_end_of_turn_or_a_hang_up(check, thinker):
    thinker.says = lambda body: say(*THOUGHT, SENTENCE, " FULL STOP", END)
    thinker.long |= {"say": say(*THOUGHT, "FULL STOP")["say"]}
    checked = check(thinker.url, "end of turn", "stop", "hang-up").expect(not_seen=["end of turn"])
    assert "default stop 'FULL STOP'" in checked.said("end of turn")


def test_a_policy_that_needs_the_same_reply_twice_is_not_seen_if_the_model_varies(check, thinker):
    numbers = count()
    thinker.says = lambda body: say("<think>", "</think>", f"{next(numbers)}", END)
    assert "own history policy was not seen" in check(thinker.url, "stored turn").expect().said("stored turn")


@pytest.mark.parametrize(
    "text",
    [
        "敏捷的棕色狐狸跳过了那只懒狗。",
        "1, 2, 3, 4, 5, 6, 7, 8",
        "ha ha ha ha ha ha ha",
        "a\n\nb 🙂🙂 c (d)*",
    ],
)
@pytest.mark.parametrize("burst", [1, 5])
def test_a_stop_is_found_in_whatever_the_model_says(check, proxy, text, burst):
    proxy.says = lambda body: say(text, END, burst=burst)
    check(proxy.url, *STOPS).expect()


@pytest.mark.parametrize(("strays", "not_seen"), [({2}, []), (range(100), ["stop"])], ids=["once", "always"])
def test_a_model_that_does_not_repeat_itself_fails_nothing(check, proxy, strays, not_seen):
    numbers = count()

    def says(body):
        number = next(numbers)
        return say(f"{number} is new. " * (number in strays) + SENTENCE, END)

    proxy.says = says
    check(proxy.url, "stop").expect(not_seen=not_seen)


def test_a_wordy_model_shows_its_end_of_turn_after_an_answer_of_ours(check, proxy):
    proxy.says = lambda body: say(END) if body.get("continue_final_message") else say(burst=16)
    assert "that it was given" in check(proxy.url, "end of turn", "stop").expect().said("end of turn")


def test_a_model_that_says_nothing_shows_no_stop(check, proxy):
    proxy.says = lambda body: say(END)
    check(proxy.url, "end of turn", "stop", *STORED).expect(not_seen=["stop"])


def test_a_fast_engine_that_merges_its_tokens_passes(check, proxy):
    proxy.long = {"step_ms": 10, "burst": 8}
    check(proxy.url, "end of turn", "stream", *ABORTS).expect()


def test_replies_that_end_at_once_prove_no_abort(check, proxy):
    proxy.changes(lambda body: body.update(max_tokens=1, min_tokens=0))
    proxy.long = {}
    checked = check(proxy.url, "stream", "hang-up").expect(not_seen=["stream", "hang-up"])
    assert "allows a longer reply" in checked.said("hang-up")


def test_a_deadline_that_would_have_ended_the_reply_anyway_proves_no_hang_up(check, proxy):
    proxy.hides_hang_ups, proxy.has_metrics = True, False
    proxy.changes(lambda body: body.update(max_time=1.5))
    check(proxy.url, "hang-up").expect(not_seen=["hang-up"])


def test_a_wait_in_the_queue_is_not_taken_for_a_buffer(check, proxy):
    async def queue(method, path, body):
        await asyncio.sleep(0.5 * bool(body.get("stream")))

    proxy.fault, proxy.long = queue, {"step_ms": 2}
    check(proxy.url, "stream").expect()


def test_the_traffic_of_others_is_left_alone_and_hides_only_the_engine(check, server, proxy):
    (other := Running(server)).entry()
    try:
        checked = check(proxy.url, *ABORTS).expect()
    finally:
        other.cancel()  # This fails unless the request is still running.
    assert all("count other requests" in checked.said(name) for name in ABORTS)


def test_a_proxy_that_replaces_the_request_id_passes(check, proxy):
    proxy.headers, proxy.has_metrics = {"X-Request-Id": "as-an-envoy-at-the-edge-does"}, False
    # The header's value is also a word of the server's 404, which has to be read all the same.
    check(proxy.url, *ABORTS, words=["--header", "X-Stage: live"]).expect()


def test_a_server_without_a_store_fails_nothing_though_a_cancel_can_miss(check, proxy):
    processes = cycle([False, False, True])

    async def without_a_store(method, path, body):
        if path.startswith("/v1/conversations"):
            return 400, {"error": {"message": "This route needs a store, and this server runs without one."}}
        if path.endswith("/cancel") and not next(processes):
            return 404, {"error": {"message": "There is no such live request."}}
        return None

    proxy.fault, proxy.has_metrics = without_a_store, False
    assert "no store" in check(proxy.url, *ABORTS, *STORED).expect(not_seen=STORED).said("stored turn")


def test_a_cache_that_nothing_hits_is_not_seen(check, proxy):
    salts = count()
    proxy.changes(lambda body: body.update(cache_salt=f"salt {next(salts)}"))
    checked = check(proxy.url, "prefix cache").expect(not_seen=["prefix cache"])
    assert "--no-enable-prefix-caching" in checked.said("prefix cache")


def test_a_large_block_gets_a_longer_prompt(check, proxy):
    def in_blocks(body, answer):
        if details := answer.get("usage", {}).get("input_tokens_details"):
            details["cached_tokens"] -= details["cached_tokens"] % 2048

    proxy.alter, proxy.has_metrics = in_blocks, False
    assert "took 4,096 of" in check(proxy.url, "prefix cache").expect().said("prefix cache")


def test_turns_that_go_round_three_replicas_hit_once_they_come_back(check, proxy):
    replicas = cycle("abc")
    proxy.changes(lambda body: body.update(cache_salt=next(replicas)))
    check(proxy.url, "prefix cache").expect()


def test_a_small_context_is_kept_to(check, proxy):
    proxy.alter = lambda body, answer: [model.update(max_model_len=256) for model in answer.get("data", ())]
    check(proxy.url, "end of turn", "cancel", *STORED).expect()
    assert max(body.get("max_tokens", 0) for *_, body in proxy.calls) < 256


def test_a_proxy_that_drops_token_ids_hides_the_stored_turn(check, proxy):
    proxy.changes(lambda body: body.pop("return_token_ids", None))
    check(proxy.url, "end of turn", *STOPS, "stored turn").expect(not_seen=["stored turn"])


# Faults


def test_a_reply_that_runs_past_the_end_of_turn_fails(check, proxy):
    proxy.changes(lambda body: body.update(ignore_eos=True, max_tokens=min(body["max_tokens"], 20)))
    assert "<|im_end|>" in check(proxy.url, "end of turn").expect(failed=["end of turn"]).said("end of turn")


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        (lambda body: body.pop("stop", None), STOPS),
        (lambda body: body.pop("stop_regex", None), STOPS),
        (lambda body: body.update(include_stop_str_in_output=True), STOPS),
        (lambda body: body["stream"] and body.pop("stop", None), ["streamed stop"]),
        (lambda body: not body["stream"] and body.update(stop="qui"), ["stop"]),
    ],
    ids=["no strings", "no patterns", "shown", "only streamed", "too early"],
)
def test_a_reply_that_does_not_end_exactly_at_its_stop_fails(check, proxy, change, failed):
    proxy.changes(change)
    check(proxy.url, *STOPS).expect(failed=failed)


@pytest.mark.parametrize(
    "change",
    [
        lambda choice, said: choice.get("stop_reason") and said.update(content=said.get("content", "") + "o"),
        lambda choice, said: choice.get("stop_reason") and choice["token_ids"].append(7),
        lambda choice, said: choice.pop("stop_reason", None),
    ],
    ids=["a character too many", "a token too many", "no stop_reason"],
)
def test_a_stopped_reply_that_was_altered_fails(check, proxy, change):
    proxy.alter = in_replies(change)
    check(proxy.url, *STOPS).expect(failed=STOPS)


def test_an_nginx_that_buffers_a_fast_engine_fails_only_the_stream(check, proxy, tmp_path):
    with Ingress(tmp_path, proxy, BUFFERING) as ingress:
        check(ingress.url, "end of turn", "streamed stop", "stream", "cancel").expect(failed=["stream"])


def test_a_proxy_that_gathers_all_but_the_start_of_a_stream_fails(check, proxy):
    proxy.burst, proxy.long = 1000, {"step_ms": 50}
    assert "in bursts" in check(proxy.url, "stream").expect(failed=["stream"]).said("stream")


def test_an_nginx_that_ignores_hang_ups_fails(check, server, proxy, impatient, tmp_path):
    with Ingress(tmp_path, proxy, "proxy_ignore_client_abort on;") as ingress:
        checked = check(ingress.url, "end of turn", "hang-up").expect(failed=["hang-up"])
        eventually(lambda: not live(server), 5)
    assert "proxy_ignore_client_abort" in checked.said("hang-up")


def test_a_hidden_hang_up_shows_in_the_metrics_too(check, proxy, impatient):
    proxy.hides_hang_ups, proxy.long = True, {"step_ms": 50}
    assert "proxy" in check(proxy.url, "hang-up").expect(failed=["hang-up"]).said("hang-up")


@pytest.mark.parametrize("name", ABORTS)
def test_an_engine_that_keeps_an_aborted_request_fails(check, proxy, name):
    def leaking(page):
        has_begun = any(body.get("ignore_eos") for *_, body in proxy.calls)
        return re.sub(r"(?m)^(vllm:num_requests_running\S*) .*", r"\1 1", page) if has_begun else page

    proxy.alter_text = leaking
    assert "engine is still running" in check(proxy.url, name).expect(failed=[name]).said(name)


@pytest.mark.parametrize(
    ("status", "message", "said"),
    [(200, "", "went on"), (403, "", "no route"), (404, "There is no such live request.", "the same one")],
)
def test_a_cancel_that_does_not_arrive_fails(check, proxy, impatient, status, message, said):
    proxy.answers("POST .*/cancel", status, message)
    proxy.long = {"step_ms": 50}
    assert said in check(proxy.url, "cancel").expect(failed=["cancel"]).said("cancel")


def test_a_stored_turn_with_another_prompt_fails(check, proxy):
    proxy.changes(lambda body: "conversation" in body and body["history"].update(stop_words="drop"))
    assert "they part after" in check(proxy.url, "stored turn").expect(failed=["stored turn"]).said(
        "stored turn"
    )


def test_a_stored_turn_that_misses_a_working_cache_fails(check, proxy):
    salts = count()
    proxy.changes(lambda body: body.get("conversation") and body.update(cache_salt=f"turn {next(salts)}"))
    check(proxy.url, "prefix cache").expect(failed=["prefix cache"])


def test_replicas_that_share_no_store_fail_and_are_both_left_clean(check, server, tuned, proxy):
    targets = cycle([server.url, tuned.url])

    async def in_turn(method, path, body):
        proxy.target = next(targets)

    proxy.fault = in_turn
    assert "the same store" in check(proxy.url, *STORED).expect(failed=STORED).said("stored turn")
    assert conversations(server) + conversations(tuned) == []


# Finishing and cleaning up, whatever happens


def test_what_was_stored_is_deleted_after_a_failure_and_no_secret_is_repeated(check, server, proxy):
    proxy.answers("POST /v1/responses", 500, f"Bad upstream for Bearer {KEY} of hush-hush")
    checked = check(proxy.url, *STORED, words=["--header", "X-Token: hush-hush"]).expect(
        failed=["prefix cache"]
    )
    assert "500: Bad upstream for Bearer ... of ..." in checked.said("prefix cache")
    assert ("2 conversations" in checked.said("cleanup"), conversations(server)) == (True, [])


def test_a_conversation_whose_id_was_lost_is_deleted_too(check, server, proxy):
    proxy.alter = lambda body, answer: "metadata" in body and answer.clear()
    checked = check(proxy.url, "stored turn").expect(failed=["stored turn"])
    assert ("1 conversation" in checked.said("cleanup"), conversations(server)) == (True, [])


def test_a_conversation_that_cannot_be_deleted_is_named(check, server, proxy):
    proxy.answers("DELETE .*", 405)
    checked = check(proxy.url, "stored turn").expect(failed=["cleanup"])
    (left,) = conversations(server)
    server.http.delete(f"/v1/conversations/{left}")
    assert left in checked.said("cleanup")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_an_interrupted_check_leaves_nothing_stored_or_running(server, proxy, number):
    proxy.hides_hang_ups = True
    endless = {"max_tokens": 8000, "max_time": 100, "vllm_xargs": say(step_ms=10)}
    proxy.changes(lambda body: "conversation" in body and body.update(endless))
    only = "from turnstile.cli import main; from turnstile.cli.check.run import _CHECKS as all\n"
    only += "[all.pop(name) for name in list(all) if name != 'stored turn']; main()"
    words = ["check", proxy.url, "--api-key", KEY, "--json", "--timeout", "600"]
    with subprocess.Popen([BIN / "python", "-c", only, *words], stdout=subprocess.PIPE) as command:
        eventually(lambda: conversations(server) and live(server))
        command.send_signal(number)
        checked = Checked(command.wait(60), command.stdout.read())
    assert (checked.status, checked.that("not seen")) == (128 + number, ["stored turn"])
    assert conversations(server) == []
    eventually(lambda: not live(server), 5)


def test_a_server_that_accepts_and_never_answers_is_given_up(turnstile):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        ran = turnstile("check", f"127.0.0.1:{mute.getsockname()[1]}", "--timeout", 5)
    assert "No answer came" in ran.complaint


def test_an_engine_that_hangs_half_way_fails(check, proxy):
    async def hanging(method, path, body):
        if path == CHAT and sum(call[1] == CHAT for call in proxy.calls) > 1:
            await asyncio.Future()

    proxy.fault = hanging
    checked = check(proxy.url, *STOPS, timeout=6).expect(failed=["stop"], not_seen=["streamed stop"])
    assert "did not make one token" in checked.said("stop")


def test_a_rate_limit_is_no_failure(check, proxy):
    proxy.answers("POST /v1/responses", 429, "Slow down")
    check(proxy.url, "prefix cache").expect(not_seen=["prefix cache"])


@pytest.mark.parametrize("route", [f"POST {CHAT}", "GET /v1/turnstile/profile"])
def test_a_rate_limit_under_which_nothing_can_be_checked_is_one(check, proxy, route):
    proxy.answers(route, 429, "Slow down")
    assert "429" in check(proxy.url).expect(failed=["server"], not_seen=CHECKS).said("server")


def test_the_table_says_once_what_to_do_about_one_cause(turnstile, check, proxy):
    proxy.changes(lambda body: body.pop("stop", None))
    check(proxy.url, *STOPS)
    ran = turnstile("check", proxy.url)
    assert ran.status == 1
    assert re.search(r"^streamed stop +failed +With the stop 'own fo'", ran.out, re.MULTILINE)
    assert "What to do\n- stop, streamed stop: Check the server directly" in ran.out
    assert "2 passed, 2 failed, in " in ran.out


# Options


def test_tls_may_need_insecure_and_a_client_certificate(turnstile, check, server, tmp_path):
    cert, key = certificate(tmp_path).values()
    (both := tmp_path / "both.pem").write_text(cert.read_text() + key.read_text())
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    tls.load_cert_chain(cert, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    with Scripted(server, tls=tls) as proxy:
        assert "--insecure" in turnstile("check", proxy.url).complaint
        assert "--cert and --key" in turnstile("check", proxy.url, "--insecure").complaint
        for given in (["--cert", cert, "--key", key], ["--cert", both]):
            check(proxy.url, "end of turn", words=["--insecure", *given]).expect()


@pytest.mark.parametrize(
    ("scheme", "words", "variables", "named"),
    [
        ("https", ["--cert", __file__], {}, "Without --key, --cert is not a certificate"),
        ("https", ["--cert", __file__, "--key", "hush"], {}, "--cert and --key are not"),
        ("https", ["--cert", "absent.pem"], {}, "absent.pem"),
        ("https", ["--key", "hush"], {}, "--api-key"),
        ("http", ["--cert", __file__], {}, "https://"),
        ("https", [], {"SSL_CERT_FILE": "absent.pem"}, "SSL_CERT_FILE"),
        ("https", [], {"SSL_CERT_FILE": __file__}, "SSL_CERT_FILE"),
        ("http", [], {"SSL_CERT_FILE": "absent.pem"}, "No server answers"),  # As in the pod of `helm test`.
        ("http", [], {"http_proxy": "htp://me:hush@127.0.0.1", "no_proxy": ""}, "HTTP_PROXY"),
        ("http", ["--header", "Authorization:", "Bearer", "hush"], {}, "in quotes"),
    ],
)
def test_a_connection_that_cannot_be_set_up_gets_one_sentence(
    turnstile, deaf_url, monkeypatch, scheme, words, variables, named
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    complaint = turnstile("check", deaf_url.replace("http", scheme), *words).complaint
    assert (named in complaint, "hush" in complaint) == (True, False)


@pytest.mark.parametrize(
    "url",
    [
        "ftp://me:hush@127.0.0.1:{}",
        "me:hu/hush@127.0.0.1:{}",
        "127.0.0.1:{}/v1?key=hush",
        "127.0.0.1:-{}",
        "127.0.0.1:{}/\udcff",
    ],
    ids=ascii,
)
def test_a_bad_url_is_refused_without_its_secret(turnstile, deaf_url, url):
    complaint = turnstile("check", url.format(deaf_url.rpartition(":")[2])).complaint
    assert ("is not a server's URL" in complaint, "hush" in complaint) == (True, False)


@pytest.mark.parametrize("header", ["hush-hush", "A b: hush-hush", "A: hush-hush\nB: c", "A: hush-hush é"])
def test_a_bad_header_is_refused_and_not_repeated(turnstile, deaf_url, header):
    complaint = turnstile("check", deaf_url, "--header", header).complaint
    assert ("--header" in complaint, "hush" in complaint) == (True, False)


@pytest.mark.parametrize(
    ("words", "named"),
    [(["--api-key", "wrong"], "--api-key"), (["--api-key", KEY, "--model", "x"], "only model")],
)
def test_a_wrong_key_or_model_gets_one_sentence(turnstile, server, words, named):
    assert named in turnstile("check", server.url, *words).complaint


def test_a_server_that_is_down_gets_one_sentence(turnstile, deaf_url):
    assert f"No server answers at {deaf_url}" in turnstile("check", deaf_url).complaint
