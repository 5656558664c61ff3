"""Estimates and sweeps in words."""

import shlex

from tokroof.analysis.estimate import Sweep
from tokroof.analysis.explain import StepWorking, Working
from tokroof.core.estimate import Estimate
from tokroof.core.specs.evidence import Reference
from tokroof.core.specs.price import Price
from tokroof.core.uncertainty import BASES
from tokroof.report.document import Block, Document, Grid, Text, footnotes
from tokroof.units import plural, show_bytes, show_ms, show_number, show_usd

_RECORD = (
    "model", "gpu", "gpu_count", "engine", "weights", "input_tokens", "output_tokens", "users",
    "fits", "ttft_ms", "tpot_ms", "user_tok_s", "total_tok_s", "running", "queued",
    "kv_capacity_tokens", "usd_per_hour", "usd_per_million_tokens", "bottleneck",
)  # fmt: skip


def record(e: Estimate) -> dict[str, object]:
    """An estimate as a row of a CSV."""
    spans = {
        f"{metric}_{end}": value
        for metric, span in e.ranges.items()
        for end, value in zip(("low", "high"), span, strict=True)
    }
    return {name: getattr(e, name) for name in _RECORD} | spans


def hardware(e: Estimate) -> str:
    """`2 x H100 SXM`."""
    name = e.deployment.device.name
    return f"{e.gpu_count} x {name}" if e.gpu_count > 1 else name


def software(e: Estimate) -> str:
    """The engine, formats and layout."""
    sizes = (("tensor", e.tp), ("pipeline", e.pp), ("expert", e.ep))
    layout = "".join(f", {kind} parallel {size}" for kind, size in sizes if size > 1)
    engine = f"{e.deployment.engine.title} {e.engine_version}"
    return f"{engine}, {e.weights} weights, {e.kv_dtype} cache{layout}"


def figure(e: Estimate, metric: str) -> str:
    """A metric with its unit."""
    value: float | None = getattr(e, metric)
    if value is None:
        return "-"
    return show_ms(value) if metric.endswith("_ms") else f"{show_number(value)} tok/s"


def span(e: Estimate, metric: str) -> str:
    """A metric's 80% range."""
    show = show_ms if metric.endswith("_ms") else show_number
    return " to ".join(map(show, e.ranges[metric])) if metric in e.ranges else "-"


def price_source(price: Price | None) -> str:
    """Whose price it is, and when."""
    if price is None:
        return "your price"
    market = ", marketplace" if price.marketplace else ""
    return f"{price.provider} {price.instance}{market}, {price.as_of}"


def cost(e: Estimate) -> str:
    """Dollars a million output tokens."""
    return "-" if e.usd_per_million_tokens is None else show_usd(e.usd_per_million_tokens)


def shortfall(e: Estimate) -> str:
    """By how much it doesn't fit."""
    m = e.memory
    each = " on each GPU" if e.gpu_count > 1 else ""
    return (
        f"{show_bytes(m.short_bytes)} short{each}. Weights take {show_bytes(m.weight_bytes)}, "
        f"the engine {show_bytes(m.runtime_bytes)} and one request of {e.max_context:,} tokens "
        f"{show_bytes(m.request_bytes)}; it may use {show_bytes(m.total_bytes - m.unused_bytes)} "
        f"of {show_bytes(m.total_bytes)}."
    )


def fix_blocks(e: Estimate) -> list[Block]:
    """The changes that would fit."""
    if not e.fixes:
        return [Text("No change of format, cache, context or GPU count fits; try a larger GPU.")]
    rows = [[fix.change, shlex.join(fix.args), show_number(fix.user_tok_s)] for fix in e.fixes]
    return [Grid(["It would fit with", "Flags", "tok/s a user"], rows, "ll")]


def _reference(known: Reference) -> str:
    figures = [f"{show_number(1e3 / known.tpot_ms)} tok/s a user"] if known.tpot_ms else []
    figures += [f"{show_number(known.total_tok_s)} tok/s in total"] if known.total_tok_s else []
    return (
        f"Nearest measurement: {', '.join(figures)} for {known.model} in {known.weights}, "
        f"{plural(known.users, 'user')}, {known.input_tokens:,} in, {known.output_tokens:,} out, "
        f"on {known.engine} {known.engine_version} ({known.source})."
    )


def limits_note(max_context: int, max_seqs: int, token_budget: int, memory_fraction: float) -> str:
    """The engine's limits, as given or by default."""
    return (
        f"Run with: context up to {max_context:,} tokens, {plural(max_seqs, 'request')} and "
        f"{token_budget:,} tokens a step at most, memory share {memory_fraction:.2f}."
    )


def _defaults(e: Estimate) -> str:
    return limits_note(e.max_context, e.max_seqs, e.token_budget, e.memory_fraction)


def _step_blocks(title: str, step: StepWorking) -> list[Block]:
    rows = [[t.name, show_number(t.ms), t.bound, t.formula] for t in step.terms]
    gb_s, tflops = show_number(step.peak_bytes_s / 1e9), show_number(step.peak_flops / 1e12)
    return [
        Text(
            f"{title} step of {plural(round(step.tokens), 'token')}: {show_ms(step.ms)}", "heading"
        ),
        Grid(["Term", "ms", "Bound by", "Working, for one GPU"], rows, "lrll"),
        Text(
            f"It reaches {step.bandwidth_share:.0%} of the peak {gb_s} GB/s and "
            f"{step.compute_share:.1%} of the peak {tflops} TFLOPS."
        ),
    ]


def _working_blocks(e: Estimate, working: Working) -> list[Block]:
    m = e.memory
    parts = (m.total_bytes, m.unused_bytes, m.weight_bytes, m.runtime_bytes, m.cache_bytes)
    total, unused, weights, runtime, cache = map(show_bytes, parts)
    return [
        *_step_blocks("Prefill", working.prefill),
        *_step_blocks("Decode", working.decode),
        Text("Reading and computing overlap, so a term takes a little more than its slower side."),
        Text("Memory of one GPU", "heading"),
        Text(
            f"{total} - {unused} left alone - {weights} of weights - {runtime} for the engine = "
            f"{cache} of cache, at {show_bytes(m.request_bytes)} a request."
        ),
    ]


def estimate_document(e: Estimate, working: Working | None = None) -> Document:
    """The answer of `estimate`."""
    title = f"{e.model} on {hardware(e)}: {e.load.describe()}"
    blocks: list[Block] = [Text(software(e))]
    if not e.fits:
        blocks += [Text("Doesn't fit", "heading"), Text(shortfall(e)), *fix_blocks(e)]
        return Document(title, blocks + footnotes(e.notes, e.warnings), [record(e)])
    labels = {
        "ttft_ms": "Time to first token",
        "tpot_ms": "Time per token",
        "user_tok_s": "Speed for each user",
        "total_tok_s": "Speed for all users together",
    }
    requests = plural(e.kv_capacity_requests, "request")
    facts = [
        [
            "Fits",
            f"yes; the cache holds {e.kv_capacity_tokens:,} tokens: {requests} at full length",
        ],
        ["Limited by", f"{e.prefill_bottleneck} in prefill, {e.bottleneck} in decode"],
    ]
    if e.max_rate:
        facts.append(["Sustains", f"up to {show_number(e.max_rate)} requests/s"])
    if e.usd_per_hour is None:
        facts.append(["Cost", "no rental price is known; give one with --price"])
    else:
        hourly = f"{show_usd(e.usd_per_hour)} an hour ({price_source(e.price)})"
        facts.append(["Cost", f"{cost(e)} a million output tokens, at {hourly}"])
    if e.tokens_per_joule:
        facts.append(["Energy", f"{show_number(e.tokens_per_joule)} tokens a joule at rated power"])
    facts.append(["Rests on", BASES[e.basis or "extrapolated"]])
    rows = [[label, figure(e, metric), span(e, metric)] for metric, label in labels.items()]
    blocks += [Grid(["", "Estimate", "80% range"], rows), Grid([], facts, "ll")]
    if working:
        blocks += _working_blocks(e, working)
    notes = [*([_reference(e.reference)] if e.reference else []), _defaults(e), *e.notes]
    return Document(title, blocks + footnotes(notes, e.warnings), [record(e)])


def sweep_document(result: Sweep) -> Document:
    """The answer of `sweep`."""
    first, last = result.points[0], result.points[-1]
    records = [record(e) for e in result.points]
    if not first.fits:
        refusal = estimate_document(first)
        return Document(refusal.title, refusal.blocks, records)
    header = [
        "Users",
        "Queued",
        "First token",
        "tok/s a user",
        "tok/s in total",
        "$/M tokens",
        "Limit",
    ]
    rows = [
        [
            f"{e.users:,}",
            f"{e.queued or 0:,.0f}",
            figure(e, "ttft_ms"),
            show_number(e.user_tok_s or 0),
            show_number(e.total_tok_s or 0),
            cost(e),
            e.bottleneck.split()[-1],
        ]
        for e in result.points
    ]
    notes = [
        f"80% ranges at {plural(last.users or 1, 'user')}: {span(last, 'user_tok_s')} tok/s each, "
        f"{span(last, 'total_tok_s')} in total ({BASES[last.basis or 'extrapolated']}).",
        _defaults(first),
        *first.notes,
    ]
    if first.usd_per_hour:
        notes.insert(1, f"At {show_usd(first.usd_per_hour)} an hour ({price_source(first.price)}).")
    title = f"{first.model} on {hardware(first)}: {first.load.describe_lengths()}"
    blocks = [
        Text(software(first)),
        Grid(header, rows, "rrrrrrl"),
        *footnotes(notes, last.warnings),
    ]
    return Document(title, blocks, records)
