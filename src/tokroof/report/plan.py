"""A plan in words."""

import dataclasses
import re
import shlex

from tokroof.analysis.planning.request import Ownership, Target
from tokroof.analysis.planning.result import Alternative, BreakEven, Option, Plan
from tokroof.core.uncertainty import BASES
from tokroof.report.document import Block, Document, Grid, Text, footnotes
from tokroof.report.estimate import software, span
from tokroof.units import plural, show_ms, show_number, show_usd

SHOWN = 6
_VERBOSE = re.compile(r"^(GeForce|Apple|Instinct|Radeon|Tesla) | \((HGX|one GPU)\)| Blackwell")
_MARKS = {
    "*": "rented on a marketplace of third parties' machines, whose price and quality vary",
    "s": "a spot instance, which may be taken away",
    "?": "no measurement has checked such a set-up",
}


def fleet(o: Option | Alternative) -> str:
    """All the GPUs: `3 x H100 SXM`, or `3 x (2 x H100 SXM)` for three replicas of two."""
    name = _VERBOSE.sub("", o.gpu_name)
    if isinstance(o, Option) and o.gpu_class == "unified" and "GB" not in name:
        name += f" {o.memory_gb:g}GB"
    if o.gpu_count == 1:
        return f"{o.replicas:,} x {name}"
    return (
        f"{o.replicas:,} x ({o.gpu_count} x {name})"
        if o.replicas > 1
        else f"({o.gpu_count} x {name})"
    )


def _marks(o: Option) -> list[str]:
    doubtful = bool(o.unchecked) or o.basis == "extrapolated"
    return [mark for mark, on in zip(_MARKS, (o.marketplace, o.spot, doubtful), strict=True) if on]


def _limits(target: Target) -> str:
    limits = ((target.ttft_s, "to the first token"), (target.tpot_s, "a token"))
    words = " and ".join(f"{show_ms(limit * 1e3)} {what}" for limit, what in limits if limit)
    at = f"at p{target.percentile:g}" if target.percentile else "on average"
    spare = f", with {target.headroom:.0%} headroom" if target.headroom else ""
    return f"Target: {words} {at}{spare}."


def _table(options: tuple[Option, ...], result: Plan) -> Grid:
    header = ["GPUs", "Format", "Price" if result.ownership else "$/month", "$/hour"]
    header += ["$/M tok", "TTFT", "TPOT", "Holds"]
    rows = [
        [
            " ".join([fleet(o), "".join(_marks(o))]).strip(),
            o.weights + (f"/{o.kv_dtype}" if o.estimate.deployment.cache.element_bytes < 2 else ""),
            f"{o.purchase_usd or o.usd_per_month:,.0f}",
            show_usd(o.usd_per_hour)[1:],
            show_usd(o.usd_per_million_tokens).replace("$", ""),
            show_ms((o.simulated or o).ttft_ms).replace(" ", ""),
            show_ms((o.simulated or o).tpot_ms).replace(" ", ""),
            "!" * (not o.holds_at_worst) + f"{1 + o.headroom:,.{2 if o.headroom < 9 else 0}f}x",
        ]
        for o in options
    ]
    return Grid(header, rows, "ll")


def _legend(options: tuple[Option, ...]) -> str:
    used = {mark for o in options for mark in _marks(o)}
    parts = ["Format: weights/cache", "Holds: the multiple of the load at which the target breaks"]
    if options[0].simulated:
        parts.insert(0, "TTFT and TPOT are simulated, as the target has them")
    if any(o.gpu_count > 1 for o in options):
        parts.insert(0, "Brackets hold one replica")
    if not all(o.holds_at_worst for o in options):
        parts.append("! misses the target at the slow end of its range")
    return ". ".join(parts + [f"{mark} {_MARKS[mark]}" for mark in _MARKS if mark in used]) + "."


def _source(o: Option) -> str:
    if o.purchase_usd:
        return f"{show_usd(o.purchase_usd)}, or {show_usd(o.usd_per_month)} a month with power"
    cost = f"{show_usd(o.usd_per_hour)} an hour"
    if not o.provider:
        return f"{cost}, at your price"
    room = ", room for more replicas at no cost" * (o.idle_gpus >= o.gpu_count)
    kinds = ", marketplace" * o.marketplace + ", spot" * o.spot
    idle = f"; {plural(o.idle_gpus, 'GPU')} idle{room}" if o.idle_gpus else ""
    return f"{cost}: {o.instances:,} x {o.provider} {o.instance}{kinds}, {o.price_date}{idle}"


def _against_api(even: BreakEven) -> str:
    volume, asked, most = map(show_number, (even.volume, even.asked_volume, even.max_volume))
    if not even.reachable:
        return (
            f"the API is always cheaper: breaking even takes {volume}M output tokens a month, "
            f"and this serves {most}M at most"
        )
    cheaper = "self-hosting" if even.asked_volume > even.volume else "the API"
    return (
        f"self-hosting is cheaper above {volume}M output tokens a month, and serves up to {most}M; "
        f"the asked load is {asked}M, so {cheaper} wins"
    )


def _details(title: str, o: Option, result: Plan) -> list[Block]:
    e, percentile = o.estimate, result.target.percentile
    breaks = f"{show_number(o.max_load)} requests/s" if e.rate else plural(o.max_load, "user")
    changes = " and ".join(o.quality_changes)
    facts = {
        "Buy" if o.purchase_usd else "Rent": _source(o),
        "Runs": software(e),
        "Quality": changes and f"{changes}, unlike the checkpoint; --formats restricts this",
        "First token": f"{show_ms(o.ttft_ms)} on average (80% range {span(e, 'ttft_ms')})",
        "Each token": f"{show_ms(o.tpot_ms)} on average ({span(e, 'tpot_ms')}), "
        f"{show_number(o.user_tok_s)} tok/s a user",
        "Simulated": o.simulated
        and f"{show_ms(o.simulated.ttft_ms)} and {show_ms(o.simulated.tpot_ms)} "
        + (f"at p{percentile:g}" if percentile else "on average")
        + f", over {plural(o.simulated.requests, 'request')}",
        "Holds up to": result.options
        and f"{breaks}; at the slow end of the range it "
        + ("still meets the target" if o.holds_at_worst else "misses the target"),
        "Energy": o.tokens_per_joule
        and f"{show_number(o.tokens_per_joule)} tokens a joule at rated power",
        "API": o.break_even and _against_api(o.break_even),
        "Rests on": BASES[o.basis or "extrapolated"],
    }
    rows = [[name, str(text)] for name, text in facts.items() if text]
    blocks: list[Block] = [Text(f"{title}: {fleet(o)}", "heading"), Grid([], rows, "ll")]
    if o.launch_command and result.options:
        each = f"each of the {o.replicas:,} replicas" if o.replicas > 1 else "it"
        blocks += [Text(f"Start {each} with:"), Text(o.launch_command, "code")]
        blocks += [Text(note) for note in o.launch_notes]
        if o.instances < o.replicas:
            blocks.append(Text("Give replicas that share an instance their own GPUs and ports."))
    return blocks


def _cost(a: Alternative) -> str:
    return show_usd(a.purchase_usd) if a.purchase_usd else f"{show_usd(a.usd_per_hour)} an hour"


def _asides(result: Plan, shown: tuple[Option, ...]) -> list[Block]:
    best, lines = result.options[0], []
    safe = next((o for o in result.options if o.holds_at_worst), best)
    if safe is not best:
        lines.append(
            f"The cheapest listed that holds at the slow end is {fleet(safe)}, at "
            f"{show_usd(safe.usd_per_hour)} an hour; or raise --headroom."
        )
    if four := result.with_4bit:
        saving = 1 - four.usd_per_hour / best.usd_per_hour
        lines.append(
            f"--allow-4bit would save {saving:.0%}: {fleet(four)} in {four.weights}, {_cost(four)}."
        )
    if len(shown) > 1:
        lines.append("For another row's details and command, name only its GPU with --gpus.")
    if hidden := len(result.options) - len(shown):
        lines.append(f"--all shows {hidden} more.")
    return [Text(line, "note") for line in lines]


def _no_plan(result: Plan) -> list[Block]:
    blocks: list[Block] = [Text("Nothing meets the target.")]
    if result.nearest_miss:
        blocks += _details("Nearest miss", result.nearest_miss, result)
    if not result.relax:
        fits = result.candidates or result.nearest_miss
        cause = "No single change is enough" if fits else "The model fits on none of these GPUs"
        return [*blocks, Text(f"{cause}; try --allow-4bit with other GPUs, or a smaller model.")]
    rows = [[a.change, shlex.join(a.args), fleet(a), _cost(a)] for a in result.relax]
    return [*blocks, Grid(["There is a plan if you", "Flags", "GPUs", "Cost"], rows, "lll")]


def _owning(own: Ownership) -> list[str]:
    usual = Ownership()

    def guess(name: str, flag: str) -> str:
        return f" (a guess; {flag})" if getattr(own, name) == getattr(usual, name) else ""

    power = "rated power" if own.watts is None else f"{own.watts:g} W a GPU"
    host = f"{show_usd(own.host_usd)} a replica" if own.host_usd else "not counted (--host-price)"
    return [
        f"An hour of use is the price over {plural(own.years, 'year')}{guess('years', '--years')}, "
        f"in use {own.utilisation:.0%} of the time{guess('utilisation', '--utilisation')}, plus "
        f"{power} at {show_usd(own.usd_per_kwh)} a kWh{guess('usd_per_kwh', '--electricity')}.",
        "Prices are rough launch prices, for the largest memory size, unless --purchase-price "
        f"sets them. A Mac's is for the whole machine; the machine around a card is {host}.",
    ]


def _record(o: Option) -> dict[str, object]:
    values = {f.name: getattr(o, f.name) for f in dataclasses.fields(o) if f.repr}
    flat = {name: v for name, v in values.items() if isinstance(v, str | int | float | None)}
    for name in ("simulated", "break_even"):
        flat.pop(name, None)
        if part := values[name]:
            flat |= {f"{name}_{key}": v for key, v in dataclasses.asdict(part).items()}
    return flat | {"estimate_args": shlex.join(o.estimate_args)}


def plan_document(result: Plan, *, show_all: bool = False) -> Document:
    """The answer of `plan`."""
    blocks: list[Block] = [Text(_limits(result.target))]
    shown = result.options if show_all else result.options[:SHOWN]
    misses = [Text(f"Not the {name}: {why}.") for name, why in result.misses.items()]
    if shown:
        blocks += [_table(shown, result), Text(_legend(shown), "note"), *misses]
        blocks += _details("Cheapest", shown[0], result) + _asides(result, shown)
    else:
        blocks += [*misses, *_no_plan(result)]
    notes = [*(_owning(result.ownership) if result.ownership else ()), *result.notes]
    title = f"{result.model}: {result.load.describe()}"
    records = [_record(o) for o in result.options]
    return Document(title, blocks + footnotes(notes, result.warnings), records)
