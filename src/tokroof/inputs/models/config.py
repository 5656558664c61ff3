"""A Hugging Face config.json as a model's shape. No weights are read and no code is run."""

import json
import re
from dataclasses import replace
from typing import Any

from tokroof.core.specs.model import Model, group_layers
from tokroof.errors import InputError
from tokroof.inputs.models.fields import Fields, Trait, model_types
from tokroof.inputs.models.layers import read_layers, require_context
from tokroof.inputs.models.ngrams import read_ngrams
from tokroof.inputs.models.quantization import with_quantization
from tokroof.inputs.models.towers import tower_fields
from tokroof.units import show_bytes

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_DTYPES = {"float16": "fp16", "float32": "fp32"}
_GENERATING = ("CausalLM", "ConditionalGeneration", "LMHeadModel", "ChatModel")
_ENCODERS = ("bert", "berta", "electra", "mpnet", "t5", "bart", "whisper", "clip", "vit", "siglip")
# Defaults that decide a model's size. A saved config states them, unless it is a nested one.
_SIZING = (
    "num_attention_heads",
    "swa_num_attention_heads",
    "num_key_value_heads",
    "swa_num_key_value_heads",
    "intermediate_size",
    "vocab_size",
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
)


def read_config(config: Any, name: str, source: str, quant_config: Any = None) -> Model:
    """The model of a parsed config.json, and of the hf_quant_config.json beside it."""
    if not isinstance(config, dict):
        raise InputError(f"{source} is not a JSON object; give the model's config.json.")
    outer = Fields(config, source)
    text = next(filter(None, map(outer.section, _TEXT_SECTIONS)), config)
    stated_type = _stated_type(config, text)
    model_type = _known_type(outer, text, stated_type)
    outer_type = str(config.get("model_type") or "").strip().lower()[:60]
    # A wrapper may hold these for its text model.
    passed = {
        key: outer.stated[key] for key in ("tie_word_embeddings", "dtype") if key in outer.stated
    }
    fields = Fields(
        text | {key: value for key, value in passed.items() if value is not None},
        source,
        model_type,
    )
    _refuse_encoder(outer, model_type)
    if Trait.ONE_PART_LAYERS in fields.traits and isinstance(fields.get("layer_types"), list | str):
        fields.stated["num_hidden_layers"] = len(
            fields.get("layer_types")
        )  # as transformers counts them
    if model_type not in model_types():
        _require_common_fields(fields, model_type)

    hidden, layers, vocab = fields.hidden, read_layers(fields), fields.size("vocab_size")
    tied = fields.flag("tie_word_embeddings") and Trait.NEVER_TIED not in fields.traits
    embedding = fields.size("word_embed_proj_dim", hidden)
    per_layer = fields.layers * fields.optional("hidden_size_per_layer_input")
    lookup = 0 if tied else vocab * embedding
    lookup += per_layer * fields.optional("vocab_size_per_layer_input")
    if Trait.LEARNED_POSITIONS in fields.traits:
        lookup += hidden * fields.size("max_position_embeddings")
    other = fields.norm + hidden * per_layer + (vocab if fields.flag("lm_head_bias") else 0)
    if embedding != hidden:
        other += 2 * hidden * embedding
    ngrams = read_ngrams(outer, fields)
    other += ngrams.projection_parameters
    model = Model(
        name=name,
        reference=source,
        architecture=next(map(str, outer.items("architectures")), None),
        model_type=outer_type or stated_type or None,
        text_model_type=stated_type if outer_type and stated_type != outer_type else None,
        remote_classes=tuple(sorted(outer.section("auto_map"))),
        rope_type=_rope_type(fields),
        rope=_rope_settings(fields),
        hidden=hidden,
        vocab=vocab,
        groups=group_layers(layers),
        head_parameters=vocab * embedding,
        lookup_parameters=lookup,
        other_parameters=other,
        **tower_fields(outer, fields),
        host_parameters=ngrams.table_parameters,
        host_bytes=ngrams.table_parameters * ngrams.table_bits / 8,
        mtp_layers=fields.mtp_layers,
        has_dspark=bool(fields.optional("dspark_block_size")),
        tied=tied,
        max_context=_max_context(fields),
        weights=_DTYPES.get(str(fields.get("dtype")).removeprefix("torch."), "bf16"),
    )
    require_context(model, source)
    model = with_quantization(model, layers, outer, fields, quant_config)
    if model.host_bytes:
        fields.warnings.append(
            f"This checkpoint needs {show_bytes(model.host_bytes)} of system memory for its n-gram "
            "tables, which vLLM keeps there by default and rounds up to a power of two. A GPU that "
            "shares that memory counts them as weights. With --weights fp8 or nvfp4 they are taken "
            "to have 8 bits; give a quantised checkpoint as the model for their true size."
        )
    if Trait.SHARED_COMPRESSION in fields.traits:
        fields.warnings.append(
            "An engine may run this model's last layers on only the end of a prompt. tokroof runs "
            "every layer on every token, so a long prefill may take half the time predicted."
        )
    if model_type not in model_types():
        fields.warnings.insert(0, _assumed(model_type, model))
    elif text is config and (absent := [key for key in _SIZING if key in fields.defaulted]):
        taken = ", ".join(f"{key} {fields.defaults[key]}" for key in absent)
        fields.warnings.append(
            f"The config lacks fields, so {model_type}'s defaults are used: {taken}."
        )
    return replace(model, warnings=tuple(dict.fromkeys(fields.warnings + outer.warnings)))


def _stated_type(config: dict[str, Any], text: dict[str, Any]) -> str:
    stated = str(text.get("model_type") or config.get("model_type") or "").strip().lower()[:60]
    return f"{stated}_text" if f"{stated}_text" in model_types() else stated


def _known_type(outer: Fields, text: dict[str, Any], stated: str) -> str:
    """The type whose rules apply. Engines build a model by its class, so a known one decides."""
    if stated in model_types():
        return stated
    by_stem = {re.sub("_text$|[_-]", "", name): name for name in model_types()}
    classes = Fields(text, outer.source).items("architectures") or outer.items("architectures")
    stem = re.sub("_|ForCausalLM$", "", str(classes[0])).lower() if classes else ""
    return by_stem.get(stem, stated)


def _refuse_encoder(outer: Fields, model_type: str) -> None:
    classes = [*map(str, outer.items("architectures")), *outer.section("auto_map")]
    generates = any(name.endswith(_GENERATING) for name in classes)
    encoder = any(word.endswith(_ENCODERS) for word in model_type.replace("-", "_").split("_"))
    unknown = model_type not in model_types()
    if outer.flag("is_encoder_decoder") or (unknown and (encoder or (classes and not generates))):
        raise InputError(
            f"{outer.source} is not a decoder-only language model (its type is {model_type!r}); "
            "tokroof doesn't predict encoders or encoder-decoders, so give a chat or base LLM."
        )


def _require_common_fields(fields: Fields, model_type: str) -> None:
    needed = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    if model_type and (absent := [key for key in needed if fields.get(key) is None]):
        raise InputError(
            f"{fields.source} has the unknown model type {model_type!r} and no {absent[0]}, so the "
            "common rules can't read it; give a GGUF file of the model instead."
        )


def _rope(fields: Fields) -> dict[str, Any]:
    """How positions are encoded; where that differs by layer, in those that see every token."""
    rope = fields.section("rope_scaling") or fields.section("rope_parameters")
    return Fields(rope, fields.source).section("full_attention") or rope


def _rope_type(fields: Fields) -> str | None:
    rope = _rope(fields)
    stated = str(rope.get("rope_type") or rope.get("type") or "default")
    return None if stated == "default" else stated


def _rope_settings(fields: Fields) -> str:
    """The rotary settings as transformers 5 gathers them. Empty unless all layers share them."""
    rope = fields.section("rope_scaling") or fields.section("rope_parameters")
    beside = {key: fields.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    are_numbers = all(isinstance(value, int | float | None) for value in beside.values())
    if "full_attention" in rope or not are_numbers:
        return ""
    settings = {key: value for key, value in beside.items() if value} | rope
    return json.dumps(settings, separators=(",", ":"))


def _max_context(fields: Fields) -> int | None:
    """The stated limit, or the longer one that YaRN scaling sets."""
    limit = fields.optional("max_position_embeddings")
    rope = _rope(fields)
    factor = rope.get("factor")
    yarn = "yarn" in (rope.get("rope_type"), rope.get("type"))
    if yarn and isinstance(factor, int | float) and 1 <= factor <= 1024:
        original = Fields(rope, fields.source).optional("original_max_position_embeddings")
        limit = max(limit, round(original * factor))
    return limit or None


def _assumed(model_type: str, model: Model) -> str:
    """The warning for a model type that tokroof doesn't know."""
    cause = "The config has no model_type"
    if model_type:
        cause = f"Model type {model_type!r} is unknown"
    windowed = any(attention.window for _, attention in model.attention)
    reach = "a sliding window as the config states it" if windowed else "attention over all tokens"
    embeddings = "tied embeddings" if model.tied else "untied embeddings"
    return (
        f"{cause}, so its size is a guess by the common rules: gated MLPs, {reach}, {embeddings}, "
        "and no effect from fields that tokroof doesn't know."
    )
