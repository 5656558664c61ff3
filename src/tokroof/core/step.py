"""How the operations of one forward pass combine into its time."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokroof.core.arithmetic import soft_max
from tokroof.core.offload import split_with_cpu
from tokroof.core.ops import ALL_TO_ALL, OPERATIONS, Batch, Limit, OpTime
from tokroof.core.ranks import busiest_rank
from tokroof.core.relay import overlap_chunks
from tokroof.core.replica import Gpu, Replica
from tokroof.core.specs.deployment import BlockDraft
from tokroof.core.work import FLOPS_A_PARAMETER

_HOST_KNEE = 4  # the host's launches and the GPU's work overlap almost fully


@dataclass(slots=True)
class Step:
    """A step's time, and the operations that add up to it."""

    seconds: float
    ops: list[OpTime]

    def seconds_by_limit(self, share: float = 1) -> dict[Limit, float]:
        """The step's time, or a share of it, by what each part of it waits for."""
        seconds: dict[Limit, float] = {}
        for op in self.ops:
            bound = op.bound
            seconds[bound] = seconds.get(bound, 0) + share * op.seconds
        return seconds

    @property
    def overhead_share(self) -> float:
        """The share of it that is the host's work and the kernels' fixed times."""
        return self.ops[-1].seconds / self.seconds


def bottleneck(seconds_by_limit: Mapping[Limit, float]) -> str:
    """The limit that takes the most time."""
    return str(max(seconds_by_limit, key=seconds_by_limit.__getitem__))


def step(
    replica: Replica,
    num_decodes: float,
    context_len: float,
    num_prefill_tokens: float = 0,
    prefill_start: float = 0,
    prefill_end: float = 0,
    busiest: tuple[float, float] | None = None,
) -> Step:
    """One pass over some decoding sequences of mean length `context_len`, and some prompt tokens.

    The prompt tokens lie evenly between two positions of their sequences. A caller that knows
    the `busiest` attention rank gives its decodes and prompt tokens; otherwise they are estimated.
    """
    xp, coeff = replica.xp, replica.coefficients
    batch = _micro_batch(
        replica, num_decodes, context_len, num_prefill_tokens, prefill_start, prefill_end, busiest
    )
    forward = _overlapped_forward if replica.overlap else _forward
    ops, kernels_s, launch_s, num_layers = forward(replica, batch)
    if replica.draft:
        ops.append(_draft(replica, replica.draft, batch))
    ops_s = _total_s(ops)

    # Meanwhile the host launches the kernels, prepares the next step and streams the replies.
    num_launchers = xp.where(coeff.pipeline_overlap > 0, replica.pp, 1)
    host_s = (
        launch_s / num_launchers
        + coeff.host_step_s
        + num_decodes / replica.dp * coeff.host_sequence_s
    )

    # Between steps, the GPU waits while the host samples and schedules.
    between_s = coeff.step_s + (batch.num_decodes + batch.num_prefills) * coeff.sequence_s
    between_s = between_s + (replica.dp > 1) * coeff.rank_sync_s
    seconds = soft_max(ops_s + kernels_s, host_s, _HOST_KNEE) + between_s
    ops.append(OpTime("overheads", 0, 0, seconds - ops_s, 0, kernels_s, Limit.OVERHEAD, num_layers))
    return Step(seconds, ops)


def _forward(replica: Replica, batch: Batch) -> tuple[list[OpTime], float, float, float]:
    """A forward pass's operations, its kernels' fixed time, their launch time, and its layers.

    The stages run one after another, and so do the operations of each.
    """
    ops: list[OpTime] = []
    kernels_s = launch_s = num_layers = 0.0
    for gpu in replica.gpus:
        stage_ops = [op for operation in OPERATIONS if (op := operation(gpu, batch))]
        if gpu.overlaps_chunks:
            stage_ops = overlap_chunks(gpu, batch, stage_ops)
        ops += split_with_cpu(gpu, gpu.offload, batch, stage_ops) if gpu.offload else stage_ops
        kernels_s = kernels_s + gpu.kernels_s
        launch_s = launch_s + _launch_s(gpu, batch)
        num_layers = num_layers + gpu.num_layers
    return ops, kernels_s, launch_s, num_layers


def _overlapped_forward(replica: Replica, batch: Batch) -> tuple[list[OpTime], float, float, float]:
    """With batch overlap, each half of a batch computes while the other's tokens are exchanged.

    Both halves read the weights and launch their own kernels, so a small batch gets slower.
    """
    xp = replica.xp
    assert replica.overlap
    halves = xp.where(batch.num_tokens >= replica.overlap.least_tokens, 2, 1)
    ops, kernels_s, launch_s, num_layers = _forward(replica, batch.share(1 / halves))
    exchange_s = _total_s([op for op in ops if op.name == ALL_TO_ALL])
    compute_s = _total_s(ops) - exchange_s + kernels_s
    waiting_s = soft_max(compute_s, exchange_s, replica.coefficients.overlap_knee) - compute_s
    exposed = xp.where(halves > 1, waiting_s / exchange_s, 1)
    ops = [op.scaled(halves) for op in ops]
    for op in ops:
        if op.name == ALL_TO_ALL:
            op.seconds, op.repeats = op.seconds * exposed, op.repeats * halves
    return ops, kernels_s * halves, launch_s * halves, num_layers


def _total_s(ops: list[OpTime]) -> float:
    seconds = 0.0
    for op in ops:
        seconds = seconds + op.seconds
    return seconds


def _draft(replica: Replica, draft: Replica, batch: Batch) -> OpTime:
    """The draft's passes, which run within the model's step.

    Each proposes one token, unless the draft proposes a whole block at once.
    """
    # A draft with no ranks of its own has a copy on each, which takes that rank's requests.
    has_ranks = draft.dp > 1
    num_decodes = replica.xp.where(has_ranks, batch.all_decodes, batch.num_decodes)
    prompt_tokens = replica.xp.where(has_ranks, batch.all_prefill_tokens, batch.num_prefill_tokens)

    def pass_s(num_prefill_tokens: float) -> float:
        end = batch.prefill_start + batch.prefill_len
        own = _micro_batch(
            draft,
            num_decodes,
            batch.context_len,
            num_prefill_tokens,
            batch.prefill_start,
            end,
            (batch.num_decodes, replica.xp.min(batch.num_prefill_tokens, num_prefill_tokens)),
        )
        ops, kernels_s, launch_s, _ = _forward(draft, own)
        busy_s = soft_max(_total_s(ops) + kernels_s, launch_s, _HOST_KNEE)
        return busy_s + replica.coefficients.draft_pass_s

    if draft.block:
        proposing_s = pass_s(0) + replica.num_draft_tokens * _markov_s(draft.gpus[0], draft.block)
        seconds = replica.xp.where(num_decodes > 0, proposing_s, 0)
        seconds = seconds + _projection_s(draft.gpus[0], draft.block, batch.num_tokens)
        return OpTime("draft", 0, 0, seconds, 0, 0, Limit.DRAFT, 1)

    # The first pass also takes the prompt tokens, to fill the draft's own cache.
    later_passes = replica.xp.where(batch.num_decodes > 0, replica.num_draft_tokens - 1, 0)
    seconds = pass_s(prompt_tokens) + later_passes * pass_s(0)
    return OpTime("draft", 0, 0, seconds, 0, 0, Limit.DRAFT, replica.num_draft_tokens)


def _markov_s(gpu: Gpu, block: BlockDraft) -> float:
    """A block's tokens are chosen in turn, and each takes one read of a small matrix."""
    return block.markov_bytes / gpu.bandwidth_bytes_s


def _projection_s(gpu: Gpu, block: BlockDraft, num_tokens: float) -> float:
    """The model's tokens reach a block draft's cache by one matmul, and pass none of its layers."""
    read_s = block.projection_bytes / gpu.bandwidth_bytes_s
    compute_s = FLOPS_A_PARAMETER * block.projection_parameters * num_tokens / gpu.matmul_flops
    return soft_max(read_s, compute_s, gpu.dense_knee)


def _launch_s(gpu: Gpu, batch: Batch) -> float:
    """The host's time for launching the kernels that are in no CUDA graph."""
    xp, limits = gpu.xp, gpu.limits
    decode_s = xp.where(batch.num_decodes <= limits.max_graph_seqs, 0, gpu.launch_s)
    if not xp.any(batch.num_prefill_tokens):
        return decode_s
    is_piecewise = batch.num_tokens <= limits.max_graph_tokens
    prefill_s = xp.where(is_piecewise, gpu.piecewise_launch_s, gpu.launch_s) + gpu.scan_launch_s
    return xp.where(batch.num_prefill_tokens > 0, prefill_s, decode_s)


def _micro_batch(
    replica: Replica,
    num_decodes: float,
    context_len: float,
    num_prefill_tokens: float,
    prefill_start: float,
    prefill_end: float,
    busiest: tuple[float, float] | None,
) -> Batch:
    """What a stage works on at once: the whole batch, unless a pipeline splits it."""
    xp = replica.xp
    if xp.any(replica.pp > 1):
        num_chunks = num_prefill_tokens * replica.pp / replica.limits.token_budget
        busy_stages = xp.min(xp.max(num_decodes + num_chunks, 1), replica.pp)
        num_micro_batches = 1 + replica.coefficients.pipeline_overlap * (busy_stages - 1)
        num_decodes = num_decodes / num_micro_batches
        num_prefill_tokens = num_prefill_tokens / num_micro_batches
        busiest = busiest and (busiest[0] / num_micro_batches, busiest[1] / num_micro_batches)
    prefill_len = xp.max(prefill_end - prefill_start, 1)
    all_decodes, all_prefill_tokens = num_decodes, num_prefill_tokens
    if xp.any(replica.dp > 1):
        num_decodes, num_prefill_tokens = busiest or busiest_rank(
            replica, num_decodes, num_prefill_tokens, prefill_len
        )
    num_prefills = num_prefill_tokens / prefill_len
    num_decode_tokens = num_decodes * (1 + replica.num_draft_tokens)
    num_tokens = xp.max(num_decode_tokens + num_prefill_tokens, 1)
    num_logits = num_decode_tokens + num_prefills
    return Batch(
        num_decodes,
        context_len,
        num_decode_tokens,
        num_prefills,
        num_prefill_tokens,
        prefill_start,
        prefill_len,
        num_tokens,
        num_logits,
        all_decodes,
        all_prefill_tokens,
        xp.max(all_decodes * (1 + replica.num_draft_tokens) + all_prefill_tokens, 1),
    )


def least_token_s(replica: Replica, context_len: float) -> float:
    """The time to read one token's weights and cache at the datasheet's bandwidth."""
    seconds = 0.0
    for stage in replica.stages:
        work, attention = stage.work, stage.work.attention
        cache_bytes = (attention.full_token_bytes + attention.index_token_bytes) * context_len
        cache_bytes += attention.window_token_bytes * min(context_len, attention.window)
        expert_bytes = work.experts_per_token * work.expert_bytes
        size = work.dense_bytes + expert_bytes + work.head_bytes + cache_bytes
        seconds += size / stage.peaks.bandwidth_bytes_s
    return seconds / replica.accept_length
