"""A GGUF header as a model's shape: sizes from its tensors, and the rest from its metadata."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

from tokroof.core.specs.model import (
    Attention,
    Dense,
    Experts,
    Layer,
    Model,
    Recurrent,
    WeightBytes,
    group_layers,
)
from tokroof.errors import InputError
from tokroof.inputs.models.fields import MAX_LAYERS, Fields
from tokroof.inputs.models.gguf_header import Header, Tensor

_LAYER_TENSOR = re.compile(r"blk\.(\d{1,6})\.(.+)", re.ASCII)
_LOOKUPS = ("token_embd.", "position_embd.", "per_layer_token_embd.")
_TOWERS = ("v.", "a.", "mm.")
_ENCODERS = ("bert", "t5", "clip")
# Every Nth layer has full attention. Files don't state N, since llama.cpp has it built in.
_WINDOW_PERIODS = {
    "gemma2": 2,
    "gpt-oss": 2,
    "cohere2": 4,
    "llama4": 4,
    "exaone4": 4,
    "olmo2": 4,
    "gemma3n": 5,
    "gemma3": 6,
}
_CHUNKS = {"llama4": 8192}
_UNMIXED = {"F32": "F32", "F16": "F16", "BF16": "bf16", "MXFP4": "mxfp4", "NVFP4": "nvfp4"}
_ROUGH_MIX = re.compile(r"(?<![A-Z])Q[2-68]_K_XL")

Tensors = dict[str, Tensor]  # of one layer, by name without `blk.N.` and `.weight`


def read_gguf(header: Header, name: str, source: str) -> Model:
    """The model that a header describes."""
    architecture = str(header.metadata.get("general.architecture", ""))[:60]
    metadata = Fields(
        {key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()},
        source,
    )
    if any(word in architecture for word in _ENCODERS) or metadata.get("attention.causal") is False:
        raise InputError(
            f"{source} is not a decoder-only language model (it is {architecture!r}); give the "
            "GGUF file of a chat or base LLM."
        )
    blocks: dict[int, Tensors] = defaultdict(dict)
    outside: Tensors = {}
    for tensor in header.tensors:
        if match := _LAYER_TENSOR.fullmatch(tensor.name):
            blocks[int(match[1])][match[2].removesuffix(".weight")] = tensor
        elif not tensor.name.startswith(("rope_", *_TOWERS)):
            outside[tensor.name] = tensor
    embedding = outside.get("token_embd.weight")
    if not embedding or metadata.get("block_count") is None:
        raise InputError(f"{source} holds no language model; is it an adapter or a projector?")
    stated = metadata.size("block_count", limit=MAX_LAYERS)
    mtp_layers = metadata.optional("nextn_predict_layers", stated - 1)
    count = stated - mtp_layers
    if absent := [i for i in range(count) if i not in blocks]:
        raise InputError(f"{source} has no tensors for layer {absent[0]}; download it again.")

    head = outside.pop("output.weight", None) or outside.pop("token_embd.weight")
    lookups = [outside.pop(key) for key in list(outside) if key.startswith(_LOOKUPS)]
    in_layers = [tensor for i in range(count) for tensor in blocks[i].values()]
    routed = [tensor for tensor in in_layers if "_exps" in tensor.name]
    expert_bytes = sum(tensor.size_bytes for tensor in routed)
    layers = [_layer(metadata, architecture, i, count, blocks[i]) for i in range(count)]
    _check_architecture(metadata, architecture)
    return Model(
        name=name,
        reference=source,
        hidden=metadata.size("embedding_length"),
        vocab=embedding.shape[-1],
        groups=group_layers(layers),
        head_parameters=head.parameters,
        lookup_parameters=sum(tensor.parameters for tensor in lookups),
        other_parameters=sum(tensor.parameters for tensor in outside.values()),
        mtp_layers=mtp_layers,
        tied=head is embedding,
        max_context=metadata.optional("context_length") or None,
        weights=_format(metadata, name, in_layers),
        gguf=True,
        stored=WeightBytes(
            dense=sum(tensor.size_bytes for tensor in (*in_layers, *outside.values()))
            - expert_bytes,
            experts=expert_bytes,
            head=head.size_bytes,
            lookup=sum(tensor.size_bytes for tensor in lookups),
        ),
        fixed_expert_format="mxfp4" if _commonest(routed) == "MXFP4" else None,
        warnings=tuple(dict.fromkeys(metadata.warnings)),
    )


def _check_architecture(metadata: Fields, architecture: str) -> None:
    from gguf.constants import MODEL_ARCH_NAMES

    if architecture not in MODEL_ARCH_NAMES.values():
        metadata.warnings.append(
            f"GGUF architecture {architecture!r} is unknown. Its weights' size is exact; its "
            "cache's is a guess from the heads and windows that the file states."
        )


def _commonest(tensors: list[Tensor]) -> str | None:
    parameters: Counter[str] = Counter()
    for tensor in tensors:
        parameters[tensor.type] += tensor.parameters
    return max(parameters, key=parameters.__getitem__, default=None)


def _format(metadata: Fields, name: str, tensors: list[Tensor]) -> str:
    """The file's type. Its sizes are the tensors' own, whatever it is called."""
    from gguf.constants import LlamaFileType

    commonest = _commonest(tensors) or ""
    if commonest in _UNMIXED:
        return _UNMIXED[commonest]
    if match := _ROUGH_MIX.search(name.upper()):
        return match[0]
    file_types = {int(kind): kind.name.removeprefix("MOSTLY_") for kind in LlamaFileType}
    for found in (file_types.get(metadata.optional("general.file_type"), ""), commonest):
        if found.startswith(("Q", "IQ", "TQ")) and found not in ("Q8_1", "Q8_K"):
            return found
    raise InputError(
        f"{metadata.source} stores its weights as {commonest}; quantise it to a usual type."
    )


def _for_layer(metadata: Fields, key: str, layer: int) -> int:
    """A number that may be stated once or for each layer."""
    value = metadata.get(key)
    if isinstance(value, list):
        if layer >= len(value):
            raise metadata.wrong(key, "a list with an entry for each layer")
        return Fields({key: value[layer]}, metadata.source).optional(key)
    return metadata.optional(key)


def _layer(metadata: Fields, architecture: str, index: int, count: int, tensors: Tensors) -> Layer:
    feed_forward = {
        key: tensor for key, tensor in tensors.items() if key.startswith(("ffn_", "exp_probs"))
    }
    rest = sum(tensor.parameters for key, tensor in tensors.items() if key not in feed_forward)
    block = _block(metadata, feed_forward)
    state = _state(metadata, tensors)
    if any(key.startswith("attn_output") for key in tensors):
        if state:
            metadata.warnings.append(
                "Recurrent state in layers that also have attention is left out."
            )
        mixer: Attention | Recurrent = _attention(metadata, architecture, index, count, tensors)
    elif state:
        mixer = Recurrent(parameters=0, state_elements=state, fp32_state=True)
    elif isinstance(block, Dense):
        return None, replace(block, parameters=block.parameters + rest)
    elif block:
        return None, replace(block, shared_parameters=block.shared_parameters + rest)
    else:
        raise InputError(
            f"{metadata.source}: layer {index} is of a kind that tokroof doesn't know; "
            "give the model's config.json instead."
        )
    if not block:
        rest += sum(tensor.parameters for tensor in feed_forward.values())
    return replace(mixer, parameters=rest), block


def _block(metadata: Fields, tensors: Tensors) -> Dense | Experts | None:
    total = sum(tensor.parameters for tensor in tensors.values())
    if down := tensors.get("ffn_down_exps"):
        experts = down.shape[-1]
        each = (
            sum(tensor.parameters for key, tensor in tensors.items() if "_exps" in key) // experts
        )
        return Experts(
            experts=experts,
            chosen=metadata.size("expert_used_count", limit=experts),
            expert_parameters=each,
            width=down.shape[0],
            shared_parameters=total - each * experts,
        )
    if "ffn_gate_inp" in tensors:
        raise InputError(
            f"{metadata.source} stores its experts in a retired layout; convert it again."
        )
    down = tensors.get("ffn_down")
    return Dense(parameters=total, width=down.shape[0]) if down else None


def _state(metadata: Fields, tensors: Tensors) -> int:
    """Elements of a layer's recurrent state: a convolution's tail, and a matrix a head."""
    if conv := tensors.get("ssm_conv1d") or tensors.get("shortconv.conv"):
        tail = conv.parameters - conv.parameters // conv.shape[0]
        matrix = (
            metadata.size("ssm.inner_size") * metadata.size("ssm.state_size")
            if "ssm" in conv.name
            else 0
        )
        return tail + matrix
    if "time_mix_key" in tensors:
        return metadata.size("embedding_length") * (metadata.size("wkv.head_size") + 2)
    return 0


def _window(metadata: Fields, architecture: str, index: int) -> int | None:
    key = "attention.sliding_window_pattern"
    size = _CHUNKS.get(architecture, 0) if metadata.get("attention.sliding_window") is None else 0
    size = size or _for_layer(metadata, "attention.sliding_window", index)
    if isinstance(marks := metadata.get(key), list):
        return size if size and index < len(marks) and marks[index] else None
    period = metadata.optional(key) or _WINDOW_PERIODS.get(architecture)
    if size and not period:
        if size < metadata.size("context_length", size + 1):
            metadata.warnings.append(
                "The file doesn't say which layers have its sliding window, so all are counted "
                "with a full cache."
            )
        return None
    return size if size and period and index % period != period - 1 else None


def _attention(
    metadata: Fields, architecture: str, index: int, count: int, tensors: Tensors
) -> Attention:
    heads = _for_layer(metadata, "attention.head_count", index)
    if not heads:
        raise metadata.wrong("attention.head_count", "at least 1")
    window = _window(metadata, architecture, index)
    rank = metadata.optional("attention.kv_lora_rank")
    if rank and "attn_kv_b" in tensors and not metadata.optional("attention.key_length_mla"):
        rank = 0
        metadata.warnings.append(
            "This file predates llama.cpp's latent cache, so it needs a whole key and value for "
            "each head; a newer conversion needs far less cache."
        )
    variant = "_mla" if rank else "_swa" if window else ""
    qk_dim, v_dim = (
        metadata.optional(f"attention.{key}{variant}")
        or metadata.size(f"attention.{key}", max(metadata.size("embedding_length") // heads, 1))
        for key in ("key_length", "value_length")
    )
    kv_heads = 1 if rank else _for_layer(metadata, "attention.head_count_kv", index) or heads
    width = rank + metadata.size("rope.dimension_count") if rank else kv_heads * (qk_dim + v_dim)
    return Attention(
        parameters=0,
        heads=heads,
        kv_heads=kv_heads,
        qk_dim=qk_dim,
        v_dim=v_dim,
        cache_width=width + metadata.optional("attention.indexer.key_length"),
        latent=bool(rank),
        window=window,
        attended=metadata.optional("attention.indexer.top_k") or None,
        shares_cache=index >= count - metadata.optional("attention.shared_kv_layers", count - 1),
        fused_qkv="attn_qkv" in tensors,
    )
