"""One greedy stream on the CPU plugin against transformers' `generate`, as a ratio within one run.

.venv/bin/python benchmarks/cpu_speed.py
"""

import os
import statistics
import time
from collections.abc import Callable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Ada kept the lighthouse for thirty years. One winter"
TOKENS = 64
ROUNDS = 5


def timed(generate: Callable[[], list[int]]) -> tuple[float, list[int]]:
    start = time.perf_counter()
    ids = generate()
    return time.perf_counter() - start, ids


def main() -> None:
    os.environ["VLLM_PLUGINS"] = "turnstile"  # Before vLLM is imported and picks its platform.
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from vllm import LLM, SamplingParams

    llm = LLM(MODEL, enable_prefix_caching=False)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    inputs = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt")

    def plugin() -> list[int]:
        params = SamplingParams(temperature=0, min_tokens=TOKENS, max_tokens=TOKENS)
        return list(llm.generate(PROMPT, params, use_tqdm=False)[0].outputs[0].token_ids)

    def transformers() -> list[int]:
        output = model.generate(**inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
        return output[0, -TOKENS:].tolist()

    # The two take turns, so that a busy spell on the machine slows both.
    ratios = []
    for _ in range(ROUNDS):
        (ours, our_ids), (theirs, their_ids) = timed(plugin), timed(transformers)
        assert our_ids == their_ids, "the two did not do the same work"
        ratios.append(theirs / ours)
        print(f"plugin {TOKENS / ours:.1f} tokens/s, transformers {TOKENS / theirs:.1f} tokens/s")
    print(f"speed ratio: median {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
