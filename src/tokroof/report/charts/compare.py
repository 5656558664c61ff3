"""Charts of estimates: the gap, the roofline, a step, the memory, and speed as users grow."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence

from tokroof.analysis.compare import Gap
from tokroof.analysis.explain import StepWorking
from tokroof.core.estimate import Estimate
from tokroof.report.charts import base
from tokroof.report.charts.base import GREY, PARTS, Chart, Key, colour, log_axis, plain, scatter
from tokroof.report.compare import times
from tokroof.report.estimate import figure, span
from tokroof.units import GIB, plural, show_bytes, show_ms, show_number

Steps = Mapping[str, Mapping[str, StepWorking]]  # by side, then by kind of step
_TOTAL = "Tokens a second, all users together"
_TERMS = ("dense matmuls", "attention", "overheads", "experts", "collectives", "activations")


def waterfall(gap: Gap, sides: Sequence[str]) -> Chart:
    """From the slower speed to the faster, a factor at a time. Lengths add, on a log axis."""
    factors = sorted(gap.factors.items(), key=lambda factor: -factor[1])
    sizes = [size for _, size in factors]
    levels = list(itertools.accumulate(sizes, operator.mul, initial=gap.slower_tok_s))
    xaxis = log_axis(_TOTAL, levels, 0.2, 0.3)
    floor = 10 ** xaxis["range"][0]

    def end(side: str, users: int, tok_s: float) -> tuple[str, float, float, str, str]:
        name, ink = plain(side, plural(users, "user")), colour(sides.index(side))
        return name, floor, tok_s, f"<b>{show_number(tok_s)}</b>", ink

    rows = [
        end(gap.slower, gap.slower_users, gap.slower_tok_s),
        *(
            (name, *sorted(step), times(size), GREY if size >= 1 else base.SERIES[4])
            for (name, size), step in zip(factors, itertools.pairwise(levels), strict=True)
        ),
        end(gap.faster, gap.faster_users, gap.faster_tok_s),
    ]
    names, lows, highs, labels, inks = zip(*rows, strict=True)
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": list(range(len(rows))),
        "base": lows,
        "x": list(map(operator.sub, highs, lows)),
        "width": 0.6,
        "marker": {"color": inks},
        "text": labels,
        "textposition": "outside",
        "constraintext": "none",
        "cliponaxis": False,
        "hoverinfo": "skip",
    }
    risers = [(level, i + down) for i, level in enumerate(levels) for down in (0, 1)]
    yaxis = {"tickvals": bars["y"], "ticktext": names, "range": [len(rows) - 0.5, -0.5]}
    return Chart(
        [bars, base.line(risers, GREY, width=1)],
        {
            "height": 330,
            "xaxis": xaxis,
            "yaxis": yaxis | {"showgrid": False, "automargin": True},
            "margin": {"l": 112},
        },
    )


def frontier(curves: Mapping[str, Sequence[Estimate]]) -> Chart:
    """Each user's speed against the total. A point's label is its number of users."""
    spots = [
        [(e.total_tok_s or 1, e.user_tok_s or 0, _speeds(side, e)) for e in points]
        for side, points in curves.items()
    ]
    xaxis = log_axis(_TOTAL, (x for own in spots for x, _, _ in own), above=0.12)
    top = 1.15 * max(y for own in spots for _, y, _ in own)
    room = base.Room(xaxis["range"], (0, top))
    traces = [
        scatter(
            own,
            mode="lines+markers+text",
            marker=base.marker(index),
            text=[
                room.take(math.log10(x), y, f"{e.users:,}")
                for e, (x, y, _) in zip(points, own, strict=True)
            ],
            textposition="top right",
            cliponaxis=False,
        )
        for index, (own, points) in enumerate(zip(spots, curves.values(), strict=True))
    ]
    if len(curves) == 1:  # several ranges would hide one another
        (points,) = curves.values()
        spans = [(e.total_tok_s or 1, *e.ranges["user_tok_s"]) for e in points]
        traces.insert(0, base.band(spans, colour(0)))
        top = max(top, *(high for _, _, high in spans))
    yaxis = base.axis("Tokens a second for each user", range=[0, top])
    legend = [key for key in base.keys(curves) if curves[key.name]]
    legend += [Key("80% range", f"{colour(0)}66")] * (len(curves) == 1)
    return Chart(traces, {"height": 330, "xaxis": xaxis, "yaxis": yaxis}, legend)


def _speeds(side: str, e: Estimate) -> str:
    return plain(
        f"{side}, {plural(e.users or 1, 'user')}",
        f"{figure(e, 'user_tok_s')} each ({span(e, 'user_tok_s')})",
        f"{figure(e, 'total_tok_s')} in total ({span(e, 'total_tok_s')})",
        f"First token after {figure(e, 'ttft_ms')}",
    )


def roofline(steps: Steps) -> Chart:
    """Each side's roof, with its steps placed under it."""
    peaks = {side: own["prefill"] for side, own in steps.items() if own}
    ridges = {side: s.peak_flops / s.peak_bytes_s for side, s in peaks.items()}
    seen = [*(s.flops / s.bytes for own in steps.values() for s in own.values()), *ridges.values()]
    left, right = min(seen) / 2, max(seen) * 3
    traces, legend = [], []
    for side, peak in peaks.items():
        ink, top, own = colour(list(steps).index(side)), peak.peak_flops / 1e12, steps[side]
        roof = [(left, top * left / ridges[side]), (ridges[side], top), (right, top)]
        placed = [
            (s.flops / s.bytes, s.compute_share * top, _shares(f"{side}, {kind}", s))
            for kind, s in own.items()
        ]
        symbols = [
            "diamond" if s is peak else "circle" if round(s.tokens) > 1 else "circle-open"
            for s in own.values()
        ]
        style = {"color": ink, "size": 11, "symbol": symbols, "line": {"color": ink, "width": 2}}
        traces += [base.line(roof, ink), scatter(placed, mode="markers", marker=style)]
        rates = f"{peak.peak_bytes_s / 1e9:,.0f} GB/s, {show_number(top)} TFLOPS"
        legend.append(Key(f"{side}: {rates}", ink, "━"))
    layout = {
        "xaxis": log_axis("Operations for each byte read (FLOP/byte)", (left, right), 0, 0),
        "yaxis": log_axis("Compute (TFLOPS)", (y for trace in traces for y in trace["y"])),
    }
    kinds = (("prefill", "◆"), ("decode, alone", "○"), ("decode, batched", "●"))
    return Chart(traces, layout, legend + [Key(kind, GREY, glyph) for kind, glyph in kinds])


def _shares(title: str, s: StepWorking) -> str:
    return plain(
        title,
        f"{s.bandwidth_share:.0%} of {show_number(s.peak_bytes_s / 1e9)} GB/s",
        f"{s.compute_share:.1%} of {show_number(s.peak_flops / 1e12)} TFLOPS",
        f"Limited by {s.bottleneck}",
    )


def step_time(steps: Steps) -> Chart:
    """The terms of each step, as shares of it."""
    rows = [
        (
            f"{side}, {kind}: {show_ms(s.ms)}",
            {term.name: (100 * term.ms / s.ms, show_ms(term.ms)) for term in s.terms},
        )
        for side, own in steps.items()
        for kind, s in own.items()
    ]
    names = dict.fromkeys([*_TERMS, *(name for _, parts in rows for name in parts)])
    inks = dict(zip(names, itertools.cycle(PARTS)))
    return base.stacked(rows, inks, base.axis("Share of the step's time (%)", range=[0, 100]))


def memory(estimates: Mapping[str, Estimate]) -> Chart:
    """What fills one GPU, against its capacity. Where it doesn't fit, the bar passes the mark."""
    rows = []
    for side, e in estimates.items():
        m = e.memory
        sizes = {
            "weights": m.weight_bytes,
            "engine": m.runtime_bytes,
            "left alone": m.unused_bytes,
            "KV cache": max(m.cache_bytes, m.request_bytes),
        }
        room = f"room for {plural(e.kv_capacity_requests, 'request')}"
        verdict = room if e.fits else f"{show_bytes(m.short_bytes)} short"
        parts = {name: (size / GIB, show_bytes(size)) for name, size in sizes.items()}
        rows.append((f"{side}, {show_bytes(m.total_bytes)}: {verdict}", parts))
    inks = {"weights": PARTS[0], "engine": PARTS[2], "left alone": "#dddddd", "KV cache": PARTS[4]}
    capacities = [e.memory.total_bytes / GIB for e in estimates.values()]
    widest = max(*capacities, *(sum(size for size, _ in parts.values()) for _, parts in rows))
    chart = base.stacked(rows, inks, base.axis("Memory of one GPU (GiB)", range=[0, widest * 1.02]))
    marks = scatter(
        [(size, i, "capacity") for i, size in enumerate(capacities)],
        mode="markers",
        marker={
            "symbol": "line-ns-open",
            "size": 21,
            "color": base.SERIES[4],
            "line": {"width": 3},
        },
    )
    legend = [*chart.legend, Key("capacity", base.SERIES[4], "┃")]
    return Chart([*chart.data, marks], chart.layout, legend)
