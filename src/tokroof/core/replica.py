"""A deployment reduced to the numbers that the speed formulas use.

Every field may also be an array, with a value for each measurement: see arithmetic.py.
"""

import functools
from dataclasses import replace
from typing import Annotated

from tokroof.core.arithmetic import NUMBERS, Arithmetic, soft_max
from tokroof.core.frozen import frozen
from tokroof.core.kv_cache import KVLayout
from tokroof.core.specs.coefficients import Coefficients
from tokroof.core.specs.deployment import BlockDraft, Fabric, Offload, Peaks
from tokroof.core.specs.marks import PER_GPU, Factor
from tokroof.core.work import FLOPS_A_PARAMETER, Work

_CORE_LIMIT_KNEE = -4  # a soft minimum, and a fairly sharp one
_MAX_TILE_FILL = 8  # a large query group raises decode attention's rate at most this many times


@frozen(slots=True, kw_only=True)
class StageWork:
    """A pipeline stage, or several in a row that are alike."""

    work: Work
    peaks: Peaks
    offload: Offload | None
    fabric: Fabric | None = None


@frozen(slots=True, kw_only=True)
class Limits:
    """The scheduler's limits and rules, which `Engine` describes.

    The first two are summed over the attention ranks, and the graphs' sizes are one rank's.
    """

    token_budget: float
    max_seqs: float
    mixed_batch: bool
    chunked_prefill: bool
    in_process_batch: bool
    max_graph_seqs: float  # the largest decode step that has a CUDA graph
    max_graph_tokens: float
    max_vector_tokens: float
    decodes_use_budget: bool = True  # not where a step is mixed only across its ranks
    ranks_in_turn: bool = False


@frozen(slots=True, kw_only=True)
class Overlap:
    """Batch overlap: a step runs as two halves."""

    least_tokens: float  # of a rank; a smaller step runs whole


@frozen(slots=True, kw_only=True)
class Pools:
    """A disaggregated system's workers, and what sets a prefill worker apart from a decode one."""

    prefill_workers: float
    decode_workers: float
    link_bytes_s: float  # of one GPU, for the cache's transfer
    stages: tuple[StageWork, ...]
    pp: float
    dp: float
    limits: Limits
    overlap: Overlap | None
    kv_layout: KVLayout
    kv_cache_bytes: Annotated[float, Factor.CAPACITY, PER_GPU]


@frozen(kw_only=True, eq=False)
class Replica:
    """Everything that decides how long a step takes and how many requests run."""

    stages: tuple[StageWork, ...]
    pp: float
    limits: Limits
    kv_layout: KVLayout
    kv_cache_bytes: Annotated[float, Factor.CAPACITY, PER_GPU]
    coefficients: Coefficients
    draft: "Replica | None" = None
    block: BlockDraft | None = None  # of a replica that is such a draft
    num_draft_tokens: float = 0
    accept_length: float = 1  # the tokens that a request gains in a decode step
    dp: float = 1  # attention ranks; each has a cache of `kv_cache_bytes`
    overlap: Overlap | None = None
    pools: Pools | None = None  # if it has them, the rest describes one decode worker
    xp: Arithmetic = NUMBERS

    @functools.cached_property
    def prefill_worker(self) -> "Replica":
        """The replica that computes prompts: itself, or a worker of the prefill pool."""
        if not (pools := self.pools):
            return self
        return replace(
            self,
            stages=pools.stages,
            pp=pools.pp,
            dp=pools.dp,
            limits=pools.limits,
            overlap=pools.overlap,
            kv_layout=pools.kv_layout,
            kv_cache_bytes=pools.kv_cache_bytes,
            draft=None,
            num_draft_tokens=0,
            accept_length=1,
            pools=None,
        )

    @functools.cached_property
    def gpus(self) -> tuple["Gpu", ...]:
        """One GPU of each of `stages`."""
        return tuple(Gpu(self, stage) for stage in self.stages)


class Gpu:
    """What an operation is timed on: a GPU's work, and the rates that it really reaches."""

    def __init__(self, replica: Replica, stage: StageWork) -> None:
        self.xp = replica.xp
        self.limits = replica.limits
        self.coefficients = coeff = replica.coefficients
        self.work = work = stage.work
        self.peaks = peaks = stage.peaks
        self.offload = stage.offload
        self.overlaps_chunks = self.xp.any(peaks.busiest_share < 1)
        self.fabric = stage.fabric
        self.dp = replica.dp
        self.num_layers = work.num_layers

        # Weights stream no faster than the memory can send them, or the cores can take them.
        self.bandwidth_bytes_s = soft_max(
            peaks.bandwidth_bytes_s * coeff.bandwidth_share,
            peaks.cores * coeff.core_bytes_s,
            _CORE_LIMIT_KNEE,
        )
        if self.xp.any(peaks.is_cpu):
            capped = soft_max(self.bandwidth_bytes_s, coeff.socket_bytes_s, _CORE_LIMIT_KNEE)
            self.bandwidth_bytes_s = self.xp.where(peaks.is_cpu, capped, self.bandwidth_bytes_s)
        self.sustained_flops: float = peaks.half_flops * peaks.sustained_share**coeff.power_exponent
        self.matmul_flops: float = self.sustained_flops * coeff.matmul_share
        # Seconds a FLOP: in tiled matmuls, with the shaders' work on quantised weights, and in
        # matrix-vector kernels, which run on the shaders alone.
        shader_s = coeff.shader_work / peaks.shader_flops
        self.dense_flop_s: float = 1 / (self.matmul_flops * peaks.dense_speedup) + shader_s
        self.expert_flop_s: float = 1 / (self.matmul_flops * peaks.expert_speedup) + shader_s
        self.vector_flop_s = 1 / (peaks.shader_flops * coeff.vector_share)
        # Widening the weights before a matmul, for each FLOP of one token.
        self.unpack_s = coeff.unpack_bytes / (FLOPS_A_PARAMETER * self.bandwidth_bytes_s)
        # At its power limit, a card can't read and compute at full rate together.
        self.dense_knee = 1 + peaks.sustained_share * (coeff.knee - 1)

        self.cache_bytes_s = peaks.bandwidth_bytes_s * coeff.cache_bandwidth_share
        # The query heads of one KV head are padded to a tile, so a large group wastes less.
        xp, queries = self.xp, work.attention.query_group * (1 + replica.num_draft_tokens)
        tile_fill = xp.min(xp.max(queries / coeff.padded_group, 1), _MAX_TILE_FILL)
        self.decode_attention_flops = (
            peaks.half_flops
            * peaks.attention_speedup
            * xp.min(coeff.decode_attention_share * tile_fill, 1)
        )

        # The GPU's fixed time for starting and draining a step's kernels.
        self.kernels_s = (
            work.num_layers * coeff.layer_s
            + work.num_expert_layers * coeff.expert_layer_s
            + work.num_mla_layers * coeff.mla_layer_s
            + work.num_recurrent_layers * coeff.mixer_layer_s
            + work.num_indexed_layers * coeff.index_layer_s
            + work.num_compressed_layers * coeff.compressor_layer_s
        )
        # The host's time for launching them, in a step that has no CUDA graph.
        expert_launch_s = coeff.expert_launch_s + work.num_experts * coeff.expert_loop_s
        sparse_layers = work.num_indexed_layers + work.num_compressed_layers
        sparse_launch_s = sparse_layers * coeff.sparse_launch_s
        self.launch_s = (
            work.num_layers * coeff.launch_s
            + work.num_expert_layers * expert_launch_s
            + work.num_mla_layers * coeff.mla_launch_s
            + sparse_launch_s
        )
        # Piecewise graphs hold all but attention.
        self.piecewise_launch_s = (
            work.num_layers * coeff.launch_s * coeff.piecewise_share + sparse_launch_s
        )
        # A recurrent layer's prefill takes many small kernels, which no graph holds.
        self.scan_launch_s = work.num_recurrent_layers * coeff.mixer_launch_s
