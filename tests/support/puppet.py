"""A vLLM worker that says what each request tells it to. Only the forward pass is replaced.

The script travels in `vllm_xargs`; `tests.support.script.say` writes it. A request that brings none gets
one from $PUPPET_CUES, if its prompt has the cue for one.

    say        ids to emit (`say_1` for the second choice, and so on); then words that never repeat
    cycle      1 to repeat `say` for ever instead
    step_ms    the least time that a step takes while this request is in it
    burst      tokens a step, as with speculative decoding
    slope      how much lower each token's logprob is than the one before; the first has -0.5
    tag        log what the engine was given and what it made, to $PUPPET_LOG under this name
    then_*     what holds in place of `say`, `cycle` and so on once the prompt has grown past this tag's first
"""

import json
import os
import random
import time
from pathlib import Path

import numpy as np
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes

from tests.support.cues import Cues
from tests.support.script import FILLER
from turnstile_cpu.worker import Worker

LOGGED = ("max_tokens", "min_tokens", "seed", "temperature", "prompt_logprobs")


class Run:
    def __init__(self, request, arguments):
        params = request.sampling_params
        self.arguments = arguments
        choice = request.req_id.partition("_")[0]
        self.script = arguments.get(f"say_{choice}", arguments.get("say", []))
        self.cycle = arguments.get("cycle")
        self.step = arguments.get("step_ms", 0) / 1000
        self.burst = arguments.get("burst", 1)
        self.slope = arguments.get("slope", 0)
        self.tag = arguments.get("tag")
        self.logprobs = params.logprobs
        self.computed = request.num_computed_tokens
        self.known = len(request.prefill_token_ids)
        self.output = list(request.prefill_token_ids[len(request.prompt_token_ids) :])
        self.random = random.Random(self.emitted)
        self.log(
            "start",
            request=request.req_id,
            prompt=list(request.prompt_token_ids),
            cached=self.computed,
            stop_ids=sorted(params.stop_token_ids),
            masked_ids=sorted(params.all_stop_token_ids),
            params={name: getattr(params, name) for name in LOGGED},
            transfer=arguments.get("kv_transfer_params"),
        )

    @property
    def emitted(self):
        return len(self.output)

    def emit(self):
        if self.cycle or self.emitted < len(self.script):
            token = self.script[self.emitted % len(self.script)]
        else:
            token = self.random.choice(FILLER)
        self.output.append(token)
        self.known += 1
        return token

    def logprobs_of_last(self, count):
        return [-0.5 - self.slope * place for place in range(self.emitted - count, self.emitted)]

    def log(self, event, **facts):
        if self.tag:
            with Path(os.environ["PUPPET_LOG"]).open("a") as log:
                log.write(json.dumps({"tag": self.tag, "event": event, **facts}) + "\n")


class Puppet(Worker):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.runs = {}
        self.first_prompts = {}
        self.cues = Cues(Path(os.environ["PUPPET_CUES"]))

    def compile_or_warm_up_model(self):
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def execute_model(self, plan):
        for request_id in plan.finished_req_ids:
            if run := self.runs.pop(request_id, None):
                run.log("end", emitted=run.emitted, output=run.output)
        for request in plan.scheduled_new_reqs:
            self.runs[request.req_id] = Run(request, self.script_for(request))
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
            logprobs=certain(runs, sampled) if any(run.logprobs is not None for run in runs) else None,
        )

    def script_for(self, request):
        if preempted := self.runs.get(request.req_id):
            return preempted.arguments
        arguments = request.sampling_params.extra_args or {}
        if later := {name[5:]: value for name, value in arguments.items() if name.startswith("then_")}:
            length = len(request.prompt_token_ids)
            if length > self.first_prompts.setdefault(arguments["tag"], length):
                return arguments | later
        if "tag" in arguments or not self.cues.waiting():
            return arguments
        prompt = cached_tokenizer_from_config(self.model_config).decode(request.prompt_token_ids)
        return self.cues.take(prompt) | arguments


def certain(runs, sampled):
    """Logprobs in which each sampled token is also the likeliest."""
    tokens = np.array([[token, token] for step in sampled for token in step], dtype=np.int64).reshape(-1, 2)
    starts = np.cumsum([0, *map(len, sampled)]).tolist()
    values = [run.logprobs_of_last(len(step)) for run, step in zip(runs, sampled, strict=True)]
    logprobs = np.array([[value, value] for step in values for value in step]).reshape(-1, 2)
    return LogprobsLists(tokens, logprobs, np.ones(len(tokens), dtype=np.int64), starts)
