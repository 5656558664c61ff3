"""What a model is, as far as speed and memory care. The formulas never ask for its type."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from tokroof.core.frozen import frozen

KDA = "kda"  # Kimi's delta attention, as `Recurrent.kind`


@frozen(slots=True, kw_only=True)
class Attention:
    """One layer's attention: MHA, GQA or MLA, over everything or over a window."""

    parameters: int
    heads: int
    kv_heads: int  # 1 for MLA, whose latent every GPU holds whole
    qk_dim: int  # of one head, as prefill computes it
    v_dim: int
    cache_width: float  # elements stored a token, all KV heads together
    latent: bool = False  # MLA
    window: int | None = None  # most tokens kept, in a sliding window or a chunk
    attended: int | None = None  # sparse attention: most tokens read, although all are kept
    shares_cache: bool = False  # reads an earlier layer's cache, and stores only its `recent`
    recent: int = 0  # tokens also kept whole, beside a cache that is compressed over time
    recent_width: int = 0  # elements of each of those
    compression: int = 1  # the tokens that share one stored entry
    index_width: float = 0  # the part of `cache_width` that is a sparse layer's index keys
    index_heads: int = 0  # the queries that score each of those keys
    residual_streams: int = 1  # the copies of the hidden state that hyper-connections carry
    fused_qkv: bool = False  # one stored tensor, which GGUF mixes treat apart

    @property
    def entry_width(self) -> float:
        """The keys and values of one stored entry, in elements."""
        return (self.cache_width - self.index_width) * self.compression

    def cached_tokens(self, context_tokens: float) -> float:
        """How many of a sequence's tokens this layer stores."""
        whole = min(context_tokens, self.recent) * self.recent_width / self.cache_width
        if self.shares_cache:
            return whole
        return min(context_tokens, self.window or context_tokens) + whole


@frozen(slots=True, kw_only=True)
class Recurrent:
    """A mixer with a fixed state instead of a cache: Mamba, gated DeltaNet, a short convolution."""

    parameters: int
    state_elements: int  # a sequence
    fp32_state: bool = False  # the checkpoint asks for a 32-bit state
    kind: str | None = None  # gated-delta, kda, mamba2 or mamba; engines store them differently
    conv_channels: int = 0  # of the convolution, whose last inputs are part of the state
    conv_elements: int = 0  # that part of `state_elements`

    def state_bytes(self, *, fp32: bool = False) -> int:
        """The state's size: 16 bits an element, unless the checkpoint or `fp32` asks for 32."""
        return self.state_elements * (4 if fp32 or self.fp32_state else 2)


@frozen(slots=True, kw_only=True)
class Dense:
    """A feed-forward block that every token runs through."""

    parameters: int
    width: int

    @classmethod
    def gated(cls, hidden: int, width: int) -> "Dense":
        """The usual block: a gate, an up and a down matrix."""
        return cls(parameters=3 * hidden * width, width=width)


@frozen(slots=True, kw_only=True)
class Experts:
    """A block in which each token runs through `chosen` of `experts`."""

    experts: int
    chosen: int
    expert_parameters: int  # of one routed expert
    width: int  # of one routed expert
    shared_parameters: int  # what every token uses: router, shared experts, norms

    @property
    def parameters(self) -> int:
        return self.experts * self.expert_parameters + self.shared_parameters


@frozen(slots=True, kw_only=True)
class LayerGroup:
    """`count` layers alike. In some hybrids a layer is a mixer or a block alone."""

    count: int
    mixer: Attention | Recurrent | None
    block: Dense | Experts | None


Layer = tuple[Attention | Recurrent | None, Dense | Experts | None]


def group_layers(layers: Iterable[Layer]) -> tuple[LayerGroup, ...]:
    """Layers alike as one group, wherever they stand."""
    counts = Counter(layers)
    return tuple(LayerGroup(count=n, mixer=m, block=b) for (m, b), n in counts.items())


@frozen(slots=True, kw_only=True)
class WeightBytes:
    """Stored size by how a step uses it."""

    dense: float  # read by every step
    experts: float  # all routed experts; a step reads those that it hits
    head: float  # the output projection, read by every step; counted here when it is tied
    lookup: float  # tables that are indexed, not streamed: an untied input embedding
    towers: float = 0  # vision and audio encoders, which text requests don't run

    @property
    def total(self) -> float:
        return self.dense + self.experts + self.head + self.lookup + self.towers


@frozen(kw_only=True)
class Model:
    """A model's shape, and the format of its checkpoint."""

    name: str
    reference: str  # what gives this model again on a command line: a name, a hub id or a path
    hub_id: str | None = None
    revision: str | None = None  # on the hub, where it isn't the latest
    architecture: str | None = None  # the class that its config names, such as LlamaForCausalLM
    model_type: str | None = None  # of the whole config; only `engines/` has rules by type
    text_model_type: str | None = None  # of the text decoder, where a wrapper's differs
    remote_classes: tuple[str, ...] = ()  # the keys of `auto_map`: what it ships as its own code
    rope_type: str | None = None  # the scaling of positions that it already has, such as yarn
    rope: str = ""  # its rotary settings as JSON, which a command repeats when it scales them
    hidden: int
    vocab: int
    groups: tuple[LayerGroup, ...]
    head_parameters: int  # vocab x hidden, tied or not
    lookup_parameters: int  # untied input embedding, position and per-layer tables
    other_parameters: int = 0  # final norm and projections outside the layers
    tower_parameters: int = 0
    item_tokens: int = 0  # the most tokens that one image or video becomes; 0 if unknown
    whole_items: bool = False  # an item's tokens all attend to each other, so no step may split it
    encoder_width: int = 0  # the elements that a layer of the vision tower holds for such a token
    host_parameters: int = 0  # n-gram tables, kept in host memory; no other size counts them
    host_bytes: float = 0  # their stored size
    mtp_layers: int = 0  # multi-token-prediction layers in the checkpoint; no size counts them
    has_dspark: bool = False  # the checkpoint holds a DSpark draft in their place
    tied: bool = False  # the head is also the input embedding
    max_context: int | None = None
    weights: str = "bf16"  # the checkpoint's format, as `formats.weight_format` names it
    weight_block: int | None = None  # the side of the square block that shares an FP8 scale
    quant_method: str | None = None  # what made the checkpoint, such as compressed-tensors
    activation_order: bool = False  # GPTQ's desc_act: the rows of a group aren't adjacent
    gguf: bool = False  # the checkpoint is a GGUF file
    kv_dtype: str | None = None  # a cache type that the checkpoint asks for
    stored: WeightBytes | None = None  # real sizes in that format, where the reader knows better
    fixed_expert_format: str | None = None  # experts released in this format and never widened
    warnings: tuple[str, ...] = ()
    named_weights: str | None = None  # the format that its name asks for, as in qwen3-8b-awq
    tag: str | None = None  # the Ollama tag by which it was named

    def __hash__(self) -> int:
        """Every estimate looks its model up in a cache, and hashing all the layers is slow."""
        return hash((self.name, self.weights, self.parameters))

    @cached_property
    def layers(self) -> int:
        return sum(group.count for group in self.groups)

    @cached_property
    def attention(self) -> list[tuple[int, Attention]]:
        """Layer count and mixer of each group with attention."""
        return [(g.count, g.mixer) for g in self.groups if isinstance(g.mixer, Attention)]

    @cached_property
    def expert_blocks(self) -> list[tuple[int, Experts]]:
        """Layer count and block of each group with routed experts."""
        return [(g.count, g.block) for g in self.groups if isinstance(g.block, Experts)]

    @cached_property
    def expert_layers(self) -> int:
        return sum(count for count, _ in self.expert_blocks)

    @cached_property
    def parts(self) -> int:
        """How many mixers and feed-forward blocks it has."""
        return sum(g.count * (bool(g.mixer) + bool(g.block)) for g in self.groups)

    @cached_property
    def parameters(self) -> int:
        """Unique parameters of the text decoder."""
        parts = (
            g.count * part.parameters for g in self.groups for part in (g.mixer, g.block) if part
        )
        return sum(parts) + self.head_parameters + self.lookup_parameters + self.other_parameters

    @cached_property
    def expert_parameters(self) -> int:
        """Parameters of all routed experts."""
        return sum(n * block.experts * block.expert_parameters for n, block in self.expert_blocks)

    @cached_property
    def dense_parameters(self) -> int:
        """Parameters that every token runs through, the head aside."""
        outside = self.expert_parameters + self.head_parameters + self.lookup_parameters
        return self.parameters - outside

    @cached_property
    def active_parameters(self) -> int:
        """Parameters less the routed experts that a token doesn't choose."""
        idle = (n * (b.experts - b.chosen) * b.expert_parameters for n, b in self.expert_blocks)
        return self.parameters - sum(idle)

    @cached_property
    def state_elements(self) -> int:
        """Recurrent state of one sequence."""
        groups = self.groups
        return sum(
            g.count * g.mixer.state_elements for g in groups if isinstance(g.mixer, Recurrent)
        )

    def state_bytes(self, *, fp32: bool = False) -> int:
        """That state's size."""
        return sum(
            g.count * g.mixer.state_bytes(fp32=fp32)
            for g in self.groups
            if isinstance(g.mixer, Recurrent)
        )

    def kv_bytes(self, context_tokens: float, element_bytes: float = 2) -> int:
        """The least cache that holds one sequence, recurrent state aside."""
        elements = (n * a.cache_width * a.cached_tokens(context_tokens) for n, a in self.attention)
        return round(sum(elements) * element_bytes)
