"""The only route from a deployment and a load to a prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tokroof.core import uncertainty as ranges
from tokroof.core.closed_loop import Lengths, Served, chunk_tokens
from tokroof.core.display import Displayed
from tokroof.core.limits import bottleneck
from tokroof.core.memory import Memory, host_bytes
from tokroof.core.open_loop import QUEUE_RUN_S, serve
from tokroof.core.references import Reference, nearest_reference
from tokroof.core.remarks import Kind, remark
from tokroof.core.replica import Machine
from tokroof.core.server import Server, assemble
from tokroof.core.specs.load import Load
from tokroof.core.specs.price import Price
from tokroof.core.step import Step, step
from tokroof.engines.resolve import Deployment
from tokroof.units import plural, show_bytes, show_number, usd_per_million


@dataclass(frozen=True, slots=True)
class Fix:
    """A change that makes a deployment fit, as the predictor found on trying it."""

    change: str
    args: tuple[str, ...]
    user_tok_s: float
    kv_capacity_tokens: int


@dataclass(frozen=True, kw_only=True)
class Estimate(Displayed):
    """One replica under one load. The speeds are None where it doesn't fit."""

    model: str
    gpu: str
    gpu_count: int
    tp: int
    pp: int
    ep: int
    engine: str
    engine_version: str
    weights: str
    kv_dtype: str
    max_context: int
    max_seqs: int
    token_budget: int
    memory_fraction: float
    input_tokens: int
    output_tokens: int
    context_tokens: int
    users: int | None
    rate: float | None
    batch: int | None
    fits: bool
    memory: Memory
    kv_capacity_tokens: int
    kv_capacity_requests: int  # of `max_context` tokens each
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    user_tok_s: float | None = None  # one user's speed once the reply has begun
    total_tok_s: float | None = None  # output tokens over wall time, for all users
    running: float | None = None
    queued: float | None = None
    overloaded: bool = False
    max_rate: float | None = None  # requests a second that it sustains, where a rate was given
    bottleneck: str = "memory capacity"  # of decode
    prefill_bottleneck: str | None = None
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # 80%
    basis: str | None = None  # a key of `ranges.BASES`
    reference: Reference | None = None
    usd_per_hour: float | None
    usd_per_million_tokens: float | None = None
    tokens_per_joule: float | None = None  # at the GPUs' rated power
    price: Price | None
    fixes: tuple[Fix, ...] = ()
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    deployment: Deployment = field(repr=False, compare=False)
    load: Load = field(repr=False)
    regime: tuple[str, ...] = field(default=(), repr=False)


def typical_steps(m: Machine, x: Lengths, served: Served) -> tuple[Step, Step]:
    """A step of one prompt alone, and a decode step of the running batch."""
    chunk = chunk_tokens(m, x, 1, x.prompt)
    prefill = step(m, 0, 0, chunk, x.cached, x.prefilled)
    return prefill, step(m, max(served.running, 1), x.context)


def predict(
    deployment: Deployment, load: Load, price: Price | None = None, price_notes: Sequence[str] = ()
) -> Estimate:
    """Fit, speed and cost. `Setup.price` overrides `price`."""
    d = deployment
    server = assemble(d, load)
    price = None if d.setup.price else price
    usd_per_hour = price.usd_per_hour if price else d.setup.price
    notes, warnings = list(d.notes), list(d.warnings)
    _remark_on_setup(d, load, server, notes, warnings)
    if price and price.gpu_count > d.layout.gpus:
        notes.append(
            f"The cheapest instance has {price.gpu_count} GPUs; the cost is all of it, "
            f"with {price.gpu_count - d.layout.gpus} idle."
        )
    speeds = _speeds(d, load, server, usd_per_hour, warnings) if server.fits else {}
    return Estimate(
        model=d.model.name,
        gpu=d.device.slug,
        gpu_count=d.layout.gpus,
        tp=d.layout.tp,
        pp=d.layout.pp,
        ep=d.layout.ep,
        engine=d.engine.name,
        engine_version=d.engine.version,
        weights=d.weights.name,
        kv_dtype=d.cache.name,
        max_context=server.max_context,
        max_seqs=server.max_seqs,
        token_budget=server.token_budget,
        memory_fraction=server.memory_fraction,
        input_tokens=load.input_tokens,
        output_tokens=load.output_tokens,
        context_tokens=load.context_tokens,
        users=(load.users or 1) if load.mode == "closed" else None,
        rate=load.rate,
        batch=load.batch,
        fits=server.fits,
        memory=server.memory,
        kv_capacity_tokens=int(server.capacity_requests * server.max_context),
        kv_capacity_requests=int(server.capacity_requests),
        usd_per_hour=usd_per_hour,
        price=price,
        notes=(*notes, *price_notes),
        warnings=tuple(warnings),
        deployment=d,
        load=load,
        **speeds,
    )


def _speeds(
    d: Deployment, load: Load, server: Server, usd_per_hour: float | None, warnings: list[str]
) -> dict[str, Any]:
    m, x = server.machine, Lengths.of(load)
    served = serve(m, load)
    prefill, decode = typical_steps(m, x, served)
    ttft_ms, tpot_ms, total = served.ttft_s * 1e3, served.tpot_s * 1e3, served.output_tok_s
    overloaded = bool(load.rate and load.rate >= served.max_rate)
    _remark_on_load(load, server, served, overloaded, warnings)

    basis = "extrapolated" if load.prefix_hit else ranges.shipped_basis(d)
    regime = ranges.traits(d, load, served, decode.overhead_s / decode.total_s)
    own = dict(d.profile.ranges) if _is_calibrated(d) and d.profile else {}
    near = bool(own and d.profile and d.profile.covers(load, served.running + served.queued))
    if own and not near:
        warnings.append("This load is far from the profile's, so the ranges aren't narrowed here.")
    factors = {}
    for metric in ("ttft_ms", "tpot_ms", "total_tok_s"):
        shipped = ranges.shipped_spread(metric, ranges.BASIS_TRAITS[basis] + regime)
        factors[metric] = own.get(metric, shipped) if near else max(own.get(metric, 1), shipped)
    watts = (d.device.tdp_w or 0) * d.layout.gpus
    return {
        "ttft_ms": ttft_ms,
        "tpot_ms": tpot_ms,
        "user_tok_s": 1e3 / tpot_ms,
        "total_tok_s": total,
        "running": served.running,
        "queued": served.queued,
        "overloaded": overloaded,
        "max_rate": served.max_rate or None,
        "bottleneck": bottleneck(decode),
        "prefill_bottleneck": bottleneck(prefill),
        "ranges": ranges.spans(m, load, served, factors),
        "regime": regime,
        "basis": "calibrated" if _is_calibrated(d) else basis,
        "reference": nearest_reference(d, load),
        "usd_per_million_tokens": usd_per_million(usd_per_hour, total),
        "tokens_per_joule": total / watts if watts else None,
    }


def _is_calibrated(d: Deployment) -> bool:
    """Whether the profile was fitted to this very deployment, so that its ranges hold."""
    p = d.profile
    if p is None or p.weights.lower() not in ("", d.weights.name.lower()):
        return False
    return (p.model.lower(), p.gpu_count) == (d.model.name.lower(), d.layout.gpus)


def _remark_on_setup(
    d: Deployment, load: Load, server: Server, notes: list[str], warnings: list[str]
) -> None:
    if server.raised_from is not None:
        guarded = d.engine.name == "vllm" and d.engine.margin_mib
        also = " (vLLM also needs --no-enable-extensible-kv-cache)" if guarded else ""
        warnings.append(
            f"{d.engine.title}'s default memory share ({server.raised_from:.2f}) is too small on "
            f"the {d.device.name}; used --memory-fraction {server.memory_fraction}{also}."
        )
    if d.host:
        needed = host_bytes(d, server.max_context)
        if d.host.usable_bytes and needed > d.host.usable_bytes:
            warnings.append(f"The CPU's part takes {show_bytes(needed)}, more than the host has.")
        else:
            notes.append(f"The CPU's part takes {show_bytes(needed)} of system memory.")
    if d.model.max_context and server.max_context > d.model.max_context:
        warnings.append(
            f"{server.max_context:,} tokens is past the model's stated limit of "
            f"{d.model.max_context:,}; the engine must be told to extend it."
        )
    unchecked = (*d.unchecked, "prefix-cache hits") if load.prefix_hit else d.unchecked
    if unchecked:
        warnings.append(f"No measurement has checked: {', '.join(unchecked)}.")
    if d.profile and not _is_calibrated(d):
        notes.append(
            f"The profile was fitted to {d.profile.model} in {d.profile.weights} on "
            f"{plural(d.profile.gpu_count, 'GPU')}, so the ranges aren't narrowed here."
        )
    if (load.batch or 1) > 1 and d.engine.whole_batch:
        notes.append("The batch runs in process: the first token comes after all of its prompts.")


def _remark_on_load(
    load: Load, server: Server, served: Served, overloaded: bool, warnings: list[str]
) -> None:
    if overloaded:
        run = "this run" if load.requests else f"{QUEUE_RUN_S // 60} minutes"
        warnings.append(
            f"Overloaded: this replica sustains at most {show_number(served.max_rate)} requests/s. "
            f"The queue grows without end; the time to first token is the mean of {run}."
        )
    elif served.queued >= 1 and not load.rate:
        by_limit = served.max_running >= server.machine.policy.max_seqs
        limit = "The batch limit ({max_seqs}) allows" if by_limit else "The cache holds"
        warnings.append(
            remark(
                limit + " {running} at once, so {queued:,.0f} wait in a queue.",
                Kind.QUEUE,
                running=plural(round(served.running), "request"),
                queued=served.queued,
            )
        )
