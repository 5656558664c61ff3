"""Which layer of a config is of which kind, and its feed-forward block."""

from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from tokroof.core.specs.model import Attention, Dense, Experts, Layer, Recurrent
from tokroof.errors import InputError
from tokroof.inputs.models import mixers
from tokroof.inputs.models.fields import Fields, Trait

_SPELLINGS = {
    "full": ("full_attention", "attention", "global", "*", "indexed_attention"),
    "window": ("sliding_attention", "local"),
    "chunk": ("chunked_attention",),
    "recurrent": ("linear_attention", "mamba", "M"),
    "sparse": ("compressed_sparse_attention",),
    "compressed": ("heavily_compressed_attention",),
    "dense": ("mlp", "-"),
    "experts": ("moe", "E"),
}
_KINDS = {spelling: kind for kind, spellings in _SPELLINGS.items() for spelling in spellings}
_COMPRESSION = {"window": 0, "sparse": 4, "compressed": 128}


def read_layers(config: Fields) -> list[Layer]:
    """Every layer in order."""
    kinds, routed = _mixer_kinds(config), _routed(config)
    if Trait.LAST_LAYER_FULL in config.traits:
        kinds[-1] = "full"
    cross = set(config.items("cross_attention_layers"))
    first_sharing = config.layers - config.optional("num_kv_shared_layers", config.layers - 1)
    layers: list[Layer] = []
    for i, (kind, own) in enumerate(zip(kinds, _own_fields(config), strict=True)):
        f, shares = config.overridden(own) if own else config, i >= first_sharing
        if kind in ("dense", "experts"):
            layers.append((None, _experts(f) if kind == "experts" else _dense(f)))
            continue
        mixer = _mixer(f, kind, shares)
        if i in cross and isinstance(mixer, Attention):  # it reads an image, and text has none
            mixer = replace(mixer, shares_cache=True, attended=1)
        if Trait.ONE_PART_LAYERS in f.traits:
            layers.append((mixer, None))
        else:
            wide = shares and f.flag("use_double_wide_mlp")
            layers.append((mixer, _experts(f) if routed[i] else _dense(f, 2 if wide else 1)))
    return layers


def _own_fields(f: Fields) -> list[dict[str, Any]]:
    """For each layer, the fields in which it differs from the config."""
    stated = {key.lstrip("0") or "0": value for key, value in f.section("per_layer_config").items()}
    sections = Fields(stated, f"{f.source}, per_layer_config")
    own = [dict(sections.section(str(i))) for i in range(f.layers)]
    for fields, indexer in zip(own, f.items("indexer_types"), strict=False):
        if indexer == "shared":  # it reads the tokens that an earlier layer chose
            fields["index_head_dim"] = None
    return own


def _each_layer(f: Fields, name: str, values: list[Any]) -> list[Any]:
    if len(values) != f.layers:
        f.warnings.append(
            f"The config's {name} lists {len(values)} layers of {f.layers}; its pattern was "
            "repeated or cut to fit."
        )
    return list(islice(cycle(values), f.layers))


def _mixer_kinds(f: Fields) -> list[str]:
    def every(period: int, others: str, offset: int = -1) -> list[str]:
        return ["full" if i % period == offset % period else others for i in range(f.layers)]

    stated = f.get("layer_types")
    if names := list(stated) if isinstance(stated, str) else f.items("layer_types"):
        if unknown := [name for name in names if name not in _KINDS]:
            raise InputError(
                f"{f.source} has layers of a kind that tokroof doesn't know, {unknown[0]!r:.40}; "
                "give a GGUF file of the model instead."
            )
        return [_KINDS[name] for name in _each_layer(f, "layer_types", names)]
    if Trait.COMPRESSED_ATTENTION in f.traits:
        kinds = {ratio: kind for kind, ratio in _COMPRESSION.items()}
        ratios = f.items("compress_ratios")[: f.layers]  # any more are the draft layers'
        ratios = ratios or [4 if i > 2 and i % 2 else 128 for i in range(f.layers)]
        if not set(ratios) <= set(kinds):
            raise f.wrong("compress_ratios", "a list of 0, 4 and 128")
        return [kinds[ratio] for ratio in _each_layer(f, "compress_ratios", ratios)]
    if period := f.optional("full_attention_interval"):
        return every(period, "recurrent")
    if period := f.optional("attn_layer_period"):
        return every(period, "recurrent", f.optional("attn_layer_offset"))
    if Trait.ONE_PART_LAYERS in f.traits:
        raise f.wrong("hybrid_override_pattern", "given, with a letter for each layer")
    if Trait.MAMBA2 in f.traits:
        return ["recurrent"] * f.layers
    if f.optional("attention_chunk_size"):
        if roped := f.items("no_rope_layers"):
            return ["chunk" if x else "full" for x in _each_layer(f, "no_rope_layers", roped)]
        return every(f.size("no_rope_layer_interval", 4), "chunk")
    if not _window(f):
        return ["full"] * f.layers
    if isinstance(pattern := f.get("sliding_window_pattern"), str) and pattern.isalpha():
        return [
            "window" if letter == "L" else "full" for letter in islice(cycle(pattern), f.layers)
        ]
    if period := f.optional("sliding_window_pattern"):
        return every(period, "window")
    first = 0 if Trait.UNIFORM_WINDOW in f.traits else f.optional("max_window_layers")
    return ["window" if i >= first else "full" for i in range(f.layers)]


def _window(f: Fields) -> int:
    return f.optional("sliding_window") if f.flag("use_sliding_window", True) else 0


def _mixer(f: Fields, kind: str, shares_cache: bool) -> Attention | Recurrent:
    if kind == "recurrent":
        return mixers.recurrent(f)
    if Trait.COMPRESSED_ATTENTION in f.traits or kind in ("sparse", "compressed"):
        return mixers.compressed_attention(f, _COMPRESSION.get(kind, 0), kind == "sparse")
    window = {"window": _window(f), "chunk": f.optional("attention_chunk_size")}.get(kind)
    return mixers.attention(f, window or None, shares_cache)


def _routed(f: Fields) -> list[bool]:
    """Whether each layer's block has routed experts."""
    indexes = range(f.layers)
    if f.optional("num_experts") < 2 or not f.flag("enable_moe_block", True):
        return [False] * f.layers
    if kinds := f.items("mlp_layer_types")[: f.layers]:
        return [kind != "dense" for kind in _each_layer(f, "mlp_layer_types", kinds)]
    if f.get("moe_layers") is not None:
        listed = set(f.items("moe_layers"))
        return [i in listed for i in indexes]
    if isinstance(f.get("moe_layer_freq"), list) and (marks := f.items("moe_layer_freq")):
        return [bool(mark) for mark in _each_layer(f, "moe_layer_freq", marks)]
    period, offset = f.optional("expert_layer_period"), f.optional("expert_layer_offset")
    if not period and (period := f.optional("decoder_sparse_step")):
        offset = period - 1
    period = period or f.size("moe_layer_freq", 1)
    first, dense = f.optional("first_k_dense_replace"), set(f.items("mlp_only_layers"))
    return [i >= first and i % period == offset and i not in dense for i in indexes]


def _mlp(f: Fields, hidden: int, width: int, bias: bool = False) -> int:
    inputs = 1 if Trait.PLAIN_MLP in f.traits else 2
    return (inputs + 1) * hidden * width + (inputs * width + hidden if bias else 0)


def _block_extras(f: Fields) -> int:
    """A block's norms, and the gate that lets in this layer's own embedding."""
    own_embedding = f.optional("hidden_size_per_layer_input")
    gate = f.hidden * (2 * own_embedding + 1) if own_embedding else 0
    return gate + (0 if Trait.PARALLEL in f.traits else f.part_norms)


def _dense(f: Fields, widening: int = 1) -> Dense:
    usual = 4 * f.hidden if Trait.PLAIN_MLP in f.traits else 0
    name = "shared_intermediate_size" if Trait.SHARED_MLP in f.traits else "intermediate_size"
    width = widening * (f.optional("intermediate_size_mlp") or f.size(name, usual))
    return Dense(
        parameters=_mlp(f, f.hidden, width, f.flag("mlp_bias")) + _block_extras(f), width=width
    )


def _experts(f: Fields) -> Experts:
    hidden, experts, chosen = f.hidden, f.size("num_experts"), f.size("num_experts_per_tok")
    if chosen > experts:
        raise f.wrong("num_experts_per_tok", f"at most the {experts} experts")
    width = f.optional("moe_intermediate_size") or f.size("intermediate_size")
    shared_width = f.optional("shared_intermediate_size") or f.optional("n_shared_experts") * width
    if Trait.MLP_BESIDE_EXPERTS in f.traits:
        shared_width = f.size("intermediate_size")
    latent = f.optional("moe_latent_size")  # experts work in a narrower space, projected in and out
    shared = hidden * (experts + 2 * latent) + _mlp(f, hidden, shared_width)
    return Experts(
        experts=experts,
        chosen=chosen,
        expert_parameters=_mlp(f, latent or hidden, width, Trait.EXPERT_BIAS in f.traits),
        width=width,
        shared_parameters=shared + _block_extras(f),
    )
