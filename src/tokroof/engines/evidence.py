"""How near the shipped measurements come to a deployment."""

import functools
from collections.abc import Collection

from tokroof.core.specs.device import Device
from tokroof.core.specs.evidence import Evidence, Reference
from tokroof.engines.tags import family
from tokroof.inputs.constants import fitted


def evidence_keys(engine: str, backend: str, device: Device) -> tuple[str, str]:
    """What a measurement vouches for: this engine on this GPU, and on the GPU's family."""
    return f"{engine}/{backend} on {device.slug}", f"{engine}/{backend} on any {family(device)}"


def basis(
    keys: tuple[str, str], device: Device, *, is_checked: bool, measured: Collection[str]
) -> str:
    """A key of `uncertainty.BASES`, given the `evidence_keys` that were `measured`."""
    own, relatives = keys
    if not is_checked:
        return "extrapolated"
    if own in measured and device.grade != "user-described":
        return "measured"
    return "relatives" if relatives in measured else "extrapolated"


@functools.lru_cache(maxsize=4096)
def shipped_evidence(
    engine: str, backend: str, device: Device, *, gpu_count: int, is_checked: bool
) -> Evidence:
    """The evidence of the measurements that the shipped constants were fitted to."""
    shipped, keys = fitted(), evidence_keys(engine, backend, device)
    return Evidence(
        basis=basis(keys, device, is_checked=is_checked, measured=shipped["measured"]),
        range_weights=shipped["ranges"],
        references=tuple(
            Reference(**known)
            for known in shipped["references"]
            if (known["gpu"], known["gpu_count"], known["engine"])
            == (device.slug, gpu_count, engine)
        ),
    )
