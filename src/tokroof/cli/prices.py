"""`tokroof prices` and `tokroof prices update`."""

from pathlib import Path
from typing import Annotated

import typer

from tokroof.cli.groups import expand_groups
from tokroof.cli.output import JsonOutput, TableOutput
from tokroof.errors import InputError
from tokroof.hardware.listing import list_prices
from tokroof.hardware.price_update import update_prices
from tokroof.report.hardware import prices_document, update_document
from tokroof.units import parse_seconds

app = typer.Typer(subcommand_metavar="[update]")


@app.callback(invoke_without_command=True)
@expand_groups
def show(
    context: typer.Context,
    output: TableOutput,
    gpu: Annotated[str | None, typer.Option(help="A name, vendor, kind or architecture.")] = None,
    provider: Annotated[str | None, typer.Option(help="Only this provider.")] = None,
    gpu_count: Annotated[int | None, typer.Option(help="At least this many GPUs.")] = None,
    spot: Annotated[bool, typer.Option("--spot", help="Include spot prices.")] = False,
    prices: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own prices, as CSV.")
    ] = None,
) -> None:
    """List rental prices with their dates, or refresh them."""
    if context.invoked_subcommand:
        if any(context.params.values()):
            raise InputError("Options before update are for the list; see prices update --help.")
        return
    result = list_prices(gpu, provider=provider, gpu_count=gpu_count, spot=spot, prices=prices)
    output.show(result, prices_document(result))


@app.command()
@expand_groups
def update(
    output: JsonOutput,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="Give up after this.")] = "120s",
) -> None:
    """Fetch current prices through gpuhunt (the `prices` extra)."""
    result = update_prices(parse_seconds(timeout, "timeout"))
    output.show(result, update_document(result))
