"""The arguments that several commands share."""

from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Argument(metavar="URL", help="The server's URL, with or without /v1.")]
ApiKey = Annotated[
    str | None,
    typer.Option(envvar="VLLM_API_KEY", metavar="KEY", help="The server's API key, if it has one."),
]
ModelName = Annotated[
    str | None, typer.Option(metavar="NAME", help="A served model or LoRA adapter; by default the first.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
