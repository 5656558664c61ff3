"""A plan's candidates: cost against latency."""

from tokroof.analysis.planning.result import Candidate, Plan
from tokroof.report.charts import base
from tokroof.report.charts.base import GREY, Chart, Key, log_axis, plain, scatter
from tokroof.report.plan import fleet
from tokroof.units import plural, show_ms, show_usd

CLASSES = {
    "consumer": "consumer",
    "datacenter": "data centre",
    "workstation": "workstation",
    "unified": "unified memory",
}


def _about(c: Candidate) -> str:
    return plain(
        f"{plural(c.replicas, 'replica')} of {c.gpu_count} x {c.gpu_name}",
        f"{c.weights} weights, {c.kv_dtype} cache",
        f"{show_usd(c.usd_per_hour)} an hour",
        f"{show_ms(c.tpot_ms)} a token; the first after {show_ms(c.ttft_ms)}",
        "Meets the target" if c.meets else "Misses the target or its headroom",
    )


def candidates(plan: Plan) -> Chart:
    """Every candidate. Hollow ones miss the target; the plan's options are large."""
    every = sorted(plan.candidates, key=lambda c: c.usd_per_hour)
    limit_ms = plan.target.tpot_s and plan.target.tpot_s * 1e3
    xaxis = log_axis(
        "Mean time per token (ms)", [limit_ms or 0, *(c.tpot_ms for c in every)], above=0.08
    )
    yaxis = log_axis("Cost (dollars an hour)", (c.usd_per_hour for c in every), 0.18, 0.05)
    edge = [(c.tpot_ms, c.usd_per_hour) for c in every if c.frontier]
    traces = [base.line(edge, GREY, shape="vh", width=1.5)]
    legend = []
    for index, key in enumerate(base.keys(CLASSES)):
        if own := [c for c in every if c.gpu_class == key.name]:
            style = base.marker(index)
            style["symbol"] = [style["symbol"] + "-open" * (not c.meets) for c in own]
            style["size"] = [10 if c.option else 6 for c in own]
            style["opacity"] = [1 if c.option else 0.7 for c in own]
            style["line"] = {"color": style["color"]}
            spots = [(c.tpot_ms, c.usd_per_hour, _about(c)) for c in own]
            traces.append(scatter(spots, mode="markers", marker=style))
            legend.append(Key(CLASSES[key.name], key.colour, key.glyph))
    for best in plan.options[:1]:
        spot = [(best.tpot_ms, best.usd_per_hour, "")]
        ring = {"symbol": "circle-open", "size": 20, "color": GREY, "line": {"width": 2}}
        label = {"text": [f"<b>{plain(fleet(best))}</b>"], "textposition": "bottom center"}
        traces.append(
            scatter(
                spot, mode="markers+text", marker=ring, hoverinfo="skip", cliponaxis=False, **label
            )
        )
    legend += [Key("misses the target", GREY, "○"), Key("frontier", GREY, "━")]
    if limit_ms:
        ends = [(limit_ms, 10**power) for power in yaxis["range"]]
        traces.insert(0, base.line(ends, base.SERIES[4], dash="dash", width=1.5))
        legend.append(Key("your limit", base.SERIES[4], "╌"))
    return Chart(traces, {"height": 400, "xaxis": xaxis, "yaxis": yaxis}, legend)
