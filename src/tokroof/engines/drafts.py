"""Speculative decoding's drafts: their shape, and how many of their tokens are accepted."""

import dataclasses
import itertools
import operator
import re
from typing import NamedTuple

from tokroof.core.remarks import remark
from tokroof.core.specs.deployment import BlockDraft, Layout
from tokroof.core.specs.formats import WeightFormat
from tokroof.core.specs.model import Attention, Dense, LayerGroup, Model
from tokroof.core.specs.setup import DSPARK, EAGLE3, HEADS, MTP, Setup
from tokroof.engines.base import EngineRules, Remarks
from tokroof.errors import InputError, UnsupportedError
from tokroof.inputs.models.dspark import DSpark, drafts_for, dspark_drafts

DEFAULT_DRAFT_TOKENS = 3


class Acceptance(NamedTuple):
    """The chance that a draft token is accepted, given that those before it were."""

    first: float
    decay: float = 1  # each later token's chance, over that of the one before

    def length(self, tokens: int) -> float:
        """The mean tokens that a step yields, the certain one included."""
        chances = (self.first * self.decay**position for position in range(tokens))
        return 1 + sum(itertools.accumulate(chances, operator.mul))

    def with_odds(self, factor: float) -> "Acceptance":
        """The same, with the first token's odds this many times as good."""
        accepted = self.first * factor
        return self._replace(first=accepted / (accepted + 1 - self.first))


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
_USUAL_MTP_ACCEPTANCE = Acceptance(0.75)
_USUAL_ACCEPTANCE = Acceptance(0.7)
# The odds of those published first tokens lie within this factor of their middle.
_ODDS_DOUBT = 2.25
_EAGLE3_VOCABULARY = 32_000  # its head scores only the commonest tokens
_EAGLE3_FEATURES = 3  # the model's hidden states that it fuses
_USUAL_MLP_RATIO = 3.5  # of a dense block's width to the hidden size
_VOCABULARY_SLACK = 0.01  # models of one family pad their vocabularies differently
# The classes of checkpoints that read a model's hidden states, and so can't run on their own.
_HEADS_CLASS = re.compile(r"DSpark|DFlash|Eagle", re.IGNORECASE)


class Draft(NamedTuple):
    """What to deploy beside a model."""

    method: str | None
    model: Model
    weights: str | None
    layout: Layout
    usual_tokens: int = DEFAULT_DRAFT_TOKENS
    block: BlockDraft | None = None
    repository: str | None = None
    is_bundled: bool = False


def draft_method(model: Model, asked: str) -> str:
    """The method that one of `DRAFT_HEAD_KINDS` means for this model."""
    if asked.lower() != HEADS:
        return asked.lower()
    return DSPARK if model.has_dspark else MTP if model.mtp_layers else EAGLE3


def _published_dspark(model: Model, engine_name: str) -> DSpark | None:
    """The published DSpark draft that this engine runs beside this model."""
    return next((draft for draft in drafts_for(model) if engine_name in draft.engines), None)


def choose_draft(
    model: Model,
    asked: Model | str,
    engine: EngineRules,
    weights: WeightFormat,
    layout: Layout,
    remarks: Remarks,
) -> Draft:
    """A draft model of its own, or a few more layers on top of this model."""
    local_weights = weights.name if weights.family in ("gguf", "mlx") else None
    if isinstance(asked, Model):
        if asked.has_dspark:
            raise UnsupportedError(
                f"{asked.reference} is a whole model with its DSpark draft; use --draft dspark.",
                field="draft",
            )
        if _HEADS_CLASS.search(asked.architecture or ""):
            raise UnsupportedError(
                f"{asked.name} drafts from a model's hidden states, and tokroof doesn't read such "
                "a checkpoint. Use --draft eagle3 or dspark if it is one of those; DFlash isn't "
                "modelled.",
                field="draft",
            )
        if abs(asked.vocab - model.vocab) > _VOCABULARY_SLACK * model.vocab:
            raise UnsupportedError(
                f"{asked.name} has {asked.vocab:,} tokens in its vocabulary and "
                f"{model.name} {model.vocab:,}; choose a draft of the same family.",
                field="draft",
            )
        if layout.tp > 1:
            remarks.notes.append(f"Each GPU holds a whole copy of the draft, {asked.name}.")
        return Draft(method=None, model=asked, weights=local_weights, layout=Layout())

    method = draft_method(model, asked)
    if method == DSPARK:
        return _dspark(model, engine, weights, layout, remarks)
    if method == EAGLE3:
        if _published_dspark(model, engine.name):
            remarks.notes.append(remark("This model also has a published draft: {draft} dspark."))
        return Draft(
            EAGLE3, _eagle3(model), weights=local_weights or "bf16", layout=Layout(layout.tp)
        )
    if model.has_dspark:
        cannot = f"use MTP with {model.reference}, which holds a DSpark draft in that layer's place"
        engine.refuse(cannot, fix="Use --draft dspark", option="draft", remarks=remarks)
    if not model.mtp_layers:
        remarks.warnings.append(
            f"{model.name}'s config declares no MTP layer; this assumes that the model has one."
        )
    layer = _mtp(model)
    return Draft(MTP, layer, weights=weights.name, layout=_layout_of(layer, layout))


def accept_lengths(
    model: Model, setup: Setup, method: str | None, tokens: int, remarks: Remarks
) -> tuple[float, ...]:
    """The mean tokens that a step yields. A guess is followed by a poor length and a good one."""
    if setup.accept_length is not None:
        if setup.accept_length > tokens + 1:
            raise InputError(
                f"--accept-length is {setup.accept_length:g}, but a draft of {tokens} tokens "
                f"yields at most {tokens + 1}; raise --draft-tokens.",
                field="accept_length",
            )
        return (setup.accept_length,)
    if setup.acceptance is not None:
        return (Acceptance(setup.acceptance).length(tokens),)
    usual = _USUAL_ACCEPTANCE
    if method == MTP:
        usual = _MTP_ACCEPTANCE.get(model.model_type or "", _USUAL_MTP_ACCEPTANCE)
    length, poor, good = (
        usual.with_odds(factor).length(tokens) for factor in (1, 1 / _ODDS_DOUBT, _ODDS_DOUBT)
    )
    remarks.notes.append(
        remark(
            "A guess: a step yields {length:.1f} tokens, and the ranges allow for {poor:.1f} to "
            "{good:.1f}; set {accept_length} to what your server logs.",
            length=length,
            poor=poor,
            good=good,
        )
    )
    return length, poor, good


def _layout_of(heads: Model, layout: Layout) -> Layout:
    """A draft's experts are spread over the ranks. A dense one has a copy on each."""
    has_ranks = layout.dp > 1 and heads.expert_blocks
    return layout._replace(pp=1) if has_ranks else Layout(layout.tp)


def _dspark(
    model: Model, engine: EngineRules, weights: WeightFormat, layout: Layout, remarks: Remarks
) -> Draft:
    if not (published := _published_dspark(model, engine.name)):
        known = ", ".join(each.checkpoint for each in dspark_drafts())
        fix = f"It knows {known}. Choose another --draft, or drop it"
        if engines := [name for each in drafts_for(model) for name in each.engines]:
            fix = f"Use --engine {' or '.join(engines)}"
        raise UnsupportedError(
            f"tokroof knows no DSpark draft for {model.name} on {engine.title}. {fix}.",
            field="draft",
        )
    remarks.notes.append(
        f"The draft is that of {published.checkpoint}. Every step checks its whole block; a "
        "server that trims blocks by their confidence can be faster under load."
    )
    heads = dataclasses.replace(_mtp(model), groups=(published.group(model),), other_parameters=0)
    if not published.is_bundled:
        heads = dataclasses.replace(heads, weights="bf16", fixed_expert_format=None)
    block = BlockDraft(
        projection_parameters=published.features * model.hidden**2,
        markov_parameters=published.markov_rank * model.vocab,
    )
    return Draft(
        DSPARK,
        heads,
        weights=weights.name if published.is_bundled else "bf16",
        layout=_layout_of(heads, layout),
        usual_tokens=published.tokens,
        block=block,
        repository=published.checkpoint,
        is_bundled=published.is_bundled,
    )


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
        block = Dense.gated(model.hidden, round(_USUAL_MLP_RATIO * model.hidden))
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
