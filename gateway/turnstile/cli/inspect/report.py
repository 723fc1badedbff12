"""An inspection, for the terminal."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from turnstile.cli import terminal
from turnstile.cli.inspect.checkpoint import Checkpoint
from turnstile.cli.inspect.findings import Findings
from turnstile.cli.inspect.inspection import Inspection
from turnstile.cli.inspect.rehearsal import NextPrompt, Take, decoder
from turnstile.cli.prefixes import shared_start
from turnstile.history.profile import Profile

_REWRITES = {
    "trims_replies": "trims the white space around replies",
    "drops_reasoning": "drops earlier reasoning",
    "prints_date": "prints today's date",
}
_REUSABLE = "reusable: the next prompt's tokens that the prefix cache has from this turn"


def show(inspection: Inspection) -> None:
    console = terminal.console()
    console.print(inspection.checkpoint.name, style="bold")
    for title, body in _sections(inspection):
        console.print(f"\n{title}" if title else "", style="bold")
        console.print(Padding.indent(body, 2))


def _sections(inspection: Inspection) -> Iterator[tuple[str, RenderableType]]:
    checkpoint, rehearsal = inspection.checkpoint, inspection.rehearsal
    yield "A turn ends at", _stops(inspection.profile)
    yield "History", _history(inspection.profile)
    yield "The checkpoint", _findings(inspection.findings)
    if rehearsal is None:
        return
    yield "A first prompt, token by token (· is a space)", _tokens(checkpoint, rehearsal.prompt)
    for take in rehearsal.takes:
        ending = "at the caller's stop" if take.by_caller else "with the model's"
        yield f"If the reply ends {ending} {take.ended_by!r}", _reply(checkpoint, take)
        yield "", _policies(checkpoint, rehearsal.prompt, take.next_prompts, len(rehearsal.next_turn))
    yield "", Text(_REUSABLE, "dim")
    yield "Each next prompt goes on with", _tokens(checkpoint, rehearsal.next_turn)
    for scene in rehearsal.scenes:
        table = terminal.table("", "")
        table.add_row("the model samples", _tokens(checkpoint, scene.sampled))
        yield f"If the reply holds {scene.holds}", table
        yield "", _policies(checkpoint, scene.prompt, scene.next_prompts, 0)


def _stops(profile: Profile) -> RenderableType:
    table = terminal.table("stop", "id", "named by")
    for marker in profile.end_of_turn:
        id_ = "none: matched as text" if marker.id is None else str(marker.id)
        table.add_row(Text(_spelled(marker.text), "cyan"), id_, ", ".join(marker.sources))
    return table if profile.end_of_turn else "nothing but the token budget"


def _history(profile: Profile) -> Table:
    def source(fact: str) -> str:
        return " (from the settings)" if fact in profile.overridden else ""

    rewrites = [words + source(fact) for fact, words in _REWRITES.items() if getattr(profile, fact)]
    table = terminal.table("", "")
    table.add_row("after a reply", (_spelled(profile.closer) or "nothing") + source("closer"))
    table.add_row("keeps an EOS", ("yes" if profile.keeps_eos else "no") + source("keeps_eos"))
    table.add_row("the template", ", ".join(rewrites) or "leaves earlier turns as they were")
    table.add_row("removed from a resent reply", " ".join(map(_spelled, profile.leftovers)) or "nothing")
    table.add_row("opens or closes a turn", " ".join(map(_spelled, profile.boundaries)) or "no token")
    if mends := profile.alternation.mends:
        table.add_row("rearranged for the template", ", ".join(mends))
    return table


def _findings(findings: Findings) -> Table:
    table = terminal.table("", "")
    for fault in findings.faults:
        table.add_row(Text("fault", "red"), terminal.printable(fault))
    if not findings.faults:
        table.add_row(Text("sound", "green"), "No fault was found.")
    for warning in findings.warnings:
        table.add_row(Text("warning", "yellow"), warning)
    return table


def _reply(checkpoint: Checkpoint, take: Take) -> Table:
    table = terminal.table("", "")
    table.add_row("the model samples", _tokens(checkpoint, take.sampled))
    table.add_row("the client sees", repr(take.shown))
    return table


def _policies(
    checkpoint: Checkpoint, prompt: Sequence[int], next_prompts: Sequence[NextPrompt], shown_later: int
) -> Table:
    table = terminal.table("stop_words", "tokens", "reusable", "history keeps")
    for after in next_prompts:
        # Show what follows the first prompt. If the template has rewritten that, begin where it did so.
        start, end = shared_start(prompt, after.ids), len(after.ids) - shown_later
        kept = _tokens(checkpoint, after.ids[start:end])
        if after.fallback:
            kept.append(f" (fell back: {after.fallback})", "yellow")
        table.add_row(after.stop_words, after.tokens, f"{after.reusable} of {len(after.ids)}", kept)
    return table


def _tokens(checkpoint: Checkpoint, ids: Sequence[int]) -> Text:
    decode, added = decoder(checkpoint.tokenizer, hide=False), checkpoint.vocabulary.added
    # A token that holds only part of a character adds no text.
    return Text(" ").join(Text(_spelled(decode(token)) or "…", "cyan" * (token in added)) for token in ids)


def _spelled(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text).replace(" ", "·")
