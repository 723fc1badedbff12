"""All that `inspect` has to say about a checkpoint, as values."""

from dataclasses import asdict, dataclass, replace
from datetime import date
from typing import Any

from turnstile.cli.inspect.checkpoint import Checkpoint
from turnstile.cli.inspect.findings import Findings, examine
from turnstile.cli.inspect.rehearsal import Rehearsal, rehearse
from turnstile.history.profile import Overrides, Profile, derive


@dataclass(frozen=True, slots=True)
class Inspection:
    checkpoint: Checkpoint
    profile: Profile
    findings: Findings
    rehearsal: Rehearsal | None

    def as_dict(self) -> dict[str, Any]:
        """For `--json`. The profile's fields are as in the server's GET /v1/turnstile/profile."""
        return {
            "model": self.checkpoint.name,
            **self.profile.as_dict(),
            "leftovers": self.profile.leftovers,
            **asdict(self.findings),
            "conversation": self.rehearsal and asdict(self.rehearsal),
        }


async def inspect(checkpoint: Checkpoint, overrides: Overrides, stop: str) -> Inspection:
    template = checkpoint.template
    profile = await derive(template.probe, checkpoint.vocabulary, checkpoint.eos, overrides, date.today())
    findings, rehearsal = examine(checkpoint, profile), await rehearse(checkpoint, profile, stop)
    if template.exists and rehearsal is None:
        refusal = f"The chat template fails on a plain conversation: {template.error or 'it writes nothing.'}"
        findings = replace(findings, faults=(refusal, *findings.faults))
    return Inspection(checkpoint, profile, findings, rehearsal)
