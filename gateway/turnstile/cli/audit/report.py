"""An audit's verdict, for the terminal."""

from rich.text import Text

from turnstile.cli import terminal
from turnstile.cli.audit.recall import Kind
from turnstile.cli.audit.verdict import Outcome, Verdict

_LABELS = {
    Kind.TEMPLATE: "with the template's closer",
    Kind.DROP: "without it",
    Kind.LEFT_IN: "with {} left in",
    Kind.NEVER_TOLD: "never told the fact",
}
_STYLES = {Outcome.BETTER: "green", Outcome.WORSE: "red", Outcome.WITHIN_NOISE: "dim"}


def show(model: str, verdict: Verdict) -> None:
    table = terminal.table("history", "log-probability", "difference", "")
    table.columns[1].justify = table.columns[2].justify = "right"
    for result in verdict.results:
        row: list[str | Text] = [_LABELS[result.kind].format(result.token), f"{result.mean:.2f}"]
        if result.kind is not Kind.TEMPLATE:
            difference = f"{result.difference:+.2f} ± {result.noise:.2f}"
            row += [difference, Text(result.outcome, _STYLES[result.outcome])]
        table.add_row(*row)

    console, count = terminal.console(), len(verdict.results[0].scores)
    console.print(f"{model}: recall of a fact from the last turn, over {count} conversations\n", style="bold")
    console.print(table)
    console.print("\n" + "\n".join(verdict.advice), soft_wrap=True)
