"""What may be wrong with a server, each as deployments that the predictor can run."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tokroof.core.estimate import Estimate
from tokroof.core.server import start_server
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.device import Device
from tokroof.engines.resolve import resolve
from tokroof.engines.stages import PCIE_BYTES_S
from tokroof.errors import InputError
from tokroof.inputs.hardware.catalog import all_devices
from tokroof.units import plural

# A fault's forms: its size in words, the device, and changes to the set-up.
Forms = Iterator[tuple[str, Device, dict[str, Any]]]

_CROWD = 8  # requests in flight
_STEPS = 24  # forms of a fault that comes in any size


@dataclass(frozen=True)
class Fault:
    """One thing that may be wrong."""

    name: str
    title: str
    priors: tuple[float, float]  # judged odds, where it can be the cause: few users, and many
    forms: Callable[[Deployment, Sequence[Estimate]], Forms]
    checks: dict[str, str]  # by engine; "" for the others

    def prior(self, expected: Sequence[Estimate]) -> float:
        """Limits bite under load, and few serve a crowd from transformers or the CPU."""
        return self.priors[any((e.running or 0) + (e.queued or 0) >= _CROWD for e in expected)]

    def deployments(self, expected: Sequence[Estimate]) -> Iterator[tuple[str, Deployment]]:
        """Each form that would start, given the healthy server's estimates."""
        d = expected[0].deployment
        for words, device, changes in self.forms(d, expected):
            with contextlib.suppress(InputError):
                yield words, resolve(d.model, device, dataclasses.replace(d.setup, **changes))


def _geometric(low: float, high: float) -> list[float]:
    return [low * (high / low) ** (step / (_STEPS - 1)) for step in range(_STEPS)]


def _other_engine(d: Deployment, name: str) -> dict[str, Any]:
    return {"engine": name, "gpu_count": d.layout.gpus, "tp": None, "pp": None, "ep": None}


def _eager(d: Deployment, _: Sequence[Estimate]) -> Forms:
    if d.engine.is_server and not d.setup.eager:
        yield "", d.device, {"eager": True}


def _transformers(d: Deployment, _: Sequence[Estimate]) -> Forms:
    if not (d.setup.engine or d.setup.engine_version) and d.weights.family not in ("gguf", "mlx"):
        yield "", d.device, _other_engine(d, "transformers")


def _spill(d: Deployment, _: Sequence[Estimate]) -> Forms:
    if d.engine.name != "llamacpp" and (d.setup.engine or d.setup.engine_version):
        return
    engine = {} if d.engine.name == "llamacpp" else _other_engine(d, "llamacpp")
    under = ", under llama.cpp" if engine else ""
    kinds = (
        ("cpu_layers", d.model.layers, ""),
        ("cpu_experts", d.model.expert_layers, "experts of "),
    )
    for name, layers, part in kinds:
        least = getattr(d.setup, name) or 1
        for count in sorted({round(n) for n in _geometric(least, layers) if layers}):
            yield f"{part}{count} of {layers} layers{under}", d.device, engine | {name: count}


def _full_cache(d: Deployment, expected: Sequence[Estimate]) -> Forms:
    e = max(expected, key=lambda each: each.memory.request_bytes)
    share, memory = e.memory_fraction, e.memory
    if not d.engine.is_server or share < 0.1 or max(each.running or 0 for each in expected) < 2:
        return
    halved = resolve(d.model, d.device, dataclasses.replace(d.setup, memory_fraction=share / 2))
    bytes_a_share = (memory.cache_bytes - start_server(halved, e.load).memory.cache_bytes) / (
        share / 2
    )
    if bytes_a_share <= 0:
        return
    needed = max((each.running or 0) * each.memory.request_bytes for each in expected)
    least, most = 1.05 * memory.request_bytes, min(needed, memory.cache_bytes)
    for size in (least + (most - least) * (step / _STEPS) ** 1.5 for step in range(_STEPS)):
        tokens = float(f"{size / memory.request_bytes * e.max_context:.2g}")
        smaller = share - (memory.cache_bytes - size) / bytes_a_share
        yield f"about {tokens:,.0f} tokens", d.device, {"memory_fraction": smaller}


def _batch_limit(d: Deployment, expected: Sequence[Estimate]) -> Forms:
    if max(e.running or 0 for e in expected) > 1:
        for limit in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512):
            if limit < max(e.max_seqs for e in expected):
                yield f"{plural(limit, 'request')} at once", d.device, {"max_seqs": limit}


def _slow_link(d: Deployment, _: Sequence[Estimate]) -> Forms:
    if d.layout.tp > 1 and d.device.link != "none":
        is_pcie = d.device.link.startswith("pcie")
        for lanes in (8, 4) if is_pcie else (16, 8):
            rate = PCIE_BYTES_S * lanes / 16
            if rate < (d.device.link_bytes_s or PCIE_BYTES_S):
                link = f"pcie4x{lanes}"
                device = dataclasses.replace(d.device, link=link, link_bytes_s=rate, mesh=False)
                yield f"PCIe 4.0 x{lanes}", device, {}


def _slow_format(d: Deployment, _: Sequence[Estimate]) -> Forms:
    if d.weights.bits == 16:
        yield "32-bit arithmetic", d.device, {"weights": "fp32", "weights_gib": None}
    elif d.engine.is_server and d.weights.bits < 16 and d.weights.family != "bnb":
        # bitsandbytes' kernels stand for any that widen the weights before multiplying them.
        like = "nf4" if d.weights.bits < 6 else "bnb-int8"
        yield f"{d.weights.name} as slow as {like}", d.device, {"weights": like}


def _pcie_card(d: Deployment, _: Sequence[Estimate]) -> Forms:
    chip, sxm, _size = d.device.slug.partition("-sxm")
    for other in all_devices() if sxm else ():
        if other.slug.startswith(f"{chip}-") and "-sxm" not in other.slug:
            yield other.name, other, {}


def _throttled(d: Deployment, _: Sequence[Estimate]) -> Forms:
    rates = [f.name for f in dataclasses.fields(Device) if f.name.endswith(("flops", "_ops"))]
    rates.append("bandwidth_bytes_s")
    for share in _geometric(0.03, 0.85):
        slower: dict[str, Any] = {
            name: share * rate for name in rates if (rate := getattr(d.device, name))
        }
        yield f"{share:.0%} of its speed", dataclasses.replace(d.device, **slower), {}


FAULTS = (
    Fault("eager", "No CUDA graphs", (1, 1), _eager, {
        "vllm": "Drop --enforce-eager; the start-up log should show CUDA graphs being captured.",
        "sglang": "Drop --disable-cuda-graph, and see --cuda-graph-max-bs.",
        "": "Turn CUDA graphs on, for batches up to your largest.",
    }),
    Fault("transformers", "Plain transformers", (1, 0.5), _transformers, {
        "": "If the model runs through transformers' generate(), serve it with vLLM or SGLang.",
    }),
    Fault("cpu_offload", "Weights spilled to the CPU", (1, 0.5), _spill, {
        "llamacpp": "Look for 'offloaded N/M layers' in the log, or a CPU share in `ollama ps`. "
        "Set -ngl 99, with smaller weights or a shorter context if it won't fit.",
        "": "Look for -ngl, --cpu-offload-gb or device_map='auto', and at the memory in use in "
        "nvidia-smi.",
    }),
    Fault("full_cache", "A full KV cache", (1, 1.5), _full_cache, {
        "vllm": "Look for 'GPU KV cache size' and for preemptions in the log. Raise "
        "--gpu-memory-utilization, stop other users of the GPU, or set --kv-cache-dtype fp8.",
        "sglang": "Look for max_total_num_tokens in the log, and raise --mem-fraction-static.",
        "": "Look for the cache's size in the log, and raise the engine's share of memory.",
    }),
    Fault("batch_limit", "A batch limit", (1, 1.5), _batch_limit, {
        "vllm": "Raise --max-num-seqs, and any limit on concurrency in a proxy or the client.",
        "sglang": "Raise --max-running-requests, and any limit in a proxy or the client.",
        "llamacpp": "Raise -np, or OLLAMA_NUM_PARALLEL.",
        "": "Raise the engine's largest batch size, and any limit in a proxy or the client.",
    }),
    Fault("slow_link", "Tensor parallelism over slow PCIe", (1, 1), _slow_link, {
        "": "Run `nvidia-smi topo -m`: NV# is NVLink; PIX, PHB and SYS are PCIe. Over PCIe, prefer "
        "a replica on each GPU, or pipeline parallelism.",
    }),
    Fault("slow_format", "A format with no fast kernel", (0.4, 0.4), _slow_format, {
        "": "Look for the data type and the quantisation kernel in the start-up log. Leave them "
        "for the engine to choose, or try a checkpoint in another format.",
    }),
    Fault("pcie_card", "A PCIe card, not the SXM one", (1, 1), _pcie_card, {
        "": "Run `nvidia-smi -L`, or `tokroof detect`, on the server.",
    }),
    Fault("throttled", "A throttled or shared device", (0.3, 0.3), _throttled, {
        "llamacpp": "See that the log names the GPU and not only the CPU. Look at other processes, "
        "the power mode and the temperature; on a CPU, at -t and the build's instruction sets.",
        "": "Look at its clocks, power limit, temperature and other processes under load: "
        "`nvidia-smi -q -d PERFORMANCE,POWER,PIDS`, or the system's monitor.",
    }),
)  # fmt: skip
