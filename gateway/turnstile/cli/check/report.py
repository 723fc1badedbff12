"""A check's results, for the terminal or as JSON."""

import json
from collections import Counter
from dataclasses import asdict

from rich.text import Text

from turnstile.cli import terminal
from turnstile.cli.check.results import CheckOutcome, Report

_STYLES = {CheckOutcome.PASSED: "green", CheckOutcome.FAILED: "bold red", CheckOutcome.NOT_SEEN: "yellow"}


def show(report: Report) -> None:
    table = terminal.table("check", "result", "")
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    # One cause often shows in several checks, and is explained once.
    notes: dict[str, dict[str, list[str]]] = {"What to do": {}, "To see more": {}}
    for name, result in report.results.items():
        table.add_row(name, Text(result.outcome, _STYLES[result.outcome]), terminal.printable(result.detail))
        if note := " ".join(filter(None, (result.unseen, result.advice))):
            heading = "What to do" if result.outcome is CheckOutcome.FAILED else "To see more"
            notes[heading].setdefault(note, []).append(name)

    console = terminal.console()
    console.print(terminal.printable(f"{report.model} at {report.url}\n"), style="bold", soft_wrap=True)
    console.print(table)
    for heading, names_by_note in notes.items():
        if names_by_note:
            console.print(f"\n{heading}", style="bold")
        for note, names in names_by_note.items():
            console.print(f"- {', '.join(names)}: {note}", soft_wrap=True)
    counts = Counter(result.outcome for result in report.results.values())
    totals = ", ".join(f"{counts[outcome]} {outcome}" for outcome in CheckOutcome if counts[outcome])
    console.print(f"\n{totals}, in {report.seconds:.0f} s.")


def show_json(report: Report) -> None:
    checks = [{"check": name, **asdict(result)} for name, result in report.results.items()]
    whole = {"url": report.url, "model": report.model, "ok": not report.status, "checks": checks}
    print(json.dumps({**whole, "seconds": round(report.seconds, 1)}, indent=2))
