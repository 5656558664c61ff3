"""How far off a prediction may be, and what it rests on."""

import functools
import math
from collections.abc import Collection, Mapping

from tokroof.core.closed_loop import Lengths, Served
from tokroof.core.limits import least_token_s
from tokroof.core.open_loop import serve_rate
from tokroof.core.replica import Machine
from tokroof.core.specs.load import Load
from tokroof.engines.resolve import Deployment
from tokroof.engines.tags import family
from tokroof.inputs.constants import fitted

BASES = {
    "measured": "measurements of this GPU and engine",
    "relatives": "measurements of similar GPUs",
    "extrapolated": "extrapolation from other set-ups",
    "calibrated": "a calibration on your server",
}
BASIS_TRAITS = {
    "measured": (),
    "relatives": ("relatives",),
    "extrapolated": ("relatives", "extrapolated"),
}
TRAITS = (
    "relatives", "extrapolated", "batched", "queued", "bunched", "experts", "parallel",
    "host-bound", "not-cuda", "own-kernels", "deep",
)  # fmt: skip
_DEEP_TOKENS = 16_384
_NEAR_SATURATION = 0.9


def evidence_keys(deployment: Deployment) -> tuple[str, str]:
    """What a measurement of this deployment vouches for: this GPU, and its family."""
    engine = f"{deployment.engine.name}/{deployment.backend}"
    return f"{engine} on {deployment.device.slug}", f"{engine} on any {family(deployment.device)}"


def basis(deployment: Deployment, measured: Collection[str]) -> str:
    """How near the measurements come: a key of `BASES`."""
    own, relatives = evidence_keys(deployment)
    if deployment.unchecked:
        return "extrapolated"
    if own in measured and deployment.device.grade != "user-described":
        return "measured"
    return "relatives" if relatives in measured else "extrapolated"


def traits(
    deployment: Deployment, load: Load, served: Served, overhead_share: float
) -> tuple[str, ...]:
    """The regime of a prediction: those of `TRAITS` that hold, its evidence aside."""
    saturated = bool(load.rate and load.rate > _NEAR_SATURATION * served.max_rate)
    holds = (
        served.running > 1.5,
        served.queued >= 1 or saturated,
        (load.users or 1) > 1,
        bool(deployment.model.expert_blocks),
        deployment.layout.gpus > 1,
        overhead_share > 0.4,
        deployment.backend not in ("cuda", "metal"),
        "own-kernels" in deployment.tags,
        load.total_tokens > _DEEP_TOKENS,
    )
    return tuple(trait for trait, true in zip(TRAITS[2:], holds, strict=True) if true)


def spread(weights: Mapping[str, float], regime: tuple[str, ...]) -> float:
    """The factor either way within which 80% of measurements fall."""
    log_width = weights["all"]
    for trait in regime:
        log_width *= weights.get(trait, 1)
    return math.exp(log_width)


@functools.lru_cache(maxsize=4096)
def shipped_spread(metric: str, regime: tuple[str, ...]) -> float:
    """`spread` with the shipped weights."""
    return spread(fitted()["ranges"][metric], regime)


@functools.lru_cache(maxsize=8192)
def shipped_basis(deployment: Deployment) -> str:
    """`basis` with what the shipped constants were fitted to."""
    return basis(deployment, fitted()["measured"])


def spans(
    m: Machine, load: Load, served: Served, factors: Mapping[str, float]
) -> dict[str, tuple[float, float]]:
    """Each metric's range from its `spread`. None reaches past the roofline."""
    x = Lengths.of(load)
    ttft_ms, tpot_ms, total = served.ttft_s * 1e3, served.tpot_s * 1e3, served.output_tok_s
    ttft, tpot, rate = factors["ttft_ms"], factors["tpot_ms"], factors["total_tok_s"]
    first = ttft_ms / ttft, ttft_ms * ttft
    fastest_ms = min(least_token_s(m, x.context) * 1e3, tpot_ms)
    each = max(tpot_ms / tpot, fastest_ms), tpot_ms * tpot
    least, most = total / rate, served.running * 1e3 / fastest_ms
    if load.rate:
        most = load.rate * x.output
        if not load.requests:  # it serves all that arrives, unless its capacity is less
            least = min(total, served.max_rate * x.output / rate)
        if 1 / tpot < load.rate / served.max_rate < tpot:
            # The true capacity may lie on either side of the rate, and the queue depends on which.
            light, heavy = (serve_rate(m, load, load.rate * way).ttft_s for way in (1 / tpot, tpot))
            first = min(first[0], light * 1e3), max(first[1], heavy * 1e3)
    return {
        "ttft_ms": first,
        "tpot_ms": each,
        "total_tok_s": (least, min(total * rate, max(most, total))),
        "user_tok_s": (1e3 / each[1], 1e3 / each[0]),
    }
