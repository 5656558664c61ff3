"""The only route from a deployment and a load to a prediction."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from tokroof.core import uncertainty
from tokroof.core.batching import Served, prefill_chunk, prefill_step, tpot_by_limit
from tokroof.core.cluster_remarks import remark_on_cluster, remark_on_waves
from tokroof.core.estimate import Estimate
from tokroof.core.lengths import Lengths
from tokroof.core.load_remarks import (
    remark_on_card_overlap,
    remark_on_cliffs,
    remark_on_lengths,
    remark_on_load,
    remark_on_people,
)
from tokroof.core.references import nearest_reference
from tokroof.core.replica import Replica
from tokroof.core.reuse_remarks import remark_on_reuse
from tokroof.core.server import Server, start_server
from tokroof.core.serving import Traffic, serve_traffic
from tokroof.core.setup_remarks import remark_on_setup
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load
from tokroof.core.specs.price import Price
from tokroof.core.step import Step, bottleneck
from tokroof.units import usd_per_million


def predict(
    deployment: Deployment, load: Load, price: Price | None = None, price_notes: Sequence[str] = ()
) -> Estimate:
    """Fit, speed and cost. `Setup.price` overrides `price`."""
    deployment = deployment.holding(load.total_tokens)
    layout, pools, gpus = deployment.layout, deployment.disaggregation, deployment.total_gpus
    server = start_server(deployment, load)
    price = None if deployment.setup.price else price
    usd_per_hour = price.usd_per_hour if price else deployment.setup.price
    notes, warnings = list(deployment.notes), list(deployment.warnings)
    remark_on_setup(deployment, load, server, notes, warnings)
    if price and price.gpu_count > gpus:
        notes.append(
            f"The cheapest instance has {price.gpu_count} GPUs; the cost is all of it, "
            f"with {price.gpu_count - gpus} idle."
        )
    speeds = _speeds(deployment, load, server, usd_per_hour, notes, warnings) if server.fits else {}
    capacity_requests = (
        server.capacity_requests * layout.dp * (pools.decode_workers if pools else 1)
    )
    placed = deployment.settled or deployment.setup
    return Estimate(
        model=deployment.model.name,
        gpu=deployment.device.slug,
        gpu_count=layout.gpus,
        tp=layout.tp,
        pp=layout.pp,
        ep=layout.ep,
        dp=layout.dp,
        total_gpus=gpus,
        prefill_workers=pools.prefill_workers if pools else 0,
        decode_workers=pools.decode_workers if pools else 0,
        engine=deployment.engine.name,
        engine_version=deployment.engine.version,
        weights=deployment.weights.name,
        kv_dtype=deployment.cache.name,
        max_context=server.max_context,
        max_seqs=server.max_seqs * layout.dp,
        token_budget=server.token_budget * layout.dp,
        memory_fraction=server.memory_fraction,
        input_tokens=load.input_tokens,
        output_tokens=load.output_tokens,
        context_tokens=load.context_tokens,
        users=(load.users or 1) if load.mode == "closed" else None,
        rate=load.rate,
        batch=load.batch,
        people=load.people,
        think_time_s=load.think_time_s,
        turns=load.turns,
        shared_prefix_tokens=load.shared_prefix_tokens,
        cpu_layers=placed.cpu_layers,
        cpu_experts=placed.cpu_experts,
        ram_bytes=server.host.needed_bytes if server.host else 0,
        fits=server.fits,
        memory=server.memory,
        kv_capacity_tokens=int(capacity_requests * server.max_context),
        kv_capacity_requests=int(capacity_requests),
        max_concurrency=server.capacity_requests,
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
    replica = replica.prefill_worker
    lengths = Lengths(lengths.cached, lengths.prefill, lengths.output)
    chunk = prefill_chunk(replica, lengths, batch_size=1, waiting_tokens=lengths.prefill)
    return chunk, prefill_step(replica, lengths, chunk, num_decodes=0)


@functools.lru_cache(maxsize=256)
def _prefill_bottleneck(replica: Replica, lengths: Lengths) -> str:
    _, prefill = lone_prefill(replica, lengths)
    return bottleneck(prefill.seconds_by_limit())


def _speeds(
    deployment: Deployment,
    load: Load,
    server: Server,
    usd_per_hour: float | None,
    notes: list[str],
    warnings: list[str],
) -> dict[str, Any]:
    """The fields of an estimate that it has only if the model fits."""
    replica, traffic = server.replica, Traffic.of(load)
    served = serve_traffic(replica, traffic)
    lengths = served.lengths
    overloaded = bool(load.rate and load.rate >= served.max_rate)
    if traffic.think_s:
        remark_on_people(load, served, notes, warnings)
    else:
        remark_on_load(load, server, served, overloaded, warnings)
    remark_on_cliffs(replica, lengths, served, warnings)
    remark_on_card_overlap(replica, served, warnings)
    if deployment.layout.dp > 1 or deployment.disaggregation:
        remark_on_cluster(deployment, load, served, notes)
        remark_on_waves(deployment, load, warnings)
    if traffic.reuse:
        remark_on_reuse(deployment, load, replica, served, notes, warnings)
    if lengths.variance:
        remark_on_lengths(deployment, load, server, warnings)

    basis = deployment.evidence.basis
    if (load.prefix_hit or traffic.reuse) and basis == "measured":  # few measurements have hits
        basis = "relatives"
    regime = uncertainty.traits(deployment, load, served)
    spreads = uncertainty.spreads(deployment.evidence, uncertainty.BASIS_TRAITS[basis] + regime)
    if deployment.is_calibrated:
        basis = "calibrated"
        spreads = _calibrated_spreads(deployment, load, served, spreads, warnings)
    other_lengths = deployment.speculation.other_lengths if deployment.speculation else ()

    watts = (deployment.device.tdp_w or 0) * deployment.total_gpus
    requests_per_s, prompt = served.requests_per_s, lengths.prompt
    request_tokens = prompt + lengths.output
    own_tokens = request_tokens - lengths.shared
    return _pool_fields(served) | {
        "ttft_ms": served.ttft_s * 1e3,
        "median_ttft_ms": served.median_ttft_s * 1e3,
        "tpot_ms": served.tpot_s * 1e3,
        "e2e_ms": served.e2e_s * 1e3,
        "user_tok_s": 1e3 / (served.tpot_s * 1e3),
        "total_tok_s": served.output_tok_s,
        "requests_per_s": requests_per_s,
        "prefix_hit_rate": 1 - lengths.prefill / (prompt - load.context_tokens),
        "kv_used_tokens": round(lengths.shared + served.running * own_tokens),
        "running": served.running,
        "queued": served.queued,
        "overloaded": overloaded,
        "max_rate": served.max_rate or None,
        "bottleneck": bottleneck(tpot_by_limit(replica, served)),
        "prefill_bottleneck": _prefill_bottleneck(replica, lengths),
        "ranges": uncertainty.ranges(replica, traffic, served, spreads, other_lengths),
        "regime": regime,
        "basis": basis,
        "reference": nearest_reference(deployment, load),
        "usd_per_million_tokens": usd_per_million(usd_per_hour, served.output_tok_s),
        "usd_per_million_all_tokens": usd_per_million(
            usd_per_hour, requests_per_s * request_tokens
        ),
        "tokens_per_joule": served.output_tok_s / watts if watts else None,
    }


def _pool_fields(served: Served) -> dict[str, Any]:
    if not (pools := served.pools):
        return {}
    return {
        "limiting_pool": pools.limit,
        "prefill_pool_rate": pools.prefill_rate,
        "decode_pool_rate": pools.decode_rate,
    }


def _calibrated_spreads(
    deployment: Deployment,
    load: Load,
    served: Served,
    shipped: Mapping[str, float],
    warnings: list[str],
) -> Mapping[str, float]:
    """A profile's own ranges hold near the loads that it measured. Elsewhere the wider hold."""
    profile = deployment.profile
    if not (profile and profile.ranges):
        return shipped
    own = dict(profile.ranges)
    if profile.covers(load, served.running + served.queued):
        return {**shipped, **own}
    warnings.append("This load is far from the profile's, so the ranges aren't narrowed here.")
    return {metric: max(own.get(metric, 1), spread) for metric, spread in shipped.items()}
