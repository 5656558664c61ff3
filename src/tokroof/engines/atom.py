"""ATOM, AMD's own server for its data-centre GPUs."""

from tokroof.core.specs.device import Device
from tokroof.core.specs.engine import Engine
from tokroof.core.specs.model import Model
from tokroof.core.specs.setup import Setup
from tokroof.engines.base import Remarks
from tokroof.engines.vllm.memory import MemoryRules


class Rules(MemoryRules):
    graphs = Engine.graphs  # sized in sequences, where vLLM's are sized in tokens

    def obstacle(self, device: Device) -> str | None:
        return None if device.architecture.startswith("CDNA") else "it needs an AMD Instinct GPU"

    def remark_on_setup(self, model: Model, setup: Setup, remarks: Remarks) -> None:
        remarks.notes.append(
            "ATOM's memory rule is assumed to be that of vLLM, which it resembles. "
            "tokroof doesn't know which models it runs, and writes no command for it."
        )
