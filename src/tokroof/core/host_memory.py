"""The system memory that a GPU's machine needs, for the weights and the cache that stay there."""

import math
from typing import NamedTuple

from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.device import Device
from tokroof.units import GIB

USUAL_RAM_GB = 64
DESKTOP_RAM_CHANNELS = 2  # and a laptop's, whether it has two sticks or four
_FASTEST_DESKTOP_BYTES_S = 130e9  # two channels of DDR5-8000
RAM_SIZES_GB = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
_SYSTEM_BYTES = 4 * GIB  # what the operating system keeps; on a small machine, a quarter


class HostMemory(NamedTuple):
    """The CPU's part of a replica."""

    weight_bytes: float
    request_bytes: float  # its layers' cache, for one request of the longest length
    usable_bytes: float
    guessed_gb: int  # the machine's memory, where the user didn't say; otherwise 0

    @property
    def needed_bytes(self) -> float:
        return self.weight_bytes + self.request_bytes

    @property
    def short_bytes(self) -> float:
        return max(self.needed_bytes - self.usable_bytes, 0)

    @property
    def requests(self) -> float:
        """How many requests of the longest length it has room for."""
        if not self.request_bytes:
            return 0 if self.short_bytes else math.inf
        return max(self.usable_bytes - self.weight_bytes, 0) / self.request_bytes


def has_server_ram(device: Device, stated_channels: int | None) -> bool:
    """Whether it is a CPU with more channels than a desktop, or RAM faster than two can be.

    What such a CPU streams depends on its dies and NUMA nodes, which aren't inputs.
    """
    if device.kind != "cpu":
        return False
    if stated_channels:
        return stated_channels > DESKTOP_RAM_CHANNELS
    return device.bandwidth_bytes_s > _FASTEST_DESKTOP_BYTES_S


def less_system_bytes(ram_bytes: float) -> float:
    """What the operating system leaves of this much system memory."""
    return ram_bytes - min(_SYSTEM_BYTES, ram_bytes / 4)


def enough_ram_gb(needed_bytes: float) -> int:
    """The smallest usual size of system memory that holds this beside the operating system."""
    needed_gb = math.ceil((needed_bytes + _SYSTEM_BYTES) / GIB)
    return next((gb for gb in RAM_SIZES_GB if gb >= needed_gb), needed_gb)


def stored_table_bytes(deployment: Deployment) -> float:
    """The size of a model's n-gram tables. Checkpoints in FP8 and NVFP4 hold them in 8 bits."""
    model, weights = deployment.model, deployment.weights
    is_narrowed = weights.name != model.weights and weights.family in ("fp8", "nvfp4")
    return min(model.host_bytes, model.host_parameters) if is_narrowed else model.host_bytes


def table_bytes(deployment: Deployment) -> float:
    """The system memory that those tables take, once the engine has pinned them."""
    size = stored_table_bytes(deployment)
    if size and deployment.engine.rounds_pinned_memory:
        return 2.0 ** math.ceil(math.log2(size))
    return size


def host_memory(deployment: Deployment, max_context: int) -> HostMemory | None:
    """What is offloaded, with any tables that the engine leaves to the CPU.

    Where the machine's memory is unknown, it is the smallest usual size that is enough.
    """
    model, stored, offload = deployment.model, deployment.stored, deployment.stages[0].offload
    if deployment.device.shares_memory or not (offload or model.host_bytes):
        return None
    weight_bytes, request_bytes = table_bytes(deployment), 0.0
    if offload:
        weight_bytes += stored.dense * offload.layer_share
        weight_bytes += stored.experts * offload.expert_share + stored.lookup
        cache_bytes = model.kv_bytes(max_context, deployment.cache.element_bytes)
        state_bytes = model.state_bytes(fp32=deployment.engine.fp32_state)
        request_bytes = (cache_bytes + state_bytes) * offload.layer_share

    ram_gb, host = deployment.setup.ram, deployment.host
    if not ram_gb and host and host.usable_bytes:
        return HostMemory(weight_bytes, request_bytes, host.usable_bytes, guessed_gb=0)
    guessed_gb = 0
    if not ram_gb:
        ram_gb = guessed_gb = max(USUAL_RAM_GB, enough_ram_gb(weight_bytes + request_bytes))
    usable_bytes = less_system_bytes(ram_gb * GIB)
    return HostMemory(weight_bytes, request_bytes, usable_bytes, guessed_gb)
