"""TensorRT-LLM."""

from collections.abc import Mapping
from typing import ClassVar

from tokroof.core.estimate import Estimate
from tokroof.core.remarks import remark
from tokroof.core.server import LARGEST_MEMORY_FRACTION
from tokroof.core.specs.device import Device
from tokroof.core.specs.engine import Footprint
from tokroof.core.specs.formats import CacheFormat, WeightFormat
from tokroof.core.specs.model import Model
from tokroof.engines import arguments
from tokroof.engines.base import Command, EngineRules, Remarks
from tokroof.inputs.formats import cache_format


class Rules(EngineRules):
    FLAGS: ClassVar[Mapping[str, str]] = {
        "tp": "--tp_size",
        "pp": "--pp_size",
        "ep": "--ep_size",
        "kv_dtype": "--kv_cache_dtype",
        "max_context": "--max_seq_len",
        "max_seqs": "--max_batch_size",
        "token_budget": "--max_num_tokens",
        "memory_fraction": "--free_gpu_memory_fraction",
    }

    def obstacle(self, device: Device) -> str | None:
        return super().obstacle(device) if device.vendor == "NVIDIA" else "it needs an NVIDIA GPU"

    def default_cache(
        self, device: Device, model: Model, weights: WeightFormat, remarks: Remarks
    ) -> CacheFormat:
        if weights.family != "nvfp4":
            return super().default_cache(device, model, weights, remarks)
        remarks.notes.append(
            remark("Assumed an FP8 cache, which NVFP4 checkpoints ask for; see {kv_dtype}.")
        )
        return cache_format("fp8")

    def kv_cache_bytes(self, footprint: Footprint, memory_fraction: float) -> float:
        """The fraction is of what is free once the weights are loaded."""
        return min(memory_fraction * footprint.free_bytes, footprint.free_bytes)

    def command(self, estimate: Estimate, notes: list[str]) -> Command:
        deployment = estimate.deployment
        if deployment.speculation or deployment.setup.eager:
            notes.append("Set speculation and CUDA graphs in TensorRT-LLM's YAML configuration.")
        if estimate.token_budget < estimate.max_context:
            notes.append(
                f"A prompt over {estimate.token_budget:,} tokens needs a larger --max_num_tokens, "
                "or chunked prefill turned on; see trtllm-serve --help."
            )
        cache = arguments.cache_dtype(deployment, {})
        if cache not in (None, "fp8"):
            notes.append(f"Check in trtllm-serve --help that --kv_cache_dtype takes {cache}.")
        fraction = min(estimate.memory_fraction, LARGEST_MEMORY_FRACTION)
        return Command(
            program=["trtllm-serve", arguments.checkpoint(deployment, notes)],
            settings={
                "tp": arguments.above_one(estimate.tp),
                "pp": arguments.above_one(estimate.pp),
                "ep": arguments.above_one(estimate.ep),
                "kv_dtype": cache,
                "max_context": estimate.max_context,
                "max_seqs": min(estimate.max_seqs, estimate.token_budget),
                "token_budget": estimate.token_budget,
                "memory_fraction": arguments.fraction(fraction),
            },
        )
