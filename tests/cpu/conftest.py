"""vLLM picks its platform once for each process and changes the environment, so it runs in subprocesses."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import pytest

from tests.cpu import remote


@pytest.fixture(scope="module")
def spawn():
    """Start a process that lasts as long as the module. Returns `call(function, ...)`, which runs there."""
    with ExitStack() as processes:

        def start(**environment):
            context = multiprocessing.get_context("spawn")
            process = processes.enter_context(
                ProcessPoolExecutor(1, context, initializer=remote.set_environment, initargs=(environment,))
            )
            return lambda function, /, *args, **kwargs: process.submit(
                remote.call, function, args, kwargs
            ).result()

        yield start


@pytest.fixture(scope="module")
def plugin(spawn):
    """Calls a function in a process that runs vLLM on the plugin."""
    # An empty CUDA_VISIBLE_DEVICES is the harder case: vLLM then believes that Triton works.
    call = spawn(VLLM_PLUGINS="turnstile", VLLM_ENABLE_V1_MULTIPROCESSING="0", CUDA_VISIBLE_DEVICES="")
    if call(remote.vllm_has_a_platform):
        pytest.skip("vLLM has a platform of its own here, so the CPU plugin stays off")
    return call
