"""A server as an RL trainer starts and drives it: by vLLM's module, with the admin routes.

The last test ends it.
"""

import signal

import pytest
from fastapi import FastAPI
from vllm.entrypoints.rl.factories import register_rl_api_routers
from vllm.entrypoints.serve import register_vllm_dev_api_routers
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.support.apis import ask, post, user
from tests.support.checkpoint import tokenizer, write_checkpoint
from tests.support.processes import eventually
from tests.support.script import say
from tests.support.server import BIN, FORKED, SCRIPTED, Server
from turnstile.api.exempt import is_exempt
from turnstile_vllm.admin_calls import AdminCalls, Mode
from turnstile_vllm.command import Command

MODULE = (BIN / "python", "-m", "vllm.entrypoints.openai.api_server", "--model")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    flags = [
        *SCRIPTED,
        "--chat-template",
        "vicuna",
        "--worker-extension-cls",
        "tests.support.tensors.Counter",
    ]
    model = write_checkpoint(folder / "checkpoint", template=False)
    variables = {"VLLM_PLUGINS": "turnstile", "VLLM_SERVER_DEV_MODE": 1, **FORKED}
    with Server(folder, *flags, model=model, command=MODULE, **variables) as started:
        yield started


def test_it_takes_a_shipped_template_by_name(trained):
    ask(trained, "chat", script := say("Yes."), messages=[user("Hi")], max_tokens=2)
    assert tokenizer().decode(trained.given(script)["prompt"]).endswith("USER: Hi ASSISTANT:")


def test_an_update_may_name_any_number_of_tensors(trained):
    count = 300_000
    names = [f"model.layers.{index}.mlp.experts.{'w' * 100}.weight" for index in range(count)]
    body = {"update_info": {"names": names, "dtype_names": ["bfloat16"] * count, "shapes": [[8, 8]] * count}}
    assert trained.http.post("/tokenize", json=body).status_code == 413
    assert trained.http.post("/update_weights", json=body).status_code == 200
    assert trained.http.post("/collective_rpc", json={"method": "count"}).json() == {"results": [str(count)]}


def test_every_route_that_dev_mode_adds_is_exempt():
    app = FastAPI()
    register_vllm_dev_api_routers(app)
    register_rl_api_routers(app)
    added = [path for path, methods in app.openapi()["paths"].items() if "post" in methods]
    assert "/resume" in added
    assert [path for path in added if not is_exempt(path)] == []


def test_a_trainers_own_flags_are_left_as_they_were_parsed():
    parser = FlexibleArgumentParser()
    parser.add_argument("--api-server-count", type=int)
    flags = Command().parse(FlexibleArgumentParser.parse_args, parser, ["--api-server-count", "2"])
    assert vars(flags) == {"api_server_count": 2}


def test_api_processes_that_a_trainer_starts_itself_need_no_folder_for_metrics(monkeypatch):
    monkeypatch.delenv("PROMETHEUS_MULTIPROC_DIR", raising=False)
    calls = AdminCalls(index=1, count=2)
    calls.record(Mode.PAUSE)
    assert calls.last_set(Mode.PAUSE) > calls.last_set(Mode.RUN)


def test_a_drain_keeps_held_streams_alive_and_lets_them_be_resumed(trained):
    body = {"model": "model", "prompt": "Hi", "max_tokens": 200, "stream": True}
    with trained.http.stream(
        "POST", "/v1/completions", json=body | {"vllm_xargs": say(step_ms=20)}
    ) as stream:
        lines = filter(None, stream.iter_lines())
        next(lines)
        assert trained.http.post("/pause?mode=keep").status_code == 200
        trained.process.send_signal(signal.SIGTERM)
        eventually(lambda: trained.http.get("/ready").json() == {"status": "draining"})
        assert ": keep-alive" in lines
        assert post(trained, "completions", say()).status_code == 503
        assert trained.http.post("/resume").status_code == 200
        *_, last, done = lines
    assert ('"finish_reason":"length","stop_reason":null' in last, done) == (True, "data: [DONE]")
    assert trained.process.wait(60) == 0
