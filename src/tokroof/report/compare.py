"""A comparison in words."""

from collections.abc import Callable

from tokroof.analysis.compare import Comparison, Gap, Side
from tokroof.analysis.gaps import FACTORS
from tokroof.core.estimate import Estimate
from tokroof.core.uncertainty import BASES
from tokroof.inputs.hardware.prices import stale_note
from tokroof.report.document import Block, Document, Grid, Text, footnotes
from tokroof.report.estimate import cost, figure, price_source, record, software, span
from tokroof.units import plural, show_bytes, show_number, show_usd


def times(ratio: float) -> str:
    """`10.5x`."""
    return f"{ratio:.2f}x" if ratio < 10 else f"{show_number(ratio)}x"


def _side_rows(result: Comparison) -> list[list[str]]:
    sides = result.sides

    def row(label: str, cell: Callable[[Estimate], str], point: int = 0) -> list[str]:
        return [label, *(cell(side.points[point]) if side.fits else "-" for side in sides)]

    def speeds(e: Estimate) -> str:
        queued = "*" if (e.queued or 0) >= 1 else ""
        return f"{queued}{show_number(e.user_tok_s or 0)} / {show_number(e.total_tok_s or 0)}"

    counts = [plural(e.users or 1, "user") for e in sides[0].points]
    rows = [
        ["Fits; full-length requests in cache", *map(_fit, sides)],
        row(f"Time to first token, {counts[0]}", lambda e: figure(e, "ttft_ms")),
        *(row(f"tok/s each / in total, {n}", speeds, i) for i, n in enumerate(counts)),
        row("80% range of that total", lambda e: span(e, "total_tok_s"), -1),
        [
            f"Most users at {result.real_time_tok_s:g} tok/s, no queue",
            *(f"{side.real_time_users:,}" if side.fits else "-" for side in sides),
        ],
        row(f"$ a million tokens, {counts[-1]}", cost, -1),
        row("Prefill is limited by", lambda e: e.prefill_bottleneck or "-"),
        row("Decode is limited by", lambda e: e.bottleneck),
    ]
    return rows if any(side.fits for side in sides) else rows[:1]


def _fit(side: Side) -> str:
    e = side.points[0]
    return (
        f"yes; {e.kv_capacity_requests:,}"
        if e.fits
        else f"no; {show_bytes(e.memory.short_bytes)} short"
    )


def _gap_grid(gaps: list[Gap]) -> list[Block]:
    """One pair's gaps, all in the direction of the first, even where the lead changes hands."""
    slower, faster = gaps[0].slower, gaps[0].faster
    columns = []
    for gap in gaps:
        way = 1 if gap.faster == faster else -1
        speeds = (gap.slower_tok_s, gap.faster_tok_s)[::way]
        few, many = sorted((gap.slower_users, gap.faster_users))
        columns.append(
            [
                plural(few, "user") if few == many else f"Headline: {few} vs {many:,}",
                *map(show_number, speeds),
                *(
                    times(ratio**way)
                    for ratio in (gap.ratio, *map(gap.factors.__getitem__, FACTORS))
                ),
            ]
        )
    labels = ["", f"{slower}, total tok/s", f"{faster}, total tok/s", "Gap"]
    labels += [f"  {'=x'[i > 0]} {name}" for i, name in enumerate(FACTORS)]
    header, *rows = zip(labels, *columns, strict=True)
    return [Text(f"Why {faster} and {slower} differ", "heading"), Grid(header, rows)]


def _side_notes(side: Side) -> str:
    e = side.points[0]
    if not side.fits:
        fixes = "; ".join(" ".join(fix.args) for fix in e.fixes)
        return f"{side.label}: {software(e)}." + (f" It would fit with: {fixes}." if fixes else "")
    price = (
        f"{show_usd(e.usd_per_hour)}/h ({price_source(e.price)})" if e.usd_per_hour else "no price"
    )
    return f"{side.label}: {software(e)}; {BASES[e.basis or 'extrapolated']}; {price}."


def compare_document(result: Comparison) -> Document:
    """The answer of `compare`."""
    sides = result.sides
    firsts = [side.points[0] for side in sides]
    blocks: list[Block] = [Grid(["", *(side.label for side in sides)], _side_rows(result))]
    pairs: dict[frozenset[str], list[Gap]] = {}
    for gap in result.gaps:
        pairs.setdefault(frozenset((gap.slower, gap.faster)), []).append(gap)
    for gaps in pairs.values():
        blocks += _gap_grid(gaps)
    queues = any((e.queued or 0) >= 1 for side in sides for e in side.points)
    notes = ["* Some users wait in a queue; each gets this speed once started."] * queues
    # Each side has its own line for an old price; one line speaks for all.
    old = {stale_note([e.price]) for e in firsts if e.price}
    notes += [*map(_side_notes, sides), *(n for e in firsts for n in e.notes if n not in old)]
    notes += filter(None, [stale_note(e.price for e in firsts if e.price and e.fits)])
    warnings = [text for e in firsts for text in e.warnings if not text.endswith("in a queue.")]
    same_gpu = len({e.gpu for e in firsts}) == 1
    where = f" on {firsts[0].deployment.device.name}" if same_gpu else ""
    return Document(
        f"{result.model}{where}: {firsts[0].load.describe_lengths()}",
        blocks + footnotes(notes, warnings),
        [{"side": side.label, **record(e)} for side in sides for e in side.points],
    )
