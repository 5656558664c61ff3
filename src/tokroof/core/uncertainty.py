"""How far off a prediction may be."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tokroof.core.batching import ENDLESS, Served, tpot_parts
from tokroof.core.replica import Replica
from tokroof.core.serving import Traffic, serve_traffic
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load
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
_STALL_EXPONENT = 0.4  # chosen so that the range holds the simulator's mean


class Case(NamedTuple):
    """A prediction, as far as its traits depend on it."""

    deployment: Deployment
    load: Load
    served: Served
    overhead_share: float  # of a decode step

    @property
    def is_near_saturation(self) -> bool:
        return bool(self.load.rate and self.load.rate > _NEAR_SATURATION * self.served.max_rate)


# Each trait that holds multiplies the width of a range by a fitted weight.
_TRAIT_TESTS: dict[str, Callable[[Case], bool]] = {
    "batched": lambda case: case.served.running > _BATCHED_SEQS,
    "queued": lambda case: case.served.queued >= 1 or case.is_near_saturation,
    "lockstep": lambda case: (case.load.users or 1) > 1,
    "experts": lambda case: bool(case.deployment.model.expert_blocks),
    "quantised": lambda case: "quantised" in case.deployment.tags,
    "new-layers": lambda case: bool(set(model_traits(case.deployment.model)) - {"experts"}),
    "varied": lambda case: case.load.lengths != "fixed",
    "speculative": lambda case: case.deployment.speculation is not None,
    "parallel": lambda case: case.deployment.layout.gpus > 1,
    "host-bound": lambda case: case.overhead_share > _HOST_BOUND_SHARE,
    "not-cuda": lambda case: case.deployment.backend not in ("cuda", "metal"),
    "own-kernels": lambda case: case.deployment.engine.own_kernels,
    "deep": lambda case: case.load.total_tokens > _DEEP_TOKENS,
}
TRAITS = (*BASIS_TRAITS["extrapolated"], *_TRAIT_TESTS)


def traits(case: Case) -> tuple[str, ...]:
    """The traits of a prediction, apart from those of its basis."""
    return tuple([trait for trait, holds in _TRAIT_TESTS.items() if holds(case)])


def spread(weights: Mapping[str, float], regime: tuple[str, ...]) -> float:
    """The factor either way within which 80% of measurements with these traits fall."""
    log_width = weights["all"]
    for trait in regime:
        log_width *= weights.get(trait, 1)
    return math.exp(log_width)


def ranges(
    replica: Replica, traffic: Traffic, served: Served, spreads: Mapping[str, float]
) -> dict[str, tuple[float, float]]:
    """Each metric's range, from its `spread`. No range reaches past the roofline."""
    lengths, total_tok_s = traffic.lengths, served.output_tok_s
    ttft_ms, tpot_ms = served.ttft_s * 1e3, served.tpot_s * 1e3
    tpot_spread, total_spread = spreads["tpot_ms"], spreads["total_tok_s"]

    least_tpot_ms = min(least_token_s(replica, lengths.context) * 1e3, tpot_ms)
    tpot_low, tpot_high = max(tpot_ms / tpot_spread, least_tpot_ms), tpot_ms * tpot_spread
    ttft_low, ttft_high = ttft_ms / spreads["ttft_ms"], ttft_ms * spreads["ttft_ms"]
    total_low = total_tok_s / total_spread
    most_tok_s = served.running * 1e3 / least_tpot_ms

    if rate := traffic.rate:
        most_tok_s = rate * lengths.output
        if traffic.requests >= ENDLESS:  # it serves all that arrives, unless its capacity is less
            total_low = min(total_tok_s, served.max_rate * lengths.output / total_spread)
        if not replica.limits.mixed_batch:
            # Where prefills run first, a little more load stalls the decodes for much longer.
            stall = (served.tpot_s / tpot_parts(replica, served)[0]) ** _STALL_EXPONENT
            tpot_low, tpot_high = max(tpot_low / stall, least_tpot_ms), tpot_high * stall
        if 1 / tpot_spread < rate / served.max_rate < tpot_spread:
            # The true capacity may lie on either side of the rate, and the queue depends on which.
            lighter = serve_traffic(replica, traffic._replace(rate=rate / tpot_spread))
            heavier = serve_traffic(replica, traffic._replace(rate=rate * tpot_spread))
            ttft_low = min(ttft_low, lighter.ttft_s * 1e3)
            ttft_high = max(ttft_high, heavier.ttft_s * 1e3)

    return {
        "ttft_ms": (ttft_low, ttft_high),
        "tpot_ms": (tpot_low, tpot_high),
        "total_tok_s": (total_low, min(total_tok_s * total_spread, max(most_tok_s, total_tok_s))),
        "user_tok_s": (1e3 / tpot_high, 1e3 / tpot_low),
    }
