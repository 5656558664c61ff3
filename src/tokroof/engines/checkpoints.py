"""Which checkpoint a launch command loads, and whether that runs the repository's own code."""

import os
from dataclasses import replace
from typing import NamedTuple

from tokroof.core.memory import Memory
from tokroof.core.specs.deployment import Deployment, Speculation
from tokroof.core.specs.model import Model
from tokroof.core.specs.setup import MTP
from tokroof.engines.refusals import (
    cuts_blocks,
    device_facts,
    is_refused,
    model_facts,
    weight_facts,
)
from tokroof.engines.registry import rules_of
from tokroof.engines.releases import Release
from tokroof.inputs.families import family_of
from tokroof.inputs.formats import weight_bytes, weight_format
from tokroof.inputs.models.catalog import builtin_or_none, find_builtin
from tokroof.inputs.repositories import repositories_of
from tokroof.units import show_bytes

MODEL_OPTIMIZER = "nvidia/"  # its checkpoints are made by NVIDIA's Model Optimizer
PLACEHOLDER = "PATH_TO_"  # starts each word of a command that the user must replace
_HEADS = f"{PLACEHOLDER}EAGLE3_HEADS"
_WITH_DSPARK = f"{PLACEHOLDER}CHECKPOINT_WITH_DSPARK"
# The two have the same size and run on the same kernels.
_STAND_INS = {"awq": "gptq", "gptq": "awq"}


class Checkpoint(NamedTuple):
    """What a server is told to load."""

    name: str  # a hub id, a path or a placeholder
    revision: str | None = None
    quant_method: str | None = None
    is_narrowed: bool = False  # the engine makes FP8 of it while it loads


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
    name = f"{PLACEHOLDER}{role}{weights}_{kind}".upper().replace("-", "_")
    notes.append(f"Replace {name} with a {kind} of {deployment.model.name} in {weights}.")
    return name


def choose_checkpoint(
    deployment: Deployment,
    notes: list[str],
    *,
    memory: Memory | None = None,
    can_narrow: bool = False,
    publisher: str = "",
    is_draft: bool = False,
) -> Checkpoint:
    """The model's own checkpoint, a published one in these weights, or else a placeholder.

    `can_narrow` says that the engine can make FP8 itself. With `publisher`, it loads only the
    quantised repositories whose id starts so.
    """
    model, weights = deployment.model, deployment.weights
    is_wide = weight_format(model.weights).family == "float" and not model.gguf
    is_same = weights.name == model.weights and not model.gguf
    draft = deployment.speculation
    if draft and draft.repository and draft.is_bundled and not (model.has_dspark and is_same):
        return _with_dspark(deployment, draft.repository, notes)
    if is_same or (is_wide and weights.family == "float"):
        return Checkpoint(location(model), model.revision, model.quant_method)
    if published := _published(deployment, memory, publisher, notes):
        return published
    if can_narrow and is_wide and weights.name == "fp8":
        return Checkpoint(location(model), model.revision, is_narrowed=True)
    return Checkpoint(placeholder(deployment, "checkpoint", notes, is_draft=is_draft))


def _published(
    deployment: Deployment, memory: Memory | None, publisher: str, notes: list[str]
) -> Checkpoint | None:
    """A repository in these weights, unless there is a reason to think that it wouldn't start."""
    weights, by_format = deployment.weights.name, repositories_of(deployment.model)
    stored = weights if weights in by_format else _STAND_INS.get(weights, "")
    repository = by_format.get(stored)
    if not repository or not repository.startswith(publisher) or not _splits(deployment):
        return None
    known = builtin_or_none(repository)
    likely = known or replace(
        deployment.model,
        weights=stored,
        quant_method="modelopt" if repository.startswith(MODEL_OPTIMIZER) else None,
    )
    if _is_refused(deployment, likely):
        return None
    size = " It may keep some layers wider; give it as the model for its exact size."
    if known:
        known_bytes, own_bytes = (
            weight_bytes(known, weight_format(known.weights)).total,
            deployment.stored.total,
        )
        extra_bytes = (known_bytes - own_bytes) / deployment.layout.gpus
        if memory and extra_bytes > memory.cache_bytes - memory.request_bytes:
            notes.append(
                f"The published {repository} has {show_bytes(known_bytes)}, too much here."
            )
            return None
        real, assumed = show_bytes(known_bytes), show_bytes(own_bytes)
        size = f" It has {real}, not {assumed}; give it as the model." if real != assumed else ""
    instead = f", which runs as {weights} does" if stored != weights else ""
    notes.append(f"{repository} is a published {stored} checkpoint{instead}.{size}")
    is_unread_gptq = stored == "gptq" and not known
    if is_unread_gptq and _is_refused(deployment, replace(likely, activation_order=True)):
        notes.append(
            f"That also shows whether it uses activation order, which {deployment.engine.title} "
            f"{deployment.engine.version} can't load."
        )
    return Checkpoint(repository, quant_method=likely.quant_method)


def _is_refused(deployment: Deployment, checkpoint: Model) -> bool:
    """Whether the engine can't load a checkpoint that was made in this way."""
    device = deployment.device
    own = weight_facts(checkpoint, device, weight_format(checkpoint.weights))
    facts = device_facts(device) | model_facts(checkpoint) | own
    return is_refused(rules_of(deployment), facts, "weights")


def _splits(deployment: Deployment) -> bool:
    """Whether an FP8 checkpoint would split over these GPUs even if it is scaled in blocks."""
    model, layout = deployment.model, deployment.layout
    # A shared expert is about as wide as the others, and is sliced whatever the expert layout.
    if any(b.shared_parameters >= b.expert_parameters for _, b in model.expert_blocks):
        layout = layout._replace(ep=1)
    return deployment.weights.name != "fp8" or not cuts_blocks(model, layout)


def _with_dspark(deployment: Deployment, repository: str, notes: list[str]) -> Checkpoint:
    """The release of this model that holds its draft too, for a checkpoint that doesn't."""
    model, bundle = deployment.model, find_builtin(repository)
    builtin = None if model.revision else builtin_or_none(model.hub_id or "")
    if builtin and builtin.name == bundle.name and deployment.weights.name == bundle.weights:
        notes.append(f"{repository} is this model with its DSpark draft.")
        return Checkpoint(repository, quant_method=bundle.quant_method)
    notes.append(
        f"Replace {_WITH_DSPARK} with a {deployment.weights.name} checkpoint of this model that "
        f"holds the DSpark layers, as {repository} does."
    )
    return Checkpoint(_WITH_DSPARK)


def draft_checkpoint(speculation: Speculation, notes: list[str]) -> str | None:
    """Where the draft's weights are, unless they are in the model's checkpoint."""
    if speculation.method is None:
        return choose_checkpoint(speculation.draft, notes, is_draft=True).name
    if speculation.method == MTP or speculation.is_bundled:
        return None
    if speculation.repository:
        return speculation.repository
    notes.append(f"Replace {_HEADS} with EAGLE-3 heads that were trained for this model.")
    return _HEADS


def trusts_remote_code(
    deployment: Deployment, checkpoint: Checkpoint, accepts: Release, notes: list[str]
) -> bool:
    """Whether the server must run the repository's own code to start. If so, a note says why."""
    model, engine = deployment.model, deployment.engine
    if family_of(model).own_tokenizer:
        why = "its tokenizer is its own code"
    elif "AutoConfig" in model.remote_classes and model.model_type not in accepts.model_types:
        why = f"{engine.title} {engine.version} may have no class of its own for its config"
    else:
        return False
    notes.append(
        f"The command trusts remote code, because {why}. That runs Python from "
        f"{checkpoint.name}, so read it first."
    )
    return True
