"""`tokroof gpus`."""

from pathlib import Path
from typing import Annotated

from tokroof.analysis.listing import list_gpus
from tokroof.cli.flags import Argument, Option
from tokroof.cli.output import TableOutput
from tokroof.report.hardware import gpus_document
from tokroof.units import parse_gigabytes


def command(
    output: TableOutput,
    words: Annotated[
        list[str] | None,
        Argument(metavar="[FILTER]", help="A name, vendor, kind, architecture or TOML file."),
    ] = None,
    memory: Annotated[
        str | None, Option(metavar="GB", help="Show one device with this much memory.")
    ] = None,
    prices: Annotated[Path | None, Option(metavar="FILE", help="Your own prices, as CSV.")] = None,
) -> None:
    """List the GPUs, Macs and CPUs in the catalog, or show one."""
    memory_gb = None if memory is None else parse_gigabytes(memory, "memory")
    result = list_gpus(" ".join(words or ()), memory_gb=memory_gb, prices=prices)
    output.show(result, gpus_document(result))
