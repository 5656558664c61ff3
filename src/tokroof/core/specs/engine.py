"""What the predictor needs to know of a serving engine."""

import math
from typing import NamedTuple

from tokroof.core.frozen import frozen
from tokroof.core.specs.cache import CacheNeeds, CachePlan, StatePool, least_plan
from tokroof.core.specs.device import Device
from tokroof.core.specs.model import Model, WeightBytes
from tokroof.units import GIB, MIB

LARGEST_MEMORY_FRACTION = 0.98  # the most that logged runs have started with
_WIDE_TP = 4


class Tier(NamedTuple):
    """An engine's defaults for GPUs with at least `from_gib` of memory."""

    from_gib: int
    token_budget: int
    max_seqs: int
    graph_seqs: int
    wide_graph_seqs: int = 0  # from TP 4, where it is larger

    def max_graph_seqs(self, tp: int) -> int:
        """The most sequences in a decode step that has a CUDA graph."""
        return max(self.graph_seqs, self.wide_graph_seqs if tp >= _WIDE_TP else 0)


class Graphs(NamedTuple):
    """The largest steps that have a CUDA graph."""

    decode_seqs: float
    prefill_tokens: float  # of a step with a prefill, whose graphs leave out attention


class Footprint(NamedTuple):
    """One GPU's memory before the KV cache is allocated."""

    total_bytes: float
    weight_bytes: float
    activation_bytes: float  # at the peak of a step
    resident_bytes: float  # kernels, CUDA graphs and buffers
    context_bytes: float = 0  # a server's CUDA context, which its memory share leaves out
    has_towers: bool = False  # it serves images or audio

    @property
    def free_bytes(self) -> float:
        return self.total_bytes - self.weight_bytes - self.activation_bytes - self.resident_bytes


@frozen(kw_only=True, eq=False)
class Engine:
    """One version of one engine. The fields come from data/engines.toml.

    The methods are the usual memory rule. An engine's module overrides those that differ.
    """

    name: str
    title: str
    built_on: str | None = None  # the engine whose kernels it runs
    version: str
    known_version: bool  # False for a version that we can't place, such as a fork's
    is_current: bool
    tags: tuple[str, ...]  # they choose the constants of data/constants.toml

    # Scheduling
    tiers: tuple[Tier, ...]
    is_server: bool = False  # built for many users, with tensor parallelism and a paged cache
    in_process_batch: bool = False  # its benchmark prefills a whole batch first, with no server
    mixed_batch: bool  # prefills share a step with decodes; otherwise they run first and alone
    chunked_prefill: bool  # a prompt may be split over steps
    chunked_prefill_above: float = math.inf  # a longer context turns on both of those
    splits_budget: bool = False  # attention ranks share the default token budget between them
    ranks_in_turn: bool = False  # attention ranks get requests in turn, whatever their load
    overlap_tokens: int = 2  # with batch overlap, a rank's step is halved from this size
    preempts: bool = False  # it reserves no cache for replies, and preempts when it runs out
    # With "blocks", requests share one copy of a prefix; with "copies", each has its own.
    prefix_cache: str = "none"
    caches_recurrent_prefix: bool = True  # it is on by default for recurrent layers too
    kept_prompts: int = 1_000_000  # the most finished requests whose copies it keeps
    host_cache_mib: int = 0  # system memory in which it keeps finished requests' copies

    # Kernels
    own_kernels: bool = False  # the other engines call the GPU vendor's libraries
    flash_attention: bool = True
    max_graph_tokens: int = 0  # the largest step with a prefill that has a CUDA graph
    max_vector_tokens: int = 0  # steps up to this size may use matrix-vector kernels

    # Memory
    memory_fraction: float = 1.0
    margin_mib: int = 0  # left free by default
    block_tokens: int
    stores_only_window: bool  # sliding-window layers drop the tokens that they no longer read
    fp32_state: bool = False  # recurrent states are always 32-bit
    whole_window_types: tuple[str, ...] = ()  # model types whose windows keep all tokens anyway
    profiles_towers: bool = False  # it sizes the cache after encoding the largest image
    rounds_pinned_memory: bool = False  # to a power of two, as PyTorch's allocator does
    drops_towers: bool = True  # it doesn't load them when it serves only text

    @property
    def kernels(self) -> str:
        """The engine whose constants, measurements and profiles apply to it."""
        return self.built_on or self.name

    def tier(self, device: Device) -> Tier:
        """The default limits on this device."""
        gib = (device.usable_bytes or 0) / GIB
        return next(tier for tier in reversed(self.tiers) if gib >= tier.from_gib)

    def graphs(
        self, device: Device, *, tp: int, pp: int, max_seqs: int, draft_tokens: int
    ) -> Graphs:
        """The steps that it captures in CUDA graphs by default."""
        return Graphs(self.tier(device).max_graph_seqs(tp), self.max_graph_tokens)

    def has_prefill_graphs(self, model: Model, device: Device) -> bool:
        """Whether it keeps those of steps with a prefill for this model."""
        return True

    def default_max_seqs(self, model: Model, device: Device, dp: int) -> int:
        """The default batch limit of one of `dp` attention ranks."""
        return self.tier(device).max_seqs

    def least_token_budget(self, model: Model, *, text_only: bool) -> int:
        """The smallest token budget with which it starts."""
        return 1

    def unchunked_budget(self, default: int, prompt_tokens: int, max_context: int) -> int:
        """The default token budget where a step must hold a whole prompt."""
        return max(default, prompt_tokens)

    def peak_step_tokens(self, token_budget: int, batch_tokens: int, prompt_tokens: int) -> int:
        """The step that activations are reserved for. `batch_tokens` is a full batch's length."""
        return token_budget if self.is_server else min(token_budget, batch_tokens)

    def logit_rows(self, step_tokens: int, max_seqs: int) -> int:
        """How many tokens of a step have logits."""
        return min(max_seqs, step_tokens)

    def stage_weight_bytes(
        self, stored: WeightBytes, device: Device, *, pp: int, layer_share: float
    ) -> float:
        """The weights on the fullest pipeline stage, which has this share of the layers."""
        first_stage, last_stage = stored.lookup + stored.towers, stored.head
        ends = first_stage + last_stage if pp == 1 else max(first_stage, last_stage)
        return (stored.dense + stored.experts) * layer_share + ends

    def loads_unused_towers(self, model: Model) -> bool:
        """Whether this model's towers take memory even when it serves only text."""
        return not self.drops_towers

    def mxfp4_padding(self, model: Model, device: Device, splits: int) -> float:
        """The loaded size of MXFP4 experts over their stored size, when each is split so."""
        return 1

    def rotary_positions(self, model: Model) -> float:
        """How many positions a server computes rotary angles for at start-up."""
        return model.max_context or 0

    def workspace_bytes(self, model: Model, step_tokens: int, max_context: int) -> float:
        """Buffers that it keeps for this kind of model."""
        return 0

    def share_of_graphs(self, decode_tokens: int) -> float:
        """The share of its usual CUDA graphs that it captures, given the largest decode step."""
        return 1

    def default_memory_fraction(
        self, device: Device, footprint: Footprint, *, token_budget: int, tp: int, pp: int
    ) -> float:
        """The share of memory that the engine takes when none is given."""
        return max(self.memory_fraction - self.margin_mib * MIB / footprint.total_bytes, 0)

    def largest_memory_fraction(self, footprint: Footprint) -> float:
        """The largest share that still leaves a margin."""
        return min(LARGEST_MEMORY_FRACTION, 1 - footprint.context_bytes / footprint.total_bytes)

    def granted_fraction(self, needs: CacheNeeds, memory_fraction: float) -> float:
        """The share that it really takes when it is given this one."""
        return memory_fraction

    def plan_cache(self, needs: CacheNeeds) -> CachePlan:
        """How it lays out the cache."""
        return least_plan(
            needs,
            block_tokens=self.block_tokens,
            stores_only_window=self.stores_only_window,
            fp32_state=self.fp32_state,
        )

    def state_pool(
        self, needs: CacheNeeds, plan: CachePlan, cache_bytes: float, max_seqs: int
    ) -> StatePool:
        """How recurrent states limit the batch, in a cache of this size."""
        if not plan.seq_bytes:
            return StatePool()
        return StatePool(max_seqs=cache_bytes / plan.seq_bytes, is_strict=True)

    def kv_cache_bytes(self, footprint: Footprint, memory_fraction: float) -> float:
        """What is left for the KV cache. The fraction is of the GPU's total."""
        return footprint.free_bytes - (1 - memory_fraction) * footprint.total_bytes

    @property
    def larger_fraction_hint(self) -> str:
        """What else it takes to raise the memory fraction, to follow a sentence that says so."""
        return ""

    @property
    def text_only_hint(self) -> str:
        """The engine's own way to turn images off, to follow our option's name."""
        return ""
