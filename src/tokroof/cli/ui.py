"""`tokroof ui`."""

from typing import Annotated

import click

from tokroof.cli.flags import Option


def _announce(address: str) -> None:
    print(address, flush=True)
    click.echo("Serving the page; Ctrl-C stops it.", err=True)


def command(
    port: Annotated[int, Option(metavar="N", help="0 takes a free one.")] = 8642,
    no_browser: Annotated[bool, Option("--no-browser", help="Don't open a browser.")] = False,
) -> None:
    """Serve the web page on this machine, until Ctrl-C."""
    from tokroof.web.server import ui  # slow to import, and --help loads this module

    ui(port, open_browser=not no_browser, ready=_announce)
