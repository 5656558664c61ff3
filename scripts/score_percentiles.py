"""Score the simulator's 99th percentiles on measurement tables, as a Markdown table.

No percentile is ever fitted, but the means of the same rows are, so this isn't a held-out score.
"""

import argparse
import math
import statistics
import sys
from collections import defaultdict

from tokroof.analysis.simulate import SimulateOptions, simulate_deployment
from tokroof.core.specs.load import SPREADS
from tokroof.errors import InputError
from tokroof.fitting.table import read_measurements

LATENCIES = {"ttft_p99_ms": "ttft_ms", "tpot_p99_ms": "tpot_ms"}


def cells(ratios):
    """Three table cells from ratios of simulated to measured: rows, median error and bias."""
    if not ratios:
        return "0 | - | -"
    error = statistics.median(abs(ratio - 1) for ratio in ratios)
    bias = math.expm1(statistics.median(map(math.log, ratios)))
    return f"{len(ratios)} | {error:.0%} | {bias:+.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a folder of measurement tables")
    parser.add_argument("--configs", metavar="DIR", help="the model configs that rows name")
    parser.add_argument(
        "--lengths", choices=SPREADS, default="fixed", help="how lengths vary, in every row"
    )
    args = parser.parse_args()
    options = SimulateOptions(lengths=args.lengths)
    ratios, unanswered = defaultdict(list), 0
    for row in read_measurements([args.folder], args.configs):
        columns = LATENCIES.keys() & row.measured.keys()
        if not columns:
            continue
        result = simulate_deployment(*row.question(), options)
        for column in columns:
            stats = getattr(result, LATENCIES[column])
            if stats is None:
                unanswered += 1
                continue
            for group in (row.source, "All"):
                ratios[group, column].append(stats.p99 / row.measured[column])
    print("| Source | TTFT rows | p99 error | Bias | TPOT rows | p99 error | Bias |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for group in [*sorted({group for group, _ in ratios} - {"All"}), "All"]:
        print(f"| {group} | {' | '.join(cells(ratios[group, name]) for name in LATENCIES)} |")
    print(f"\nMedians, with {args.lengths} lengths. Figures with no answer: {unanswered}.")
    print("The percentiles are never fitted, but the means of the same rows are.")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
