"""What one GPU holds besides the KV cache. The engine's rule turns that into the cache's size."""

import dataclasses
import functools

from tokroof.core.frozen import frozen
from tokroof.core.host_memory import stored_table_bytes, table_bytes
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.engine import Engine, Footprint
from tokroof.core.specs.model import Dense, Experts, Model
from tokroof.core.specs.setup import DSPARK, MTP
from tokroof.core.work import ACTIVATION_BYTES
from tokroof.units import GIB

_SCORE_BYTES = 4  # an attention score, where there is no flash attention
# CUDA on a machine such as the DGX Spark reports all that the kernel has: 121 GiB of 128 GB.
_POOL_SHARE = 121 / 128
# A CUDA context, with a little to spare. It is smaller before Ampere, which brought BF16.
_CONTEXT_BYTES = GIB / 2
_OLD_CONTEXT_BYTES = GIB / 4
_LEAST_8BIT = 8
_SPARSE_KERNEL_HEADS = 64
_MLA_ROTARY_DIM = 64


@frozen(slots=True, kw_only=True)
class Memory:
    """The fullest GPU of a replica. The parts add up to `total_bytes` where the model fits."""

    total_bytes: float
    weight_bytes: float
    runtime_bytes: float  # activations, CUDA graphs, collectives, and any pool of states
    unused_bytes: float  # what the engine's memory share leaves alone
    cache_bytes: float  # negative where the weights don't fit
    request_bytes: float  # the cache that the engine counts for one request of the longest length
    short_bytes: float  # how much more memory it would take to fit; 0 where it does
    shortfall: str | None = None  # what is short, where that isn't the cache for one request


def takes_system_memory(deployment: Deployment) -> bool:
    """Whether the engine's memory share is of a pool that the operating system needs too."""
    device = deployment.device
    return deployment.engine.is_server and device.kind == "unified" and device.vendor == "NVIDIA"


def footprint(
    deployment: Deployment, *, step_tokens: int, max_seqs: int, max_context: int
) -> Footprint:
    """The fullest GPU's memory, when the largest step has this many tokens."""
    device, model = deployment.device, deployment.model
    total_bytes = device.usable_bytes or 0
    if takes_system_memory(deployment):
        total_bytes = max(total_bytes, (device.memory_gb or 0) * GIB * _POOL_SHARE)
    has_towers = bool(model.tower_parameters) and not deployment.setup.text_only
    activation_bytes = _activation_bytes(deployment, step_tokens, max_seqs, max_context)
    if has_towers and deployment.engine.profiles_towers:
        activation_bytes = _with_encoder(deployment, step_tokens, activation_bytes)
    workspace_bytes = deployment.engine.workspace_bytes(model, step_tokens, max_context)
    context_bytes = _CONTEXT_BYTES if device.bf16 else _OLD_CONTEXT_BYTES
    return Footprint(
        total_bytes=total_bytes,
        weight_bytes=_weight_bytes(deployment),
        activation_bytes=activation_bytes,
        resident_bytes=_resident_bytes(deployment, max_seqs) + workspace_bytes,
        context_bytes=context_bytes if deployment.engine.is_server else 0,
        has_towers=has_towers,
    )


def size_allowance(deployment: Deployment) -> float:
    """The share by which a hybrid model's 4-bit layers are taken to pass the format's least size.

    Their publishers use small groups, or leave the mixers in 16 bits. A known size needs none.
    """
    model, weights = deployment.model, deployment.weights
    is_guess = weights.name != model.weights and not deployment.setup.weights_gib
    is_hybrid_4bit = model.state_elements and weights.bits < _LEAST_8BIT
    return deployment.coefficients.size_allowance if is_guess and is_hybrid_4bit else 0


def _weight_bytes(deployment: Deployment, *, shares_head: bool = False) -> float:
    stored, stage = deployment.stored, deployment.stages[0]
    if deployment.setup.text_only and not deployment.engine.loads_unused_towers(deployment.model):
        stored = dataclasses.replace(stored, towers=0)
    if shares_head:
        stored = dataclasses.replace(stored, head=0)
    dense_scale = expert_scale = 1 + size_allowance(deployment)
    if (deployment.model.fixed_expert_format or deployment.weights.family) == "mxfp4":
        splits = deployment.layout.expert_tp
        expert_scale = deployment.engine.mxfp4_padding(deployment.model, stage.device, splits)
    if stage.offload:
        dense_scale *= 1 - stage.offload.layer_share
        expert_scale *= 1 - stage.offload.expert_share
    if stage.dp > 1:  # every rank has all the rest, and its share of the experts
        experts = deployment.model.expert_blocks[0][1].experts
        expert_scale *= (1 + stage.spare_experts / experts) / stage.dp
    if (dense_scale, expert_scale) != (1, 1):
        stored = dataclasses.replace(
            stored, dense=stored.dense * dense_scale, experts=stored.experts * expert_scale
        )
    stage_bytes = deployment.engine.stage_weight_bytes(
        stored,
        stage.device,
        pp=deployment.layout.pp,
        layer_share=stage.layers / deployment.model.layers,
    )
    if stage.device.shares_memory:
        in_file_bytes = stored_table_bytes(deployment) if deployment.setup.weights_gib else 0
        stage_bytes += table_bytes(deployment) - in_file_bytes
    draft_bytes = 0.0
    if speculation := deployment.speculation:
        shares_head = speculation.method in (MTP, DSPARK)
        draft_bytes = _weight_bytes(speculation.draft, shares_head=shares_head)
        draft_bytes += speculation.block.weight_bytes if speculation.block else 0
    return stage_bytes / stage.tp + draft_bytes


def _activation_bytes(
    deployment: Deployment, step_tokens: int, max_seqs: int, max_context: int
) -> float:
    """The peak of a step: in the widest layer, or in the sampler."""
    model, coeff, tp = deployment.model, deployment.coefficients, deployment.layout.tp
    width = _widest_block(model) / tp + model.hidden
    if deployment.layout.ep < deployment.layout.stage_gpus:  # sliced experts take all ranks' tokens
        width += (deployment.layout.dp - 1) * model.hidden
    if deployment.engine.is_server:
        width = max(width, _sparse_attention_width(model, tp))
    forward_bytes = coeff.activation_copies * ACTIVATION_BYTES * step_tokens * width
    if not deployment.flash_attention and model.attention:
        heads = max(layer.heads for _, layer in model.attention) / tp
        forward_bytes += _SCORE_BYTES * step_tokens * max_context * heads
    logit_rows = deployment.engine.logit_rows(step_tokens, max_seqs)
    return max(forward_bytes, coeff.sampler_bytes * logit_rows * model.vocab)


def _with_encoder(deployment: Deployment, step_tokens: int, text_bytes: float) -> float:
    """The peak when a step's worth of the largest images is encoded first, and the result kept."""
    model = deployment.model
    tokens = max(step_tokens, model.item_tokens)
    copies = deployment.coefficients.activation_copies
    encoder_bytes = copies * ACTIVATION_BYTES * tokens * model.encoder_width / deployment.layout.tp
    return max(text_bytes, encoder_bytes) + ACTIVATION_BYTES * tokens * model.hidden


@functools.lru_cache(maxsize=1024)
def _widest_block(model: Model) -> float:
    def width(block: Dense | Experts | None) -> int:
        if isinstance(block, Experts):
            return block.width * block.chosen
        return block.width if block else model.hidden

    return max(width(group.block) for group in model.groups)


@functools.lru_cache(maxsize=1024)
def _sparse_attention_width(model: Model, tp: int) -> float:
    """Sparse MLA has a query and an output as wide as a cache entry for each head, with padding."""
    widths = (
        max(layer.heads / tp, _SPARSE_KERNEL_HEADS) * 2 * layer.entry_width
        + layer.residual_streams * model.hidden
        for _, layer in model.attention
        if layer.latent and layer.attended
    )
    return max(widths, default=0)


def _resident_bytes(deployment: Deployment, max_seqs: int) -> float:
    engine, coeff = deployment.engine, deployment.coefficients
    size = coeff.runtime_bytes
    if not deployment.setup.eager:
        decode_tokens = max_seqs * (1 + deployment.draft_tokens)
        size += coeff.graph_bytes * engine.share_of_graphs(decode_tokens)
    if deployment.layout.stage_gpus > 1:
        size += coeff.collective_bytes
    if engine.is_server:
        size += _rotary_bytes(deployment.model, engine)
    return size


@functools.lru_cache(maxsize=1024)
def _rotary_bytes(model: Model, engine: Engine) -> float:
    """A table of angles for every position, for each size of head."""
    dims = {_MLA_ROTARY_DIM if layer.latent else layer.qk_dim for _, layer in model.attention}
    return ACTIVATION_BYTES * engine.rotary_positions(model) * sum(dims)
