"""`turnstile check`: try stopping, aborting and remembering on a running server, with its real model.

A check passes only if it has observed the right behaviour. It fails only if it has observed something that
the model's quirks, the server's load or its speed could not explain. In any other case it is *not seen*.
"""

from pathlib import Path
from typing import Annotated

import typer

from turnstile.cli.options import DEFAULT_URL, ApiKey, AsJson, ModelName, Url


def _with_values(headers: list[str] | None) -> list[str] | None:
    """Refuse a header that the shell has split for lack of quotes.

    Otherwise its value, which may be a secret, would be printed in an error about an unexpected argument.
    """
    if not all(header.partition(":")[2].strip() for header in headers or ()):
        raise typer.BadParameter("It has to be 'Name: value', in quotes.")
    return headers


def check(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: ModelName = None,
    header: Annotated[
        list[str] | None,
        typer.Option(
            metavar="'NAME: VALUE'",
            callback=_with_values,
            help="A header to send with every request; may be repeated.",
        ),
    ] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Accept any TLS certificate.")] = False,
    cert: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, metavar="FILE", help="A client certificate, in PEM."),
    ] = None,
    key: Annotated[
        Path | None,  # Not checked for existence, because that error would show an API key given by mistake.
        typer.Option(metavar="FILE", help="The private key of --cert, unless that file holds it too."),
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=5, max=3600, metavar="SECONDS", help="How long all the checks may take.")
    ] = 60,
    as_json: AsJson = False,
) -> None:
    """Verify stops, aborts and history on a running server.

    Checks that a reply ends exactly at a stop, that the model ends its turn, that a stream is not buffered,
    and that a hang-up and a cancel free the engine. It also checks that a stored conversation gives the same
    prompt as resending its messages, and hits the prefix cache. It deletes what it has stored, and exits
    with status 1 if any check fails.
    """
    import asyncio

    from turnstile.cli.check import report
    from turnstile.cli.check.run import run
    from turnstile.cli.remote import Address

    if key and not cert:
        raise typer.BadParameter("It goes with --cert. For an API key, use --api-key.", param_hint="--key")
    address = Address.parse(url, api_key, header or ())
    done = asyncio.run(run(address, model, timeout, address.tls(verify=not insecure, cert=cert, key=key)))
    (report.show_json if as_json else report.show)(done)
    raise typer.Exit(done.status)
