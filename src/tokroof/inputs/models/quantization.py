"""The format and stored size of a pre-quantised checkpoint, from what its config declares."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tokroof.core.specs.model import Attention, Dense, Layer, Model, WeightBytes
from tokroof.inputs.models.fields import Fields
from tokroof.inputs.models.modules import Modules

_EXCLUSIONS = (
    "ignore",
    "ignored_layers",
    "exclude",
    "exclude_modules",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
)
_MAX_SCHEMES = 16
_SCALE_BITS = 16
_BLOCKS = ("mlp", "feed_forward", "block_sparse_moe", "mixer")
_HEAD = ("lm_head",)


@dataclass(frozen=True)
class _Scheme:
    format: str
    bits: float  # for each weight, with its share of scales and zero points


_FP8, _NVFP4, _MXFP4 = _Scheme("fp8", 8), _Scheme("nvfp4", 4.5), _Scheme("mxfp4", 4.25)
_INT8 = _Scheme("int8", 8)


def with_quantization(
    model: Model, layers: list[Layer], outer: Fields, text: Fields, quant_config: Any
) -> Model:
    """The model with its checkpoint's format, sizes and cache type."""
    beside = Fields({"hf_quant_config.json": quant_config}, outer.source)
    separate = Fields(beside.section("hf_quant_config.json"), outer.source).section("quantization")
    names = ("quantization_config", "compression_config", "quantization")
    declared = next(
        filter(None, (config.section(name) for config in (outer, text) for name in names)), {}
    )
    if not declared and not separate:
        return model
    quant = Fields(separate | declared, f"{outer.source}, quantization")
    quant.warnings = outer.warnings
    default, targeted = _schemes(quant)
    if not default and not targeted:
        method = quant.get("quant_method") or quant.get("quant_algo")
        quant.warnings.append(
            f"Quantisation {method!r:.40} is unknown, so the weights count as {model.weights}; "
            "set --weights to the nearest format."
        )
        return model

    plain = _Scheme(model.weights, 16)
    excluded = Modules([name for key in _EXCLUSIONS for name in _names(quant, key)], quant)
    mlx = bool(default and default.format.startswith("mlx"))
    fp4_experts = "fp4" in (text.get("expert_dtype"), quant.get("expert_dtype"))

    def scheme(names: tuple[str, ...], fallback: _Scheme | None) -> _Scheme:
        if excluded.holds(names):
            return plain
        return next((own for own, modules in targeted if modules.holds(names)), fallback or plain)

    size = {"dense": model.other_parameters * 2.0, "experts": 0.0}
    covered: Counter[str] = Counter()
    for use, module, parameters in _parts(model, layers, mlx):
        found = scheme(module, default) if module else plain
        covered[found.format] += 0 if found is plain else parameters
        size[use] += parameters * (_MXFP4 if use == "experts" and fp4_experts else found).bits / 8
    weights = covered.most_common(1)[0][0]
    head = scheme(_HEAD, default if mlx or quant.get("lm_head") is True else plain)
    lookup = scheme(("model.embed_tokens",), default) if mlx else plain
    only_experts = weights == "mxfp4" and quant.get("quant_method") == "mxfp4"
    return replace(
        model,
        weights=weights,
        kv_dtype=_cache_type(quant),
        fixed_expert_format="mxfp4" if size["experts"] and (fp4_experts or only_experts) else None,
        stored=WeightBytes(
            **size,
            head=model.head_parameters * (lookup if model.tied else head).bits / 8,
            lookup=model.lookup_parameters * lookup.bits / 8,
            towers=model.tower_parameters * 2,
        ),
    )


def _names(quant: Fields, key: str) -> list[str]:
    names = quant.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise quant.wrong(key, "a list of module names")
    return names


def _schemes(quant: Fields) -> tuple[_Scheme | None, list[tuple[_Scheme, Modules]]]:
    """The scheme of every linear module, and those of the modules that are named."""
    default = None
    named: dict[_Scheme, list[str]] = {}
    groups = Fields(quant.section("config_groups"), quant.source)
    for key in groups.stated:
        group = Fields(groups.section(key), quant.source)
        if group.section("weights"):
            scheme, targets = _group_scheme(group), _names(group, "targets")
            if not targets or "Linear" in targets:
                default = scheme
            else:
                named.setdefault(scheme, []).extend(targets)
    if not default and not named:
        for module, own in (quant.section("quantized_layers") | quant.stated).items():
            if isinstance(own, dict) and (found := _method_scheme(Fields(own, quant.source))):
                named.setdefault(found, []).append(module)
        default = _method_scheme(quant)
    if len(named) > _MAX_SCHEMES:
        raise quant.wrong("config_groups", f"at most {_MAX_SCHEMES} schemes")
    return default, [(scheme, Modules(names, quant)) for scheme, names in named.items()]


def _integer(name: str, bits: int, quant: Fields, zero_point: bool) -> _Scheme:
    group = 0 if quant.get("group_size") == -1 else quant.optional("group_size")  # -1 is per row
    bits_per_group = _SCALE_BITS + (bits if zero_point else 0)
    extra = bits_per_group / group if group else 0
    return _Scheme("gptq-int8" if bits > 6 else name, bits + extra)


def _group_scheme(group: Fields) -> _Scheme:
    """A scheme as compressed-tensors writes it."""
    weights = Fields(group.section("weights"), group.source)
    bits = weights.size("num_bits", limit=16)
    if weights.get("type") == "float":
        return _FP8 if bits > 4 else _MXFP4 if weights.get("group_size") == 32 else _NVFP4
    if bits == 8 and group.section("input_activations"):
        return _INT8
    return _integer("gptq", bits, weights, zero_point=not weights.flag("symmetric", True))


def _method_scheme(quant: Fields) -> _Scheme | None:
    quark = (
        Fields(quant.section("global_quant_config"), quant.source).section("weight").get("dtype")
    )
    method = str(quant.get("quant_algo") or quark or quant.get("quant_method") or "").lower()
    if not method and quant.get("bits"):  # MLX, whose groups each have a scale and a bias
        bits, group = quant.size("bits", limit=16), quant.size("group_size", 64)
        extra = 32 if quant.get("mode") in (None, "affine") else 8
        return _Scheme(f"mlx-{min(bits, 8)}bit", bits + extra / group)
    if method == "bitsandbytes" or quant.get("load_in_4bit") or quant.get("load_in_8bit"):
        if quant.flag("load_in_8bit"):
            return _Scheme("bnb-int8", 8)
        return _Scheme("nf4", 4.127 if quant.flag("bnb_4bit_use_double_quant") else 4.5)
    if "awq" in method or method in ("gptq", "gptq_marlin", "auto-round"):
        name = "awq" if "awq" in method else "gptq"
        return _integer(name, quant.size("bits", 4, limit=16), quant, zero_point=True)
    marks = {"nvfp4": _NVFP4, "fp4": _MXFP4, "fp8": _FP8, "int8": _INT8, "w8a8": _INT8}
    return next((scheme for mark, scheme in marks.items() if mark in method), None)


def _cache_type(quant: Fields) -> str | None:
    algorithm = str(quant.get("kv_cache_quant_algo")).lower()
    scheme = quant.get("kv_cache_scheme")
    if isinstance(scheme, dict) and scheme.get("type") == "float":
        algorithm = "fp8" if scheme.get("num_bits") == 8 else "nvfp4"
    return algorithm if algorithm in ("fp8", "nvfp4", "int8") else None


class _Part(NamedTuple):
    """A part of a layer that is quantised as a whole."""

    use: str  # the field of `WeightBytes` that it counts towards
    names: tuple[str, ...]  # the names that one of its matrices may have; none if never quantised
    parameters: int


def _parts(model: Model, layers: list[Layer], mlx: bool) -> Iterator[_Part]:
    """The parts of every layer."""
    for index, (mixer, block) in enumerate(layers):

        def names(parents: tuple[str, ...], *leaves: str, i: int = index) -> tuple[str, ...]:
            return tuple(
                f"model.layers.{i}.{parent}.{leaf}" for parent in parents for leaf in leaves
            )

        if isinstance(mixer, Attention):
            output = min(mixer.heads * mixer.v_dim * model.hidden, mixer.parameters)
            parents = ("self_attn", "mixer")
            yield _Part("dense", names(parents, "o_proj"), output)
            inputs = names(parents, "q_proj", "q_b_proj", "qkv_proj")
            yield _Part("dense", inputs, mixer.parameters - output)
        elif mixer:
            yield _Part(
                "dense", names(("linear_attn", "mamba", "mixer"), "out_proj"), mixer.parameters
            )
        if isinstance(block, Dense):
            yield _Part("dense", names(_BLOCKS, "down_proj"), block.parameters)
        elif block:
            router = model.hidden * block.experts
            shared = names(_BLOCKS, "shared_expert.down_proj", "shared_experts.down_proj")
            stacked = "switch_mlp.down_proj" if mlx else "experts.down_proj"
            routed = names(_BLOCKS, "experts.0.down_proj", "experts.0.w2", stacked)
            yield _Part("dense", (), router)
            yield _Part(
                "dense", shared + names(("mlp",), "down_proj"), block.shared_parameters - router
            )
            yield _Part("experts", routed, block.experts * block.expert_parameters)
