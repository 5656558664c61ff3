"""What would speed up a healthy server, each change tried on the predictor."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokroof.core.estimate import Estimate
from tokroof.core.predict import predict
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import MAX_USERS
from tokroof.core.specs.setup import Setup
from tokroof.engines.registry import rules_of
from tokroof.engines.resolve import resolve
from tokroof.errors import InputError
from tokroof.inputs.formats import weight_format
from tokroof.inputs.options import to_args

_LEAST_GAIN, _MOST_CHANGES = 1.05, 3
_QUALITY = "some answer quality"
_DEFAULTS = Setup()


@dataclass(frozen=True, kw_only=True)
class Change:
    """One change, and the factor by which it would raise the diagnosis's `speed`."""

    change: str
    args: tuple[str, ...]  # for `estimate`; none where a flag is dropped
    gain: float
    tok_s: float  # the measured speed times the gain
    costs: str | None


def _candidates(d: Deployment, e: Estimate) -> Iterator[tuple[str, dict[str, Any], str | None]]:
    if d.setup.eager:
        yield "CUDA graphs", {"eager": False}, None
    if d.host:
        yield "all layers on the GPU", {"cpu_layers": 0, "cpu_experts": 0, "host": None}, None
    if not d.engine.is_current:
        yield f"the current {d.engine.title}", {"engine_version": None, "engine_date": None}, None
    if not d.flash_attention:
        yield "flash attention", {"flash_attention": True}, None
    if d.engine.name == "transformers":
        yield "vLLM", {"engine": "vllm", "engine_version": None, "engine_date": None}, None
    if (e.queued or 0) >= 1:
        waiting = min(round((e.running or 0) + (e.queued or 0)), MAX_USERS)
        yield "a higher batch limit", {"max_seqs": max(waiting, e.max_seqs)}, "each user's speed"
        yield "a larger memory share", {"memory_fraction": 0.95}, None
    for name in map(rules_of(d).usual_format, (8, 4)):
        if weight_format(name).bits < 0.9 * d.weights.bits:
            yield f"{name} weights", {"weights": name, "weights_gib": None}, _QUALITY
    if d.cache.element_bytes >= 2 and rules_of(d).quantised_caches:
        yield "an 8-bit cache", {"kv_dtype": rules_of(d).quantised_caches[0]}, _QUALITY
    if d.device.link != "none":
        more = {"gpu_count": 2 * d.layout.gpus, "tp": None, "pp": None, "ep": None}
        yield f"{2 * d.layout.gpus} GPUs", more, "twice the hardware"


def helpful_changes(e: Estimate, speed: str, measured_tok_s: float) -> tuple[Change, ...]:
    """The changes that help most, the best first."""
    d, found = e.deployment, []
    for words, changes, costs in _candidates(d, e):
        try:
            tried = predict(
                resolve(d.model, d.device, dataclasses.replace(d.setup, **changes)), e.load
            )
        except InputError:
            continue
        gain = (getattr(tried, speed) or 0) / getattr(e, speed)
        if gain >= _LEAST_GAIN:
            args = tuple(to_args(dataclasses.replace(_DEFAULTS, **changes)))
            found.append(
                Change(change=words, args=args, gain=gain, tok_s=gain * measured_tok_s, costs=costs)
            )
    return tuple(sorted(found, key=lambda change: -change.gain)[:_MOST_CHANGES])
