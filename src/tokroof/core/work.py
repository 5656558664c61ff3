"""Counting a deployment's bytes and FLOPs, and choosing the peak rates that they run at."""

import math
import statistics

from tokroof.core.replica import Offload, Peaks, Work
from tokroof.core.specs.device import Device
from tokroof.core.specs.model import Attention, Dense, Experts
from tokroof.engines.layout import NODE_GPUS
from tokroof.engines.resolve import Deployment
from tokroof.engines.support import native_flops
from tokroof.inputs.formats import weight_format
from tokroof.inputs.hardware.catalog import all_devices

ACTIVATION_BYTES = 2
NETWORK_BYTES_S = 50e9  # one 400 Gb/s port a GPU between servers
DESKTOP_NETWORK_BYTES_S = 10e9  # Thunderbolt 5, between machines with no GPU link
PCIE_BYTES_S = 31.5e9
TYPICAL_SUSTAINED = 0.8
TYPICAL_CORE_BYTES_S = 20e9  # bandwidth for each core, where a device states no cores


def token_cache_bytes(deployment: Deployment, attention: Attention) -> float:
    """One layer's cache for one token on one GPU. KV heads repeat once TP passes their number."""
    shards = min(deployment.layout.tp, attention.kv_heads)
    return attention.cache_width / shards * deployment.cache.element_bytes


def state_bytes(deployment: Deployment) -> float:
    """One sequence's recurrent state on one GPU. llama.cpp always keeps it in FP32."""
    size = deployment.model.state_bytes(fp32=deployment.engine.name == "llamacpp")
    return size / deployment.layout.tp


def count_work(deployment: Deployment) -> Work:
    """Split the model over the layout."""
    model, stored = deployment.model, deployment.stored
    tp, pp, ep = deployment.layout
    cache_bytes, pair_flops = [0.0, 0.0], [0.0, 0.0]  # over everything, and over a window
    windows = heads = absorbed = kv_heads = inner = 0.0
    for count, a in model.attention:
        reach = a.attended or a.window
        read_bytes = count * token_cache_bytes(deployment, a)
        cache_bytes[bool(reach)] += read_bytes
        windows += read_bytes * (reach or 0)
        pair_flops[bool(reach)] += count * 2 * a.heads * (a.qk_dim + a.v_dim) / tp
        absorbed += (
            count * 2 * a.heads * (2 * a.cache_width if a.latent else a.qk_dim + a.v_dim) / tp
        )
        heads += count * a.heads / tp
        kv_heads = max(kv_heads, a.kv_heads / tp)
        inner += count * a.heads * a.qk_dim
    for group in model.groups:
        if isinstance(group.block, Dense):
            inner += group.count * group.block.width
        elif isinstance(group.block, Experts):  # tokens are also copied to and from each expert
            inner += group.count * group.block.chosen * (group.block.width + model.hidden / 2)
    routed = model.expert_blocks[0][1] if model.expert_blocks else None
    experts = routed.experts if routed else 1
    all_pairs = sum(pair_flops)
    return Work(
        dense_bytes=stored.dense / tp,
        dense_flops=2 * model.dense_parameters / tp,
        expert_bytes=stored.experts / experts / tp,
        expert_flops=2 * model.expert_parameters / experts / tp,
        expert_width=routed.width * ep / tp if routed else 1,
        experts=experts,
        chosen=routed.chosen if routed else 1,
        head_bytes=stored.head / tp,
        head_flops=2 * model.head_parameters / tp,
        full_cache_bytes=cache_bytes[0],
        window_cache_bytes=cache_bytes[1],
        window=windows / cache_bytes[1] if cache_bytes[1] else 1,
        full_pair_flops=pair_flops[0],
        window_pair_flops=pair_flops[1],
        head_pair_flops=all_pairs / heads if heads else 1,
        absorbed=absorbed / all_pairs if heads else 1,
        prefill_absorbed=absorbed / all_pairs if heads and "own-kernels" in deployment.tags else 1,
        kv_heads=max(kv_heads, 1),
        query_group=max((a.heads / max(a.kv_heads, tp) for _, a in model.attention), default=1),
        state_bytes=state_bytes(deployment),
        activation_bytes=ACTIVATION_BYTES * (model.parts * model.hidden + inner / tp),
        hidden_bytes=ACTIVATION_BYTES * model.hidden,
        blocks=model.parts,
        expert_layers=model.expert_layers,
        complex_layers=sum(
            g.count for g in model.groups if g.mixer and getattr(g.mixer, "latent", True)
        ),
        tp=tp,
        pp=pp,
        ep=ep,
    )


def sustained_share(device: Device) -> float:
    """The measured share of peak; else that of the relatives nearest in FLOPs a watt."""
    if device.matmul_share:
        return min(device.matmul_share, 1)
    relatives = [
        (abs(math.log(other.half_flops / other.tdp_w * device.tdp_w / device.half_flops)), other)
        for other in all_devices()
        if other.architecture == device.architecture and other.matmul_share
        if other.tdp_w and device.tdp_w and other.matrix_units == device.matrix_units
    ]
    nearest = sorted(relatives, key=lambda pair: pair[0])[:2]
    shares = [sustained_share(other) for _, other in nearest]
    return statistics.fmean(shares) if shares else TYPICAL_SUSTAINED


def _speedup(deployment: Deployment, format_name: str) -> float:
    """The peak of the arithmetic that this engine uses for a format, over the 16-bit peak."""
    device, weights = deployment.device, weight_format(format_name)
    peak = native_flops(device, weights) if deployment.engine.server else None
    if deployment.engine.name == "llamacpp" and deployment.backend == "cuda":
        # It multiplies quantised weights as integers, and the rest with FP16 accumulation.
        peak = max(device.fp16_flops or 0, device.half_flops)
        if weights.bits < 16 and "llamacpp-widens" not in deployment.tags:
            peak = max(peak, device.int8_ops or 0)
    elif weights.bits == 32:
        peak = device.fp32_flops
    return (peak or device.half_flops) / device.half_flops


def _link_bytes_s(deployment: Deployment) -> float:
    device, tp = deployment.device, deployment.layout.tp
    if device.link == "none":
        return DESKTOP_NETWORK_BYTES_S
    rate = device.link_bytes_s or PCIE_BYTES_S
    if tp > NODE_GPUS:
        return min(rate, NETWORK_BYTES_S)
    # In a mesh each of the 7 peers has a link of its own, so small groups use few of them.
    return rate * tp / (2 * (NODE_GPUS - 1)) if device.mesh else rate


def choose_peaks(deployment: Deployment) -> Peaks:
    """The device's rates for this engine and format."""
    device, weights = deployment.device, deployment.weights.name
    fixed = deployment.model.fixed_expert_format
    dense = "bf16" if fixed == weights and deployment.engine.name != "llamacpp" else weights
    return Peaks(
        bandwidth=device.bandwidth_bytes_s,
        half_flops=device.half_flops,
        # Tensor cores typically run 16-bit matmuls at four times the shaders' FP32 rate.
        shader_flops=device.fp32_flops or device.half_flops / (4 if device.matrix_units else 1),
        sustained=sustained_share(device),
        dense_speedup=_speedup(deployment, dense),
        expert_speedup=_speedup(deployment, fixed or weights),
        head_speedup=1 if deployment.engine.server else _speedup(deployment, dense),
        link_bytes_s=_link_bytes_s(deployment),
        cores=device.cores or device.bandwidth_bytes_s / TYPICAL_CORE_BYTES_S,
    )


def count_offload(deployment: Deployment) -> Offload | None:
    """What stays on the CPU."""
    host, setup, model = deployment.host, deployment.setup, deployment.model
    if host is None:
        return None
    layers = setup.cpu_layers / model.layers
    return Offload(
        layers=layers,
        experts=max(layers, setup.cpu_experts / max(model.expert_layers, 1)),
        bandwidth=host.bandwidth_bytes_s,
        flops=host.half_flops,
        link_bytes_s=min(deployment.device.link_bytes_s or PCIE_BYTES_S, 2 * PCIE_BYTES_S),
    )
