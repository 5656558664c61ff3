"""How far off a prediction may be, and what it rests on."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tokroof.deployment.resolve import Deployment
from tokroof.deployment.tags import family
from tokroof.engines.constants import fitted
from tokroof.serving.steady import Served
from tokroof.workload import Load

BASES = {
    "measured": "measured on this GPU and engine",
    "relatives": "measured on relatives",
    "extrapolated": "extrapolated",
    "calibrated": "calibrated on your server",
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
_NEAR_SIZE, _NEAR_LOAD, _NEAR_LENGTH = 1.15, 1.3, 2.05  # ratios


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


@dataclass(frozen=True, slots=True, kw_only=True)
class Reference:
    """A published measurement."""

    source: str
    citation: str
    model: str
    parameters: int
    active_parameters: int
    gpu: str
    gpu_count: int
    engine: str
    engine_version: str
    weights: str
    bits: float
    users: int
    input_tokens: int
    output_tokens: int
    ttft_ms: float | None
    tpot_ms: float | None
    total_tok_s: float | None


@functools.cache
def _references() -> dict[tuple[str, int, str], list[Reference]]:
    index: dict[tuple[str, int, str], list[Reference]] = {}
    for figures in fitted()["references"]:
        known = Reference(**figures)
        index.setdefault((known.gpu, known.gpu_count, known.engine), []).append(known)
    return index


@functools.lru_cache(maxsize=8192)
def _alike(d: Deployment) -> list[Reference]:
    if d.speculation or d.host or d.layout.pp > 1 or d.device.grade == "user-described":
        return []
    return [
        known
        for known in _references().get((d.device.slug, d.layout.gpus, d.engine.name), ())
        if _ratio(known.parameters, d.model.parameters) < _NEAR_SIZE
        and _ratio(known.active_parameters, d.model.active_parameters) < _NEAR_SIZE
        and _ratio(known.bits, d.weights.bits) < _NEAR_SIZE
    ]


def _ratio(a: float, b: float) -> float:
    return max(a / b, b / a)


def nearest_reference(deployment: Deployment, load: Load) -> Reference | None:
    """A measurement on the same GPU and engine with nearly this model and load, if one ships."""
    if load.rate or (load.batch or 1) > 1:
        return None
    near = []
    for known in _alike(deployment):
        users = _ratio(known.users, load.users or 1)
        # One user's speed hardly depends on lengths below about a thousand tokens.
        slack = 1024 if known.users == 1 else 0
        prompt = _ratio(known.input_tokens + slack, load.context_tokens + load.input_tokens + slack)
        reply = _ratio(known.output_tokens + slack, load.output_tokens + slack)
        if users < _NEAR_LOAD and max(prompt, reply) < _NEAR_LENGTH:
            near.append(
                (
                    users * prompt * reply * _ratio(known.parameters, deployment.model.parameters),
                    known,
                )
            )
    return min(near, key=lambda pair: pair[0])[1] if near else None
