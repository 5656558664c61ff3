"""Speculative decoding's drafts: their shape, and how many of their tokens are accepted."""

import dataclasses
import itertools
import operator
from typing import NamedTuple

from tokroof.core.remarks import remark
from tokroof.core.specs.deployment import Layout
from tokroof.core.specs.formats import WeightFormat
from tokroof.core.specs.model import Attention, Dense, LayerGroup, Model
from tokroof.core.specs.setup import EAGLE3, HEADS, MTP, Setup
from tokroof.engines.base import Remarks
from tokroof.errors import InputError, UnsupportedError


class Acceptance(NamedTuple):
    """The chance that a draft token is accepted, given that those before it were."""

    first: float
    decay: float = 1  # each later token's chance, over that of the one before

    def length(self, tokens: int) -> float:
        """The mean tokens that a step yields, the certain one included."""
        chances = (self.first * self.decay**position for position in range(tokens))
        return 1 + sum(itertools.accumulate(chances, operator.mul))


# These give the accept lengths that were published for each type's own MTP layer, at depths of 1
# to 3: by SemiAnalysis' InferenceX, and by LMSYS for DeepSeek-V3.
_MTP_ACCEPTANCE = {
    "deepseek_v3": Acceptance(0.72, 0.89),
    "deepseek_v32": Acceptance(0.72, 0.89),  # taken to be V3's
    "deepseek_v4": Acceptance(0.79, 0.77),
    "glm_moe_dsa": Acceptance(0.84, 0.94),
    "qwen3_5_moe": Acceptance(0.93, 0.93),
}
# For any other model, MTP's gives about the medians of those lengths.
_USUAL_ACCEPTANCE = {MTP: Acceptance(0.75), EAGLE3: Acceptance(0.7), None: Acceptance(0.7)}
_EAGLE3_VOCABULARY = 32_000  # its head scores only the commonest tokens
_EAGLE3_FEATURES = 3  # the model's hidden states that it fuses
_GATED_MLP_MATRICES = 3
_USUAL_MLP_RATIO = 3.5  # of a dense block's width to the hidden size
_VOCABULARY_SLACK = 0.01  # models of one family pad their vocabularies differently


class Draft(NamedTuple):
    """What to deploy beside a model."""

    method: str | None
    model: Model
    weights: str | None
    layout: Layout


def choose_draft(
    model: Model, asked: Model | str, weights: WeightFormat, layout: Layout, remarks: Remarks
) -> Draft:
    """A draft model of its own, or one more layer on top of this model."""
    local_weights = weights.name if weights.family in ("gguf", "mlx") else None
    if isinstance(asked, Model):
        if abs(asked.vocab - model.vocab) > _VOCABULARY_SLACK * model.vocab:
            raise UnsupportedError(
                f"{asked.name} has {asked.vocab:,} tokens in its vocabulary and "
                f"{model.name} {model.vocab:,}; choose a draft of the same family.",
                field="draft",
            )
        if layout.tp > 1:
            remarks.notes.append(f"Each GPU holds a whole copy of the draft, {asked.name}.")
        return Draft(method=None, model=asked, weights=local_weights, layout=Layout())

    method = asked.lower()
    if method == HEADS:
        method = MTP if model.mtp_layers else EAGLE3
    if method == EAGLE3:
        return Draft(
            EAGLE3, _eagle3(model), weights=local_weights or "bf16", layout=Layout(layout.tp)
        )
    if not model.mtp_layers:
        remarks.warnings.append(
            f"{model.name}'s config declares no MTP layer; this assumes that the model has one."
        )
    layer = _mtp(model)
    has_ranks = layout.dp > 1 and layer.expert_blocks
    own = layout._replace(pp=1) if has_ranks else Layout(layout.tp)
    return Draft(MTP, layer, weights=weights.name, layout=own)


def accept_length(
    model: Model, setup: Setup, method: str | None, tokens: int, remarks: Remarks
) -> float:
    """The mean tokens that a step yields, the certain one included."""
    if setup.accept_length is not None:
        if setup.accept_length > tokens + 1:
            raise InputError(
                f"--accept-length is {setup.accept_length:g}, but a draft of {tokens} tokens "
                f"yields at most {tokens + 1}; raise --draft-tokens.",
                field="accept_length",
            )
        return setup.accept_length
    if setup.acceptance is not None:
        return Acceptance(setup.acceptance).length(tokens)
    published = _MTP_ACCEPTANCE.get(model.model_type or "") if method == MTP else None
    length = (published or _USUAL_ACCEPTANCE[method]).length(tokens)
    remarks.notes.append(
        remark(
            "A guess: {share:.0%} of draft tokens are accepted, so a step yields {length:.1f} "
            "tokens; set {accept_length} to what your server logs.",
            share=(length - 1) / tokens,
            length=length,
        )
    )
    return length


def _last_layer(model: Model) -> LayerGroup:
    """One layer like the model's usual one. A hybrid's draft takes attention, not a state."""
    usual = max(model.groups, key=lambda group: group.count * bool(group.block))
    by_reach = sorted((layer for _, layer in model.attention), key=lambda layer: bool(layer.window))
    return LayerGroup(count=1, mixer=by_reach[0] if by_reach else usual.mixer, block=usual.block)


def _mtp(model: Model) -> Model:
    """One more layer, fed by a projection of a hidden state and an embedding, then the head."""
    return dataclasses.replace(
        model,
        groups=(_last_layer(model),),
        other_parameters=2 * model.hidden**2,
        lookup_parameters=0,
        tower_parameters=0,
        whole_items=False,
        host_parameters=0,
        host_bytes=0,
        stored=None,
    )


def _eagle3(model: Model) -> Model:
    """One dense layer, whatever the model's are, and a head for a smaller vocabulary."""
    layer = _last_layer(model)
    if not isinstance(layer.block, Dense):
        width = round(_USUAL_MLP_RATIO * model.hidden)
        block = Dense(parameters=_GATED_MLP_MATRICES * model.hidden * width, width=width)
        layer = dataclasses.replace(layer, block=block)
    if isinstance(layer.mixer, Attention):
        layer = dataclasses.replace(layer, mixer=dataclasses.replace(layer.mixer, window=None))
    vocabulary = min(model.vocab, _EAGLE3_VOCABULARY)
    return dataclasses.replace(
        _mtp(model),
        groups=(layer,),
        vocab=vocabulary,
        head_parameters=vocabulary * model.hidden,
        other_parameters=_EAGLE3_FEATURES * model.hidden**2,
        weights="bf16",
        fixed_expert_format=None,
    )
