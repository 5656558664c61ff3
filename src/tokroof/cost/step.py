"""How long one forward pass takes. docs/performance-model.md gives these formulas in words."""

from typing import NamedTuple

from tokroof.cost.machine import Machine, Offload

_HOST_KNEE = 4  # the host's launches and the GPU's work overlap almost fully

# Offloading has no measurement to fit to, so these three are guesses.
_HOST_BANDWIDTH_SHARE = 0.7
_HOST_MATMUL_SHARE = 0.5
_COPY_SHARE = 0.4  # of the PCIe peak, from pageable memory
_COPY_FROM_TOKENS = 32  # from here llama.cpp copies the weights to the GPU for each step


class Step(NamedTuple):
    """A step's terms in seconds. A `_read_s` and a `_math_s` overlap, and give the term's time."""

    total_s: float
    dense_s: float
    dense_read_s: float
    dense_math_s: float
    experts_s: float
    experts_read_s: float
    experts_math_s: float
    head_s: float
    head_read_s: float
    head_math_s: float
    attention_s: float
    attention_read_s: float
    attention_math_s: float
    activations_s: float
    link_s: float
    overhead_s: float  # kernel launches, scheduling, sampling, and waiting for the host
    cpu_s: float
    draft_s: float
    tokens: float
    rows: float  # tokens that go through the output head
    experts_hit: float
    cache_bytes: float
    attention_flops: float

    @property
    def overlapped(self) -> tuple[tuple[float, ...], ...]:
        """Time, read time and arithmetic time of dense, experts, head and attention."""
        return self[1:4], self[4:7], self[7:10], self[10:13]


def _overlap(a: float, b: float, knee: float) -> float:
    """A soft maximum: a sum where `knee` is 1, and the larger one as it grows."""
    time: float = (a**knee + b**knee) ** (1 / knee)
    return time


def kernels_s(m: Machine) -> float:
    """The GPU's fixed time for starting and draining a step's kernels."""
    w, k = m.work, m.k
    special_s = w.expert_layers * k.expert_layer_s + w.complex_layers * k.mixer_layer_s
    return w.blocks / 2 * k.layer_s + special_s


def step(
    m: Machine, decodes: float, context: float, prompt: float = 0, start: float = 0, end: float = 0
) -> Step:
    """One pass over `decodes` sequences of mean length `context`, and `prompt` prompt tokens.

    The prompt tokens are drawn evenly from positions `start` to `end` of their sequences.
    """
    ops, w, peaks, policy, k = m.ops, m.work, m.peaks, m.policy, m.k
    least, most, where = ops.min, ops.max, ops.where
    draft_s = 0.0
    if m.draft:
        draft_s = step(m.draft, decodes, context, prompt, start, end).total_s
        if decodes:
            draft_s += (m.draft_tokens - 1) * step(m.draft, decodes, context).total_s

    # Pipeline stages each work on a part of the batch.
    lanes = least(most(decodes + prompt * w.pp / policy.token_budget, 1), w.pp)
    lanes = 1 + k.pipeline_overlap * (lanes - 1)
    decodes, prompt = decodes / lanes, prompt / lanes
    span = most(end - start, 1)
    prompts = prompt / span
    queries = decodes * (1 + m.draft_tokens)
    tokens = most(queries + prompt, 1)

    # Weights: few tokens may take a matrix-vector kernel, which runs on the shaders.
    bandwidth = peaks.bandwidth * k.bandwidth_share
    half_flops = peaks.half_flops * peaks.sustained**k.power_exponent
    matmul_flops = half_flops * k.matmul_share
    shader_s = k.shader_work / peaks.shader_flops
    vector_s = where(tokens < policy.vector_tokens + 0.5, 1, 1e6) / (
        peaks.shader_flops * k.vector_share
    )
    unpack_s = k.unpack_bytes / (2 * bandwidth)
    flop_s = 1 / (matmul_flops * peaks.dense_speedup) + shader_s
    dense_read_s = w.dense_bytes / bandwidth
    dense_math_s = w.dense_flops * least(
        tokens * vector_s, (tokens + k.ramp_tokens) * flop_s + unpack_s
    )
    dense_s = _overlap(dense_read_s, dense_math_s, k.knee)

    hit = experts_s = experts_read_s = experts_math_s = 0.0
    if ops.any(w.expert_layers):
        hit = w.experts * (1 - (1 - w.chosen / w.experts) ** tokens**k.routing_exponent)
        busiest = 1 + k.expert_imbalance * ((w.ep - 1) / hit) ** 0.5
        pairs = tokens * w.chosen
        expert_flop_s = (
            1 / (matmul_flops * peaks.expert_speedup) + shader_s
        ) / k.expert_matmul_share
        tiled_s = (pairs + hit * k.expert_ramp_tokens) * expert_flop_s + hit * unpack_s
        experts_read_s = busiest * hit * w.expert_bytes / (bandwidth * k.expert_bandwidth_share)
        experts_math_s = busiest * w.expert_flops * least(pairs * vector_s, tiled_s)
        experts_s = _overlap(experts_read_s, experts_math_s, k.knee)

    rows = queries + prompts
    head_read_s = least(rows, 1) * w.head_bytes / bandwidth
    head_math_s = rows * w.head_flops / (matmul_flops * peaks.head_speedup)
    head_s = _overlap(head_read_s, head_math_s, k.knee)

    # Decode attention reads each cache. Few sequences of few heads leave cores idle.
    windowed = least(context, w.window)
    cache_bytes = decodes * (w.full_cache_bytes * context + w.window_cache_bytes * windowed)
    idle = 1 + k.cache_streams * peaks.cores / (100 * most(decodes, 1) * w.kv_heads)
    cache_bandwidth = peaks.bandwidth * k.cache_bandwidth_share
    cache_read_s = cache_bytes * idle / cache_bandwidth
    decode_flops = (
        queries * w.absorbed * (w.full_pair_flops * context + w.window_pair_flops * windowed)
    )
    decode_math_s = decode_flops / (peaks.half_flops * k.decode_attention_share)
    attention_s = _overlap(cache_read_s, decode_math_s, k.knee)

    # Prompt attention is quadratic up to the window. Without flash attention it stores its scores.
    prefill_flops = prefill_read_s = prefill_math_s = 0.0
    if ops.any(prompt):
        bend = least(most(w.window, start), start + span)
        mean_windowed = (
            (bend * bend - start * start) / 2 + w.window * (start + span - bend)
        ) / span
        prefill_flops = prompt * (
            w.full_pair_flops * (start + span / 2) + w.window_pair_flops * mean_windowed
        )
        earlier_bytes = prompts * (
            w.full_cache_bytes * start + w.window_cache_bytes * least(start, w.window)
        )
        score_bytes = k.score_bytes * prefill_flops / w.head_pair_flops
        prefill_read_s = earlier_bytes / cache_bandwidth + score_bytes / bandwidth
        prefill_math_s = (
            prefill_flops * w.prefill_absorbed / (half_flops * k.prefill_attention_share)
        )
        prefill_math_s = prefill_math_s + prompt * w.state_bytes * k.scan_flops / peaks.shader_flops
        attention_s = attention_s + prefill_read_s + prefill_math_s
        cache_bytes = cache_bytes + earlier_bytes

    moved_bytes = k.activation_passes * w.activation_bytes * tokens
    activations_s = (moved_bytes + k.state_passes * w.state_bytes * (decodes + prompts)) / bandwidth

    payload_s = tokens * w.hidden_bytes / (peaks.link_bytes_s * k.link_share)
    all_reduces = (w.tp > 1) * w.blocks * (w.tp / 2) ** k.link_exponent
    link_s = (all_reduces + w.pp - 1) * (k.link_latency_s + payload_s)

    busy_s = dense_s + experts_s + head_s + attention_s + activations_s + link_s
    cpu_s = 0.0
    if m.offload:
        cpu_s = _offloaded_s(m, m.offload, tokens, hit, cache_bytes)
        if tokens < _COPY_FROM_TOKENS:  # the GPU skips what the CPU computes
            kept = 1 - m.offload.layers
            dense_s, attention_s = dense_s * kept, attention_s * kept
            experts_s *= 1 - m.offload.experts
        busy_s = dense_s + experts_s + head_s + attention_s + activations_s + link_s + cpu_s

    # The host must launch every kernel of a step that has no CUDA graph.
    layers = w.blocks / 2
    gpu_s = busy_s + kernels_s(m)
    piecewise = where(tokens <= policy.graph_tokens, k.piecewise_share, 1)
    launched = where(prompt > 0, piecewise, decodes > policy.graph_sequences)
    launch_s = (layers * k.launch_s + w.expert_layers * k.expert_launch_s) / w.pp
    host_s = launched * launch_s + decodes * lanes * k.host_sequence_s
    own_s = _overlap(gpu_s, host_s, _HOST_KNEE) + k.step_s + rows * k.sequence_s
    return Step(
        own_s + draft_s,
        dense_s, dense_read_s, dense_math_s,
        experts_s, experts_read_s, experts_math_s,
        head_s, head_read_s, head_math_s,
        attention_s, cache_read_s + prefill_read_s, decode_math_s + prefill_math_s,
        activations_s, link_s, own_s - busy_s, cpu_s, draft_s,
        tokens, rows, hit, cache_bytes, decode_flops + prefill_flops,
    )  # fmt: skip


def _offloaded_s(m: Machine, cpu: Offload, tokens: float, hit: float, cache_bytes: float) -> float:
    w = m.work
    weight_bytes = cpu.layers * w.dense_bytes + cpu.experts * hit * w.expert_bytes
    read_bytes = weight_bytes + cpu.layers * cache_bytes
    if tokens >= _COPY_FROM_TOKENS:
        return read_bytes / (cpu.link_bytes_s * _COPY_SHARE)
    flops = tokens * (cpu.layers * w.dense_flops + cpu.experts * w.chosen * w.expert_flops)
    read_s = read_bytes / (cpu.bandwidth * _HOST_BANDWIDTH_SHARE)
    return _overlap(read_s, flops / (cpu.flops * _HOST_MATMUL_SHARE), m.k.knee)
