"""Reading what `turnstile check` reports, and a proxy that adds scripts to its requests for the worker."""

import asyncio
import json
import re

from tests.cli.meddler import Meddler
from tests.support.prompts import END
from tests.support.script import say

CHECKS = [
    "end of turn",
    "stop",
    "streamed stop",
    "stream",
    "cancel",
    "hang-up",
    "stored turn",
    "prefix cache",
]
STOPS, ABORTS, STORED = CHECKS[1:3], CHECKS[4:6], CHECKS[6:]
SENTENCE = "The quick brown fox jumps over the lazy dog."


class Checked:
    def __init__(self, status, out):
        self.status, self.report = status, json.loads(out)
        self.rows = {row["check"]: row for row in self.report["checks"]}
        assert self.report["ok"] == (status == 0)
        for row in self.rows.values():
            assert row["advice"] or (row["outcome"] == "passed" and not row["unseen"])

    def that(self, outcome):
        return [name for name, row in self.rows.items() if row["outcome"] == outcome]

    def expect(self, *, failed=(), not_seen=()):
        """Assert that these checks failed or were not seen, and that all the others passed."""
        outcomes = (self.that("failed"), self.that("not seen"), self.status)
        assert outcomes == ([*failed], [*not_seen], int(bool(failed))), json.dumps(self.report, indent=1)
        return self

    def said(self, name):
        return " ".join(filter(None, (self.rows[name][part] for part in ("detail", "unseen", "advice"))))


class Scripted(Meddler):
    """A long reply is filler, at 100 tokens a second. Any other is what `says` gives."""

    def __init__(self, server, **how):
        say(SENTENCE)  # This loads the tokenizer, which would otherwise stall the proxy's first request.
        super().__init__(server.url, **how)
        self.long = {"step_ms": 10}
        self.has_metrics = True

    def says(self, body):
        return say(SENTENCE, END)

    async def fault(self, method, path, body):
        """A hook like `intercept`, which is called after the script has been added."""

    async def intercept(self, method, path, body):
        if "model" in body:
            body["vllm_xargs"] = say(**self.long) if body.get("ignore_eos") else self.says(body)
        if path == "/metrics" and not self.has_metrics:
            return 404, {}
        return await self.fault(method, path, body)

    def changes(self, change):
        """Has `change` alter the body of each request for the model."""

        async def fault(method, path, body):
            if "model" in body:
                change(body)

        self.fault = fault

    def answers(self, route, status, message=""):
        """Answers in the server's place where the method and path match `route`. With no status, never."""

        async def fault(method, path, body):
            if re.fullmatch(route, f"{method} {path}"):
                return (status, {"error": {"message": message}}) if status else await asyncio.Future()
            return None

        self.fault = fault
