"""A plan."""

from tokroof.analysis.planning.result import Option, Plan
from tokroof.report.charts.plan import CLASSES, candidates
from tokroof.report.document import Grid, Text
from tokroof.report.estimate import span
from tokroof.report.markup import Child, Html, blocks, copyable, tag
from tokroof.report.plan import fleet, plan_document
from tokroof.report.views.parts import View, chart_panel, panel, split, stat, stats
from tokroof.units import show_ms, show_usd

_OPEN_ROWS = 8


def _paid(o: Option) -> str:
    return show_usd(o.purchase_usd) if o.purchase_usd else f"{show_usd(o.usd_per_hour)} an hour"


def _at(plan: Plan) -> str:
    return f", p{plan.target.percentile:g}" if plan.target.percentile else ""


def _figures(o: Option, plan: Plan) -> Html:
    def latency(name: str, metric: str) -> Html:
        small = f"80% range {span(o.estimate, metric)}"
        if o.simulated:
            small = f"mean {show_ms(getattr(o, metric))}, {small}"
        return stat(name + _at(plan), show_ms(getattr(o.simulated or o, metric)), small)

    each = f"{show_usd(o.usd_per_million_tokens)} a million tokens"
    worst = f"{'holds' if o.holds_at_worst else 'misses'} at the slow end of the range"
    return stats(
        stat("A month", show_usd(o.usd_per_month), each),
        latency("Time to first token", "ttft_ms"),
        latency("Time per token", "tpot_ms"),
        stat("Headroom", f"{o.headroom:,.0%}", worst),
    )


def _cells(o: Option, at: str) -> dict[str, tuple[Child, str]]:
    """By column: a figure, and the small words under it."""
    kind = ", marketplace" * o.marketplace + ", spot" * o.spot
    doubt = ", unchecked" * bool(o.unchecked) + ", extrapolated" * (o.basis == "extrapolated")
    return {
        "GPUs": (tag("b", fleet(o)), CLASSES.get(o.gpu_class, o.gpu_class) + doubt),
        "Cost": (_paid(o), f"{o.provider}{kind}, {o.price_date}" if o.provider else ""),
        "$/M tokens": (show_usd(o.usd_per_million_tokens), ""),
        f"TTFT{at}": (show_ms((o.simulated or o).ttft_ms), ""),
        f"TPOT{at}": (show_ms((o.simulated or o).tpot_ms), ""),
        "Headroom": (f"{o.headroom:,.0%}", "" if o.holds_at_worst else "may miss"),
        "Weights": (o.weights, f"{o.kv_dtype} cache"),
    }


def _ranking(plan: Plan) -> Html:
    cells = [_cells(o, _at(plan)) for o in plan.options]
    rows = [
        tag(
            "tr",
            (
                tag("td", value, tag("small", small), data_title=title)
                for title, (value, small) in row.items()
            ),
        )
        for row in cells
    ]
    head = tag("thead", tag("tr", (tag("th", title) for title in cells[0])))
    bodies = tag("tbody", rows[:_OPEN_ROWS]), tag("tbody.rest", rows[_OPEN_ROWS:])
    table = tag("table.ranked", head, bodies)
    more = tag("label.more", tag("input", type="checkbox"), f" Show all {len(rows)}")
    launches = [
        (
            tag("h3", fleet(o)),
            copyable(o.launch_command),
            (tag("p.note", note) for note in o.launch_notes),
        )
        for o in plan.options[1:]
        if o.launch_command
    ]
    return panel(
        "The cheapest way on each GPU",
        "Cheapest first. 3 x (2 x GPU) is three replicas of two GPUs each. "
        '"May miss" marks those that miss the target at the slow end of their range.',
        tag("div.scroll", table),
        more if len(rows) > _OPEN_ROWS else None,
        tag("details", tag("summary", "Launch commands of the others"), launches)
        if launches
        else None,
        wide=True,
    )


def plan_view(plan: Plan) -> View:
    """The cheapest option, every candidate, the ranking, and how to launch."""
    content, _, _ = split(plan_document(plan, show_all=True))
    caption = (
        "Lower is cheaper, and further left is faster. Large points are each GPU's cheapest way."
    )
    chart = (
        chart_panel("Cost against latency", caption, candidates(plan), wide=True)
        if plan.candidates
        else None
    )
    target, *rest = content
    asked = target.text if isinstance(target, Text) else ""
    if not plan.options:
        why = panel("What to relax", "", blocks(rest), wide=True)
        return View(f"Nothing serves {plan.model} within this target.", asked, [why, chart], True)
    best = plan.options[0]
    changes = " and ".join(best.quality_changes)
    # The ranking above stands for the document's own table and its legend.
    table = next(index for index, block in enumerate(rest) if isinstance(block, Grid))
    rest = [b for b in rest[:table] + rest[table + 1 :] if getattr(b, "style", "") != "note"]
    return View(
        f"{'Buy' if best.purchase_usd else 'Rent'} {fleet(best)} for {_paid(best)}: the cheapest "
        "way to meet the target.",
        asked + f" It uses {changes}, unlike the checkpoint." * bool(changes),
        [
            _figures(best, plan),
            chart,
            _ranking(plan),
            panel("How to run it", "", blocks(rest), wide=True),
        ],
        has_tables=True,
    )
