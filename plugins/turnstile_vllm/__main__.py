"""`python -m turnstile_vllm` lists every fault that the start-up check finds in the installed vLLM."""

import sys
from importlib.metadata import version

from turnstile_vllm import compatibility, names, releases

faults, skipped = list(compatibility.faults(names.SERVER)), list[str]()
try:
    from turnstile_vllm import hooks, speedups

    faults += hooks.faults()
    skipped += speedups.skipped()
except ImportError as error:
    faults.append(f"the hooks cannot be checked until this is mended: {error}")
if releases.HAS_CPU_RUNNER:
    faults += [f"{fault} (for the CPU plugin)" for fault in compatibility.faults(names.CPU)]

print(f"vLLM {version('vllm')} {'fails' if faults else 'passes'} the start-up check.", *faults, sep="\n  ")
for line in skipped:
    print(line)
sys.exit(bool(faults))
