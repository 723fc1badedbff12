"""What `turnstile check` gives a program to read, and how its requests can be told from others in a log."""

from tests.cli.checking import Scripted


def test_its_json_has_fixed_keys_and_its_chats_are_named_for_it(check, server):
    with Scripted(server) as proxy:
        report = check(proxy.url, "end of turn", "streamed stop", "stored turn").expect().report
    assert report.keys() == {"url", "model", "ok", "seconds", "checks"}
    assert {frozenset(row) for row in report["checks"]} == {
        frozenset({"check", "outcome", "detail", "advice", "unseen"})
    }
    names = [headers["X-Request-Id"] for _, path, headers, _ in proxy.calls if path == "/v1/chat/completions"]
    assert {name.startswith("turnstile-check") for name in names} == {True}
