"""vLLM."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from tokroof.core.batching import max_seqs_in_kv_cache
from tokroof.core.estimate import Estimate
from tokroof.core.lengths import Lengths
from tokroof.core.server import LARGEST_MEMORY_FRACTION, start_server
from tokroof.core.specs.device import Device
from tokroof.core.specs.engine import Footprint, Graphs, Tier
from tokroof.engines import arguments
from tokroof.engines.base import Command, EngineRules, is_older
from tokroof.units import MIB

_SMALL_DEFAULTS_CAPABILITIES = (8.0, 12.1)  # the A100 and the GB10, despite their memory
_FLASH_ATTENTION_CAPABILITY = 8.0
_DATACENTER_BLACKWELL = 10
_ROCM_MARGINS = 3
_MARGIN_OF_ACTIVATIONS = 0.75
_CACHE_NAMES = {"bf16": "bfloat16", "int8": "int8_per_token_head", "int4": "int4_per_token_head"}


@dataclass(frozen=True, kw_only=True, eq=False)
class Rules(EngineRules):
    blackwell_graph_tokens: int = 0  # the largest graph on a B200 or B300, where that is larger

    FLAGS: ClassVar[Mapping[str, str]] = {
        "tp": "--tensor-parallel-size",
        "pp": "--pipeline-parallel-size",
        "expert_parallel": "--enable-expert-parallel",
        "dtype": "--dtype",
        "weights": "--quantization",
        "kv_dtype": "--kv-cache-dtype",
        "max_context": "--max-model-len",
        "max_seqs": "--max-num-seqs",
        "token_budget": "--max-num-batched-tokens",
        "memory_fraction": "--gpu-memory-utilization",
        "fixed_cache": "--no-enable-extensible-kv-cache",
        "eager": "--enforce-eager",
        "speculation": "--speculative-config",
    }

    def tier(self, device: Device) -> Tier:
        if device.capability in _SMALL_DEFAULTS_CAPABILITIES:
            return self.tiers[0]
        return super().tier(device)

    def attends_on_shaders(self, device: Device) -> bool:
        """V1 falls back to a Triton kernel on the GPUs that FlashAttention doesn't support."""
        return "vllm-v1" in self.tags and is_older(device, _FLASH_ATTENTION_CAPABILITY)

    def graphs(
        self, device: Device, *, tp: int, pp: int, max_seqs: int, draft_tokens: int
    ) -> Graphs:
        """Its graphs are sized in tokens, so a draft's tokens leave room for fewer sequences."""
        if self.blackwell_graph_tokens and int(device.capability or 0) == _DATACENTER_BLACKWELL:
            tokens = self.blackwell_graph_tokens
            return Graphs(tokens // (1 + draft_tokens), tokens)
        decode_tokens = self.tier(device).max_graph_seqs(tp)
        prefill_tokens = min(self.max_graph_tokens, 2 * max_seqs * (1 + draft_tokens))
        return Graphs(decode_tokens // (1 + draft_tokens), prefill_tokens)

    def unchunked_budget(self, default: int, prompt_tokens: int, max_context: int) -> int:
        return max(default, max_context)

    def default_memory_fraction(
        self, device: Device, footprint: Footprint, *, token_budget: int, tp: int, pp: int
    ) -> float:
        if not self.margin_mib:
            return self.memory_fraction
        is_rocm = device.vendor == "AMD" and device.kind != "cpu"
        least_margin = self.margin_mib * MIB * (_ROCM_MARGINS if is_rocm else 1)
        margin = max(least_margin, int(_MARGIN_OF_ACTIVATIONS * footprint.activation_bytes))
        return max(self.memory_fraction - margin / footprint.total_bytes, 0)

    @property
    def larger_fraction_hint(self) -> str:
        return f" (and vLLM's {self.FLAGS['fixed_cache']})" if self.margin_mib else ""

    def command(self, estimate: Estimate, notes: list[str]) -> Command:
        deployment = estimate.deployment
        server = start_server(deployment, estimate.load)
        usual_fraction = server.default_memory_fraction
        fraction = min(server.memory_fraction, max(usual_fraction, LARGEST_MEMORY_FRACTION))
        max_seqs = int(server.replica.limits.max_seqs)
        if deployment.model.state_elements:  # it won't start with more requests than it has states
            cache_seqs = max_seqs_in_kv_cache(server.replica, Lengths.of(estimate.load))
            max_seqs = min(max_seqs, int(cache_seqs))
        speculation = _speculative_config(estimate, notes)
        if 1 < estimate.ep < estimate.tp:
            notes.append(f"vLLM spreads experts over all {estimate.tp} GPUs, not {estimate.ep}.")
        online_fp8 = "fp8_per_tensor" if self.is_current else "fp8"
        return Command(
            program=[
                *arguments.allow_long_context(estimate, "VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
                "vllm",
                "serve",
                arguments.checkpoint(deployment, notes),
            ],
            settings={
                "tp": arguments.above_one(estimate.tp),
                "pp": arguments.above_one(estimate.pp),
                "expert_parallel": estimate.ep > 1,
                "dtype": arguments.dtype(deployment),
                "weights": arguments.quantises_online(deployment) and online_fp8,
                "kv_dtype": arguments.cache_dtype(deployment, _CACHE_NAMES),
                "max_context": estimate.max_context,
                "max_seqs": max_seqs,
                "token_budget": estimate.token_budget,
                "memory_fraction": arguments.fraction(fraction),
                # The extensible cache always leaves its margin, so a larger share turns it off.
                "fixed_cache": bool(self.margin_mib) and fraction > usual_fraction,
                "eager": deployment.setup.eager,
                "speculation": speculation,
            },
        )


def _speculative_config(estimate: Estimate, notes: list[str]) -> str | None:
    deployment = estimate.deployment
    if not (speculation := deployment.speculation):
        return None
    config = {
        "method": speculation.method or "draft_model",
        "model": arguments.draft_checkpoint(speculation, notes),
        "num_speculative_tokens": speculation.tokens,
    }
    return json.dumps({key: value for key, value in config.items() if value})
