"""Matching a set-up against data/refusals.toml, which says what each engine won't start.

A set-up is described by facts, such as `gpu=ampere` and `cache=fp8`. The functions whose names
end in `_facts` make them, and so define what a row may ask.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from tokroof.core.frozen import frozen
from tokroof.core.specs.deployment import Layout
from tokroof.core.specs.device import Device
from tokroof.core.specs.formats import CacheFormat, WeightFormat
from tokroof.core.specs.model import Attention, Dense, Model, Recurrent
from tokroof.core.specs.setup import Setup
from tokroof.engines.base import EngineRules, Remarks
from tokroof.engines.drafts import draft_method
from tokroof.engines.tags import family
from tokroof.inputs.files import shipped_toml

Facts = frozenset[str]

BLOCK = 128  # the weights that share a scale, in block FP8 and in the usual AWQ
_FINEST_BLOCK = 32  # the shortest product that FP8 tensor cores take
_VOCABULARY_PADDING = 64
_USUAL_HEAD_SIZES = (64, 128, 256)


@frozen(kw_only=True)
class Refusal:
    """One row of the table, whose header explains the fields."""

    when: tuple[Facts, ...]
    unless: tuple[Facts, ...]
    since: tuple[int, ...] = ()
    until: tuple[int, ...] = ()
    tp_divides: int = 0
    cannot: str = ""
    doubt: str = ""
    fix: str
    option: str
    source: str

    def applies(self, facts: Facts, tp: int) -> bool:
        if any(map(facts.isdisjoint, self.when)) or (self.tp_divides and not self.tp_divides % tp):
            return False
        return not self.unless or any(map(facts.isdisjoint, self.unless))


def facts_of(key: str, *values: object) -> Facts:
    """A fact for each value. None and False are left out, so that a value can be conditional."""
    return frozenset(f"{key}={value}" for value in values if value)


def _refusal(row: dict[str, Any]) -> Refusal:
    def conditions(name: str) -> tuple[Facts, ...]:
        return tuple(facts_of(key, *values) for key, values in row.get(name, {}).items())

    fields: dict[str, Any] = row | {name: conditions(name) for name in ("when", "unless")}
    fields |= {name: tuple(row.get(name, ())) for name in ("since", "until")}
    return Refusal(**fields)


@functools.lru_cache(maxsize=256)
def refusals_of(engine: EngineRules) -> tuple[Refusal, ...]:
    """The rows for this version. A build that isn't a release may be ahead of its number."""
    rows = map(_refusal, shipped_toml("refusals.toml").get(engine.name, ()))
    reached = (row for row in rows if row.since <= engine.release)
    return tuple(
        row
        for row in reached
        if not row.until or (engine.is_release and engine.release < row.until)
    )


@functools.lru_cache(maxsize=8192)
def matching(engine: EngineRules, facts: Facts, tp: int = 1) -> tuple[Refusal, ...]:
    """The rows that apply. Many set-ups share their facts, so a plan seldom reads the rows."""
    return tuple(row for row in refusals_of(engine) if row.applies(facts, tp))


def is_refused(engine: EngineRules, facts: Facts, option: str) -> bool:
    """Whether these facts alone rule out the value that they give this option."""
    return any(row.cannot and row.option == option for row in matching(engine, facts))


def report(
    engine: EngineRules, rows: Iterable[Refusal], names: Mapping[str, object], remarks: Remarks
) -> None:
    """Refuse the set-up, or warn about it. `names` fills in each row's sentences."""
    for row in rows:
        fix = row.fix.format_map(names)
        if row.cannot:
            engine.refuse(row.cannot.format_map(names), fix=fix, option=row.option, remarks=remarks)
        else:
            remarks.doubt(f"{engine.title} {row.doubt.format_map(names)}. {fix}.", row.option)


@functools.lru_cache(maxsize=1024)
def device_facts(device: Device) -> Facts:
    """`gpu` is the vendor and the family, as engines/tags.py names it. `chip` is finer."""
    gpu = facts_of("gpu", device.kind != "cpu" and device.vendor.lower(), family(device))
    return gpu | facts_of("capability", device.capability) | facts_of("chip", device.architecture)


@functools.lru_cache(maxsize=1024)
def model_facts(model: Model) -> Facts:
    """`model_type` is that of the whole config, and that of its text decoder."""
    has_states = any(isinstance(group.mixer, Recurrent) for group in model.groups)
    return facts_of("model_type", model.model_type, model.text_model_type).union(
        facts_of("parts", model.tower_parameters and "towers", has_states and "states"),
        *(_attention_facts(layer) for _, layer in model.attention),
    )


def _attention_facts(layer: Attention) -> Facts:
    if layer.latent:
        kinds = facts_of("attention", "mla", layer.attended and "sparse-mla")
    else:
        kinds = facts_of(
            "attention",
            layer.qk_dim > _USUAL_HEAD_SIZES[-1] and "wide-heads",
            layer.qk_dim not in _USUAL_HEAD_SIZES and "odd-heads",
            layer.v_dim < layer.qk_dim and "narrow-values",
        )
    return kinds | facts_of("heads", layer.heads)


@functools.lru_cache(maxsize=4096)
def weight_facts(model: Model, device: Device, weights: WeightFormat) -> Facts:
    """`weights` is each format in use, and its family. `dtype` is that of the activations."""
    is_checkpoint = weights.name == model.weights
    has_blocks = is_checkpoint and model.weight_block and "block-fp8"
    dtype = weights.name if weights.family == "float" else "bf16" if device.bf16 else "fp16"
    methods = (model.quant_method, model.activation_order and "activation-order")
    return facts_of("dtype", dtype).union(
        facts_of("weights", weights.name, weights.family, model.fixed_expert_format, has_blocks),
        facts_of("arithmetic", "native" if weights.native_flops(device) else "weight-only"),
        facts_of("quant_method", *methods if is_checkpoint else ()),
    )


def cache_facts(cache: CacheFormat) -> Facts:
    return frozenset((f"cache={cache.name}",))


@functools.lru_cache(maxsize=4096)
def layout_facts(model: Model, layout: Layout) -> Facts:
    """`split` is a pipeline, and whatever tensor parallelism doesn't divide evenly.

    `ranks` is what a layout with DP attention has.
    """
    tp, expert_tp = layout.tp, layout.expert_tp
    dense_widths = [group.block.width for group in model.groups if isinstance(group.block, Dense)]
    dense_widths += [a.heads * a.v_dim for _, a in model.attention if not a.latent]
    for _, block in model.expert_blocks:  # shared experts are split as one dense block
        dense_widths.append(block.shared_parameters // block.expert_parameters * block.width)
    # Experts that were released in a format of their own have no FP8 blocks.
    expert_widths = [b.width for _, b in model.expert_blocks if not model.fixed_expert_format]
    padded_vocabulary = math.ceil(model.vocab / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    ranks = facts_of(
        "ranks",
        "several",
        tp > 1 and "split",
        1 < layout.ep < layout.stage_gpus and "partly-spread-experts",
        layout.redundant_experts is not None and "balanced",
    )
    return (ranks if layout.dp > 1 else frozenset()) | facts_of(
        "split",
        layout.pp > 1 and "pipeline",
        padded_vocabulary % tp and "vocabulary",
        _cuts(dense_widths, tp, scale_block(model)) and "dense-blocks",
        _cuts(expert_widths, expert_tp, scale_block(model)) and "expert-blocks",
        _cuts(expert_widths, expert_tp, _FINEST_BLOCK) and "expert-blocks-finely",
    )


def scale_block(model: Model) -> int:
    """The weights that share a scale: the checkpoint's own number, or the usual one."""
    return model.weight_block or BLOCK


def cuts_blocks(model: Model, layout: Layout) -> bool:
    """Whether the layout would cut through the blocks of a block-FP8 or AWQ checkpoint."""
    cuts = facts_of("split", "dense-blocks", "expert-blocks")
    return not cuts.isdisjoint(layout_facts(model, layout))


def _cuts(widths: Iterable[int], ways: int, block: int) -> bool:
    """A width that is no multiple of `BLOCK` doesn't count: publishers leave it unquantised."""
    # `ways` is 0 where --ep is above --tp, which the layout's own check refuses afterwards.
    return any(width % BLOCK == 0 and width % (max(ways, 1) * block) for width in widths)


def setup_facts(model: Model, setup: Setup) -> Facts:
    """`draft` is a model, or heads and their method. `serving` is batch overlap, or two pools."""
    serving = facts_of(
        "serving", setup.batch_overlap and "overlap", setup.prefill_workers and "pools"
    )
    if isinstance(setup.draft, Model):
        is_other = setup.draft.vocab != model.vocab
        return serving | facts_of("draft", "model", is_other and "other-vocabulary")
    if setup.draft:
        return serving | facts_of("draft", "heads", draft_method(model, setup.draft))
    return serving
