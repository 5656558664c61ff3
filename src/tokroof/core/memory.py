"""What one GPU holds besides the KV cache. The engine's rule turns that into the cache's size."""

import dataclasses
import functools
from dataclasses import dataclass

from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.engine import Footprint
from tokroof.core.specs.model import Dense, Experts, Model
from tokroof.core.work import ACTIVATION_BYTES

_SCORE_BYTES = 4  # an attention score, where there is no flash attention


@dataclass(frozen=True, slots=True, kw_only=True)
class Memory:
    """The fullest GPU of a replica. The parts add up to `total_bytes` where the model fits."""

    total_bytes: float
    weight_bytes: float
    runtime_bytes: float  # activations, CUDA graphs, collectives
    unused_bytes: float  # what the engine's memory share leaves alone
    cache_bytes: float  # negative where the weights don't fit
    request_bytes: float  # the cache that one request of the longest length takes

    @property
    def short_bytes(self) -> float:
        """How much more memory it would take to fit; 0 where it does."""
        return max(self.request_bytes - self.cache_bytes, 0)


def footprint(
    deployment: Deployment, *, step_tokens: int, max_seqs: int, max_context: int
) -> Footprint:
    """The fullest GPU's memory, when the largest step has this many tokens."""
    return Footprint(
        total_bytes=deployment.device.usable_bytes or 0,
        weight_bytes=_weight_bytes(deployment),
        activation_bytes=_activation_bytes(deployment, step_tokens, max_seqs, max_context),
        resident_bytes=_resident_bytes(deployment),
    )


def host_bytes(deployment: Deployment, max_context: int) -> float:
    """The system memory that offloaded weights take, with their part of one request's cache."""
    stored, offload = deployment.stored, deployment.stages[0].offload
    if offload is None:
        return 0
    cache_bytes = deployment.model.kv_bytes(max_context, deployment.cache.element_bytes)
    layer_bytes = (stored.dense + cache_bytes) * offload.layer_share
    return layer_bytes + stored.experts * offload.expert_share + stored.lookup


def _weight_bytes(deployment: Deployment) -> float:
    stored, stage = deployment.stored, deployment.stages[0]
    if stage.offload:
        stored = dataclasses.replace(
            stored,
            dense=stored.dense * (1 - stage.offload.layer_share),
            experts=stored.experts * (1 - stage.offload.expert_share),
        )
    stage_bytes = deployment.engine.stage_weight_bytes(
        stored,
        stage.device,
        pp=deployment.layout.pp,
        layer_share=stage.layers / deployment.model.layers,
    )
    draft_bytes = _weight_bytes(deployment.speculation.draft) if deployment.speculation else 0
    return stage_bytes / stage.tp + draft_bytes


def _activation_bytes(
    deployment: Deployment, step_tokens: int, max_seqs: int, max_context: int
) -> float:
    """The peak of a step: in the widest layer, or in the sampler."""
    model, coeff, tp = deployment.model, deployment.coefficients, deployment.layout.tp
    width = _widest_block(model) / tp + model.hidden
    forward_bytes = coeff.activation_copies * ACTIVATION_BYTES * step_tokens * width
    if not deployment.flash_attention and model.attention:
        heads = max(layer.heads for _, layer in model.attention) / tp
        forward_bytes += _SCORE_BYTES * step_tokens * max_context * heads
    logit_rows = deployment.engine.logit_rows(step_tokens, max_seqs)
    return max(forward_bytes, coeff.sampler_bytes * logit_rows * model.vocab)


@functools.lru_cache(maxsize=1024)
def _widest_block(model: Model) -> float:
    def width(block: Dense | Experts | None) -> int:
        if isinstance(block, Experts):
            return block.width * block.chosen
        return block.width if block else model.hidden

    return max(width(group.block) for group in model.groups)


def _resident_bytes(deployment: Deployment) -> float:
    model, coeff = deployment.model, deployment.coefficients
    size = coeff.runtime_bytes
    if not deployment.setup.eager:
        size += coeff.graph_bytes
    if deployment.layout.tp > 1:
        size += coeff.collective_bytes
    if deployment.engine.is_server and model.attention:  # rotary positions, to the model's limit
        _, layer = model.attention[0]
        size += ACTIVATION_BYTES * (model.max_context or 0) * layer.qk_dim
    return size
