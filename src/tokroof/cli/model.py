"""`tokroof model`."""

from typing import Annotated

from tokroof.analysis.describe import DEFAULT_CONTEXT_TOKENS, describe_model
from tokroof.cli.flags import Argument, Option
from tokroof.cli.output import TableOutput
from tokroof.report.models import model_document
from tokroof.units import parse_tokens


def command(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A built-in name, hub id, config.json or GGUF file."),
    ],
    output: TableOutput,
    context: Annotated[
        str, Option(metavar="TOKENS", help="The length for which to size the cache.")
    ] = str(DEFAULT_CONTEXT_TOKENS),
) -> None:
    """What a model is: its parameters, weights, cache and layers."""
    info = describe_model(model, parse_tokens(context, "context"))
    output.show(info, model_document(info))
