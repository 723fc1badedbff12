"""`turnstile check` against vLLM without Turnstile. It needs none of the shared servers."""

from tests.cli.checking import SENTENCE, STOPS, STORED, Scripted
from tests.support.prompts import END
from tests.support.script import say
from tests.support.server import FORKED, Server
from tests.support.stock import stock


def test_stock_vllm_fails_what_it_lacks(check, tmp_path):
    server = Server(tmp_path, **FORKED, **stock(tmp_path))
    try:
        with Scripted(server.ready("/health")) as proxy:
            # The checkpoint names <|endoftext|> as its EOS, so stock vLLM lets the model open another turn.
            proxy.says = lambda body: say(
                SENTENCE, END, "\n<|im_start|>user\nThanks.<|endoftext|>", step_ms=20
            )
            checked = check(proxy.url).expect(failed=["server", "end of turn", *STOPS, "cancel", *STORED])
            proxy.has_metrics = False
            check(proxy.url, "hang-up").expect(failed=["server"], not_seen=["hang-up"])
    finally:
        server.kill()
    assert "With the pattern" in checked.said("stop")  # Stock vLLM does have stop strings.
    assert all("turnstile serve" in checked.said(name) for name in checked.that("failed"))
