"""The only route from a deployment and a load to a prediction."""

import math
from collections.abc import Sequence
from typing import Any

from tokroof.core import uncertainty
from tokroof.core.batching import Served, decode_step, prefill_chunk, prefill_step, tpot_by_limit
from tokroof.core.estimate import Estimate
from tokroof.core.lengths import Lengths
from tokroof.core.memory import host_bytes
from tokroof.core.open_loop import QUEUE_RUN_S
from tokroof.core.ops import Limit
from tokroof.core.references import nearest_reference
from tokroof.core.remarks import Kind, remark
from tokroof.core.replica import Replica
from tokroof.core.server import Server, start_server
from tokroof.core.serving import Traffic, serve_traffic
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load
from tokroof.core.specs.price import Price
from tokroof.core.specs.profile import METRICS
from tokroof.core.step import Step, bottleneck
from tokroof.units import plural, show_bytes, show_number, usd_per_million

_NOTABLE_SHARE = 0.01
_WIDE_SPREAD = 1.5
_CLIFF = 1.05  # a smaller batch is worth a warning if it is this many times faster


def predict(
    deployment: Deployment, load: Load, price: Price | None = None, price_notes: Sequence[str] = ()
) -> Estimate:
    """Fit, speed and cost. `Setup.price` overrides `price`."""
    layout = deployment.layout
    server = start_server(deployment, load)
    price = None if deployment.setup.price else price
    usd_per_hour = price.usd_per_hour if price else deployment.setup.price
    notes, warnings = list(deployment.notes), list(deployment.warnings)
    _remark_on_setup(deployment, load, server, notes, warnings)
    if price and price.gpu_count > layout.gpus:
        notes.append(
            f"The cheapest instance has {price.gpu_count} GPUs; the cost is all of it, "
            f"with {price.gpu_count - layout.gpus} idle."
        )
    speeds = _speeds(deployment, load, server, usd_per_hour, warnings) if server.fits else {}
    return Estimate(
        model=deployment.model.name,
        gpu=deployment.device.slug,
        gpu_count=layout.gpus,
        tp=layout.tp,
        pp=layout.pp,
        ep=layout.ep,
        engine=deployment.engine.name,
        engine_version=deployment.engine.version,
        weights=deployment.weights.name,
        kv_dtype=deployment.cache.name,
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
        deployment=deployment,
        load=load,
        **speeds,
    )


def lone_prefill(replica: Replica, lengths: Lengths) -> tuple[float, Step]:
    """The tokens of a step that prefills one prompt of the mean length alone, and that step."""
    lengths = lengths._replace(variance=0)
    chunk = prefill_chunk(replica, lengths, batch_size=1, waiting_tokens=lengths.prefill)
    return chunk, prefill_step(replica, lengths, chunk, num_decodes=0)


def _speeds(
    deployment: Deployment,
    load: Load,
    server: Server,
    usd_per_hour: float | None,
    warnings: list[str],
) -> dict[str, Any]:
    """The fields of an estimate that it has only if the model fits."""
    replica, traffic = server.replica, Traffic.of(load)
    served = serve_traffic(replica, traffic)
    _, prefill = lone_prefill(replica, traffic.lengths)
    overloaded = bool(load.rate and load.rate >= served.max_rate)
    _remark_on_load(load, server, served, overloaded, warnings)
    _remark_on_cliffs(replica, traffic.lengths, served, warnings)
    if traffic.lengths.variance:
        _remark_on_lengths(deployment, traffic.lengths, server, warnings)

    basis = deployment.evidence.basis
    if load.prefix_hit and basis == "measured":  # few measurements have prefix hits
        basis = "relatives"
    decode_limits = served.decode.seconds_by_limit()
    overhead_share = decode_limits[Limit.OVERHEAD] / served.decode.seconds
    regime = uncertainty.traits(uncertainty.Case(deployment, load, served, overhead_share))
    weights, all_traits = (
        deployment.evidence.range_weights,
        uncertainty.BASIS_TRAITS[basis] + regime,
    )
    spreads = {metric: uncertainty.spread(weights[metric], all_traits) for metric in METRICS}
    if deployment.is_calibrated:
        basis = "calibrated"
        spreads = _calibrated_spreads(deployment, load, served, spreads, warnings)

    watts = (deployment.device.tdp_w or 0) * deployment.layout.gpus
    return {
        "ttft_ms": served.ttft_s * 1e3,
        "median_ttft_ms": served.median_ttft_s * 1e3,
        "tpot_ms": served.tpot_s * 1e3,
        "user_tok_s": 1e3 / (served.tpot_s * 1e3),
        "total_tok_s": served.output_tok_s,
        "running": served.running,
        "queued": served.queued,
        "overloaded": overloaded,
        "max_rate": served.max_rate or None,
        "bottleneck": bottleneck(tpot_by_limit(replica, served)),
        "prefill_bottleneck": bottleneck(prefill.seconds_by_limit()),
        "ranges": uncertainty.ranges(replica, traffic, served, spreads),
        "regime": regime,
        "basis": basis,
        "reference": nearest_reference(deployment, load),
        "usd_per_million_tokens": usd_per_million(usd_per_hour, served.output_tok_s),
        "tokens_per_joule": served.output_tok_s / watts if watts else None,
    }


def _calibrated_spreads(
    deployment: Deployment,
    load: Load,
    served: Served,
    shipped: dict[str, float],
    warnings: list[str],
) -> dict[str, float]:
    """A profile's own ranges hold near the loads that it measured. Elsewhere the wider hold."""
    profile = deployment.profile
    if not (profile and profile.ranges):
        return shipped
    own = dict(profile.ranges)
    if profile.covers(load, served.running + served.queued):
        return shipped | own
    warnings.append("This load is far from the profile's, so the ranges aren't narrowed here.")
    return {metric: max(own.get(metric, 1), spread) for metric, spread in shipped.items()}


def _remark_on_setup(
    deployment: Deployment, load: Load, server: Server, notes: list[str], warnings: list[str]
) -> None:
    model, engine, profile = deployment.model, deployment.engine, deployment.profile
    if server.is_fraction_raised:
        warnings.append(
            remark(
                "{title}'s default memory share ({default:.2f}) is too small on the {device}, "
                "so this uses {memory_fraction} {raised}{hint}.",
                title=engine.title,
                default=server.default_memory_fraction,
                device=deployment.device.name,
                raised=server.memory_fraction,
                hint=engine.larger_fraction_hint,
            )
        )
    if host := deployment.host:
        needed = host_bytes(deployment, server.max_context)
        if host.usable_bytes and needed > host.usable_bytes:
            warnings.append(f"The CPU's part takes {show_bytes(needed)}, more than the host has.")
        else:
            notes.append(f"The CPU's part takes {show_bytes(needed)} of system memory.")
    if model.max_context and server.max_context > model.max_context:
        warnings.append(
            f"{server.max_context:,} tokens is past the model's stated limit of "
            f"{model.max_context:,}; the engine must be told to extend it."
        )
    if deployment.unchecked:
        warnings.append(f"No measurement has checked: {', '.join(deployment.unchecked)}.")
    if profile and not deployment.is_calibrated:
        notes.append(
            f"The profile was fitted to {profile.model} in {profile.weights} on "
            f"{plural(profile.gpu_count, 'GPU')}, so the ranges aren't narrowed here."
        )
    if (load.batch or 1) > 1 and engine.in_process_batch:
        notes.append("The batch runs in process: the first token comes after all of its prompts.")


def _remark_on_lengths(
    deployment: Deployment, lengths: Lengths, server: Server, warnings: list[str]
) -> None:
    """The fit is judged on the mean request, so say what becomes of the long ones."""
    longest = deployment.setup.max_context or min(
        server.capacity_requests * server.max_context, deployment.model.max_context or math.inf
    )
    if (share := lengths.share_longer_than(longest)) >= _NOTABLE_SHARE:
        warnings.append(
            f"About {share:.0%} of requests are longer than the {longest:,.0f} tokens that this "
            "server can take. These figures count them as served; tokroof simulate refuses them."
        )
    if lengths.variance > _WIDE_SPREAD**2:
        warnings.append(
            "With so wide a spread a few requests decide the means, and these formulas may be far "
            "off. Use tokroof simulate, with several seeds."
        )


def _remark_on_cliffs(
    replica: Replica, lengths: Lengths, served: Served, warnings: list[str]
) -> None:
    """Name the cause where a smaller batch would decode more tokens a second than this one."""
    limits = replica.limits
    causes = {
        limits.max_vector_tokens // (1 + replica.num_draft_tokens): (
            "the engine's matrix-vector kernels give way to tiled ones, which are mostly padding"
        ),
        limits.max_graph_seqs: "a step has no CUDA graph, and the host launches every kernel",
    }
    request_s = served.decode.seconds / max(served.running, 1)
    for seqs, cause in causes.items():
        is_past = 1 <= seqs < served.running
        if is_past and request_s > _CLIFF * decode_step(replica, lengths, seqs).seconds / seqs:
            warnings.append(
                remark(
                    "Past {requests} at once, {cause}. "
                    "Decoding is faster with {max_seqs} {seqs:.0f}.",
                    requests=plural(int(seqs), "request"),
                    cause=cause,
                    seqs=seqs,
                )
            )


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
        by_limit = served.max_running >= server.replica.limits.max_seqs
        limit = "The batch limit ({max_seqs}) allows" if by_limit else "The cache holds"
        warnings.append(
            remark(
                limit + " {running} at once, so {queued:,.0f} wait in a queue.",
                Kind.QUEUE,
                running=plural(round(served.running), "request"),
                queued=served.queued,
            )
        )
