"""A deployment reduced to the numbers that the formulas use.

The formulas use only arithmetic and `Ops`, so every field may also be an array: the fit runs
them over all measurements at once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tokroof.inputs.constants import Coefficients


@dataclass(frozen=True, slots=True)
class Ops:
    """The functions that differ between numbers and arrays."""

    min: Callable[[float, float], float]
    max: Callable[[float, float], float]
    where: Callable[[float, float, float], float]
    floor: Callable[[float], float]
    ceil: Callable[[float], float]
    any: Callable[[float], bool]


NUMBERS = Ops(  # the built-in min and max take twice as long
    lambda a, b: a if a < b else b,
    lambda a, b: a if a > b else b,
    lambda test, yes, no: yes if test else no,
    math.floor,
    math.ceil,
    bool,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Work:
    """One GPU's share of a token's work, summed over the layers of every pipeline stage."""

    dense_bytes: float
    dense_flops: float
    expert_bytes: float  # of one expert in every expert layer
    expert_flops: float
    expert_width: float  # of the matrices that one GPU multiplies
    experts: float
    chosen: float
    head_bytes: float
    head_flops: float
    full_cache_bytes: float  # read for each token of context
    window_cache_bytes: float  # the same, up to `window` tokens
    window: float
    full_pair_flops: float  # for each query and key
    window_pair_flops: float
    head_pair_flops: float  # the same, for one head
    absorbed: float  # how many times more FLOPs a decode pair takes: MLA works in its latent
    prefill_absorbed: float  # the same for a prompt, in kernels that never expand the latent
    kv_heads: float
    query_group: float  # query heads that share one
    state_bytes: float
    activation_bytes: float  # one pass over a token's activations
    hidden_bytes: float
    blocks: float  # mixers and feed-forward blocks; each ends in an all-reduce
    expert_layers: float
    complex_layers: float  # with MLA or a recurrent mixer
    tp: float
    pp: float
    ep: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Peaks:
    """One GPU's datasheet rates."""

    bandwidth: float
    half_flops: float
    shader_flops: float
    sustained: float  # the share of `half_flops` that a large matmul reaches at the power limit
    dense_speedup: float  # the weight format's peak over `half_flops`
    expert_speedup: float
    head_speedup: float
    link_bytes_s: float
    cores: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """The scheduler's limits and one GPU's cache."""

    token_budget: float
    max_seqs: float
    mixes: bool
    chunks: bool
    whole_batch: bool
    graph_sequences: float  # the largest decode step with a CUDA graph
    graph_tokens: float  # the largest prompt step with one
    vector_tokens: float
    block_tokens: float
    cache_bytes: float
    full_token_bytes: float  # stored for each token
    window_token_bytes: float  # the same, up to `window` tokens
    window: float
    state_bytes: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Offload:
    """The shares of the weights that stay on the CPU, and its rates."""

    layers: float
    experts: float
    bandwidth: float
    flops: float
    link_bytes_s: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Machine:
    """Everything that decides how long a step takes and how many requests run."""

    work: Work
    peaks: Peaks
    policy: Policy
    k: Coefficients
    ops: Ops = NUMBERS
    offload: Offload | None = None
    draft: "Machine | None" = None
    draft_tokens: int = 0
    yield_tokens: float = 1  # tokens that a request gains in a decode step

    def request_bytes(self, tokens: float) -> float:
        """The cache that a request of this length takes on one GPU."""
        p = self.policy
        windowed = p.window_token_bytes * self.ops.min(tokens, p.window)
        return p.full_token_bytes * tokens + windowed + p.state_bytes
