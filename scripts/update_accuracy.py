"""Refit the shipped constants, and regenerate the chart and the tables of the docs' accuracy.

    python scripts/update_accuracy.py ../shared

A generated block stands between `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import re
import sys
from pathlib import Path

from tokroof.fitting.refit import refit
from tokroof.fitting.score import coverage, errors_by_class, errors_by_kind
from tokroof.inputs.constants import all_constants
from tokroof.report.scatter import scatter_svg
from tokroof.report.score import NAMES

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.S)
HEADLINE_FOLDERS = ("scored", "more")
CLUSTER_FOLDER = "clusters"
LEAST_README_SOURCES = 5  # a median over fewer says too little of a new lab


def table(first_columns, rows):
    header = [*first_columns, *NAMES.values()]
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])


def cells(metrics, show):
    return [show(metrics[metric]) if metric in metrics else "" for metric in NAMES]


def in_full(errors):
    if errors.range_factor is None:
        return "not answered"
    return (
        f"**{errors.median:.1%}**, {errors.sources} "
        f"({errors.coverage:.0%} in {errors.range_factor:.2f}x)"
    )


def class_table(answers):
    classes = errors_by_class(answers)
    return table(["Class"], [[name, *cells(found, in_full)] for name, found in classes.items()])


def group_table(answers):
    """Their ranges are the shipped ones, which saw these rows, so only the errors are shown."""

    def show(errors):
        return f"**{errors.median:.1%}**, {errors.sources}"

    classes = errors_by_class(answers)
    return table(["Class"], [[name, *cells(found, show)] for name, found in classes.items()])


def coverage_table(answers):
    """The share of each class's rows that are inside their range."""
    rows = []
    for name, found in errors_by_class(answers).items():
        own = [pair for pair in answers if name in pair[0].classes]
        shares = {key: f"{coverage(own, key):.0%}" for key in found}
        rows.append([name, *cells(shares, str)])
    return table(["Class"], rows)


def readme_table(answers):
    def show(errors):
        return f"{errors.median:.0%}" if errors.sources >= LEAST_README_SOURCES else ""

    rows = [[name, *cells(found, show)] for name, found in errors_by_class(answers).items()]
    return table(["Median error"], [row for row in rows if any(row[1:])])


def source_table(answers):
    def show(errors):
        return (
            "not answered" if errors.bias is None else f"{errors.median:.0%} ({errors.bias:+.0%})"
        )

    sources = errors_by_kind(answers)["source"]
    return table(["Source"], [[name, *cells(found, show)] for name, found in sources.items()])


def answered(answers):
    return [(row, result) for row, result in answers if not isinstance(result, str)]


def counts(answers):
    sources, teams = {row.source for row, _ in answers}, {row.team for row, _ in answers}
    return (
        f"These are {len(answers):,} rows from {len(sources)} sources of {len(teams)} teams, "
        f"and {len(answered(answers)):,} are answered.\n"
    )


def support(result):
    alone = [f"`{name}`" for name, teams in result.support.items() if teams < 2]
    return (
        f"There are {len(all_constants())} constants, of which {len(result.support)} are fitted to "
        f"speeds. These {len(alone)} rest on one team's rows, or on none: {', '.join(alone)}.\n"
    )


def in_folders(answers, folders):
    return [pair for pair in answers if Path(pair[0].row.table.name).parent.name in folders]


def main(shared):
    measurements = Path(shared, "measurements")
    result = refit(
        [measurements / folder for folder in (*HEADLINE_FOLDERS, CLUSTER_FOLDER)],
        Path(shared, "models", "configs"),
        measurements / "kv-capacity.csv",
        progress=lambda done, total: print(f"Fit {done + 1} of {total}", file=sys.stderr),
    )
    headline = in_folders(result.sources.answers, HEADLINE_FOLDERS)
    clusters = in_folders(result.sources.answers, [CLUSTER_FOLDER])
    by_group = in_folders(result.groups.answers, [CLUSTER_FOLDER])
    blocks = {
        "classes": f"{class_table(headline)}\n{counts(headline)}",
        "clusters": f"{class_table(clusters)}\n{counts(clusters)}\n"
        "A source with a row or two sways those means. The ranges hold "
        "these shares of all the rows:\n\n" + coverage_table(clusters),
        "cluster_groups": group_table(by_group),
        "headline": readme_table(headline),
        "sources": source_table(headline),
        "support": support(result),
        "memory": f"With each model's logs left out in turn, the median error on "
        f"{result.memory.rows} logged KV capacities is {result.memory.median:.1%}.\n",
    }
    for page in (ROOT / "README.md", ROOT / "docs" / "accuracy.md"):
        text = page.read_text(encoding="utf-8")
        page.write_text(BLOCK.sub(lambda m: m[1] + blocks[m[2]] + m[3], text), encoding="utf-8")
    (ROOT / "docs" / "images" / "accuracy.svg").write_text(scatter_svg(headline), encoding="utf-8")
    return result


if __name__ == "__main__":
    main(sys.argv[1])
