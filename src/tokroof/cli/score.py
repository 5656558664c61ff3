"""`tokroof score`."""

from pathlib import Path
from typing import Annotated

from tokroof.cli.flags import Argument
from tokroof.cli.options import option
from tokroof.cli.output import TableOutput
from tokroof.fitting.score import score
from tokroof.inputs.files import check_writable, write_text
from tokroof.report.export import to_csv
from tokroof.report.score import score_document

ConfigsOption = Annotated[Path | None, option("DIR", "The folder of the configs that rows name.")]


def command(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Tables, or their folder.")],
    output: TableOutput,
    configs: ConfigsOption = None,
    out: Annotated[Path | None, option("FILE", "Write every row with its predictions.")] = None,
    profile: Annotated[
        Path | None, option("FILE", "Applies to rows of its GPU and engine.")
    ] = None,
) -> None:
    """The predictor's error on tables of measurements."""
    if out:
        check_writable(out)
    result = score(files, configs, profile=profile)
    if out:
        write_text(out, to_csv(result.predictions))
    output.show(result, score_document(result))
