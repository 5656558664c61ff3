"""`tokroof refit`."""

import importlib.util
import sys
from pathlib import Path
from typing import Annotated

from tokroof.cli.flags import Argument
from tokroof.cli.options import option
from tokroof.cli.output import JsonOutput
from tokroof.cli.score import ConfigsOption
from tokroof.errors import TokroofError
from tokroof.inputs.constants import FITTED_FILE
from tokroof.inputs.files import check_writable, write_text
from tokroof.report.score import refit_document


def _progress(done: int, total: int) -> None:
    print(f"Fit {done + 1} of {total}", file=sys.stderr)


def command(
    tables: Annotated[list[Path], Argument(metavar="FOLDER...", help="Measurement tables.")],
    capacities: Annotated[Path, option("FILE", "The table of logged KV capacities.")],
    output: JsonOutput,
    configs: ConfigsOption = None,
    out: Annotated[Path | None, option("FILE", "Default: the file that ships.")] = None,
    chart: Annotated[
        Path | None, option("FILE", "Draw predicted against measured, as SVG.")
    ] = None,
) -> None:
    """For maintainers: refit the constants and ranges, and cross-validate them."""
    if not importlib.util.find_spec("scipy"):
        raise TokroofError("Refitting needs scipy; in a clone, run pip install -e '.[refit]'.")
    from tokroof.fitting.refit import refit
    from tokroof.report.scatter import scatter_svg

    if chart:
        check_writable(chart)
    result = refit(tables, configs, capacities, out or FITTED_FILE, _progress)
    if chart:
        write_text(chart, scatter_svg(result.sources.answers))
    output.show(result, refit_document(result))
