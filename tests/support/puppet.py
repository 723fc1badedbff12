"""A vLLM worker that says what each request tells it to. Only the forward pass is replaced.

The script travels in `vllm_xargs`; `tests.support.script.say` writes it.

    say        ids to emit (`say_1` for the second choice, and so on); then words that never repeat
    cycle      1 to repeat `say` for ever instead
    step_ms    the least time that a step takes while this request is in it
    burst      tokens a step, as with speculative decoding
    tag        log what the engine was given, and when it stopped, to $PUPPET_LOG under this name
"""

import json
import os
import random
import time
from pathlib import Path

import numpy as np
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes

from tests.support.script import FILLER
from turnstile_cpu.worker import Worker


class Run:
    def __init__(self, request):
        params = request.sampling_params
        arguments = params.extra_args or {}
        choice = request.req_id.partition("_")[0]
        self.script = arguments.get(f"say_{choice}", arguments.get("say", []))
        self.cycle = arguments.get("cycle")
        self.step = arguments.get("step_ms", 0) / 1000
        self.burst = arguments.get("burst", 1)
        self.tag = arguments.get("tag")
        self.logprobs = params.logprobs
        self.computed = request.num_computed_tokens
        self.known = len(request.prefill_token_ids)
        self.emitted = self.known - len(request.prompt_token_ids)
        self.random = random.Random(self.emitted)
        self.log(
            "start",
            prompt=list(request.prompt_token_ids),
            cached=self.computed,
            stop_ids=sorted(params.stop_token_ids),
            masked_ids=sorted(params.all_stop_token_ids),
        )

    def emit(self):
        if self.cycle or self.emitted < len(self.script):
            token = self.script[self.emitted % len(self.script)]
        else:
            token = self.random.choice(FILLER)
        self.emitted += 1
        self.known += 1
        return token

    def log(self, event, **facts):
        if self.tag:
            with Path(os.environ["PUPPET_LOG"]).open("a") as log:
                log.write(json.dumps({"tag": self.tag, "event": event, **facts}) + "\n")


class Puppet(Worker):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.runs = {}

    def compile_or_warm_up_model(self):
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def execute_model(self, plan):
        for request_id in plan.finished_req_ids:
            if run := self.runs.pop(request_id, None):
                run.log("end", emitted=run.emitted)
        for request in plan.scheduled_new_reqs:
            self.runs[request.req_id] = Run(request)
        if not plan.num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        runs = [self.runs[request_id] for request_id in plan.num_scheduled_tokens]
        sampled = []
        for run, count in zip(runs, plan.num_scheduled_tokens.values(), strict=True):
            run.computed += count
            sampled.append([run.emit() for _ in range(run.burst)] if run.computed >= run.known else [])
        time.sleep(max(run.step for run in runs))
        return ModelRunnerOutput(
            req_ids=list(plan.num_scheduled_tokens),
            sampled_token_ids=sampled,
            logprobs=certain(sampled) if any(run.logprobs is not None for run in runs) else None,
        )


def certain(sampled):
    """Logprobs in which each sampled token is also the likeliest."""
    tokens = np.array([[token, token] for step in sampled for token in step], dtype=np.int64).reshape(-1, 2)
    starts = np.cumsum([0, *map(len, sampled)]).tolist()
    return LogprobsLists(tokens, np.full(tokens.shape, -0.5), np.ones(len(tokens), dtype=np.int64), starts)
