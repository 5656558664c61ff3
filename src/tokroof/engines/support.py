"""What each engine can run on each kind of device, and what it does instead."""

from tokroof.core.specs.device import Device
from tokroof.core.specs.model import Model
from tokroof.engines.rules import Engine, find_engine
from tokroof.errors import InputError, UnsupportedError
from tokroof.inputs.formats import CacheFormat, WeightFormat, cache_format, weight_format

BACKENDS = ("cuda", "rocm", "vulkan", "metal", "sycl", "cpu")
_LEAST_CAPABILITY_FOR = {"awq": 7.5, "fp8": 7.5, "int8": 7.5, "nvfp4": 7.5, "mxfp4": 8.0}
_USUAL_BACKEND = {"NVIDIA": "cuda", "AMD": "rocm", "Apple": "metal"}


def _below(device: Device, capability: float) -> bool:
    return device.capability is not None and device.capability < capability


def _obstacle(engine: Engine, device: Device) -> str | None:
    """Why this engine doesn't run on this device."""
    name = engine.name
    if name == "mlx":
        return None if device.vendor == "Apple" else "it needs Apple silicon"
    if name == "llamacpp":
        return "it has no back end for it" if device.link in ("ici", "roce") else None
    if name == "trtllm" and device.vendor != "NVIDIA":
        return "it needs an NVIDIA GPU"
    if name == "transformers":
        return None
    if device.vendor == "Apple" or device.architecture == "RDNA 2":
        return "it has no back end for it"
    if _below(device, least := engine.least_capability):
        return f"it needs compute capability {least}, and this is {device.capability}"
    return None


def default_engine(device: Device, weights: WeightFormat) -> str:
    """vLLM, unless the format or the device calls for another."""
    if weights.family in ("mlx", "gguf"):
        return "mlx" if weights.family == "mlx" else "llamacpp"
    local = (
        device.kind == "cpu"
        or device.architecture == "Xe-HPG"
        or _obstacle(find_engine("vllm"), device)
    )
    return "llamacpp" if local else "vllm"


def check_device(engine: Engine, device: Device, warnings: list[str]) -> None:
    """Refuse an engine that doesn't run on the device."""
    if reason := _obstacle(engine, device):
        other = "vllm" if engine.name == "llamacpp" else "llamacpp"
        fix = "Use a GGUF type such as Q4_K_M" if engine.name == "mlx" else f"Use --engine {other}"
        _refuse(engine, f"run on the {device.name}: {reason}", fix, "engine", warnings)


def _refuse(engine: Engine, what: str, fix: str, field: str, warnings: list[str]) -> None:
    """A fork may have added the kernels, so for an unknown version this is only a warning."""
    if engine.known_version:
        raise UnsupportedError(f"{engine.title} can't {what}. {fix}.", field=field)
    warnings.append(f"Released {engine.title} can't {what}; assumed that this build can.")


def choose_backend(engine: Engine, device: Device, asked: str | None) -> str:
    """The GPU programming interface. Only llama.cpp has a choice."""
    usual = "cpu" if device.kind == "cpu" else _USUAL_BACKEND.get(device.vendor, "vulkan")
    backend = {"hip": "rocm", None: usual}.get(asked and asked.lower(), (asked or "").lower())
    if backend not in BACKENDS:
        raise InputError(f"No back end {asked!r}; choose {', '.join(BACKENDS)}.", field="backend")
    others = ("vulkan", "sycl") if engine.name == "llamacpp" and usual != "cpu" else ()
    if backend != usual and backend not in others:
        raise UnsupportedError(
            f"{engine.title} has no {backend} back end for the {device.name}; drop --backend.",
            field="backend",
        )
    return backend if engine.name == "llamacpp" or usual != "vulkan" else "other"


def choose_weights(
    engine: Engine, device: Device, model: Model, asked: str | None,
    notes: list[str], warnings: list[str],
) -> WeightFormat:  # fmt: skip
    """The format that the engine would run."""
    weights = weight_format(asked or model.weights)
    own = {"llamacpp": "gguf", "mlx": "mlx"}.get(engine.name)
    if own and weights.family not in (own, "float", "mxfp4", "nvfp4"):
        nearest = engine.usual_format(8 if weights.bits > 7 else 4)
        if asked:
            raise UnsupportedError(
                f"{engine.title} can't load {weights.name}; use --weights {nearest}.",
                field="weights",
            )
        notes.append(f"{engine.title} can't load {weights.name}: assumed a {nearest} conversion.")
        return weight_format(nearest)
    if own:
        return weights
    if weights.family == "mlx" or (weights.family == "gguf" and engine.name == "trtllm"):
        other = "mlx on a Mac" if weights.family == "mlx" else "llamacpp"
        raise UnsupportedError(
            f"{engine.title} can't load {weights.name}; use --engine {other}.", field="weights"
        )
    if weights.name == "fp32" and not asked and engine.server:
        notes.append(f"{engine.title} loads an FP32 checkpoint in 16 bits.")
        weights = weight_format("bf16" if device.bf16 else "fp16")
    if engine.server and model.fixed_expert_format:  # whatever the rest is, the experts are this
        _check_kernels(engine, device, weight_format(model.fixed_expert_format), notes, warnings)
    if weights.name == "bf16" and not device.bf16 and device.kind != "cpu":
        notes.append(f"The {device.name} has no BF16, so the weights run as FP16.")
        return weight_format("fp16")
    if engine.server and weights.name != model.fixed_expert_format:
        _check_kernels(engine, device, weights, notes, warnings)
    return weights


def _check_kernels(
    engine: Engine, device: Device, weights: WeightFormat, notes: list[str], warnings: list[str]
) -> None:
    name, family = weights.name, weights.family
    emulated = family in ("fp8", "nvfp4", "mxfp4") and not native_flops(device, weights)
    missing = _below(device, _LEAST_CAPABILITY_FOR.get(name, 0))
    if emulated and family != "mxfp4":  # the weight-only fallback is Marlin, in vLLM and SGLang
        missing |= engine.name == "trtllm" or device.vendor == "AMD"
    if missing:
        fix = "Use --engine llamacpp" if family == "mxfp4" else "Try gptq or fp16"
        _refuse(engine, f"run {name} on the {device.name}", fix, "weights", warnings)
    if emulated:
        notes.append(
            f"The {device.name} has no {name.upper()} arithmetic, so {name} is weight-only: it "
            "saves memory and bandwidth, and computes in 16 bits."
        )
    blackwell = (device.capability or 0) >= 10
    unlisted = "marlin" if engine.name == "trtllm" else "int8"
    if family in ("gguf", "bnb") or (blackwell and family == unlisted):
        warnings.append(
            f"{engine.title} lists no built-in {name} kernel for the {device.name}; it may need "
            "a plug-in, or not start."
        )


def native_flops(device: Device, weights: WeightFormat) -> float | None:
    """The peak rate of a format that the device multiplies without widening it."""
    if weights.family == "mxfp4":  # FP4 weights against FP8 activations
        return device.fp8_flops if device.fp4_flops else None
    rates = {"fp8": device.fp8_flops, "int8": device.int8_ops, "nvfp4": device.fp4_flops}
    return rates.get(weights.family)


def choose_cache(
    engine: Engine, device: Device, model: Model, weights: WeightFormat, asked: str | None,
    notes: list[str], warnings: list[str],
) -> CacheFormat:  # fmt: skip
    """The cache type that the engine would use."""
    if asked is None or asked.lower() == "auto":
        if model.kv_dtype and engine.server and weights.name == model.weights:
            return cache_format(model.kv_dtype)
        if engine.name == "trtllm" and weights.family == "nvfp4":
            notes.append("Assumed an FP8 cache, which NVFP4 checkpoints ask for; see --kv-dtype.")
            return cache_format("fp8")
        if engine.name != "llamacpp" and weights.family == "float":
            return cache_format(weights.name)
        keeps_bf16 = engine.server and device.bf16 and model.weights != "fp16"
        return cache_format("bf16" if keeps_bf16 else "fp16")
    cache = cache_format(asked)
    if cache.element_bytes >= 2 or engine.name in ("mlx", "transformers"):
        return cache
    eight_bit, is_gguf = cache.element_bytes >= 1, cache.name.lower().startswith("q")
    if is_gguf == engine.server:
        nearest = (
            ("fp8" if eight_bit else "nvfp4") if is_gguf else ("q8_0" if eight_bit else "q4_0")
        )
        notes.append(f"{engine.title} has no {cache.name} cache; used its nearest, {nearest}.")
        cache = cache_format(nearest)
    if "vllm-v1" in engine.tags and _below(device, 8.0):
        what = f"keep a {cache.name} cache on the {device.name}"
        _refuse(engine, what, "Drop --kv-dtype, or use llama.cpp's q8_0", "kv_dtype", warnings)
    if engine.server and not eight_bit and not device.fp4_flops:
        warnings.append(f"{engine.title} may have no 4-bit cache kernel for the {device.name}.")
    return cache
