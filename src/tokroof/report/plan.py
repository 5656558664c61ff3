"""A plan in words."""

import dataclasses
import re
import shlex
from collections.abc import Sequence

from tokroof.analysis.planning.request import Ownership, Target
from tokroof.analysis.planning.result import Alternative, BreakEven, Option, Plan
from tokroof.core.remarks import remark
from tokroof.report.document import Block, Document, Grid, Text, footnotes, stacked_rows
from tokroof.report.estimate import basis_words, has_narrow_cache, software, span
from tokroof.units import plural, show_ms, show_number, show_usd

SHOWN = 6
_BRANDING = re.compile(r"^(GeForce|Apple|Instinct|Radeon|Tesla) | \((HGX|one GPU)\)| Blackwell")


def fleet(option: Option | Alternative) -> str:
    """All the GPUs: `3 x H100 SXM`, or `3 x (2 x H100 SXM)` for three replicas of two."""
    name = _BRANDING.sub("", option.gpu_name)
    if isinstance(option, Option) and option.gpu_class == "unified" and "GB" not in name:
        name += f" {option.memory_gb:g}GB"
    if option.gpu_count == 1:
        return f"{option.replicas:,} x {name}"
    replica = f"({option.gpu_count} x {name})"
    return f"{option.replicas:,} x {replica}" if option.replicas > 1 else replica


def paid(option: Option | Alternative) -> str:
    """The price to buy it, or else the rent."""
    if option.purchase_usd:
        return show_usd(option.purchase_usd)
    return f"{show_usd(option.usd_per_hour)} an hour"


def rental_terms(option: Option) -> list[str]:
    """The ways in which its rent is not a cloud's own on-demand price."""
    terms = {"marketplace": option.marketplace, "spot": option.spot}
    return [term for term, applies in terms.items() if applies]


def _statistic(target: Target) -> str:
    return f"at p{target.percentile:g}" if target.percentile else "on average"


def _target_line(target: Target) -> str:
    limits = {"to the first token": target.ttft_s, "a token": target.tpot_s}
    words = " and ".join(
        f"{show_ms(limit * 1e3)} {what}" for what, limit in limits.items() if limit
    )
    spare = f", with {target.headroom:.0%} headroom" if target.headroom else ""
    return f"Target: {words} {_statistic(target)}{spare}."


def _option_rows(option: Option) -> list[Sequence[str]]:
    """Its figures, with any caveat in words under the figure that it qualifies."""
    caveats = rental_terms(option)
    if option.unchecked or option.basis == "extrapolated":
        caveats.append("unmeasured")
    latency = option.simulated or option
    # The header has the dollar signs, and times drop their space, to fit 80 columns.
    return stacked_rows(
        [fleet(option), *(f"  {caveat}" for caveat in caveats)],
        [option.weights, f"{option.kv_dtype} KV" if has_narrow_cache(option.estimate) else ""],
        [f"{option.purchase_usd or option.usd_per_month:,.0f}"],
        [show_usd(option.usd_per_hour).replace("$", "")],
        [show_usd(option.usd_per_million_tokens).replace("$", "")],
        [show_ms(latency.ttft_ms).replace(" ", "")],
        [show_ms(latency.tpot_ms).replace(" ", "")],
        [f"{option.headroom:,.0%}", "" if option.holds_at_worst else "may miss"],
    )


def _table_blocks(options: Sequence[Option], result: Plan) -> list[Block]:
    price = "Price" if result.ownership else "$/month"
    header = ["GPUs", "Weights", price, "$/hour", "$/M tok", "TTFT", "TPOT", "Headroom"]
    rows = [row for option in options for row in _option_rows(option)]
    notes = []
    if any(option.gpu_count > 1 for option in options):
        notes.append("GPUs in brackets work together as one replica.")
    if options[0].simulated:
        notes.append(f"TTFT and TPOT are simulated, and given {_statistic(result.target)}.")
    if not all(option.holds_at_worst for option in options):
        notes.append('"May miss": it misses the target at the slow end of its 80% range.')
    return [Grid(header, rows, "ll"), *footnotes(notes, ())]


def _bill(option: Option) -> str:
    if option.purchase_usd:
        return f"{paid(option)}, or {show_usd(option.usd_per_month)} a month with power"
    if not option.provider:
        return f"{paid(option)}, at your price"
    instances = f"{option.instances:,} x {option.provider} {option.instance}"
    bill = f"{paid(option)}: " + ", ".join(
        [instances, *rental_terms(option), f"{option.price_date}"]
    )
    if option.idle_gpus:
        bill += f"; {plural(option.idle_gpus, 'GPU')} idle"
    if option.idle_gpus >= option.gpu_count:
        bill += ", room for more replicas at no cost"
    return bill


def _against_api(even: BreakEven) -> str:
    volume, asked, most = map(show_number, (even.volume, even.asked_volume, even.max_volume))
    if not even.reachable:
        return (
            f"the API is always cheaper: breaking even takes {volume}M output tokens a month, "
            f"and this serves {most}M at most"
        )
    cheaper = "self-hosting" if even.asked_volume > even.volume else "the API"
    return (
        f"{cheaper} wins at your {asked}M output tokens a month. Self-hosting is cheaper above "
        f"{volume}M, and this serves {most}M at most"
    )


def _facts(option: Option, result: Plan) -> dict[str, str]:
    estimate = option.estimate
    facts = {"Buy" if option.purchase_usd else "Rent": _bill(option), "Runs": software(estimate)}
    if option.quality_changes:
        facts["Quality"] = remark(
            "{changes}, unlike the checkpoint; {formats} limits the choice",
            changes=" and ".join(option.quality_changes),
        )
    facts["First token"] = (
        f"{show_ms(option.ttft_ms)} on average (80% range {span(estimate, 'ttft_ms')})"
    )
    facts["Each token"] = (
        f"{show_ms(option.tpot_ms)} on average ({span(estimate, 'tpot_ms')}), "
        f"{show_number(option.user_tok_s)} tok/s a user"
    )
    if run := option.simulated:
        facts["Simulated"] = (
            f"{show_ms(run.ttft_ms)} to the first token and {show_ms(run.tpot_ms)} a token "
            f"{_statistic(result.target)}, over {plural(run.requests, 'request')}"
        )
    if result.options:
        rate = f"{show_number(option.max_load)} requests/s"
        facts["Holds up to"] = rate if estimate.rate else plural(option.max_load, "user")
        verdict = "still meets" if option.holds_at_worst else "misses"
        facts["If slower"] = f"at the slow end of the 80% range, it {verdict} the target"
    if option.tokens_per_joule:
        facts["Energy"] = f"{show_number(option.tokens_per_joule)} tokens a joule at rated power"
    if option.break_even:
        facts["API"] = _against_api(option.break_even)
    facts["Based on"] = basis_words(option.basis)
    return facts


def _details(title: str, option: Option, result: Plan) -> list[Block]:
    facts = Grid([], list(_facts(option, result).items()), "ll")
    blocks: list[Block] = [Text(f"{title}: {fleet(option)}", "heading"), facts]
    if option.launch_command and result.options:
        each = f"each of the {option.replicas:,} replicas" if option.replicas > 1 else "it"
        blocks += [Text(f"Start {each} with:"), Text(option.launch_command, "code")]
        blocks += [Text(note) for note in option.launch_notes]
        if option.instances < option.replicas:
            blocks.append(Text("Give replicas that share an instance their own GPUs and ports."))
    return blocks


def _asides(result: Plan, shown: Sequence[Option]) -> list[Block]:
    best, lines = result.options[0], []
    safe = next((option for option in result.options if option.holds_at_worst), best)
    if safe is not best:
        lines.append(
            f"The cheapest that meets the target even at the slow end is {fleet(safe)}, at "
            f"{show_usd(safe.usd_per_hour)} an hour. Raising --headroom may find another."
        )
    if four_bit := result.with_4bit:
        saving = 1 - four_bit.usd_per_hour / best.usd_per_hour
        lines.append(
            f"--allow-4bit would save {saving:.0%}: {fleet(four_bit)} in {four_bit.weights}, "
            f"{paid(four_bit)}."
        )
    if len(shown) > 1:
        lines.append("For another row's details and command, name only its GPU with --gpus.")
    if hidden := len(result.options) - len(shown):
        lines.append(f"--all shows {hidden} more.")
    return footnotes(lines, ())


def _no_plan(result: Plan) -> list[Block]:
    blocks: list[Block] = [Text("Nothing meets the target.")]
    if result.nearest_miss:
        blocks += _details("Nearest miss", result.nearest_miss, result)
    if not result.relax:
        fits = result.candidates or result.nearest_miss
        cause = "No single change is enough" if fits else "The model fits on none of these GPUs"
        advice = remark(cause + "; try {allow_4bit} with other GPUs, or a smaller model.")
        return [*blocks, Text(advice)]
    rows = [[way.change, shlex.join(way.args), fleet(way), paid(way)] for way in result.relax]
    return [*blocks, Grid(["There is a plan if you", "Flags", "GPUs", "Cost"], rows, "lll")]


def _ownership_notes(own: Ownership) -> list[str]:
    usual = Ownership()

    def guess(field: str, flag: str) -> str:
        return f" (a guess; set {flag})" if getattr(own, field) == getattr(usual, field) else ""

    power = "the rated power" if own.watts is None else f"{own.watts:g} W a GPU"
    host = "is not counted; add it with --host-price"
    if own.host_usd:
        host = f"is {show_usd(own.host_usd)} a replica"
    return [
        f"The cost an hour spreads the price over {plural(own.years, 'year')}"
        f"{guess('years', '--years')}, in use {own.utilisation:.0%} of the time"
        f"{guess('utilisation', '--utilisation')}. It adds {power} at "
        f"{show_usd(own.usd_per_kwh)} a kWh{guess('usd_per_kwh', '--electricity')}.",
        "Prices are rough launch prices, for the largest memory size, unless --purchase-price "
        f"sets them. A Mac's price is for the whole machine. The machine around a card {host}.",
    ]


def _record(option: Option) -> dict[str, object]:
    public = (field.name for field in dataclasses.fields(option) if field.repr)
    values = {name: getattr(option, name) for name in public}
    flat = {
        name: value for name, value in values.items() if isinstance(value, str | int | float | None)
    }
    for name in ("simulated", "break_even"):
        flat.pop(name, None)
        if part := values[name]:
            flat |= {f"{name}_{key}": value for key, value in dataclasses.asdict(part).items()}
    return flat | {"estimate_args": shlex.join(option.estimate_args)}


def plan_document(result: Plan, *, show_all: bool = False) -> Document:
    """The answer of `plan`."""
    blocks: list[Block] = [Text(_target_line(result.target))]
    shown = result.options if show_all else result.options[:SHOWN]
    misses = [Text(f"Not the {name}: {why}.") for name, why in result.misses.items()]
    if shown:
        blocks += [*_table_blocks(shown, result), *misses]
        blocks += _details("Cheapest", shown[0], result) + _asides(result, shown)
    else:
        blocks += [*misses, *_no_plan(result)]
    notes = _ownership_notes(result.ownership) if result.ownership else []
    blocks += footnotes([*notes, *result.notes], result.warnings)
    title = f"{result.model}: {result.load.describe()}"
    return Document(title, blocks, [_record(option) for option in result.options])
