"""The format and stored size of a pre-quantised checkpoint, from what its config declares."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tokroof.core.specs.model import Attention, Dense, Layer, Model, WeightBytes
from tokroof.inputs.models.fields import Fields
from tokroof.inputs.models.modules import Modules

_EXCLUSIONS = (
    "ignore", "ignored_layers", "exclude", "exclude_modules", "modules_to_not_convert",
    "llm_int8_skip_modules",
)  # fmt: skip
_MAX_SCHEMES = 16
_BLOCKS = ("mlp", "feed_forward", "block_sparse_moe", "mixer")
_HEAD = ("lm_head",)


@dataclass(frozen=True)
class _Scheme:
    format: str
    bits: float  # a weight, with its share of scales and zero points


_FP8, _NVFP4, _MXFP4 = _Scheme("fp8", 8), _Scheme("nvfp4", 4.5), _Scheme("mxfp4", 4.25)
_INT8 = _Scheme("int8", 8)


def with_quantization(
    model: Model, layers: list[Layer], outer: Fields, text: Fields, quant_config: Any
) -> Model:
    """The model with its checkpoint's format, sizes and cache type."""
    beside = Fields({"hf_quant_config.json": quant_config}, outer.source)
    separate = Fields(beside.section("hf_quant_config.json"), outer.source).section("quantization")
    names = ("quantization_config", "compression_config", "quantization")
    declared = next(filter(None, (f.section(name) for f in (outer, text) for name in names)), {})
    if not declared and not separate:
        return model
    q = Fields(separate | declared, f"{outer.source}, quantization")
    q.warnings = outer.warnings
    default, targeted = _schemes(q)
    if not default and not targeted:
        method = q.get("quant_method") or q.get("quant_algo")
        q.warnings.append(
            f"Quantisation {method!r:.40} is unknown, so the weights count as {model.weights}; "
            "set --weights to the nearest format."
        )
        return model

    plain = _Scheme(model.weights, 16)
    excluded = Modules([name for key in _EXCLUSIONS for name in _names(q, key)], q)
    mlx = bool(default and default.format.startswith("mlx"))
    fp4_experts = "fp4" in (text.get("expert_dtype"), q.get("expert_dtype"))

    def scheme(names: tuple[str, ...], fallback: _Scheme | None) -> _Scheme:
        if excluded.holds(names):
            return plain
        return next((s for s, modules in targeted if modules.holds(names)), fallback or plain)

    size = {"dense": model.other_parameters * 2.0, "experts": 0.0}
    covered: Counter[str] = Counter()
    for use, module, parameters in _modules(model, layers, mlx):
        found = scheme(module, default) if module else plain
        covered[found.format] += 0 if found is plain else parameters
        size[use] += parameters * (_MXFP4 if use == "experts" and fp4_experts else found).bits / 8
    weights = covered.most_common(1)[0][0]
    head = scheme(_HEAD, default if mlx or q.get("lm_head") is True else plain)
    lookup = scheme(("model.embed_tokens",), default) if mlx else plain
    only_experts = weights == "mxfp4" and q.get("quant_method") == "mxfp4"
    return replace(
        model,
        weights=weights,
        kv_dtype=_cache_type(q),
        fixed_expert_format="mxfp4" if size["experts"] and (fp4_experts or only_experts) else None,
        stored=WeightBytes(
            **size,
            head=model.head_parameters * (lookup if model.tied else head).bits / 8,
            lookup=model.lookup_parameters * lookup.bits / 8,
            towers=model.tower_parameters * 2,
        ),
    )


def _names(q: Fields, key: str) -> list[str]:
    names = q.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise q.wrong(key, "a list of module names")
    return names


def _schemes(q: Fields) -> tuple[_Scheme | None, list[tuple[_Scheme, Modules]]]:
    """The scheme of every linear module, and those of the modules that are named."""
    default = None
    named: dict[_Scheme, list[str]] = {}
    groups = Fields(q.section("config_groups"), q.source)
    for key in groups.stated:
        group = Fields(groups.section(key), q.source)
        if group.section("weights"):
            scheme, targets = _group_scheme(group), _names(group, "targets")
            if not targets or "Linear" in targets:
                default = scheme
            else:
                named.setdefault(scheme, []).extend(targets)
    if not default and not named:
        for module, own in (q.section("quantized_layers") | q.stated).items():
            if isinstance(own, dict) and (found := _method_scheme(Fields(own, q.source))):
                named.setdefault(found, []).append(module)
        default = _method_scheme(q)
    if len(named) > _MAX_SCHEMES:
        raise q.wrong("config_groups", f"at most {_MAX_SCHEMES} schemes")
    return default, [(scheme, Modules(names, q)) for scheme, names in named.items()]


def _integer(name: str, bits: int, q: Fields, zero_point: bool) -> _Scheme:
    group = 0 if q.get("group_size") == -1 else q.optional("group_size")  # -1: a scale a row
    extra = (16 + bits * zero_point) / group if group else 0
    return _Scheme("gptq-int8" if bits > 6 else name, bits + extra)


def _group_scheme(group: Fields) -> _Scheme:
    """A scheme as compressed-tensors writes it."""
    weights = Fields(group.section("weights"), group.source)
    bits = weights.size("num_bits", limit=16)
    if weights.get("type") == "float":
        return _FP8 if bits > 4 else _MXFP4 if weights.get("group_size") == 32 else _NVFP4
    if bits == 8 and group.section("input_activations"):
        return _INT8
    return _integer("gptq", bits, weights, not weights.flag("symmetric", True))


def _method_scheme(q: Fields) -> _Scheme | None:
    quark = Fields(q.section("global_quant_config"), q.source).section("weight").get("dtype")
    method = str(q.get("quant_algo") or quark or q.get("quant_method") or "").lower()
    if not method and q.get("bits"):  # MLX names no method; it keeps a scale and a bias a group
        bits, group = q.size("bits", limit=16), q.size("group_size", 64)
        extra = 32 if q.get("mode") in (None, "affine") else 8
        return _Scheme(f"mlx-{min(bits, 8)}bit", bits + extra / group)
    if method == "bitsandbytes" or q.get("load_in_4bit") or q.get("load_in_8bit"):
        if q.flag("load_in_8bit"):
            return _Scheme("bnb-int8", 8)
        return _Scheme("nf4", 4.127 if q.flag("bnb_4bit_use_double_quant") else 4.5)
    if "awq" in method or method in ("gptq", "gptq_marlin", "auto-round"):
        name = "awq" if "awq" in method else "gptq"
        return _integer(name, q.size("bits", 4, limit=16), q, zero_point=True)
    marks = {"nvfp4": _NVFP4, "fp4": _MXFP4, "fp8": _FP8, "int8": _INT8, "w8a8": _INT8}
    return next((scheme for mark, scheme in marks.items() if mark in method), None)


def _cache_type(q: Fields) -> str | None:
    algorithm = str(q.get("kv_cache_quant_algo")).lower()
    scheme = q.get("kv_cache_scheme")
    if isinstance(scheme, dict) and scheme.get("type") == "float":
        algorithm = "fp8" if scheme.get("num_bits") == 8 else "nvfp4"
    return algorithm if algorithm in ("fp8", "nvfp4", "int8") else None


def _modules(
    model: Model, layers: list[Layer], mlx: bool
) -> Iterator[tuple[str, tuple[str, ...], int]]:
    """Each part's use, the names that it may have, and its parameters. One matrix names a part."""
    for index, (mixer, block) in enumerate(layers):

        def names(parents: tuple[str, ...], *leaves: str, i: int = index) -> tuple[str, ...]:
            return tuple(f"model.layers.{i}.{p}.{leaf}" for p in parents for leaf in leaves)

        if isinstance(mixer, Attention):
            output = min(mixer.heads * mixer.v_dim * model.hidden, mixer.parameters)
            parents = ("self_attn", "mixer")
            yield "dense", names(parents, "o_proj"), output
            yield (
                "dense",
                names(parents, "q_proj", "q_b_proj", "qkv_proj"),
                mixer.parameters - output,
            )
        elif mixer:
            yield "dense", names(("linear_attn", "mamba", "mixer"), "out_proj"), mixer.parameters
        if isinstance(block, Dense):
            yield "dense", names(_BLOCKS, "down_proj"), block.parameters
        elif block:
            router = model.hidden * block.experts
            shared = names(_BLOCKS, "shared_expert.down_proj", "shared_experts.down_proj")
            stacked = "switch_mlp.down_proj" if mlx else "experts.down_proj"
            routed = names(_BLOCKS, "experts.0.down_proj", "experts.0.w2", stacked)
            yield "dense", (), router
            yield "dense", shared + names(("mlp",), "down_proj"), block.shared_parameters - router
            yield "experts", routed, block.experts * block.expert_parameters
