"""A typed load or `--trace`, for the commands that take either."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tokroof.cli.options import Text
from tokroof.core.specs.load import Load
from tokroof.errors import InputError
from tokroof.inputs.options import parse_load
from tokroof.units import flag, parse_number

if TYPE_CHECKING:
    from tokroof.inputs.traces import Trace


def read_traffic(typed: Mapping[str, Text], trace: Text, speedup: Text) -> "Load | Trace":
    """The trace if one is named, else the load."""
    load = parse_load(typed)
    if trace is None:
        if speedup is not None:
            raise InputError("--speedup needs --trace FILE; or raise --rate.", field="speedup")
        return load
    from tokroof.inputs.traces import read_trace  # it imports numpy

    for name, text in typed.items():
        if text is not None and name not in ("requests", "prefix_hit"):
            raise InputError(f"A trace has its own times and lengths; drop {flag(name)}.")
    return read_trace(
        trace,
        1 if speedup is None else parse_number(speedup.lower().removesuffix("x"), "speedup"),
        requests=load.requests,
        prefix_hit=None if typed["prefix_hit"] is None else load.prefix_hit,
    )
