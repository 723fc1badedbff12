"""Measures the loop guard both ways: how often it cuts real files, and how soon it cuts real runaways.

The files are those in the given folders, each fed to a guard as one reply in SmolLM2's tokens. The runaways
are those that `runaways.py` wrote. A checksum of each file's size and name, or of each runaway's prompt,
assigns it to the part on which the rule is tuned or to the part that is held out. Each false cut and each
miss is printed with the end of its text, so that it can be judged.

    .tools/bin/uv pip install --no-deps --target FOLDER bokeh-sampledata docutils ipywidgets \\
        jupyter-server-proxy jupyterlab jupyterlab-git jupyterlab-widgets matplotlib mkdocs-material \\
        notebook pandas pycountry pygments scikit-learn sphinx statsmodels vega-datasets
    .venv/bin/python -m benchmarks.loops [--tuning] FOLDER .venv
"""

import argparse
import json
import lzma
import statistics
import time
from collections import defaultdict
from functools import cache
from itertools import chain, cycle, islice
from pathlib import Path
from zlib import crc32

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from turnstile.stops.loops import LoopGuard, LoopRule

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNAWAYS = Path(__file__).with_name("runaways.jsonl.xz")
RULES = {"default": LoopRule(), "stricter": LoopRule(data_span=1000, look_back=0)}
KINDS = {
    "lock files": ["*.lock", "*-lock.json", "go.sum", "RECORD"],
    "JSON": ["*.json"],
    "CSV": ["*.csv", "*.tsv"],
    "SVG": ["*.svg"],
    "code": ["*.py", "*.js", "*.h", "*.css", "*.html"],
    "prose": ["*.md", "*.rst", "*.txt", "METADATA"],
}
"""Prose counts as a table if half of its lines have columns."""
SMALLEST, LONGEST = 3000, 100_000
"""In bytes. No rule cuts a smaller file, and few replies are longer."""
TOKENS_OF_A_KIND = 1_000_000
LIMIT = 8192

tokenizer_of = cache(Tokenizer.from_pretrained)


def is_held_out(name):
    return crc32(name.encode()) % 2 == 1


def with_texts(tokens, tokenizer):
    stream = DecodeStream(skip_special_tokens=False)
    return [(token, stream.step(tokenizer, token) or "") for token in tokens]


def cut_at(steps, rule):
    feed = LoopGuard(rule).feed
    return next((count for count, (token, text) in enumerate(steps, 1) if feed(token, text)), None)


def ending(steps):
    return repr("".join(text for _, text in steps)[-200:])


def is_table(text):
    lines = text.splitlines()
    return 2 * sum(line.count("|") > 1 or "\t" in line or line.count("  ") > 3 for line in lines) > len(lines)


def files_in(folders, held_out):
    """In an order that mixes the packages, and without copies."""
    paths = chain.from_iterable(folder.rglob("*") for folder in folders)
    by_size = {(path.name, path.stat().st_size): path for path in paths if path.is_file()}
    for (name, size), path in sorted(by_size.items(), key=lambda item: crc32(repr(item[0]).encode())):
        kind = next((kind for kind, globs in KINDS.items() if any(map(path.match, globs))), None)
        if kind and size >= SMALLEST and is_held_out(f"{size} {name}") == held_out:
            text = path.read_bytes()[:LONGEST].decode(errors="replace")
            yield "tables" if kind == "prose" and is_table(text) else kind, path, text


def false_cuts(folders, held_out):
    tokenizer, rows = tokenizer_of(MODEL), defaultdict(lambda: defaultdict(int))
    for kind, path, text in files_in(folders, held_out):
        if (row := rows[kind])["tokens"] >= TOKENS_OF_A_KIND:
            continue
        steps = with_texts(tokenizer.encode(text).ids, tokenizer)
        row["files"] += 1
        row["tokens"] += len(steps)
        for name, rule in RULES.items():
            began = time.process_time()
            cut = cut_at(steps, rule)
            row[name] += bool(cut)
            if name == "default":
                row["seconds"] += time.process_time() - began
                row["fed"] += cut or len(steps)
                if cut:
                    print(f"cut at {cut}: {path}: {ending(steps[:cut])}")
    print(f"\n| kind | files | tokens | {' | '.join(f'cut: {name}' for name in RULES)} | µs a token |")
    for kind, row in sorted(rows.items()):
        cuts = " | ".join(str(row[name]) for name in RULES)
        speed = row["seconds"] / row["fed"] * 1e6
        print(f"| {kind} | {row['files']} | {row['tokens']:,} | {cuts} | {speed:.2f} |")


def runaways(held_out):
    replies = defaultdict(list)
    for row in map(json.loads, lzma.decompress(RUNAWAYS.read_bytes()).splitlines()):
        if is_held_out(row["prompt"]) == held_out:
            tokenizer = tokenizer_of(row["model"])
            tokens = chain(tokenizer.encode(row["text"]).ids, cycle(tokenizer.encode(row["cycle"]).ids))
            replies[row["model"]].append(with_texts(islice(tokens, LIMIT), tokenizer))
    table = []
    for model, all_steps in replies.items():
        for name, rule in RULES.items():
            began = time.process_time()
            cuts = [cut_at(steps, rule) for steps in all_steps]
            spent = sum(cut or LIMIT for cut in cuts)
            speed, caught = (time.process_time() - began) / spent * 1e6, [*filter(None, cuts)]
            table.append(
                f"| {model} | {name} | {len(caught)} of {len(cuts)} | {statistics.median(caught):,.0f} | "
                f"{max(caught):,} | {spent / len(cuts):,.0f} | {speed:.2f} |"
            )
            for steps, cut in zip(all_steps, cuts, strict=True):
                if name == "default" and not cut:
                    print(f"missed: {model}: {ending(steps)}")
    print(
        "\n| model | rule | caught | median tokens before the cut | most | mean, with misses | µs a token |"
    )
    print(*table, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--tuning", action="store_true", help="measure the part that is not held out")
    arguments = parser.parse_args()
    false_cuts(arguments.folders, not arguments.tuning)
    runaways(not arguments.tuning)
