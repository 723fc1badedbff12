"""Has two small models write long replies, and keeps those that never end, for `loops.py` to measure.

Each prompt is answered greedily and at temperature 0.6. GPT-2 has a context of 1,024 tokens, so both models
write in rounds, and see only the prompt and the end of the reply so far. A reply that has filled a whole
round with one cycle is not generated further: `loops.py` copies the cycle to the full length.

    for model in HuggingFaceTB/SmolLM2-135M-Instruct openai-community/gpt2; do
        .venv/bin/python -m benchmarks.runaways $model
    done | xz > benchmarks/runaways.jsonl.xz
"""

import json
import sys
from itertools import product

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 8192
ROUND = 512
TEMPERATURES = (0.0, 0.6)
PROMPTS = [
    "List 300 ways to be a better neighbour.",
    "Write an epic poem about the sea.",
    "Write a JSON array of 200 customers with their addresses.",
    "Write a CSV file with a year of daily weather readings.",
    "Write a Python module that parses every kind of date.",
    "Write a complete CSS style sheet for an online newspaper.",
    "Think step by step, and check your work: how many primes are there below 500?",
    "Solve x^3 - 7x + 6 = 0. Try every approach, and doubt each result.",
    "Write a novel about a clockmaker, chapter by chapter.",
    "Write a screenplay in which two detectives question a suspect.",
    "Make a table of 100 rivers, with their lengths and countries.",
    "Give 200 interview questions for a nurse.",
    "Write the terms of service of a bicycle shop, with numbered clauses.",
    "Draw a detailed city skyline in SVG.",
    "Write SQL that creates and fills the tables of a library.",
    "Write unit tests in Java for every method of a shopping cart.",
    "Schreibe einen langen Aufsatz über die Geschichte Berlins.",
    "Escribe una lista de 200 consejos para viajar.",
    "Напиши длинный рассказ о зиме.",
    "日本の四季について長い作文を書いてください。",
    "Write a day-by-day plan for a year of learning the piano.",
    "Write a glossary of 300 terms of astronomy.",
    "Write a sea shanty with fifty verses.",
    "Write a Kubernetes manifest for twenty services.",
]


def opening(tokenizer, prompt):
    if not tokenizer.chat_template:
        return tokenizer.encode(f"{prompt}\n\n")
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def next_round(model, tokenizer, contexts, temperatures):
    batch = tokenizer.pad({"input_ids": contexts}, padding_side="left", return_tensors="pt")
    divisors = torch.tensor(temperatures).clamp(min=1e-4)[:, None]
    written = model.generate(
        **batch,
        max_new_tokens=ROUND,
        do_sample=True,
        top_k=50,
        logits_processor=[lambda _, scores: scores / divisors],
        pad_token_id=tokenizer.eos_token_id,
        cache_implementation="static",
    )
    return written[:, batch["input_ids"].shape[1] :].tolist()


def cycle_of(tokens):
    return next((tokens[-n:] for n in range(1, ROUND // 3) if tokens[n:] == tokens[:-n]), [])


def runaways(model, tokenizer):
    replies = {case: [] for case in product(PROMPTS, TEMPERATURES)}
    while cases := [*replies]:
        contexts = []
        for (prompt, _), reply in replies.items():
            ids = opening(tokenizer, prompt)
            contexts.append(ids + reply[len(ids) - ROUND :])
        written = next_round(model, tokenizer, contexts, [temperature for _, temperature in cases])
        for case, tokens in zip(cases, written, strict=True):
            reply = replies.pop(case) + tokens
            if tokenizer.eos_token_id in tokens:
                continue
            if (cycle := cycle_of(tokens)) or len(reply) >= LENGTH:
                yield *case, tokenizer.decode(reply), tokenizer.decode(cycle)
            else:
                replies[case] = reply
        print(f"{len(replies)} replies go on", file=sys.stderr)


def main(name):
    torch.manual_seed(1)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for prompt, temperature, text, cycle in runaways(model, tokenizer):
        row = {"model": name, "prompt": prompt, "temperature": temperature, "text": text, "cycle": cycle}
        print(json.dumps(row, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
