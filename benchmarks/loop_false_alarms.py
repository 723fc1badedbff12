"""How often the loop guard would cut text that is no loop.

Each source and text file of Python's standard library is fed to a guard with the default rule, as one
reply in SmolLM2's tokens. Every alarm is printed with the text before it, so that it can be judged.

    .venv/bin/python benchmarks/loop_false_alarms.py [FOLDER]
"""

import platform
import sys
import sysconfig
import time
from pathlib import Path

from tokenizers import Tokenizer

from turnstile.stops.loops import LoopGuard, LoopRule

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUFFIXES = {".py", ".txt", ".rst", ".md"}


def files_in(folder):
    for path in sorted(folder.rglob("*")):
        if (
            path.suffix in SUFFIXES
            and path.is_file()
            and "site-packages" not in path.relative_to(folder).parts
        ):
            yield path


def first_alarm(tokens, texts):
    guard = LoopGuard(LoopRule())
    return next((count for count, token in enumerate(tokens, 1) if guard.feed(token, texts[token])), None)


def main(folder):
    tokenizer = Tokenizer.from_pretrained(MODEL)
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    files = fed = alarms = seconds = 0
    for path in files_in(folder):
        tokens = tokenizer.encode(path.read_text(errors="replace")).ids
        began = time.process_time()
        alarm = first_alarm(tokens, texts)
        seconds += time.process_time() - began
        files += bool(tokens)
        fed += alarm or len(tokens)
        if alarm:
            alarms += 1
            print(f"{path.relative_to(folder)}, token {alarm}: {tokenizer.decode(tokens[:alarm])[-160:]!r}")
    print(f"{folder}, Python {platform.python_version()}: {alarms} alarms in {files:,} files, {fed:,} tokens")
    print(f"{seconds / fed * 1e6:.2f} us a token")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else sysconfig.get_path("stdlib")))
