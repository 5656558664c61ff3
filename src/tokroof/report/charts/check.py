"""Measured points over the predicted band."""

import dataclasses
import itertools
import re
from collections.abc import Sequence

from tokroof.analysis.diagnosis.verdict import CheckedPoint
from tokroof.core.estimate import Estimate
from tokroof.core.predict import predict
from tokroof.core.specs.load import MAX_USERS
from tokroof.report.charts import base
from tokroof.report.charts.base import GREY, SERIES, Chart, Json, Key, log_axis, plain, scatter
from tokroof.report.diagnose import short_load
from tokroof.report.estimate import span
from tokroof.units import show_number

_SIDE_BY_SIDE = 5  # loads whose names fit level under a narrow chart
_MEASURED, _EXPECTED = SERIES[4], SERIES[1]
_AMOUNTS = {
    "closed": "Users at once",
    "open": "Requests a second",
    "batch": "Requests in the batch",
}


def _amount(e: Estimate) -> float:
    return e.rate or e.batch or e.users or 1


def _curve(points: Sequence[CheckedPoint]) -> list[Estimate]:
    """Estimates along one axis of load, or none where the points don't lie along one."""
    own = sorted((p.estimate for p in points if p.estimate.fits), key=_amount)
    if len(own) < len(points) or len({e.load.mode for e in own}) > 1:
        return []
    if len(own) > 1:
        return own if all(_amount(a) < _amount(b) for a, b in itertools.pairwise(own)) else []
    (e,) = own
    if not e.users:
        return []
    counts = {2**power for power in range(max(4 * e.users, 64).bit_length())} - {e.users}
    loads = (dataclasses.replace(e.load, users=n, requests=None) for n in counts if n <= MAX_USERS)
    return sorted([e, *(predict(e.deployment, load) for load in loads)], key=_amount)


def _named_axis(points: Sequence[CheckedPoint]) -> Json:
    """A place for each load, named by what sets it apart."""
    names, title = [short_load(p.load) for p in points], "Load; tokens in+out, at those cached"
    if len(shared := {name.partition(", ")[0] for name in names}) == 1:
        title = title.replace("Load", shared.pop().capitalize())
        names = [name.partition(", ")[2] for name in names]
    level = len(points) <= _SIDE_BY_SIDE
    return {
        "title": {"text": title},
        "range": [-0.5, len(points) - 0.5],
        "tickvals": list(range(len(points))),
        "ticktext": [plain(*re.split(", | (?=at )", n)) if level else plain(n) for n in names],
        "tickangle": 0 if level else -90,
        "tickfont": {"size": 10},
        "automargin": True,
        "showgrid": False,
    }


def measured(points: Sequence[CheckedPoint], metric: str, title: str) -> Chart:
    """The points that measured this metric, their 80% ranges, and the hardware's limit."""
    points = [p for p in points if metric in p.measured]
    xaxis: Json
    if curve := _curve(points):
        places = [_amount(p.estimate) for p in points]
        xaxis = log_axis(_AMOUNTS[curve[0].load.mode], map(_amount, curve))
        bands = [[(_amount(e), e) for e in curve]]
    else:
        places = list(range(len(points)))
        xaxis = _named_axis(points)
        bands = [
            [(x - 0.3, p.estimate), (x + 0.3, p.estimate)]
            for x, p in enumerate(points)
            if p.estimate.fits
        ]
    traces = []
    for band in bands:
        traces.append(base.band([(x, *e.ranges[metric]) for x, e in band], _EXPECTED))
        traces.append(base.line([(x, getattr(e, metric)) for x, e in band], _EXPECTED))
    placed = list(zip(places, points, strict=True))
    limits = [
        (x, p.limit_tok_s, f"The hardware's limit: {show_number(p.limit_tok_s)}")
        for x, p in placed
        if p.limit_tok_s and p.speed == metric
    ]
    seen = [(x, p.measured[metric], _about(p, metric)) for x, p in placed]
    dash = {"symbol": "line-ew-open", "size": 14, "color": GREY, "line": {"width": 3}}
    traces += [
        scatter(limits, mode="markers", marker=dash),
        scatter(seen, mode="markers", marker={"color": _MEASURED, "size": 10}),
    ]
    legend = [Key("measured", _MEASURED, "●")]
    legend += [Key("expected, with its 80% range", _EXPECTED, "━")] * bool(bands)
    legend += [Key("the hardware's limit", GREY, "━")] * bool(limits)
    yaxis = log_axis(title, (y for trace in traces for y in trace["y"]))
    return Chart(traces, {"height": 360, "xaxis": xaxis, "yaxis": yaxis}, legend)


def _about(p: CheckedPoint, metric: str) -> str:
    figures = f"Measured {show_number(p.measured[metric])}; expected {span(p.estimate, metric)}"
    return plain(p.load.describe(), figures)
