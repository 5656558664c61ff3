"""Summaries of prediction error."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Errors:
    """|predicted - measured| / measured, as shares. A row with no answer counts as 1."""

    rows: int
    median: float
    mean: float
    p90: float
    bias: float | None  # the median of predicted / measured - 1, over the rows answered


def summarize_errors(ratios: Sequence[float | None]) -> Errors:
    """From predicted over measured for each row, or None where there was no answer."""
    sizes = sorted(1.0 if ratio is None else abs(ratio - 1) for ratio in ratios)
    answered = [ratio - 1 for ratio in ratios if ratio is not None]
    return Errors(
        rows=len(sizes),
        median=statistics.median(sizes),
        mean=statistics.fmean(sizes),
        p90=sizes[math.ceil(0.9 * len(sizes)) - 1],
        bias=statistics.median(answered) if answered else None,
    )
