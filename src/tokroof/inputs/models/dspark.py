"""Reading data/dspark.toml: the published drafts that propose a block of tokens in one pass."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import Any

from tokroof.core.frozen import frozen
from tokroof.core.specs.model import Attention, Dense, LayerGroup, Model
from tokroof.inputs.files import shipped_toml


@frozen(kw_only=True)
class DSpark:
    """A row of the file, which describes its fields."""

    model_type: str
    hidden: int
    engines: Sequence[str]
    checkpoint: str
    is_bundled: bool = False
    layers: int
    attention: Mapping[str, Any] = field(default_factory=dict)
    mlp_width: int = 0
    experts: Mapping[str, int] = field(default_factory=dict)
    features: int
    markov_rank: int
    tokens: int

    def group(self, model: Model) -> LayerGroup:
        """The draft's layers, beside this model."""
        if self.attention:
            block = Dense.gated(model.hidden, self.mlp_width)
            return LayerGroup(count=self.layers, mixer=Attention(**self.attention), block=block)
        _, experts = model.expert_blocks[0]
        return LayerGroup(
            count=self.layers, mixer=_window_alone(model), block=replace(experts, **self.experts)
        )


@functools.cache
def dspark_drafts() -> tuple[DSpark, ...]:
    """Every row, in the order in which they are tried."""
    return tuple(DSpark(**row) for row in shipped_toml("dspark.toml")["drafts"])


def drafts_for(model: Model) -> list[DSpark]:
    """The drafts that were trained for this model, on any engine."""
    kind = model.model_type, model.hidden
    return [draft for draft in dspark_drafts() if (draft.model_type, draft.hidden) == kind]


def _window_alone(model: Model) -> Attention:
    """The model's plainest attention, without the entries that it compresses beside its window."""
    layer = min((layer for _, layer in model.attention), key=lambda layer: layer.parameters)
    width = layer.recent_width or layer.qk_dim
    return Attention(
        parameters=layer.parameters,
        heads=layer.heads,
        kv_heads=layer.kv_heads,
        qk_dim=width,
        v_dim=width,
        cache_width=width,
        latent=layer.latent,
        window=layer.recent or layer.window,
        residual_streams=layer.residual_streams,
    )
