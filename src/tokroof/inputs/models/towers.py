"""The size of vision and audio encoders. They only take memory, so a few percent is near enough."""

from tokroof.errors import InputError
from tokroof.inputs.models.fields import Fields

_GATED = ("pixtral", "qwen2_5_vl", "gemma4", "glm5_next", "deepseek_v41")
_WITHOUT_LAYERS = ("gemma4_unified",)
# Multiples of hidden^2 in a layer whose config states no MLP width.
_CONFORMER_SQUARES = 24
_TRANSFORMER_SQUARES = 12


def tower_parameters(config: Fields, text_hidden: int) -> int:
    """Parameters of a wrapper's encoders and of their projections into the text model."""
    total = 0
    for name in ("vision_config", "audio_config"):
        try:
            total += _tower(config, name, text_hidden) if config.get(name) else 0
        except InputError:
            config.warnings.append(f"The size in {name} can't be read, so its memory is left out.")
    return total


def _tower(config: Fields, name: str, text_hidden: int) -> int:
    # Kimi prefixes its fields, and Qwen2-VL's hidden_size is its output's.
    tower = Fields(
        {key.removeprefix("vt_"): value for key, value in config.section(name).items()}, name
    )
    if str(tower.get("model_type")).startswith(_WITHOUT_LAYERS):
        return _embedder(tower, text_hidden)
    hidden = tower.optional("embed_dim") or tower.hidden
    layers = tower.optional("depth") or tower.optional("encoder_layers") or tower.layers
    layers += tower.optional("num_global_layers")
    ends = _embeddings(tower, hidden) + _projector(config, tower, hidden, text_hidden)
    return layers * _layer(config, tower, hidden) + ends


def _embedder(tower: Fields, text_hidden: int) -> int:
    """A tower that only projects patches or samples into the text model."""
    patch_elements = 3 * tower.optional("model_patch_size") ** 2
    positions = 2 * tower.optional("mm_posemb_size")
    return tower.size("output_proj_dims") * (patch_elements + positions + text_hidden)


def _layer(config: Fields, tower: Fields, hidden: int) -> int:
    if width := tower.optional("intermediate_size"):
        gated = str(tower.get("model_type") or config.get("model_type")).startswith(_GATED)
        return hidden * (4 * tower.size("qkv_hidden_size", hidden) + (3 if gated else 2) * width)
    conformer = tower.get("conv_kernel_size")
    return hidden**2 * (_CONFORMER_SQUARES if conformer else _TRANSFORMER_SQUARES)


def _embeddings(tower: Fields, hidden: int) -> int:
    patch = tower.optional("patch_size")
    positions = tower.optional("num_position_embeddings")
    positions += 2 * tower.optional("position_embedding_size")
    if tiles := tower.optional("max_num_tiles"):  # a table for each tile of each of 9 layouts
        positions += 9 * tiles * (tower.optional("image_size") // (patch or 1)) ** 2
    return hidden * (3 * patch**2 * tower.size("temporal_patch_size", 1) + positions)


def _projector(config: Fields, tower: Fields, hidden: int, text_hidden: int) -> int:
    merged = 4 * hidden  # two by two patches make a token
    if width := config.optional("alignment_intermediate_size"):
        return width * (merged + text_hidden // 2)
    if width := tower.optional("projection_intermediate_size"):
        return text_hidden * (merged + text_hidden + 3 * width)
    if tower.get("spatial_merge_size") or tower.get("merge_kernel_size"):
        return (1 + len(tower.items("deepstack_visual_indexes"))) * merged * (merged + text_hidden)
    if str(config.get("model_type")).startswith("gemma"):
        return hidden * text_hidden
    return (merged + text_hidden) * text_hidden
