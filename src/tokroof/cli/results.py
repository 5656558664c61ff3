"""`--results`, for the commands that take benchmark output."""

import sys
from collections.abc import Mapping
from typing import Annotated

from tokroof.analysis.observed import with_typed_lengths
from tokroof.benchmark.measurements import Measurements
from tokroof.benchmark.results import MAX_FILE_BYTES, parse_results, read_results
from tokroof.cli.options import load_flags
from tokroof.inputs.files import decode

TypedLoad = Annotated[dict[str, object], load_flags(raw=True)]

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
    return with_typed_lengths(results, typed)
