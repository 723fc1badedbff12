"""Functions that the tests run in subprocesses. They return plain values, so pytest never imports vLLM."""

import io
import os
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from unittest import mock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class RemoteError(Exception):
    pass


def set_environment(variables):
    os.environ.update(variables)


def call(function, args, kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise RemoteError(f"{type(error).__name__}: {error}") from error


# The platform


def vllm_has_a_platform():
    from vllm.platforms import builtin_platform_plugins

    return any(probe() for probe in builtin_platform_plugins.values())


def chosen_platform(allowed, builtin, site):
    """What vLLM picks, given VLLM_PLUGINS, a built-in that finds its device, and a folder of plugins."""
    from vllm import platforms

    detected = {builtin: lambda: f"builtin.{builtin}"} if builtin else {}
    with (
        mock.patch.dict(os.environ),
        mock.patch.dict(platforms.builtin_platform_plugins, detected),
        mock.patch("sys.path", [str(site), *sys.path]),
    ):
        del os.environ["VLLM_PLUGINS"]
        if allowed is not None:
            os.environ["VLLM_PLUGINS"] = allowed
        return platforms.resolve_current_platform_cls_qualname().rpartition(".")[2]


def _config(**flags):
    from vllm import EngineArgs

    return EngineArgs(**{"model": MODEL, **flags}).create_engine_config()


def setting(path, environment=(), **flags):
    with mock.patch.dict(os.environ, environment):
        value = attrgetter(path)(_config(**flags))
    return value if type(value) in (int, list, type(None)) else getattr(value, "name", str(value))


_default_config = cache(_config)


def build_attention_layer(**options):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.attention import Attention

    with set_current_vllm_config(_default_config()):
        Attention(num_heads=2, head_size=8, scale=1.0, prefix=repr(options), **options)


def select_attention_backend(**needs):
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.selector import get_attn_backend

    with set_current_vllm_config(_default_config()):
        get_attn_backend(8, torch.float32, "auto", **needs)


def build_activation(name):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers import activation

    from turnstile_cpu.limits import refusing_missing_kernels

    with set_current_vllm_config(_default_config()), refusing_missing_kernels():
        getattr(activation, name)()


# The engine

_llm = None


@dataclass(frozen=True)
class Reply:
    ids: list[int]
    text: str
    finish_reason: str
    cached_tokens: int
    logprobs: list[dict[int, float]]
    prompt_logprobs: list[dict[int, float]]


def start_engine(**flags):
    """Returns the lines that vLLM's own log handler wrote."""
    from vllm import LLM

    global _llm
    with redirect_stdout(io.StringIO()) as log:
        _llm = LLM(MODEL, disable_log_stats=False, **flags)
    return log.getvalue().splitlines()


def stop_engine():
    _llm.llm_engine.engine_core.shutdown()


def generate(requests, fresh=True):
    """Run (prompt ids, sampling parameters) pairs as one batch, by default on an empty prefix cache."""
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    def sampling(grammar=None, **params):
        return SamplingParams(structured_outputs=grammar and StructuredOutputsParams(**grammar), **params)

    def plain(logprobs):
        return [{token: entry.logprob for token, entry in step.items()} for step in logprobs or [] if step]

    if fresh:
        assert _llm.reset_prefix_cache()
    results = _llm.generate(
        [{"prompt_token_ids": prompt} for prompt, _ in requests],
        [sampling(**params) for _, params in requests],
        use_tqdm=False,
    )
    return [
        Reply(
            list(choice.token_ids),
            choice.text,
            choice.finish_reason,
            result.num_cached_tokens,
            plain(choice.logprobs),
            plain(result.prompt_logprobs),
        )
        for result in results
        for choice in result.outputs
    ]


def preemptions():
    return next(metric.value for metric in _llm.get_metrics() if metric.name == "vllm:num_preemptions")


def compiled_graphs():
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


# The reference: transformers, in a process without vLLM


@cache
def _reference():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")


def encode(text):
    return _reference()[0].encode(text)


def encode_chat(message):
    turn = [{"role": "user", "content": message}]
    return encode(_reference()[0].apply_chat_template(turn, add_generation_prompt=True, tokenize=False))


def greedy(prompt, max_tokens, **options):
    import torch

    ids = torch.tensor([prompt])
    output = _reference()[1].generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_tokens, **options
    )
    return output[0, len(prompt) :].tolist()


def logprobs(ids):
    """Row i is the distribution of the token after `ids[i]`."""
    import torch

    with torch.no_grad():
        return _reference()[1](torch.tensor([ids])).logits[0].log_softmax(-1).numpy()
