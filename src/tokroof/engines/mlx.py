"""Apple's MLX."""

from tokroof.core.specs.device import Device
from tokroof.engines.base import EngineRules


class Rules(EngineRules):
    def obstacle(self, device: Device) -> str | None:
        return None if device.vendor == "Apple" else "it needs Apple silicon"

    @property
    def alternative(self) -> str:
        return "Use a GGUF type such as Q4_K_M"
