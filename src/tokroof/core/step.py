"""How long one forward pass takes. docs/performance-model.md gives these formulas in words."""

from typing import NamedTuple

from tokroof.core.replica import Machine, Offload

Term = tuple[float, float, float]  # seconds: in all, reading, and computing

_HOST_KNEE = 4  # the host's launches and the GPU's work overlap almost fully

# Offloading has no measurement to fit to, so these three are guesses.
_HOST_BANDWIDTH_SHARE = 0.7
_HOST_MATMUL_SHARE = 0.5
_COPY_SHARE = 0.4  # of the PCIe peak, from pageable memory
COPY_FROM_TOKENS = 32  # from here llama.cpp copies the weights to the GPU for each step


class Step(NamedTuple):
    """A step's seconds, by where they go."""

    total_s: float
    overlapped: tuple[Term, Term, Term, Term]  # dense matmuls, experts, output head, attention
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


def _overlap(a: float, b: float, knee: float) -> float:
    """A soft maximum: a sum where `knee` is 1, and the larger one as it grows."""
    time: float = (a**knee + b**knee) ** (1 / knee)
    return time


def streaming_bytes_s(m: Machine) -> float:
    """The rate at which weights are read: a soft minimum of the memory's and the cores'."""
    return _overlap(m.peaks.bandwidth * m.k.bandwidth_share, m.peaks.cores * m.k.core_bytes_s, -4)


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
    draft_s = 0.0
    if m.draft:
        draft_s = step(m.draft, decodes, context, prompt, start, end).total_s
        if decodes:
            draft_s += (m.draft_tokens - 1) * step(m.draft, decodes, context).total_s
    streamed = decodes
    if ops.any(w.pp > 1):  # each pipeline stage works on a part of the batch
        lanes = ops.min(ops.max(decodes + prompt * w.pp / policy.token_budget, 1), w.pp)
        lanes = 1 + k.pipeline_overlap * (lanes - 1)
        decodes, prompt = decodes / lanes, prompt / lanes
    span = ops.max(end - start, 1)
    prompts, queries = prompt / span, decodes * (1 + m.draft_tokens)
    tokens, rows = ops.max(queries + prompt, 1), queries + prompts

    bandwidth = streaming_bytes_s(m)
    half_flops = peaks.half_flops * peaks.sustained**k.power_exponent
    dense, experts, head, hit = _matmuls(m, tokens, rows, bandwidth, half_flops * k.matmul_share)
    attention, cache_bytes, flops = _decode_attention(m, decodes, context)
    if ops.any(prompt):
        read_s, math_s, more_bytes, more_flops = _prompt_attention(
            m, prompt, start, span, half_flops
        )
        attention = attention[0] + read_s + math_s, attention[1] + read_s, attention[2] + math_s
        cache_bytes, flops = cache_bytes + more_bytes, flops + more_flops
    state_bytes = k.state_passes * w.state_bytes * (decodes + prompts)
    activations_s = (k.activation_passes * w.activation_bytes * tokens + state_bytes) / bandwidth

    payload_s = tokens * w.hidden_bytes / (peaks.link_bytes_s * k.link_share)
    all_reduces = (w.tp > 1) * w.blocks * (w.tp / 2) ** k.link_exponent
    link_s = (all_reduces + w.pp - 1) * (k.link_latency_s + payload_s)

    cpu_s = 0.0
    if cpu := m.offload:
        cpu_s = _offloaded_s(m, cpu, tokens, hit, cache_bytes)
        if tokens < COPY_FROM_TOKENS:  # the GPU skips what the CPU computes
            dense, attention = _part(dense, 1 - cpu.layers), _part(attention, 1 - cpu.layers)
            experts = _part(experts, 1 - cpu.experts)
    busy_s = dense[0] + experts[0] + head[0] + attention[0] + activations_s + link_s + cpu_s

    # The host must launch every kernel of a step that has no CUDA graph.
    piecewise = ops.where(tokens <= policy.graph_tokens, k.piecewise_share, 1)
    launched = ops.where(prompt > 0, piecewise, decodes > policy.graph_sequences)
    experts_s = w.expert_layers * (k.expert_launch_s + w.experts * k.expert_loop_s)
    launch_s = (w.blocks / 2 * k.launch_s + experts_s) / ops.max(w.pp * (k.pipeline_overlap > 0), 1)
    host_s = launched * launch_s + streamed * k.host_sequence_s
    own_s = _overlap(busy_s + kernels_s(m), host_s, _HOST_KNEE) + k.step_s + rows * k.sequence_s
    return Step(
        own_s + draft_s, (dense, experts, head, attention),
        activations_s, link_s, own_s - busy_s, cpu_s, draft_s,
        tokens, rows, hit, cache_bytes, flops,
    )  # fmt: skip


def _part(term: Term, share: float) -> Term:
    return term[0] * share, term[1] * share, term[2] * share


def _matmuls(
    m: Machine, tokens: float, rows: float, bandwidth: float, matmul_flops: float
) -> tuple[Term, Term, Term, float]:
    """The dense layers, the experts and the output head, and how many experts are hit."""
    ops, w, peaks, k = m.ops, m.work, m.peaks, m.k
    # Seconds a FLOP. A few tokens may take a matrix-vector kernel, which runs on the shaders.
    vector_s = (
        ops.where(tokens < m.policy.vector_tokens + 0.5, 1 / k.vector_share, 1e6)
        / peaks.shader_flops
    )
    shader_s = k.shader_work / peaks.shader_flops
    unpack_s = k.unpack_bytes / (2 * bandwidth)
    flop_s = 1 / (matmul_flops * peaks.dense_speedup) + shader_s
    # At its power limit a card can't read and compute at full rate together.
    knee = 1 + peaks.sustained * (k.knee - 1)
    read_s = w.dense_bytes / bandwidth
    # Tiles are padded, though the vendors' libraries mostly give a lone token a kernel of its own.
    padding = k.ramp_tokens * ops.min((tokens - 1) / 7 + m.policy.vector_tokens + k.lone_padding, 1)
    tiled_s = (tokens + padding) * flop_s + unpack_s
    math_s = w.dense_flops * ops.min(tokens * vector_s, tiled_s)
    dense = _overlap(read_s, math_s, knee), read_s, math_s

    read_s = ops.min(rows, 1) * w.head_bytes / bandwidth
    math_s = rows * w.head_flops / (matmul_flops * peaks.head_speedup)
    head = _overlap(read_s, math_s, k.knee), read_s, math_s
    if not ops.any(w.expert_layers):
        return dense, (0.0, 0.0, 0.0), head, 0.0

    hit = w.experts * (1 - (1 - w.chosen / w.experts) ** tokens**k.routing_exponent)
    pairs = tokens * w.chosen
    busiest = 1 + k.expert_imbalance * ((w.ep - 1) / hit) ** 0.5
    slowdown = busiest * (1 + k.narrow_columns / w.expert_width)
    flop_s = (1 / (matmul_flops * peaks.expert_speedup) + shader_s) / k.expert_matmul_share
    read_s = slowdown * hit * w.expert_bytes / (bandwidth * k.expert_bandwidth_share)
    tiled_s = (pairs + hit * k.expert_ramp_tokens) * flop_s + hit * unpack_s
    math_s = slowdown * w.expert_flops * ops.min(pairs * vector_s, tiled_s)
    return dense, (_overlap(read_s, math_s, k.knee), read_s, math_s), head, hit


def _decode_attention(m: Machine, decodes: float, context: float) -> tuple[Term, float, float]:
    """Each sequence reads its cache. Also the bytes and the FLOPs."""
    w, peaks, k = m.work, m.peaks, m.k
    windowed = m.ops.min(context, w.window)
    size = decodes * (w.full_cache_bytes * context + w.window_cache_bytes * windowed)
    pair_flops = w.full_pair_flops * context + w.window_pair_flops * windowed
    flops = decodes * (1 + m.draft_tokens) * w.absorbed * pair_flops
    idle = k.cache_streams * peaks.cores / (100 * m.ops.max(decodes, 1) * w.kv_heads)
    read_s = size * (1 + idle) / (peaks.bandwidth * k.cache_bandwidth_share)
    # The query heads of one KV head are padded to a tile, so a large group wastes less.
    filled = m.ops.min(m.ops.max(w.query_group / k.padded_group, 1), 8)
    math_s = flops / (peaks.half_flops * m.ops.min(k.decode_attention_share * filled, 1))
    return (_overlap(read_s, math_s, k.knee), read_s, math_s), size, flops


def _prompt_attention(
    m: Machine, prompt: float, start: float, span: float, half_flops: float
) -> tuple[float, float, float, float]:
    """Quadratic up to the window: read time, arithmetic time, bytes of earlier cache, FLOPs."""
    ops, w, peaks, k = m.ops, m.work, m.peaks, m.k
    bend = ops.min(ops.max(w.window, start), start + span)
    windowed = ((bend * bend - start * start) / 2 + w.window * (start + span - bend)) / span
    flops = prompt * (w.full_pair_flops * (start + span / 2) + w.window_pair_flops * windowed)
    earlier = w.full_cache_bytes * start + w.window_cache_bytes * ops.min(start, w.window)
    size = prompt / span * earlier
    score_bytes = k.score_bytes * flops / w.head_pair_flops  # only without flash attention
    read_s = (size / k.cache_bandwidth_share + score_bytes / k.bandwidth_share) / peaks.bandwidth
    math_s = flops * w.prefill_absorbed / (half_flops * k.prefill_attention_share)
    scan_s = prompt * w.state_bytes * k.scan_flops / peaks.shader_flops
    return read_s, math_s + scan_s, size, flops


def _offloaded_s(m: Machine, cpu: Offload, tokens: float, hit: float, cache_bytes: float) -> float:
    w = m.work
    weight_bytes = cpu.layers * w.dense_bytes + cpu.experts * hit * w.expert_bytes
    read_bytes = weight_bytes + cpu.layers * cache_bytes
    if tokens >= COPY_FROM_TOKENS:
        return read_bytes / (cpu.link_bytes_s * _COPY_SHARE)
    flops = tokens * (cpu.layers * w.dense_flops + cpu.experts * w.chosen * w.expert_flops)
    read_s = read_bytes / (cpu.bandwidth * _HOST_BANDWIDTH_SHARE)
    return _overlap(read_s, flops / (cpu.flops * _HOST_MATMUL_SHARE), m.k.knee)
