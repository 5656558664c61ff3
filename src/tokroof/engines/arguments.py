"""The values that several engines' launch commands give in the same way."""

import math
import os
from collections.abc import Mapping

from tokroof.core.estimate import Estimate
from tokroof.core.specs.deployment import Deployment, Speculation
from tokroof.core.specs.model import Model
from tokroof.core.specs.setup import MTP
from tokroof.engines.registry import rules_of
from tokroof.inputs.formats import weight_format

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_HEADS = "PATH_TO_EAGLE3_HEADS"


def location(model: Model) -> str:
    """The hub id, or the folder or file that the model was read from."""
    path = os.path.expanduser(model.reference)  # noqa: PTH111 (Path would drop a leading ./)
    if path.lower().endswith(".json"):
        path = os.path.dirname(path) or "."  # noqa: PTH120
    found = model.hub_id or path
    return f"./{found}" if found.startswith("-") else found


def placeholder(deployment: Deployment, kind: str, notes: list[str], *, is_draft: bool) -> str:
    """A name for the user to replace with the path of a checkpoint or a GGUF."""
    weights, role = deployment.weights.name, "DRAFT_" if is_draft else ""
    name = f"PATH_TO_{role}{weights}_{kind}".upper().replace("-", "_")
    notes.append(f"Replace {name} with a {kind} of {deployment.model.name} in {weights}.")
    return name


def quantises_online(deployment: Deployment) -> bool:
    """Whether the engine itself narrows a 16-bit checkpoint to FP8 as it loads."""
    model = deployment.model
    is_wide = weight_format(model.weights).family == "float" and not model.gguf
    can_narrow = "weights" in rules_of(deployment).FLAGS
    return is_wide and can_narrow and deployment.weights.name == "fp8"


def checkpoint(deployment: Deployment, notes: list[str], *, is_draft: bool = False) -> str:
    """The model's own checkpoint if the engine can run it in these weights, or a placeholder."""
    model, weights = deployment.model, deployment.weights
    both_floats = weight_format(model.weights).family == weights.family == "float"
    is_same = (weights.name == model.weights or both_floats) and not model.gguf
    if is_same or quantises_online(deployment):
        return location(model)
    return placeholder(deployment, "checkpoint", notes, is_draft=is_draft)


def draft_checkpoint(speculation: Speculation, notes: list[str]) -> str | None:
    """Where the draft's weights are. MTP needs none: its layer is in the model's checkpoint."""
    if speculation.method is None:
        return checkpoint(speculation.draft, notes, is_draft=True)
    if speculation.method == MTP:
        return None
    notes.append(f"Replace {_HEADS} with EAGLE-3 heads that were trained for this model.")
    return _HEADS


def dtype(deployment: Deployment) -> str | None:
    """The activations' type, unless the engine would choose it anyway."""
    weights = deployment.weights.name
    if weights in _DTYPES:
        return _DTYPES[weights] if weights != deployment.model.weights else None
    return None if deployment.device.bf16 else "float16"


def cache_dtype(deployment: Deployment, spellings: Mapping[str, str]) -> str | None:
    """The cache type, unless it is the 16 bits that the engine would take anyway."""
    cache = deployment.cache
    if cache.element_bytes < 2:
        return spellings.get(cache.name, cache.name)
    return spellings.get("bf16") if deployment.model.kv_dtype else None


def above_one(count: int) -> int | None:
    """A parallel size, which needs no flag where it is 1."""
    return count if count > 1 else None


def fraction(share: float) -> str:
    """A memory fraction to three places, rounded down, and never the whole."""
    return f"{min(math.floor(share * 1000 + 1e-6), 999) / 1000:g}"


def allow_long_context(estimate: Estimate, variable: str) -> list[str]:
    """The environment variable that lifts the model's length limit, where it must be lifted."""
    limit = estimate.deployment.model.max_context
    return [f"{variable}=1"] if limit and estimate.max_context > limit else []
