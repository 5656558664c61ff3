"""`tokroof prices` and `tokroof prices update`."""

from pathlib import Path
from typing import Annotated

import click

from tokroof.analysis.listing import list_prices
from tokroof.cli.flags import Option, to_command
from tokroof.cli.output import JsonOutput, TableOutput
from tokroof.errors import InputError
from tokroof.inputs.hardware.price_update import update_prices
from tokroof.report.hardware import prices_document, update_document
from tokroof.units import parse_seconds


def show(
    output: TableOutput,
    gpu: Annotated[str | None, Option(help="A name, vendor, kind or architecture.")] = None,
    provider: Annotated[str | None, Option(help="Only this provider.")] = None,
    gpu_count: Annotated[int | None, Option(help="At least this many GPUs.")] = None,
    spot: Annotated[bool, Option("--spot", help="Include spot prices.")] = False,
    prices: Annotated[Path | None, Option(metavar="FILE", help="Your own prices, as CSV.")] = None,
) -> None:
    """List rental prices with their dates, or refresh them."""
    context = click.get_current_context()
    if context.invoked_subcommand:
        if any(context.params.values()):
            raise InputError("Options before update are for the list; see prices update --help.")
        return
    result = list_prices(gpu, provider=provider, gpu_count=gpu_count, spot=spot, prices=prices)
    output.show(result, prices_document(result))


def update(
    output: JsonOutput,
    timeout: Annotated[str, Option(metavar="TIME", help="Give up after this.")] = "120s",
) -> None:
    """Fetch current prices through gpuhunt (the `prices` extra)."""
    result = update_prices(parse_seconds(timeout, "timeout"))
    output.show(result, update_document(result))


command = to_command(
    "prices",
    show,
    click.Group,
    commands=[to_command("update", update)],
    invoke_without_command=True,
    subcommand_metavar="[update]",
)
