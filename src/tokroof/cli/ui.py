"""`tokroof ui`."""

import contextlib
from typing import Annotated

import typer

from tokroof.units import check_count

DEFAULT_PORT = 8642


def command(
    port: Annotated[int, typer.Option(metavar="N", help="0 takes a free one.")] = DEFAULT_PORT,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Don't open a browser.")] = False,
) -> None:
    """Serve the web page on this machine, until Ctrl-C."""
    # These are slow to import, and --help loads this module.
    import asyncio
    import threading
    import webbrowser

    from tokroof.web.server import serving

    check_count("port", port, 0, 65535)

    async def serve() -> None:
        async with serving(port) as address:
            print(address, flush=True)
            typer.echo("Serving the page; Ctrl-C stops it.", err=True)
            if not no_browser:  # opening a browser can block until it is closed
                threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
            await asyncio.Event().wait()

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve())
