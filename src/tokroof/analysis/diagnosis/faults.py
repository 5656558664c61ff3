"""What may be wrong with a server, each as deployments that the predictor can run."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokroof.core.estimate import Estimate
from tokroof.core.server import start_server
from tokroof.core.specs.deployment import NODE_GPUS, Deployment
from tokroof.core.specs.device import Device
from tokroof.core.specs.setup import Setup
from tokroof.engines.flags import ServerRules
from tokroof.engines.registry import PLAIN_PYTORCH, USUAL_LOCAL, find_engine, rules_of
from tokroof.engines.resolve import resolve
from tokroof.engines.stages import PCIE_BYTES_S
from tokroof.errors import InputError
from tokroof.inputs.hardware.catalog import all_devices
from tokroof.units import plural

_CROWD = 8  # this many requests in flight count as many users
_STEPS = 24  # how many scenarios are tried for a fault that comes in any size
_BATCH_LIMITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512)
_LEAST_MEMORY_FRACTION = 0.1  # a server with less is not tried with a smaller cache
_LEAST_CACHE_REQUESTS = 1.05  # the smallest cache that is tried, in requests
_SMALL_CACHE_BIAS = 1.5  # an exponent that puts more of the tried sizes near the smallest
_RESIZING = {"engine", "weights", "kv_dtype", "memory_fraction", "gpu_count"}
_PORTABLE_BACKEND = "vulkan"  # the one that runs on any vendor's GPU
_NETWORKS_GBIT_S = (10, 300)  # for each GPU: the least and the most that are tried
_FULL_LANES = 16  # of PCIe
_LEAST_INT8_BITS = 6  # narrower weights are compared with a 4-bit format
_THROTTLED_SHARES = (0.03, 0.85)  # of a device's speed: the least and the most that are tried


class Scenario(NamedTuple):
    """A fault at one size."""

    detail: str  # the size in words, or nothing
    device: Device
    changes: dict[str, Any]  # to the fields of `Setup`


class Odds(NamedTuple):
    """A fault's prior odds, where it can be the cause. They are a judgement, not a count.

    Limits matter more under load, and few people serve a crowd from transformers or the CPU.
    """

    few_users: float = 1
    many_users: float = 1


_EVEN_ODDS = Odds()


@dataclass(frozen=True, kw_only=True)
class Fault:
    """One thing that may be wrong."""

    name: str
    title: str
    odds: Odds = _EVEN_ODDS
    scenarios: Callable[[Deployment, Sequence[Estimate]], Iterator[Scenario]]
    advice: str  # for an engine that has none of its own in data/engines.toml

    def prior(self, expected: Sequence[Estimate]) -> float:
        """Its odds under the measured loads."""
        in_flight = max((estimate.running or 0) + (estimate.queued or 0) for estimate in expected)
        return self.odds.many_users if in_flight >= _CROWD else self.odds.few_users

    def deployments(self, expected: Sequence[Estimate]) -> Iterator[tuple[str, Deployment]]:
        """Each scenario that would start, and its detail, given the healthy server's estimates."""
        deployment = expected[0].deployment
        for scenario in self.scenarios(deployment, expected):
            with contextlib.suppress(InputError):
                setup = changed(deployment.setup, scenario.changes)
                yield scenario.detail, resolve(deployment.model, scenario.device, setup)


def changed(setup: Setup, changes: dict[str, Any]) -> Setup:
    """A set-up with changes. A logged cache size doesn't outlast one that resizes the cache."""
    resized: dict[str, Any] = {"kv_capacity": None} if changes.keys() & _RESIZING else {}
    return dataclasses.replace(setup, **resized | changes)


def advice_on(name: str, deployment: Deployment) -> str:
    """What to check for a fault on this engine, with the flags as its version spells them."""
    engine = rules_of(deployment)
    if name not in engine.advice:
        return next(fault.advice for fault in FAULTS if fault.name == name)
    flags = engine.spellings if isinstance(engine, ServerRules) else {}
    return engine.advice[name].format_map(flags)


def _is_engine_stated(deployment: Deployment) -> bool:
    return bool(deployment.setup.engine or deployment.setup.engine_version)


def _geometric(low: float, high: float) -> list[float]:
    return [low * (high / low) ** (step / (_STEPS - 1)) for step in range(_STEPS)]


def _other_engine(deployment: Deployment, name: str) -> dict[str, Any]:
    return {"engine": name, "gpu_count": deployment.layout.gpus, "tp": None, "pp": None, "ep": None}


def _eager(deployment: Deployment, _: Sequence[Estimate]) -> Iterator[Scenario]:
    if deployment.engine.is_server and not deployment.setup.eager:
        yield Scenario("", deployment.device, {"eager": True})


def _transformers(deployment: Deployment, _: Sequence[Estimate]) -> Iterator[Scenario]:
    if not _is_engine_stated(deployment) and deployment.weights.family not in ("gguf", "mlx"):
        yield Scenario("", deployment.device, _other_engine(deployment, PLAIN_PYTORCH))


def _spill(deployment: Deployment, _: Sequence[Estimate]) -> Iterator[Scenario]:
    engine: dict[str, Any] = {}
    under = ""
    if not rules_of(deployment).offloads:
        if _is_engine_stated(deployment):
            return
        engine = _other_engine(deployment, USUAL_LOCAL)
        under = f", under {find_engine(USUAL_LOCAL).title}"
    layers, expert_layers = deployment.model.layers, deployment.model.expert_layers
    for count in _layer_counts(deployment.setup.cpu_layers or 1, layers):
        detail = f"{count} of {layers} layers{under}"
        yield Scenario(detail, deployment.device, engine | {"cpu_layers": count})
    for count in _layer_counts(deployment.setup.cpu_experts or 1, expert_layers):
        detail = f"experts of {count} of {expert_layers} layers{under}"
        yield Scenario(detail, deployment.device, engine | {"cpu_experts": count})


def _layer_counts(least: int, layers: int) -> list[int]:
    return sorted({round(count) for count in _geometric(least, layers)}) if layers else []


def _full_cache(deployment: Deployment, expected: Sequence[Estimate]) -> Iterator[Scenario]:
    estimate = max(expected, key=lambda each: each.memory.request_bytes)
    share, memory = estimate.memory_fraction, estimate.memory
    most_running = max(each.running or 0 for each in expected)
    if deployment.setup.kv_capacity:  # the server has said how large it is
        return
    if not deployment.engine.is_server or share < _LEAST_MEMORY_FRACTION or most_running < 2:
        return
    halved = resolve(
        deployment.model,
        deployment.device,
        dataclasses.replace(deployment.setup, memory_fraction=share / 2),
    )
    lost_bytes = memory.cache_bytes - start_server(halved, estimate.load).memory.cache_bytes
    bytes_a_share = lost_bytes / (share / 2)
    if bytes_a_share <= 0:
        return
    needed = max((each.running or 0) * each.memory.request_bytes for each in expected)
    least = _LEAST_CACHE_REQUESTS * memory.request_bytes
    most = min(needed, memory.cache_bytes)
    for step in range(_STEPS):
        size = least + (most - least) * (step / _STEPS) ** _SMALL_CACHE_BIAS
        tokens = float(f"{size / memory.request_bytes * estimate.max_context:.2g}")
        smaller = share - (memory.cache_bytes - size) / bytes_a_share
        yield Scenario(
            f"about {tokens:,.0f} tokens", deployment.device, {"memory_fraction": smaller}
        )


def _batch_limit(deployment: Deployment, expected: Sequence[Estimate]) -> Iterator[Scenario]:
    if max(estimate.running or 0 for estimate in expected) > 1:
        for limit in _BATCH_LIMITS:
            if limit < max(estimate.max_seqs for estimate in expected):
                yield Scenario(
                    f"{plural(limit, 'request')} at once", deployment.device, {"max_seqs": limit}
                )


def _poor_draft(deployment: Deployment, _: Sequence[Estimate]) -> Iterator[Scenario]:
    if (speculation := deployment.speculation) and speculation.is_guessed:
        for length in _geometric(1, speculation.accept_length):
            detail = f"about {length:.1f} tokens a step"
            yield Scenario(detail, deployment.device, {"accept_length": length})


def _slow_link(deployment: Deployment, _: Sequence[Estimate]) -> Iterator[Scenario]:
    if 1 < deployment.layout.tp <= NODE_GPUS and deployment.device.link != "none":
        is_pcie = deployment.device.link.startswith("pcie")
        for lanes in (8, 4) if is_pcie else (16, 8):
            rate = PCIE_BYTES_S * lanes / _FULL_LANES
            if rate < (deployment.device.link_bytes_s or PCIE_BYTES_S):
                link = f"pcie4x{lanes}"
                device = dataclasses.replace(
                    deployment.device, link=link, link_bytes_s=rate, mesh=False
                )
                yield Scenario(f"PCIe 4.0 x{lanes}", device, {})


def _slow_network(deployment: Deployment, _: Sequence[Estimate]) -> Iterator[Scenario]:
    device, gpus = deployment.device, deployment.layout.stage_gpus
    if gpus > (1 if device.link == "none" else NODE_GPUS):
        for gbit_s in _geometric(*_NETWORKS_GBIT_S):
            link = "ethernet" if device.link == "none" else device.link
            slower = dataclasses.replace(device, link=link, link_bytes_s=gbit_s * 1e9 / 8)
            yield Scenario(f"about {gbit_s:.0f} Gb/s for each GPU", slower, {})


def _slow_backend(deployment: Deployment, _: Sequence[Estimate]) -> Iterator[Scenario]:
    if not deployment.setup.backend:
        for backend in other_backends(deployment):
            yield Scenario(backend, deployment.device, {"backend": backend})


def other_backends(deployment: Deployment) -> list[str]:
    """The engine's back ends for this GPU, apart from its vendor's own and the one in use."""
    if deployment.device.kind == "cpu" or deployment.device.vendor == "Apple":
        return []
    portable = (name for name in rules_of(deployment).other_backends if name == _PORTABLE_BACKEND)
    return [name for name in portable if name != deployment.backend]


def _slow_format(deployment: Deployment, _: Sequence[Estimate]) -> Iterator[Scenario]:
    if deployment.weights.bits == 16:
        yield Scenario(
            "32-bit arithmetic", deployment.device, {"weights": "fp32", "weights_gib": None}
        )
    elif (
        deployment.engine.is_server
        and deployment.weights.bits < 16
        and deployment.weights.family != "bnb"
    ):
        # bitsandbytes' kernels stand for any that widen the weights before multiplying them.
        like = "nf4" if deployment.weights.bits < _LEAST_INT8_BITS else "bnb-int8"
        yield Scenario(
            f"{deployment.weights.name} as slow as {like}", deployment.device, {"weights": like}
        )


def _pcie_card(deployment: Deployment, _: Sequence[Estimate]) -> Iterator[Scenario]:
    chip, sxm, _size = deployment.device.slug.partition("-sxm")
    for other in all_devices() if sxm else ():
        if other.slug.startswith(f"{chip}-") and "-sxm" not in other.slug:
            yield Scenario(other.name, other, {})


def _throttled(deployment: Deployment, _: Sequence[Estimate]) -> Iterator[Scenario]:
    rates = [
        item.name for item in dataclasses.fields(Device) if item.name.endswith(("flops", "_ops"))
    ]
    rates.append("bandwidth_bytes_s")
    for share in _geometric(*_THROTTLED_SHARES):
        slower: dict[str, Any] = {
            name: share * rate for name in rates if (rate := getattr(deployment.device, name))
        }
        yield Scenario(
            f"{share:.0%} of its speed", dataclasses.replace(deployment.device, **slower), {}
        )


FAULTS = (
    Fault(
        name="eager",
        title="No CUDA graphs",
        scenarios=_eager,
        advice="Turn CUDA graphs on, for batches up to your largest.",
    ),
    Fault(
        name="transformers",
        title="Plain transformers",
        odds=Odds(many_users=0.5),
        scenarios=_transformers,
        advice="If the model runs through transformers' generate(), serve it with vLLM or SGLang.",
    ),
    Fault(
        name="cpu_offload",
        title="Weights spilled to the CPU",
        odds=Odds(many_users=0.5),
        scenarios=_spill,
        advice="Look for -ngl, --cpu-offload-gb or device_map='auto', and at the memory in use in "
        "nvidia-smi.",
    ),
    Fault(
        name="full_cache",
        title="A full KV cache",
        odds=Odds(many_users=1.5),
        scenarios=_full_cache,
        advice="Look for the cache's size in the log, and raise the engine's share of memory.",
    ),
    Fault(
        name="batch_limit",
        title="A batch limit",
        odds=Odds(many_users=1.5),
        scenarios=_batch_limit,
        advice="Raise the engine's largest batch size, and any limit in a proxy or the client.",
    ),
    Fault(
        name="poor_draft",
        title="Few draft tokens accepted",
        odds=Odds(few_users=5, many_users=5),
        scenarios=_poor_draft,
        advice="Look for the accept length in the server's log. If there is none, the draft isn't "
        "running. If it is low, try a shorter draft, or none.",
    ),
    Fault(
        name="slow_link",
        title="Tensor parallelism over slow PCIe",
        scenarios=_slow_link,
        advice="Run `nvidia-smi topo -m`: NV# is NVLink; PIX, PHB and SYS are PCIe. Over PCIe, "
        "prefer a replica on each GPU, or pipeline parallelism.",
    ),
    Fault(
        name="slow_network",
        title="A slow network between the machines",
        odds=Odds(few_users=5, many_users=5),
        scenarios=_slow_network,
        advice="With NCCL_DEBUG=INFO, the log should name InfiniBand or RoCE, and not sockets. "
        "Over Ethernet, keep tensor parallelism within a machine, and make each a pipeline stage.",
    ),
    Fault(
        name="slow_backend",
        title="A slower back end than the GPU's best",
        scenarios=_slow_backend,
        advice="The log's first lines name the back end. Install the build for the GPU's own.",
    ),
    Fault(
        name="slow_format",
        title="A format with no fast kernel",
        odds=Odds(few_users=0.4, many_users=0.4),
        scenarios=_slow_format,
        advice="Look for the data type and the quantisation kernel in the start-up log. Leave them "
        "for the engine to choose, or try a checkpoint in another format.",
    ),
    Fault(
        name="pcie_card",
        title="A PCIe card, not the SXM one",
        scenarios=_pcie_card,
        advice="Run `nvidia-smi -L`, or `tokroof detect`, on the server.",
    ),
    Fault(
        name="throttled",
        title="A throttled or shared device",
        odds=Odds(few_users=0.3, many_users=0.3),
        scenarios=_throttled,
        advice="Look at its clocks, power limit, temperature and other processes under load: "
        "`nvidia-smi -q -d PERFORMANCE,POWER,PIDS`, or the system's monitor.",
    ),
)
