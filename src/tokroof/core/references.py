"""The published measurement nearest to an estimate."""

import functools
from dataclasses import dataclass

from tokroof.core.specs.load import Load
from tokroof.engines.resolve import Deployment
from tokroof.inputs.constants import fitted

_NEAR_SIZE, _NEAR_LOAD, _NEAR_LENGTH = 1.15, 1.3, 2.05  # ratios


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
