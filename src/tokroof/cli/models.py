"""`tokroof models`."""

from typing import Annotated

from tokroof.analysis.describe import list_models
from tokroof.cli.flags import Argument
from tokroof.cli.output import TableOutput
from tokroof.report.models import models_document


def command(
    output: TableOutput,
    containing: Annotated[
        str, Argument(metavar="[FILTER]", help="Only names that contain this.")
    ] = "",
) -> None:
    """List the built-in models, which work offline."""
    found = list_models(containing)
    output.show(found, models_document(found))
