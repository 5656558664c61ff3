"""The KV cache that a request takes on one GPU."""

from typing import Annotated

from tokroof.core.arithmetic import NUMBERS, Arithmetic
from tokroof.core.frozen import frozen
from tokroof.core.specs.cache import CachedLayers, CacheNeeds, CachePlan, layer_token_bytes
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.marks import PER_GPU, Factor
from tokroof.units import MIB

__all__ = ["KVLayout", "cache_needs", "kv_layout", "layer_token_bytes"]


@frozen(slots=True, kw_only=True)
class KVLayout:
    """What the fullest GPU stores for a running request, with the engine's padding."""

    full_token_bytes: Annotated[float, Factor.PRECISION, PER_GPU]  # for each token
    window_token_bytes: Annotated[float, Factor.PRECISION, PER_GPU]  # for the last `window`
    window: float
    state_bytes: Annotated[float, PER_GPU]  # of recurrent layers, whatever the length
    block_tokens: float
    reuses_prefix: bool = False  # a prompt's start that was seen before isn't prefilled again
    shares_prefix: bool = False  # and running requests hold one copy of it between them
    kept_prompts: float = 0  # the most finished requests whose cache can be reused
    host_cache_bytes: float = 0  # this GPU's part of the system memory that keeps those

    def request_bytes(self, tokens: float, xp: Arithmetic = NUMBERS) -> float:
        """The cache that a request of this length takes."""
        window_bytes = self.window_token_bytes * xp.min(tokens, self.window)
        return self.full_token_bytes * tokens + window_bytes + self.state_bytes


def cache_needs(deployment: Deployment, *, max_context: int, token_budget: int) -> CacheNeeds:
    """What the fullest stage has to cache, for the model and for any draft."""
    stage, speculation = deployment.stages[0], deployment.speculation
    layer_share = stage.layers / deployment.model.layers
    if deployment.device.cards:  # mixed cards are sized as the mean of them
        layer_share = 1 / deployment.layout.pp
    if stage.offload:
        layer_share *= 1 - stage.offload.layer_share
    groups = _cached_layers(deployment, is_draft=False)
    if speculation:
        groups += _cached_layers(speculation.draft, is_draft=True)
    return CacheNeeds(
        model=deployment.model,
        device=deployment.device,
        cache=deployment.cache,
        groups=groups,
        layer_share=layer_share,
        pp=deployment.layout.pp,
        draft_tokens=deployment.draft_tokens,
        has_graphs=not deployment.setup.eager,
        max_context=max_context,
        token_budget=token_budget,
    )


def _cached_layers(deployment: Deployment, *, is_draft: bool) -> tuple[CachedLayers, ...]:
    tp = deployment.layout.tp
    return tuple(
        CachedLayers(group.count, group.mixer, tp, is_draft)
        for group in deployment.model.groups
        if group.mixer
    )


def kv_layout(deployment: Deployment, plan: CachePlan) -> KVLayout:
    """What the speed formulas need of a plan."""
    engine, model = deployment.engine, deployment.model
    reuses_prefix = engine.prefix_cache != "none" and (
        not model.state_elements or (engine.caches_recurrent_prefix and bool(model.attention))
    )
    return KVLayout(
        full_token_bytes=plan.full_token_bytes,
        window_token_bytes=plan.window_token_bytes,
        window=plan.window,
        state_bytes=plan.state_bytes,
        block_tokens=plan.block_tokens,
        reuses_prefix=reuses_prefix,
        shares_prefix=reuses_prefix and engine.prefix_cache == "blocks",
        kept_prompts=engine.kept_prompts,
        host_cache_bytes=engine.host_cache_mib * MIB / deployment.layout.gpus,
    )
