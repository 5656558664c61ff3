"""SGLang."""

from collections.abc import Mapping
from typing import ClassVar

from tokroof.core.estimate import Estimate
from tokroof.core.server import LARGEST_MEMORY_FRACTION
from tokroof.core.specs.device import Device
from tokroof.core.specs.engine import Footprint, Graphs
from tokroof.core.specs.setup import EAGLE3, MTP
from tokroof.engines import arguments
from tokroof.engines.base import Command, EngineRules
from tokroof.units import GIB, MIB

# What it keeps out of its static share by default, in MiB.
_FIXED_MIB = 512
_MIB_A_TOKEN = 1.5
_LEAST_TOKENS = 2048
_MIB_A_GPU = 128
_MIB_A_GRAPH_SEQ = 2
_PREFILL_GRAPHS_MIB = 400  # about 50 graphs
_LARGE_GPU_BYTES = 60 * GIB
_LARGE_GPU_LEAST_MIB = 10240

_CACHE_NAMES = {"fp8": "fp8_e4m3", "bf16": "bf16"}
_DRAFT_METHODS = {None: "STANDALONE", MTP: "EAGLE", EAGLE3: "EAGLE3"}


class Rules(EngineRules):
    FLAGS: ClassVar[Mapping[str, str]] = {
        "model": "--model-path",
        "tp": "--tp-size",
        "pp": "--pp-size",
        "ep": "--ep-size",
        "dtype": "--dtype",
        "weights": "--quantization",
        "kv_dtype": "--kv-cache-dtype",
        "max_context": "--context-length",
        "max_seqs": "--max-running-requests",
        "token_budget": "--chunked-prefill-size",
        "memory_fraction": "--mem-fraction-static",
        "eager_prefill": "--disable-prefill-cuda-graph",
        "eager": "--disable-decode-cuda-graph",
        "draft_method": "--speculative-algorithm",
        "draft": "--speculative-draft-model-path",
        "draft_tokens": "--speculative-num-steps",
        "draft_branches": "--speculative-eagle-topk",
        "verified_tokens": "--speculative-num-draft-tokens",
    }

    def graphs(
        self, device: Device, *, tp: int, pp: int, max_seqs: int, draft_tokens: int
    ) -> Graphs:
        has_prefill_graphs = device.vendor == "NVIDIA" and not draft_tokens and pp == 1
        prefill_tokens = self.max_graph_tokens if has_prefill_graphs else 0
        return Graphs(self.tier(device).max_graph_seqs(tp), prefill_tokens)

    def default_memory_fraction(
        self, device: Device, footprint: Footprint, *, token_budget: int, tp: int, pp: int
    ) -> float:
        if self.memory_fraction < 1:  # early versions had a fixed share
            return self.memory_fraction
        reserve_mib = (
            _FIXED_MIB
            + _MIB_A_TOKEN * max(token_budget, _LEAST_TOKENS)
            + _MIB_A_GPU * tp * pp
            + _MIB_A_GRAPH_SEQ * self.tier(device).max_graph_seqs(tp)
            + _PREFILL_GRAPHS_MIB
        )
        if footprint.total_bytes > _LARGE_GPU_BYTES:
            reserve_mib = max(reserve_mib, _LARGE_GPU_LEAST_MIB)
        return max(1 - reserve_mib * MIB / footprint.total_bytes, 0)

    def kv_cache_bytes(self, footprint: Footprint, memory_fraction: float) -> float:
        """The fraction is for the weights and the cache. The rest is meant for activations."""
        static_bytes = memory_fraction * (footprint.total_bytes - footprint.resident_bytes)
        return min(static_bytes - footprint.weight_bytes, footprint.free_bytes)

    def command(self, estimate: Estimate, notes: list[str]) -> Command:
        deployment = estimate.deployment
        fraction = min(estimate.memory_fraction, LARGEST_MEMORY_FRACTION)
        settings: dict[str, object] = {
            "model": arguments.checkpoint(deployment, notes),
            "tp": arguments.above_one(estimate.tp),
            "pp": arguments.above_one(estimate.pp),
            "ep": arguments.above_one(estimate.ep),
            "dtype": arguments.dtype(deployment),
            "weights": arguments.quantises_online(deployment) and "fp8",
            "kv_dtype": arguments.cache_dtype(deployment, _CACHE_NAMES),
            "max_context": estimate.max_context,
            "max_seqs": estimate.max_seqs,
            "token_budget": estimate.token_budget,
            "memory_fraction": arguments.fraction(fraction),
            "eager_prefill": deployment.setup.eager,
            "eager": deployment.setup.eager,
        }
        if speculation := deployment.speculation:
            settings |= {
                "draft_method": _DRAFT_METHODS[speculation.method],
                "draft": arguments.draft_checkpoint(speculation, notes),
                "draft_tokens": speculation.tokens,
                "draft_branches": 1,
                "verified_tokens": speculation.tokens + 1,
            }
        variables = arguments.allow_long_context(
            estimate, "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
        )
        return Command([*variables, "python", "-m", "sglang.launch_server"], settings)
