"""A simulation in words."""

from tokroof.analysis.simulate import Simulation
from tokroof.benchmark.metrics import Stats
from tokroof.core.uncertainty import BASES
from tokroof.report.document import Block, Document, Grid, Text, footnotes
from tokroof.report.estimate import (
    fix_blocks,
    hardware,
    limits_note,
    price_source,
    shortfall,
    software,
)
from tokroof.report.export import to_data
from tokroof.units import show_ms, show_number, show_usd

_PERIODS = 6


def _latency(label: str, stats: Stats) -> list[str]:
    return [label, *map(show_ms, (stats.mean, stats.p50, stats.p90, stats.p99))]


def _facts(s: Simulation) -> list[list[str]]:
    speed = f"{show_number(s.total_tok_s)} tok/s, {show_number(s.requests_per_s)} requests/s"
    facts = [
        ["Requests", f"{s.requests:,} in {show_ms(s.duration_s * 1e3)}; {s.failed:,} failed"],
        ["All users together", speed],
    ]
    if s.within_target is not None:
        limits = {"to the first token": s.options.ttft_limit_s, "a token": s.options.tpot_limit_s}
        target = " and ".join(f"{show_ms(t * 1e3)} {name}" for name, t in limits.items() if t)
        met = f"{int(s.within_target * 1000) / 10:g}% within {target}"  # 99.99% is not 100%
        facts.append(["Goodput", f"{show_number(s.goodput_per_s or 0)} requests/s; {met}"])
    peaks = f"{s.peak_queued:,} queued, cache {s.peak_cache_use:.0%} full"
    facts.append(["A replica at worst", peaks])
    if s.preemptions:
        facts.append(["Preemptions", f"{s.preemptions:,}; {s.recomputed_tokens:,} tokens redone"])
    if s.usd_per_hour is None or s.usd_per_million_tokens is None:
        facts.append(["Cost", "no rental price is known; give one with --price"])
    else:
        each = f"{show_usd(s.usd_per_million_tokens)} a million output tokens"
        hourly = f"{show_usd(s.usd_per_hour)} an hour ({price_source(s.price)})"
        facts.append(["Cost", f"{each}, at {hourly}"])
    return [*facts, ["Rests on", BASES[s.basis or "extrapolated"]]]


def _over_time(s: Simulation) -> Grid:
    """The timeline's means over a few periods."""
    size = -(-len(s.timeline) // _PERIODS) or 1
    periods = [s.timeline[start : start + size] for start in range(0, len(s.timeline), size)]

    def means(name: str) -> list[float]:
        return [sum(getattr(at, name) for at in period) / len(period) for period in periods]

    rows = [
        ["Queued", *(f"{mean:,.1f}" for mean in means("queued"))],
        ["Running", *(f"{mean:,.1f}" for mean in means("running"))],
        ["Cache use", *(f"{mean:.0%}" for mean in means("cache_use"))],
    ]
    return Grid(["Mean from", *(show_ms(period[0].time_s * 1e3) for period in periods)], rows)


def simulation_document(s: Simulation) -> Document:
    """The answer of `simulate`. Its records are the timeline."""
    e = s.estimate
    replicas = f"{s.replicas:,} replicas of " if s.replicas > 1 else ""
    title = f"{s.model} on {replicas}{hardware(e)}: {s.load.describe()}"
    blocks: list[Block] = [Text(software(e))]
    if not s.fits:
        blocks += [Text("Doesn't fit", "heading"), Text(shortfall(e)), *fix_blocks(e)]
    elif s.failed == s.requests:
        blocks.append(Text("No request succeeded."))
    else:
        latencies = {
            "Time to first token": s.ttft_ms,
            "Time per token": s.tpot_ms,
            "Whole reply": s.e2e_ms,
        }
        rows = [_latency(label, stats) for label, stats in latencies.items() if stats]
        blocks += [
            Grid(["", "Mean", "p50", "p90", "p99"], rows),
            Grid([], _facts(s), "ll"),
            _over_time(s),
        ]
    limits = limits_note(s.max_context, s.max_seqs, s.token_budget, s.memory_fraction)
    error = "These figures carry the error of the predicted step times; estimate gives its range."
    notes = [error, limits, *s.notes] if s.fits else e.notes
    return Document(title, blocks + footnotes(notes, s.warnings), to_data(s.timeline))
