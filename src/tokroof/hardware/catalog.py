"""From what a user types for a GPU to a `Device`."""

import os
from dataclasses import replace
from functools import cache, lru_cache

from tokroof.errors import InputError
from tokroof.files import StrPath
from tokroof.hardware.device import Device
from tokroof.hardware.names import find_spec, specs
from tokroof.hardware.spec import build_device
from tokroof.units import check_range

MEMORY_RANGE_GB = (0.25, 100_000)


@cache
def all_devices() -> tuple[Device, ...]:
    """The catalog, each device with its usual memory size."""
    return tuple(build_device(spec, slug) for slug, spec in specs().items())


@lru_cache(maxsize=1024)
def find_device(name: str, memory_gb: float | None = None) -> Device:
    """A device of the catalog. It reads no user's file and never looks at this machine."""
    check_range("memory", memory_gb, *MEMORY_RANGE_GB)
    spec, named_gb, notes = find_spec(name, memory_gb)
    resized = named_gb and named_gb != spec["memory_gb"]
    reference = f"{spec['slug']}-{named_gb:g}gb" if resized else spec["slug"]
    return build_device(spec, reference, memory_gb or named_gb, tuple(notes))


def load_device(gpu: StrPath | Device, memory_gb: float | None = None) -> Device:
    """A slug, a common spelling, `auto` for this machine, or a TOML file."""
    check_range("memory", memory_gb, *MEMORY_RANGE_GB)
    if isinstance(gpu, Device):
        return gpu if memory_gb in (None, gpu.memory_gb) else _resized(gpu, memory_gb)
    if isinstance(gpu, str):
        word = gpu.strip().lower()
        if word == "auto":
            from tokroof.hardware.detect import this_device

            return this_device(memory_gb)
        if not word.endswith(".toml"):
            try:
                return find_device(gpu, memory_gb)
            except InputError:
                if not os.path.exists(gpu):  # noqa: PTH110 (Path raises on over-long names)
                    raise
    elif not isinstance(gpu, os.PathLike):
        raise InputError(f"--gpu is {gpu!r:.40}; give a name or a file's path.", field="gpu")
    from tokroof.hardware.device_file import read_device

    return read_device(gpu, memory_gb)


def _resized(device: Device, memory_gb: float | None) -> Device:
    """A caller's own `Device` keeps its speeds, and its memory follows the usual rules."""
    bare = {"slug": "", "name": device.name, "vendor": device.vendor, "kind": device.kind}
    bare |= {"architecture": "", "link": ""}
    rates = {"tflops": 1, "bandwidth_gb_s": 1, "bf16": True, "matrix_units": True}
    sized = build_device(specs().get(device.slug, {**bare, **rates}), "", memory_gb)
    return replace(device, memory_gb=memory_gb, usable_bytes=sized.usable_bytes, notes=sized.notes)
