"""The tags by which a deployment finds its constants, and so its nearest measured relatives."""

from tokroof.core.specs.device import Device
from tokroof.engines.rules import Engine
from tokroof.engines.support import native_flops
from tokroof.inputs.formats import WeightFormat

_NVIDIA = (
    (12.0, "blackwell-rtx"), (10.0, "blackwell"), (9.0, "hopper"), (8.9, "ada"),
    (8.0, "ampere"), (7.5, "turing"), (7.0, "volta"), (0, "pascal"),
)  # fmt: skip
_HBM_CAPABILITIES = (6.0, 7.0, 8.0, 9.0, 10.0, 10.3)


def family(device: Device) -> str:
    """The group of architectures that share kernels."""
    if device.kind == "cpu":
        return "cpu"
    if device.capability is not None:
        return next(name for least, name in _NVIDIA if device.capability >= least)
    if device.vendor == "AMD":
        return "cdna" if device.architecture.startswith("CDNA") else "rdna"
    return device.vendor.lower()


def _device_tags(device: Device) -> set[str]:
    tags = {family(device), "nvlink" if device.link == "nvlink" else "pcie"}
    if device.mesh or device.link in ("infinity-fabric", "ici"):
        tags = {family(device), "fabric"}
    if device.kind in ("unified", "cpu"):
        tags.add("shared-memory")
    elif device.capability in _HBM_CAPABILITIES or (
        device.capability is None and device.kind == "datacenter"
    ):
        tags.add("hbm")
    elif device.kind == "datacenter":
        tags.add("gddr-ecc")
    if (device.capability or 8) < 8:
        tags.add("pre-ampere")
    tags.add("matrix-units" if device.matrix_units else "shaders-only")
    if "Ultra" in device.name and device.vendor == "Apple":
        tags.add("two-die")
    if device.architecture in ("Apple M1", "Apple M2"):  # they emulate the BF16 that MLX uses
        tags.add("early-apple")
    if device.capability in (8.9, 12.0):
        tags.add("large-l2")
    if device.vendor == "NVIDIA":
        tags.add("nvidia")
    if device.kind == "consumer":
        tags.add("consumer")
    return tags


def _format_tags(device: Device, weights: WeightFormat) -> set[str]:
    if weights.family == "float" or weights.bits >= 16:
        return {weights.name}
    tags = {"quantised", weights.family, weights.name}
    if weights.family == "gguf" and ("_K" in weights.name or weights.name.startswith("IQ")):
        tags.add("k-quant")
    if weights.family in ("fp8", "int8", "nvfp4", "mxfp4", "marlin"):
        tags.add("native" if native_flops(device, weights) else "weight-only")
    return tags


def tags_for(
    engine: Engine, device: Device, weights: WeightFormat, backend: str,
    *, flash_attention: bool,
) -> frozenset[str]:  # fmt: skip
    """Everything that a constant may depend on. No tag names a model or a source."""
    tags = {engine.name, *engine.tags, backend}
    if engine.name in ("llamacpp", "mlx"):  # the rest call the vendor's libraries
        tags.add("own-kernels")
    tags |= _device_tags(device) | _format_tags(device, weights)
    if not device.matrix_units:
        tags.discard("llamacpp-widens")
    if engine.server:
        tags.add("server")
    if not flash_attention:
        tags.add("no-flash")
    return frozenset(tags)
