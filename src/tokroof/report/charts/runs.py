"""Charts of runs, measured or simulated."""

from collections.abc import Mapping, Sequence

from tokroof.benchmark.metrics import Latency, Summary
from tokroof.report.charts import base
from tokroof.report.charts.base import Chart, Json, Spot, plain, scatter
from tokroof.units import show_ms, show_number

Series = Mapping[str, Sequence[tuple[float, float]]]

_PERCENTS = range(100)  # the very slowest would flatten the rest
_DASHES = ("solid", "dot")


def lines(series: Series, xaxis: Json, yaxis: Json, *, markers: bool = True) -> Chart:
    """A line for each named series of (x, y)."""
    traces = [
        scatter(
            [Spot(x, y, plain(f"{name}: {show_number(y)} at {x:,.4g}")) for x, y in points],
            mode="lines+markers" if markers else "lines",
            marker=base.marker(index),
            line={"dash": _DASHES[index % len(_DASHES)]},
        )
        for index, (name, points) in enumerate(series.items())
    ]
    legend = base.keys(series) if len(series) > 1 else ()
    return Chart(traces, {"height": 270, "xaxis": xaxis, "yaxis": yaxis}, legend)


def percentiles(run: Summary, latency: Latency, title: str, limit_s: float | None) -> Chart:
    """The latency that each share of the requests stays within, against any limit."""
    points = [(share, run.percentile(latency, share) or 0) for share in _PERCENTS]
    hovered = [Spot(share, ms, f"{share:g}% within {show_ms(ms)}") for share, ms in points]
    traces = [scatter(hovered, mode="lines", line={"color": base.SERIES[1]})]
    if limit_s:
        traces.append(base.line([(0, limit_s * 1e3), (100, limit_s * 1e3)], base.GREY, dash="dash"))
    layout = {
        "height": 270,
        "xaxis": base.axis("Share of requests (%)", range=[0, 100]),
        "yaxis": base.axis(title),
    }
    return Chart(traces, layout, [base.Key("your limit", base.GREY, "╌")] if limit_s else [])
