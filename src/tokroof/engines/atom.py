"""ATOM, AMD's own server for its data-centre GPUs."""

from tokroof.core.specs.device import Device
from tokroof.core.specs.engine import Graphs
from tokroof.core.specs.model import Model
from tokroof.core.specs.setup import Setup
from tokroof.engines.base import Remarks
from tokroof.engines.vllm.memory import MemoryRules


class Rules(MemoryRules):
    def obstacle(self, device: Device) -> str | None:
        return None if device.architecture.startswith("CDNA") else "it needs an AMD Instinct GPU"

    def graphs(
        self, device: Device, *, tp: int, pp: int, max_seqs: int, draft_tokens: int
    ) -> Graphs:
        """Its graphs are sized in sequences, whatever a draft adds to each."""
        return Graphs(self.tier(device).max_graph_seqs(tp), self.max_graph_tokens)

    def remark_on_setup(self, model: Model, setup: Setup, remarks: Remarks) -> None:
        remarks.notes.append(
            "ATOM's memory rule is assumed to be that of vLLM, which it resembles. "
            "tokroof doesn't know which models it runs, and writes no command for it."
        )
