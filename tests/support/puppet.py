"""A vLLM worker that says what each request tells it to. Only the forward pass is replaced.

The script travels in `vllm_xargs`; `tests.support.script.say` writes it. A request that brings none gets
one from $PUPPET_CUES, if its prompt has the cue for one.

    say        ids to emit (`say_1` for the second choice, and so on); then words that never repeat
    cycle      1 to repeat `say` for ever instead
    step_ms    the least time that a step takes while this request is in it
    alone_ms   the same, while only such requests are in it
    later_ms   the same, from the third token on
    burst      tokens a step after the first, as with speculative decoding (see `tests.support.bursts`)
    slope      how much lower each token's logprob is than the one before; the first has -0.5
    tag        log what the engine was given and what it made, to $PUPPET_LOG under this name
    then_*     what holds in place of `say`, `cycle` and so on once the prompt has grown past this tag's first

With `--speculative-config`, vLLM's n-gram proposer drafts, and what agrees with the script is accepted.
"""

import inspect
import json
import os
import random
import time
from pathlib import Path

import numpy as np
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    AsyncModelRunnerOutput,
    DraftTokenIds,
    LogprobsLists,
    ModelRunnerOutput,
)

from tests.support.cues import Cues
from tests.support.drafter import NgramDrafter
from tests.support.hollow import HollowWorker
from tests.support.script import FILLER

LOGGED = ("max_tokens", "min_tokens", "seed", "temperature", "prompt_logprobs")
NEEDS_INDEX = "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters  # vLLM 0.33


class Run:
    def __init__(self, request, arguments, engine):
        params = request.sampling_params
        self.arguments = arguments
        choice = request.req_id.partition("_")[0]
        self.script = arguments.get(f"say_{choice}", arguments.get("say", []))
        self.cycle = arguments.get("cycle")
        self.step = arguments.get("step_ms", 0) / 1000
        self.step_alone = arguments.get("alone_ms", 0) / 1000
        self.step_later = arguments.get("later_ms", 0) / 1000
        self.burst = arguments.get("burst", 1)
        self.slope = arguments.get("slope", 0)
        self.tag = arguments.get("tag")
        self.logprobs = params.logprobs
        self.to_prefill = len(request.prefill_token_ids) - request.num_computed_tokens
        self.prompt = list(request.prompt_token_ids)
        self.output = list(request.prefill_token_ids[len(self.prompt) :])
        self.step_ends = []
        self.draft = []
        self.random = random.Random(self.emitted)
        self.log(
            "start",
            request=request.req_id,
            engine=engine,
            prompt=self.prompt,
            cached=request.num_computed_tokens,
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
        return token

    def verify(self, slots):
        """The part of the draft that the script agrees with, and the script's next token."""
        sampled = [self.emit()]
        for drafted in self.draft[:slots]:
            if drafted != sampled[-1]:
                break
            sampled.append(self.emit())
        return sampled

    def logprobs_of_last(self, count):
        return [-0.5 - self.slope * place for place in range(self.emitted - count, self.emitted)]

    def log(self, event, **facts):
        if self.tag:
            with Path(os.environ["PUPPET_LOG"]).open("a") as log:
                log.write(json.dumps({"tag": self.tag, "event": event, **facts}) + "\n")


class Step(AsyncModelRunnerOutput):
    """As on a GPU, the engine gets this at once, and schedules the next step before it waits for it."""

    def __init__(self, seconds, output):
        self._seconds = seconds
        self._output = output

    def get_output(self):
        time.sleep(self._seconds)
        return self._output

    def get_kv_connector_output(self):
        return None


class Puppet(HollowWorker):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.runs = {}
        self.first_prompts = {}
        self.cues = Cues(Path(os.environ["PUPPET_CUES"]))
        self.drafter = NgramDrafter(self.vllm_config) if self.speculative_config else None
        self.plan = None

    def execute_model(self, plan):
        for request_id in plan.preempted_req_ids or ():
            self.runs[request_id].log("preempted", emitted=self.runs[request_id].emitted)
        for request_id in plan.finished_req_ids:
            if run := self.runs.pop(request_id, None):
                run.log("end", emitted=run.emitted, output=run.output, step_ends=run.step_ends)
        engine = self.parallel_config.data_parallel_index
        for request in plan.scheduled_new_reqs:
            self.runs[request.req_id] = Run(request, self.script_for(request), engine)
        self.plan = plan
        return None if plan.num_scheduled_tokens else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar):
        names = list(self.plan.num_scheduled_tokens)
        runs, sampled = [self.runs[name] for name in names], [self.sample(name) for name in names]
        # Drafting is slow here, so a request with nothing to say is spared it.
        if self.drafter and (decoding := [run for run in runs if run.script and run.to_prefill <= 0]):
            drafts = self.drafter.propose([run.prompt + run.output for run in decoding])
            for run, draft in zip(decoding, drafts, strict=True):
                run.draft = draft
        output = ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=sampled,
            logprobs=certain(runs, sampled) if any(run.logprobs is not None for run in runs) else None,
            **{"req_id_to_index": {name: row for row, name in enumerate(names)}} if NEEDS_INDEX else {},
        )
        seconds = (max(run.step, run.step_later * (run.emitted > 2)) for run in runs)
        return Step(max(min(run.step_alone for run in runs), *seconds), output)

    def sample(self, name):
        run, slots = self.runs[name], len(self.plan.scheduled_spec_decode_tokens.get(name, ()))
        run.to_prefill -= self.plan.num_scheduled_tokens[name]
        if run.to_prefill > 0:
            return []
        if self.drafter:
            sampled = run.verify(slots)
        else:
            count = min(run.burst, 1 + slots) if self.scheduler_config.async_scheduling else run.burst
            sampled = [run.emit() for _ in range(count)]
        run.step_ends.append(run.emitted)
        return sampled

    def take_draft_token_ids(self):
        return DraftTokenIds(list(self.runs), [list(run.draft) for run in self.runs.values()])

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
