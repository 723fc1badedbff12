"""`turnstile audit`: measure what a served model remembers under each way of closing a reply."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from turnstile.cli.audit.facts import FACTS
from turnstile.cli.options import DEFAULT_URL, ApiKey, AsJson, ModelName, Url

_FEWEST = 8
"""With fewer conversations, their spread says too little about the noise."""


def audit(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: ModelName = None,
    conversations: Annotated[
        int, typer.Option(min=_FEWEST, max=len(FACTS), metavar="N", help="How many facts to plant.")
    ] = 16,
    as_json: AsJson = False,
) -> None:
    """Measure whether a served model remembers the last turn.

    Plants a fact in one turn and scores its recall in the next: with the template's closer, without it,
    and with an EOS left in. Recommends a setting only where the difference is beyond noise.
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
