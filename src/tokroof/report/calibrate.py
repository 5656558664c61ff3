"""A calibration in words."""

import dataclasses
import shlex

from tokroof.analysis.calibration.calibrate import Calibration, FittedPoint
from tokroof.inputs.options import to_args
from tokroof.report.document import Block, Document, Grid, Text, footnotes
from tokroof.report.estimate import hardware, software
from tokroof.units import plural, show_number

_LABELS = {
    "ttft_ms": "Time to first token",
    "tpot_ms": "Time per token",
    "total_tok_s": "Speed in total",
}
_MOVED = 1.05


def _record(p: FittedPoint) -> dict[str, object]:
    cells = {item.name: getattr(p, item.name) for item in dataclasses.fields(p) if item.repr}
    row: dict[str, object] = {}
    for name, cell in cells.items():
        is_figures = isinstance(cell, dict)
        row |= {f"{name}_{m}": cell.get(m) for m in _LABELS} if is_figures else {name: cell}
    return row


def _percent(error: float | None) -> str:
    return "-" if error is None else f"{error:.{int(error < 0.1)}%}"


def calibrate_document(result: Calibration, saved: str | None = None) -> Document:
    """The answer of `calibrate`. `saved` is where the profile was written."""
    e = result.estimate
    rows = [
        [
            label,
            _percent(result.error_before.get(metric)),
            _percent(result.error_after.get(metric)),
            f"x{result.ranges_before[metric]:.2f}",
            f"x{result.ranges_after[metric]:.2f}",
        ]
        for metric, label in _LABELS.items()
    ]
    moved = [
        f"{name} x{show_number(factor)}"
        for name, factor in result.factors.items()
        if not 1 / _MOVED < factor < _MOVED
    ]
    how = "Errors are medians; after calibration, each point is predicted from the others."
    if result.error_after.keys() != result.error_before.keys():
        how += " A figure measured at one load can't be checked, so its range stays wide."
    blocks: list[Block] = [
        Text(software(e)),
        Grid(["", "Error before", "after", "80% range before", "after"], rows),
        Text(how),
        Text(f"Time taken, against the shipped constants: {', '.join(moved) or 'all within 5%'}."),
    ]
    if result.next_run:
        blocks += [
            Text("This run would help most; add it with another --results:"),
            Text(result.next_run, "code"),
        ]
    if saved:
        d = e.deployment
        flags = to_args(dataclasses.replace(d.setup, profile=saved))
        command = ["tokroof", "estimate", d.model.reference, "--gpu", d.device.reference, *flags]
        blocks += [Text(f"Saved {saved}. To use it:"), Text(shlex.join(command), "code")]
    else:
        blocks.append(Text("Nothing was saved; add --out FILE to keep the profile."))
    title = f"{e.model} on {hardware(e)}: calibrated on {plural(len(result.points), 'point')}"
    records = [_record(p) for p in result.points]
    return Document(title, blocks + footnotes(result.notes, result.warnings), records)
