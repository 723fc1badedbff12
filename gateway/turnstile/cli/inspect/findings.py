"""What a checkpoint gets wrong."""

from collections.abc import Iterator
from dataclasses import dataclass

from turnstile.cli.inspect.checkpoint import Checkpoint
from turnstile.history.profile import Profile
from turnstile.templates import NO_TEMPLATE

_STOCK_READS = ("tokenizer", "generation_config")
"""The files whose EOS vLLM stops on by itself."""


@dataclass(frozen=True, slots=True)
class Findings:
    faults: tuple[str, ...]
    """What makes the model misbehave, with Turnstile or without it."""
    warnings: tuple[str, ...] = ()
    """What may make it misbehave, in some uses."""


def examine(checkpoint: Checkpoint, profile: Profile) -> Findings:
    if not checkpoint.template.exists:
        return Findings((NO_TEMPLATE,))
    faults = [doubt for doubt in profile.doubts if doubt not in profile.limits]
    if not any(checkpoint.eos.values()):
        faults.append("No file names an EOS, so a raw completion never ends by itself.")
    missed = list(_missed_stops(checkpoint, profile))
    warnings = [*profile.limits, *_early_stops(checkpoint, profile), *_hazards(checkpoint, profile)]
    if profile.layout.terminator:
        return Findings((*missed, *faults), tuple(warnings))
    # The template writes no terminator. Such a model normally ends its turn with an EOS that the template
    # omits, so a missed stop makes it run on only now and then, and is just a warning.
    return Findings(tuple(faults), (*missed, *warnings))


def _missed_stops(checkpoint: Checkpoint, profile: Profile) -> Iterator[str]:
    layout, stock = profile.layout, {token for file in _STOCK_READS for token in checkpoint.eos[file]}
    for stop in layout.stops:
        if any(other != stop and other in stop for other in layout.stops):
            continue  # Another spelling of the same stop.
        token = checkpoint.vocabulary.id_of(stop)
        if token is None:
            yield (
                f"The template marks the end of a reply with {stop!r}, which is no token of this model's, so "
                "stock vLLM runs past it; Turnstile matches it as text."
            )
        elif token not in stock:
            yield (
                f"The template marks the end of a reply with {stop!r}, but no file that vLLM reads names it "
                f"as EOS, so stock vLLM runs past it; add {token} to eos_token_id in generation_config.json."
            )


def _early_stops(checkpoint: Checkpoint, profile: Profile) -> Iterator[str]:
    for stop in profile.layout.false_stops:
        token = checkpoint.vocabulary.id_of(stop)
        if files := [file for file in _STOCK_READS if token in checkpoint.eos[file]]:
            yield (
                f"The {files[0]} names {stop!r} as EOS, though by the template a reply can go on after it. "
                "If the model's reasoning or tool calls break off there, this is why."
            )


def _hazards(checkpoint: Checkpoint, profile: Profile) -> Iterator[str]:
    terminator = profile.layout.terminator
    token = checkpoint.vocabulary.id_of(terminator)
    if token is None or terminator not in profile.layout.stops:
        return
    if token in checkpoint.eos["tokenizer"] and token not in checkpoint.eos["generation_config"]:
        yield (
            f"The generation_config does not name {terminator!r} as EOS, so transformers' generate() "
            "runs past it, though vLLM does not."
        )
    if token == checkpoint.tokenizer.pad_token_id:
        yield (
            f"{terminator!r} is also the padding token, so a fine-tune that masks padding by id never "
            "learns to stop."
        )
