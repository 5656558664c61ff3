"""`--results`, for the commands that take benchmark output."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Annotated

from tokroof.bench.measurements import Measurements
from tokroof.bench.results import MAX_FILE_BYTES, parse_results, read_results
from tokroof.cli.groups import Group
from tokroof.cli.options import load_flags
from tokroof.deployment.args import parse_load
from tokroof.files import decode
from tokroof.observed import LENGTHS, override

TypedLoad = Annotated[dict[str, object], Group(load_flags, raw=True)]

_STDIN = "Standard input"


def read_flag(path: str, typed: Mapping[str, object]) -> Measurements:
    """A file, or standard input for `-`."""
    if path != "-":
        results = read_results(path)
    else:
        if sys.stdin and sys.stdin.isatty():
            print(
                "Paste the output, then press Ctrl-D (on Windows, Ctrl-Z and Enter).",
                file=sys.stderr,
            )
        data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1) if sys.stdin else b""
        results = parse_results(decode(data, _STDIN), _STDIN)
    # A `Load` can't tell a typed 512 from its default, so typed lengths go into the points.
    load = parse_load(typed)
    for name in LENGTHS:
        if typed.get(name.removesuffix("_tokens")) is not None:
            points = override(results.points, name, getattr(load, name))
            results = dataclasses.replace(results, points=tuple(points))
    return results
