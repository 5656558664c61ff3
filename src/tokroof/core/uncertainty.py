"""How far off a prediction may be."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from tokroof.core.batching import ENDLESS, Served, tpot_parts
from tokroof.core.host_memory import has_server_ram
from tokroof.core.replica import Replica
from tokroof.core.serving import Traffic, serve_traffic
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.evidence import Evidence
from tokroof.core.specs.load import Load
from tokroof.core.specs.profile import METRICS
from tokroof.core.step import least_token_s
from tokroof.core.work import model_traits

BASES = {
    "measured": "measurements of this GPU, engine and kind of model",
    "relatives": "measurements of similar set-ups",
    "extrapolated": "extrapolation from other set-ups",
    "calibrated": "a calibration on your server",
}
BASIS_TRAITS = {
    "measured": (),
    "relatives": ("relatives",),
    "extrapolated": ("relatives", "extrapolated"),
}

_BATCHED_SEQS = 1.5
_DEEP_TOKENS = 16_384
_HOST_BOUND_SHARE = 0.4
_NEAR_SATURATION = 0.9
_RANGE_DEVIATIONS = 1.28  # of a normal distribution, either side of which lie 10%
_STALL_EXPONENT = 0.4  # chosen so that the range holds the simulator's mean
_CACHE_DOUBT = 1.25  # the room for histories may be this factor off, either way


# Each trait that holds multiplies the width of a range by a fitted weight.
_LOAD_TRAITS = ("batched", "queued", "lockstep", "varied", "host-bound", "deep")
_DEPLOYMENT_TRAITS: dict[str, Callable[[Deployment], object]] = {
    "experts": lambda deployment: deployment.model.expert_blocks,
    "quantised": lambda deployment: "quantised" in deployment.tags,
    "new-layers": lambda deployment: set(model_traits(deployment.model)) - {"experts"},
    "speculative": lambda deployment: deployment.speculation,
    "offload": lambda deployment: deployment.host or deployment.device.kind == "cpu",
    "guessed-ram": lambda deployment: (
        deployment.host and not (deployment.setup.ram_type or deployment.setup.host)
    ),
    "server-ram": lambda deployment: has_server_ram(
        deployment.host or deployment.device, deployment.setup.ram_channels
    ),
    "parallel": lambda deployment: deployment.total_gpus > 1,
    "dp-attention": lambda deployment: deployment.layout.dp > 1,
    "disaggregated": lambda deployment: deployment.disaggregation,
    "not-cuda": lambda deployment: deployment.backend not in ("cuda", "metal"),
    "own-kernels": lambda deployment: deployment.engine.own_kernels,
}
TRAITS = (*BASIS_TRAITS["extrapolated"], *_LOAD_TRAITS, *_DEPLOYMENT_TRAITS)


def traits(deployment: Deployment, load: Load, served: Served) -> tuple[str, ...]:
    """The traits of a prediction, apart from those of its basis."""
    rate = served.requests_per_s if load.people else load.rate
    is_near_saturation = rate and rate > _NEAR_SATURATION * served.max_rate > 0
    holds = {
        "batched": served.running > _BATCHED_SEQS,
        "queued": served.queued >= 1 or is_near_saturation,
        "lockstep": (load.users or (not load.think_time_s and load.people) or 1) > 1,
        "varied": load.lengths != "fixed",
        "host-bound": served.decode.overhead_share > _HOST_BOUND_SHARE,
        "deep": load.total_tokens > _DEEP_TOKENS,
    }
    return (*filter(holds.get, _LOAD_TRAITS), *_deployment_traits(deployment))


@functools.lru_cache(maxsize=8192)
def _deployment_traits(deployment: Deployment) -> tuple[str, ...]:
    return tuple(trait for trait, holds in _DEPLOYMENT_TRAITS.items() if holds(deployment))


@functools.lru_cache(maxsize=1024)
def spreads(evidence: Evidence, regime: tuple[str, ...]) -> Mapping[str, float]:
    """Each metric's `spread`."""
    return {metric: spread(evidence.range_weights[metric], regime) for metric in METRICS}


def spread(weights: Mapping[str, float], regime: tuple[str, ...]) -> float:
    """The factor either way within which 80% of measurements with these traits fall."""
    log_width = weights["all"]
    for trait in regime:
        log_width *= weights.get(trait, 1)
    return math.exp(log_width)


def ranges(
    replica: Replica,
    traffic: Traffic,
    served: Served,
    spreads: Mapping[str, float],
    other_accept_lengths: Iterable[float] = (),
) -> dict[str, tuple[float, float]]:
    """Each metric's range, from its `spread`. No range reaches past the roofline.

    Where a draft's accept length is a guess, they widen by what the other lengths would change.
    """
    lengths, total_tok_s = served.lengths, served.output_tok_s
    ttft_ms, tpot_ms = served.ttft_s * 1e3, served.tpot_s * 1e3
    tpot_spread, total_spread = spreads["tpot_ms"], spreads["total_tok_s"]

    least_tpot_ms = min(least_token_s(replica, lengths.context) * 1e3, tpot_ms)
    tpot_low, tpot_high = max(tpot_ms / tpot_spread, least_tpot_ms), tpot_ms * tpot_spread
    ttft_low, ttft_high = ttft_ms / spreads["ttft_ms"], ttft_ms * spreads["ttft_ms"]
    total_low = total_tok_s / total_spread
    most_tok_s = served.running * 1e3 / least_tpot_ms
    later_tokens = lengths.output - 1

    if rate := traffic.rate:
        most_tok_s = rate * lengths.output
        if traffic.is_poisson and traffic.requests < ENDLESS:  # by chance, they may come sooner
            most_tok_s *= 1 + _RANGE_DEVIATIONS / traffic.requests**0.5
        if traffic.requests >= ENDLESS:  # it serves all that arrives, unless its capacity is less
            total_low = min(total_tok_s, served.max_rate * lengths.output / total_spread)
        if 1 / tpot_spread < rate / served.max_rate < tpot_spread:
            # The true capacity may lie on either side of the rate, and the queue depends on which.
            lighter = serve_traffic(replica, traffic._replace(rate=rate / tpot_spread))
            heavier = serve_traffic(replica, traffic._replace(rate=rate * tpot_spread))
            ttft_low = min(ttft_low, lighter.ttft_s * 1e3)
            ttft_high = max(ttft_high, heavier.ttft_s * 1e3)
            tpot_low = max(min(tpot_low, lighter.tpot_s * 1e3), least_tpot_ms)

    if (rate or traffic.think_s) and not replica.limits.mixed_batch:
        # Where prefills run first, a little more load stalls the decodes for much longer.
        stall = (served.tpot_s / tpot_parts(replica, served)[0]) ** _STALL_EXPONENT
        tpot_low, tpot_high = max(tpot_low / stall, least_tpot_ms), tpot_high * stall

    max_graph_seqs = replica.limits.max_graph_seqs * replica.dp
    if rate and served.running < max_graph_seqs < served.running * tpot_high / tpot_ms:
        # A batch that outgrows the largest CUDA graph slows down, and so grows further.
        past_graphs = serve_traffic(replica, traffic._replace(rate=rate * tpot_spread))
        tpot_high = max(tpot_high, past_graphs.tpot_s * 1e3)

    total_high = min(total_tok_s * total_spread, max(most_tok_s, total_tok_s))
    if traffic.think_s:
        # People send sooner or later only by as much as their replies' time changes.
        cycle_s = traffic.think_s + served.e2e_s
        total_low = total_tok_s * cycle_s / (traffic.think_s + served.e2e_s * total_spread)
        total_high = total_tok_s * cycle_s / (traffic.think_s + served.e2e_s / total_spread)
    if traffic.think_s or traffic.reuse:
        for other in _other_outcomes(replica, traffic, served, tpot_spread):
            ttft_low, ttft_high = _spanning(ttft_low, ttft_high, other.ttft_s * 1e3)
            tpot_low, tpot_high = _spanning(tpot_low, tpot_high, other.tpot_s * 1e3)
            total_low, total_high = _spanning(total_low, total_high, other.output_tok_s)
        tpot_low = max(tpot_low, least_tpot_ms)
    for length in other_accept_lengths:
        other = serve_traffic(replace(replica, accept_length=length), traffic)
        ttft_low, ttft_high = _widened(ttft_low, ttft_ms, ttft_high, other.ttft_s * 1e3)
        tpot_low, tpot_high = _widened(tpot_low, tpot_ms, tpot_high, other.tpot_s * 1e3)
        total_low, total_high = _widened(total_low, total_tok_s, total_high, other.output_tok_s)

    return {
        "ttft_ms": (ttft_low, ttft_high),
        "tpot_ms": (tpot_low, tpot_high),
        "total_tok_s": (total_low, total_high),
        "user_tok_s": (1e3 / tpot_high, 1e3 / tpot_low),
        "e2e_ms": (ttft_low + later_tokens * tpot_low, ttft_high + later_tokens * tpot_high),
    }


def _spanning(low: float, high: float, value: float) -> tuple[float, float]:
    return min(low, value), max(high, value)


def _widened(low: float, value: float, high: float, other: float) -> tuple[float, float]:
    """A range with one more doubt, which alone would move `value` to `other`."""
    doubt = math.log(other / value)
    if doubt < 0:
        return with_doubt(low, value, doubt), high
    return low, with_doubt(high, value, doubt)


def with_doubt(end: float, value: float, doubt: float) -> float:
    """A range's end with a log doubt added in quadrature. The doubt is negative for a low end."""
    return value * math.exp(math.copysign(math.hypot(math.log(end / value), doubt), doubt))


def _other_outcomes(
    replica: Replica, traffic: Traffic, served: Served, spread: float
) -> Iterator[Served]:
    """Where a small error tips a queue or a cache over, the outcomes on either side."""
    is_near_capacity = served.requests_per_s * spread > _NEAR_SATURATION * served.max_rate
    has_histories = traffic.reuse and traffic.reuse.turns > 1
    if not (has_histories or (traffic.think_s and is_near_capacity)):
        return
    for slowness, cache_share in ((spread, 1 / _CACHE_DOUBT), (1 / spread, _CACHE_DOUBT)):
        # A slower server is the same one under quicker traffic, timed by a slower clock.
        other = serve_traffic(replica, _hastened(traffic, slowness, cache_share))
        yield other._replace(
            ttft_s=other.ttft_s * slowness,
            tpot_s=other.tpot_s * slowness,
            output_tok_s=other.output_tok_s / slowness,
        )


def _hastened(traffic: Traffic, factor: float, cache_share: float) -> Traffic:
    """The same traffic, this many times as quick, with this share of the cache for histories."""
    reuse = traffic.reuse and traffic.reuse._replace(
        think_s=traffic.reuse.think_s / factor,
        least_reply_s=traffic.reuse.least_reply_s / factor,
        cache_share=cache_share,
    )
    return traffic._replace(
        rate=traffic.rate and traffic.rate * factor,
        think_s=traffic.think_s and traffic.think_s / factor,
        reuse=reuse,
    )
