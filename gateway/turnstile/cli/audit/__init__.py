"""`turnstile audit`: measure what a served model remembers under each way of closing a reply."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from turnstile.cli.audit.facts import FACTS
from turnstile.cli.options import DEFAULT_URL, ApiKey, AsJson, ModelName, Url

_FEWEST = 8
"""With fewer conversations, the scores are too few to estimate the noise from."""


def audit(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: ModelName = None,
    conversations: Annotated[
        int,
        typer.Option(
            min=_FEWEST, max=len(FACTS), metavar="N", help="How many facts to test, one in each conversation."
        ),
    ] = 16,
    as_json: AsJson = False,
) -> None:
    """Measure whether a served model remembers the last turn.

    Tells the model a fact in one turn, and scores how well it recalls the fact in the next. It compares
    three histories: with the closer (what the chat template writes after a reply), without it, and with a
    stray EOS token left in. It recommends a setting only where the difference is larger than the noise.
    """
    from rich.progress import track

    from turnstile.cli import terminal
    from turnstile.cli.audit import report
    from turnstile.cli.audit.recall import Recall
    from turnstile.cli.audit.verdict import judge
    from turnstile.cli.remote import connect

    with connect(url, api_key) as remote:
        profile, name = remote.profile(), remote.model(model)
        recall, bar = Recall(remote, name, profile), terminal.console(stderr=True)
        facts = track(
            FACTS[:conversations], "Asking", console=bar, transient=True, disable=not bar.is_terminal
        )
        scores = [recall.scores(fact) for fact in facts]
    verdict = judge(scores, profile["closer"]["value"], dropping=profile["history"]["stop_words"] == "drop")
    if as_json:
        print(json.dumps({"model": name, "conversations": conversations, **asdict(verdict)}, indent=2))
    else:
        report.show(name, verdict)
