"""A deployment reduced to the numbers that the speed formulas use.

Every field may also be an array, with a value for each measurement: see arithmetic.py.
"""

import functools
from dataclasses import dataclass
from typing import Annotated

from tokroof.core.arithmetic import NUMBERS, Arithmetic, soft_max
from tokroof.core.kv_cache import KVLayout
from tokroof.core.specs.coefficients import Coefficients
from tokroof.core.specs.deployment import Offload, Peaks
from tokroof.core.specs.marks import PER_GPU, Factor
from tokroof.core.work import Work

_CORE_LIMIT_KNEE = -4  # a soft minimum, and a fairly sharp one


@dataclass(frozen=True, slots=True, kw_only=True)
class StageWork:
    """A pipeline stage, or several in a row that are alike."""

    work: Work
    peaks: Peaks
    offload: Offload | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The scheduler's limits and rules. `Engine` describes them."""

    token_budget: float
    max_seqs: float
    mixed_batch: bool
    chunked_prefill: bool
    in_process_batch: bool
    max_graph_seqs: float  # the largest decode step that has a CUDA graph
    max_graph_tokens: float
    max_vector_tokens: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Replica:
    """Everything that decides how long a step takes and how many requests run."""

    stages: tuple[StageWork, ...]
    pp: float
    limits: Limits
    kv_layout: KVLayout
    kv_cache_bytes: Annotated[float, Factor.CAPACITY, PER_GPU]
    coefficients: Coefficients
    draft: "Replica | None" = None
    num_draft_tokens: float = 0
    accept_length: float = 1  # the tokens that a request gains in a decode step
    xp: Arithmetic = NUMBERS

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

        # Weights stream no faster than the memory can send them, or the cores can take them.
        self.bandwidth_bytes_s = soft_max(
            peaks.bandwidth_bytes_s * coeff.bandwidth_share,
            peaks.cores * coeff.core_bytes_s,
            _CORE_LIMIT_KNEE,
        )
        self.sustained_flops: float = peaks.half_flops * peaks.sustained_share**coeff.power_exponent
        self.matmul_flops: float = self.sustained_flops * coeff.matmul_share
        # The GPU's fixed time for starting and draining a step's kernels.
        self.kernels_s = (
            work.num_layers * coeff.layer_s
            + work.num_expert_layers * coeff.expert_layer_s
            + work.num_mla_or_recurrent_layers * coeff.mixer_layer_s
        )
        # The host's time for launching them, in a step that has no CUDA graph.
        expert_launch_s = coeff.expert_launch_s + work.num_experts * coeff.expert_loop_s
        self.launch_s = work.num_layers * coeff.launch_s + work.num_expert_layers * expert_launch_s
