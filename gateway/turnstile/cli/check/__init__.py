"""`turnstile check`: try stopping, aborting and remembering on a running server, with its real model.

Two rules hold for every check. It passes only on evidence, and it fails only on evidence that no model,
load or speed could explain. Whatever lies between is *not seen*.
"""

from typing import Annotated

import typer

from turnstile.cli.options import DEFAULT_URL, ApiKey, AsJson, ModelName, Url


def check(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: ModelName = None,
    header: Annotated[
        list[str] | None,
        typer.Option(metavar="'NAME: VALUE'", help="Sent with every request; may be given several times."),
    ] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Accept any TLS certificate.")] = False,
    timeout: Annotated[
        int, typer.Option(min=5, max=3600, metavar="SECONDS", help="How long all the checks may take.")
    ] = 60,
    as_json: AsJson = False,
) -> None:
    """Verify stops, aborts and history on a running server.

    Checks that a stop cuts a reply exactly, that the turn ends, that a stream is not buffered, that a
    hang-up and a cancel free the engine, and that a stored turn equals a resent one and hits the prefix
    cache. The status is 1 if any of them fails. What it stores is deleted.
    """
    import asyncio

    from turnstile.cli.check import report
    from turnstile.cli.check.run import run
    from turnstile.cli.remote import Address

    address = Address.parse(url, api_key, header or ())
    done = asyncio.run(run(address, model, timeout, verify=not insecure))
    (report.show_json if as_json else report.show)(done)
    raise typer.Exit(done.status)
