"""One GPU's memory budget, by each engine's own rule."""

from dataclasses import dataclass

from tokroof.core.specs.model import Dense, Experts, Model
from tokroof.core.work import ACTIVATION_BYTES, count_offload, state_bytes, token_cache_bytes
from tokroof.engines.resolve import Deployment
from tokroof.inputs.constants import Coefficients
from tokroof.units import GIB, MIB

LARGEST_SHARE = 0.98  # the most that logged runs have started with
_MARGIN_OF_ACTIVATIONS = 0.75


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


def stage_share(deployment: Deployment) -> float:
    """The share of the layers on the fullest pipeline stage."""
    layers = deployment.model.layers
    return -(-layers // deployment.layout.pp) / layers


def cache_rates(deployment: Deployment) -> tuple[float, float, float, float]:
    """Bytes a token in full layers and in window layers, the window, and bytes of state."""
    full = windowed = windows = 0.0
    for count, attention in deployment.model.attention:
        size = 0 if attention.shares_cache else count * token_cache_bytes(deployment, attention)
        if attention.window and deployment.engine.window_cache:
            windowed += size
            windows += size * attention.window
        else:
            full += size
    offload = count_offload(deployment)
    share = stage_share(deployment) * (1 - offload.layers if offload else 1)
    state = state_bytes(deployment)
    draft = cache_rates(deployment.speculation.draft) if deployment.speculation else (0, 0)
    full = max(full * share + draft[0] + draft[1], 1)  # never 0, since capacities divide by it
    return full, windowed * share, windows / windowed if windowed else 1, state * share


def resident_weight_bytes(deployment: Deployment) -> float:
    """The weights on the fullest GPU."""
    stored, (tp, pp, _) = deployment.stored, deployment.layout
    offload = count_offload(deployment)
    layers = stored.dense + stored.experts
    if offload:
        layers -= stored.dense * offload.layers + stored.experts * offload.experts
    # llama.cpp leaves the input embedding on the CPU, and evens out its stages by size.
    if deployment.engine.name == "llamacpp":
        lookup = stored.lookup if deployment.device.kind in ("unified", "cpu") else 0
        size = (layers + stored.head + lookup) / (tp * pp)
    else:
        ends = (stored.head, stored.lookup + stored.towers)
        size = (layers * stage_share(deployment) + (sum(ends) if pp == 1 else max(ends))) / tp
    speculation = deployment.speculation
    return size + (resident_weight_bytes(speculation.draft) if speculation else 0)


def host_bytes(deployment: Deployment, max_context: int) -> float:
    """The system memory that offloaded weights take, with their part of one request's cache."""
    stored, offload = deployment.stored, count_offload(deployment)
    if offload is None:
        return 0
    cache = deployment.model.kv_bytes(max_context, deployment.cache.element_bytes)
    return (
        (stored.dense + cache) * offload.layers + stored.experts * offload.experts + stored.lookup
    )


def _widest_block(model: Model) -> float:
    return max(
        group.block.width * (group.block.chosen if isinstance(group.block, Experts) else 1)
        if isinstance(group.block, Dense | Experts)
        else model.hidden
        for group in model.groups
    )


def runtime_bytes(
    deployment: Deployment, k: Coefficients, step_tokens: float, max_seqs: float, max_context: int
) -> tuple[float, float]:
    """The peak of a step's activations, and everything else that the engine keeps resident."""
    model, tp = deployment.model, deployment.layout.tp
    width = _widest_block(model) / tp + model.hidden
    forward = k.activation_copies * ACTIVATION_BYTES * step_tokens * width
    if not deployment.flash_attention and model.attention:
        forward += 4 * step_tokens * max_context * max(a.heads for _, a in model.attention) / tp
    # llama.cpp reserves logits for every token of a step.
    rows = step_tokens if deployment.engine.name == "llamacpp" else min(max_seqs, step_tokens)
    graphs = 0 if deployment.setup.eager else k.graph_bytes
    resident = k.runtime_bytes + graphs + (k.collective_bytes if tp > 1 else 0)
    if deployment.engine.server and model.attention:  # rotary positions, up to the model's limit
        resident += ACTIVATION_BYTES * (model.max_context or 0) * model.attention[0][1].qk_dim
    return max(forward, k.sampler_bytes * rows * model.vocab), resident


def default_share(deployment: Deployment, token_budget: float, activation_bytes: float) -> float:
    """The engine's memory share when none is given."""
    engine, device = deployment.engine, deployment.device
    total = device.usable_bytes or 1
    if engine.memory == "static" and engine.memory_fraction == 1:
        # SGLang's reserve, with about 50 prefill graphs.
        graphs = 2 * engine.tier(device).largest_graph(deployment.layout.tp) + 400
        reserve_mib = 512 + 1.5 * max(token_budget, 2048) + 128 * deployment.layout.gpus + graphs
        return max(1 - max(reserve_mib, 10240 * (total > 60 * GIB)) * MIB / total, 0)
    margin = engine.margin_mib * MIB
    if margin and engine.name == "vllm":
        floor = 3 * margin if deployment.backend == "rocm" else margin
        margin = max(floor, int(_MARGIN_OF_ACTIVATIONS * activation_bytes))
    return max(engine.memory_fraction - margin / total, 0)


def cache_bytes(
    deployment: Deployment, share: float, weights: float, activations: float, resident: float
) -> float:
    """What is left for the cache at this memory share."""
    total = deployment.device.usable_bytes or 0
    free = total - weights - activations - resident
    if deployment.engine.memory == "free":
        return min(share * free, free)
    if deployment.engine.memory == "static":  # the reserve is meant to hold the activations
        return min(share * (total - resident) - weights, free)
    return free - (1 - share) * total
