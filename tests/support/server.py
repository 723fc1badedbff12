"""A real vLLM server with the gateway in it."""

import json
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support import installed
from tests.support.checkpoint import write_checkpoint
from tests.support.cues import Cues
from tests.support.processes import Process, eventually, free_port

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent

NAME = "model"
KEY, OTHER_KEY = "key-of-one-owner", "key-of-another"
NEW_KEY = "key-that-may-replace-the-first"
PUPPET = ["--worker-cls", "tests.support.puppet.Puppet", "--load-format", "dummy"]
SCRIPTED = [*PUPPET, "--kv-cache-memory-bytes", "128M"]
"""That cache holds 30 full contexts."""
FORKED = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
"""Halves a start. It is safe only with the scripted worker, which multiplies no matrices."""


def environment(folder, **variables):
    """Free of the developer's own settings, and with nothing written outside `folder`.

    What chooses and allows another release of vLLM is kept: PYTHONPATH, after ours, and one setting.
    """
    paths = [variables.pop("PYTHONPATH", ROOT), os.environ.get("PYTHONPATH")]
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name == "TURNSTILE_ALLOW_UNTESTED_VLLM" or not name.startswith(("TURNSTILE_", "VLLM_"))
    }
    return inherited | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PUPPET_LOG": str(folder / "puppet.jsonl"),
        "PUPPET_CUES": str(folder / "cues"),
        "XDG_DATA_HOME": str(folder),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        **{name: str(value) for name, value in variables.items()},
    }


def on_scripted_platform(variables):
    """These environment variables, with `tests.support.platform` in the place of the CPU plugin's."""
    path = os.pathsep.join([str(variables.get("PYTHONPATH", ROOT)), *installed.__path__])
    if "VLLM_PLUGINS" not in variables:  # Then all that is installed is loaded.
        return variables | {"PYTHONPATH": path}
    return variables | {"PYTHONPATH": path, "VLLM_PLUGINS": f"{variables['VLLM_PLUGINS']},{installed.PLUGIN}"}


def http_client(url, **options):
    """A client that opens a connection for each request, so that no test inherits a closing one.

    uvicorn closes a connection without warning after 5 s of idleness, and just after it has sent the answer
    to an error for which vLLM has no handler of its own, such as a broken template.
    """
    headers, limits = {"Authorization": f"Bearer {KEY}"}, httpx.Limits(max_keepalive_connections=0)
    return httpx.Client(base_url=url, headers=headers, limits=limits, timeout=120, **options)


class Server(Process):
    """Starts at once; `ready()`, or entering it, waits until it serves. Keywords are environment variables.

    Without a `model` it runs the scripted worker on a checkpoint with no weights. That worker has a platform
    of its own, which schedules asynchronously, as a GPU's does. With `cpu_plugin` it has the product's.
    """

    def __init__(
        self, folder, *flags, model=None, command=(BIN / "turnstile", "serve"), cpu_plugin=False, **variables
    ):
        self.folder = folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = http_client(self.url)
        (folder / "puppet.jsonl").touch()
        served = [model] if model else [write_checkpoint(folder / "checkpoint"), *SCRIPTED]
        if "--worker-cls" in [*served, *flags] and not cpu_plugin:
            variables = on_scripted_platform(variables)
        address = ["--host", "127.0.0.1", "--port", self.port]
        keys = ["--api-key", KEY, OTHER_KEY, NEW_KEY]
        super().__init__(
            [*command, *served, *address, "--served-model-name", NAME, *keys, *flags],
            folder / "server.log",
            environment(folder, **variables),
        )

    def ready(self, path="/ready"):
        def answers():
            assert self.process.poll() is None, self.log
            with suppress(httpx.TransportError):
                return self.http.get(path).is_success

        try:
            eventually(answers, 600, every=0.25)
        except BaseException:
            self.kill()
            raise
        return self

    def __enter__(self):
        return self.ready()

    def openai(self, key=KEY):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
        )

    def metrics(self):
        """Call the result with a sample's name and labels to get the sum of those that match."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return lambda name, **labels: sum(
            sample.value
            for sample in samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def metric(self, name, **labels):
        return self.metrics()(name, **labels)

    @contextmanager
    def cued(self, scripts):
        """Answers requests that bring no script. `scripts` maps a cue to replies for prompts that have it.

        Each reply is given once, in the order of its list. Where a prompt has several cues, the one that
        comes last in it counts, unless its replies are used up.
        """
        cues = Cues(self.folder / "cues")
        try:
            for cue, replies in scripts.items():
                for script in replies:
                    cues.add(cue, script)
            yield
        finally:
            cues.clear()

    def events(self, script, event):
        """What the scripted worker has logged for this script, one entry for each choice."""
        log, tag = (self.folder / "puppet.jsonl").read_bytes(), script["tag"].encode()
        *lines, _unfinished = log[log.rfind(b"\n", 0, log.find(tag)) + 1 :].split(b"\n")
        logged = [json.loads(line) for line in lines if tag in line]
        return [entry for entry in logged if entry["event"] == event]

    def given(self, script):
        """What the engine was given: `request`, `engine`, `prompt`, `cached`, `stop_ids` and `masked_ids`."""
        return eventually(lambda: self.events(script, "start"))[0]

    def emitted(self, script, choices=1):
        """Waits until the engine has let go of the request, and says how many tokens it had made."""
        eventually(lambda: len(self.events(script, "end")) >= choices)
        return max(entry["emitted"] for entry in self.events(script, "end"))

    def made(self, script):
        """Waits likewise, and gives the ids that it had made. They may run on past the end of the reply."""
        return eventually(lambda: self.events(script, "end"))[0]["output"]
