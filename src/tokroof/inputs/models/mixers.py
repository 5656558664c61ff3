"""The part of a layer that mixes tokens, from a config's fields."""

import math

from tokroof.core.specs.model import Attention, Recurrent
from tokroof.errors import InputError
from tokroof.inputs.models.fields import Fields, Trait


def attention(f: Fields, window: int | None, shares_cache: bool = False) -> Attention:
    """MHA, GQA or MLA."""
    if f.optional("kv_lora_rank"):
        return _latent(f, window)
    hidden, heads = f.hidden, f.size("num_attention_heads")
    dim = f.size("head_dim", max(hidden // heads, 1))
    kv_heads = f.size("num_key_value_heads", heads)
    if f.get("multi_query") is not None and not f.flag("new_decoder_architecture"):
        kv_heads = 1 if f.flag("multi_query") else heads
    one_projection = not window and f.flag("attention_k_eq_v")  # K and V are still both cached
    if not window and "per_layer_config" not in f.stated:
        dim = f.size("global_head_dim", dim)
    if one_projection:
        kv_heads = f.size("num_global_key_value_heads", kv_heads)
    if kv_heads > heads:
        raise InputError(
            f"{f.source} has {kv_heads} KV heads for {heads} query heads; check "
            "num_key_value_heads and num_attention_heads."
        )
    v_dim = f.size("v_head_dim", dim)
    cache_width = kv_heads * (dim + v_dim)
    queries = heads * dim * (2 if Trait.GATED_ATTENTION in f.traits else 1)
    outputs = queries + (0 if shares_cache else kv_heads * dim if one_projection else cache_width)
    parameters = hidden * (outputs + heads * v_dim) + f.part_norms
    if f.flag("attention_bias"):
        parameters += outputs + hidden
    elif f.flag("qkv_bias"):
        parameters += outputs
    if Trait.QK_NORM in f.traits:
        parameters += 2 * dim
    if Trait.WIDE_QK_NORM in f.traits:
        parameters += (heads + kv_heads) * dim
    return Attention(
        parameters=parameters,
        heads=heads,
        kv_heads=kv_heads,
        qk_dim=dim,
        v_dim=v_dim,
        cache_width=cache_width,
        window=window,
        shares_cache=shares_cache,
        fused_qkv=Trait.FUSED_QKV in f.traits,
    )


def _latent(f: Fields, window: int | None) -> Attention:
    hidden, heads = f.hidden, f.size("num_attention_heads")
    rank, q_rank = f.size("kv_lora_rank"), f.optional("q_lora_rank")
    rope, nope = f.size("qk_rope_head_dim"), f.size("qk_nope_head_dim")
    v_dim, queries = f.size("v_head_dim"), heads * (nope + rope)
    parameters = q_rank * (hidden + 1 + queries) if q_rank else hidden * queries
    parameters += hidden * (rank + rope) + rank * (1 + heads * (nope + v_dim))
    parameters += heads * v_dim * hidden + f.part_norms
    attended = f.optional("index_topk")
    index_dim = f.optional("index_head_dim") if attended else 0
    if index_dim:
        parameters += _index_queries(f) + (hidden + 2) * index_dim
    return Attention(
        parameters=parameters,
        heads=heads,
        kv_heads=1,
        qk_dim=nope + rope,
        v_dim=v_dim,
        cache_width=rank + rope + index_dim,
        latent=True,
        window=window,
        attended=attended or None,
    )


def _index_queries(f: Fields) -> int:
    """Parameters with which a sparse layer scores the entries that it might read."""
    rank = f.optional("q_lora_rank") or f.hidden
    return f.size("index_n_heads") * (rank * f.size("index_head_dim") + f.hidden)


def compressed_attention(f: Fields, ratio: int, sparse: bool) -> Attention:
    """One vector as key and value: a window of them, and one for every `ratio` tokens.

    Widths are stated a token, so a cost in proportion to the context comes out right.
    """
    hidden, heads, dim = f.hidden, f.size("num_attention_heads"), f.size("head_dim")
    window, q_rank, o_rank = f.size("sliding_window"), f.size("q_lora_rank"), f.size("o_lora_rank")
    parameters = q_rank * (hidden + 1 + heads * dim) + (hidden + 1) * dim + heads + f.part_norms
    parameters += o_rank * (heads * dim + f.size("o_groups") * hidden)
    streams = f.optional("hc_mult")
    parameters += 2 * (2 + streams) * streams * (streams * hidden + 1)  # mixing of residual streams
    entry = dim + (f.size("index_head_dim") if sparse else 0)
    if ratio:  # a sparse layer's runs overlap, which doubles its compressor
        parameters += entry * (2 * hidden + ratio) * (2 if sparse else 1) + entry
    if sparse:
        parameters += _index_queries(f)
    token_dim = math.ceil(dim / (ratio or 1))
    return Attention(
        parameters=parameters,
        heads=heads,
        kv_heads=1,
        qk_dim=token_dim,
        v_dim=token_dim,
        cache_width=entry / ratio if ratio else dim,
        latent=True,
        window=None if ratio else window,
        attended=(f.size("index_topk") + window) * ratio if sparse else None,
        recent=window if ratio else 0,
        recent_width=dim if ratio else 0,
    )


def recurrent(f: Fields) -> Recurrent:
    """Gated DeltaNet, Mamba or Mamba-2. The state is a matrix a head and a convolution's tail."""
    hidden = f.hidden
    if Trait.DELTA_NET in f.traits:
        heads, key_dim = f.size("linear_num_value_heads"), f.size("linear_key_head_dim")
        inner, kernel = heads * f.size("linear_value_head_dim"), f.size("linear_conv_kernel_dim")
        channels = inner + 2 * f.size("linear_num_key_heads") * key_dim
        parameters = hidden * (channels + 2 * inner + 2 * heads) + 2 * heads + inner // heads
        matrix = inner * key_dim
    elif Trait.MAMBA2 in f.traits:
        heads, state = f.size("mamba_n_heads"), f.size("mamba_d_state")
        inner = heads * f.optional("mamba_d_head") or f.size("mamba_expand") * hidden
        channels, kernel = inner + 2 * f.size("mamba_n_groups") * state, f.size("mamba_d_conv")
        parameters = hidden * (channels + 2 * inner + heads) + channels + 3 * heads + inner
        matrix = inner * state
    elif Trait.MAMBA in f.traits:
        channels, kernel = f.size("mamba_expand") * hidden, f.size("mamba_d_conv")
        state, rank = f.size("mamba_d_state"), f.size("mamba_dt_rank", math.ceil(hidden / 16))
        parameters = channels * (3 * hidden + 2 * rank + 3 * state + 3) + rank + 2 * state
        matrix = channels * state
    else:
        raise InputError(
            f"{f.source} has recurrent layers of a kind that tokroof doesn't know; give a GGUF "
            "file of the model instead."
        )
    return Recurrent(
        parameters=parameters + channels * kernel + f.part_norms,
        state_elements=matrix + channels * (kernel - 1),
        fp32_state=f.get("mamba_ssm_dtype") == "float32",
    )
