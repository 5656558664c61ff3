"""llama.cpp, and Ollama, which is built on it."""

import re
from collections.abc import Mapping
from typing import ClassVar

from tokroof.core.estimate import Estimate
from tokroof.core.remarks import remark
from tokroof.core.server import start_server
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.device import Device
from tokroof.core.specs.formats import CacheFormat, WeightFormat
from tokroof.core.specs.model import Model, WeightBytes
from tokroof.core.specs.setup import EAGLE3, Setup
from tokroof.engines import arguments
from tokroof.engines.base import NO_BACKEND, Command, EngineRules, Remarks
from tokroof.errors import UnsupportedError
from tokroof.inputs.formats import cache_format

_WIDENS = "llamacpp-widens"  # early builds widened quantised weights to FP16 for tensor cores
_LOGICAL_BATCH = 2048  # the default --batch-size, which must hold a step
_CONTEXT_PADDING = 256
_CACHE_NAMES = {"fp16": None, "fp32": "f32"}


class Rules(EngineRules):
    FLAGS: ClassVar[Mapping[str, str]] = {
        "draft_method": "--spec-type",
        "draft_tokens": "--spec-draft-n-max",
        "cache_tokens": "--ctx-size",
        "max_seqs": "--parallel",
        "shared_cache": "--kv-unified",
        "logical_batch": "--batch-size",
        "token_budget": "--ubatch-size",
        "gpu_layers": "--gpu-layers",
        "cpu_experts": "--n-cpu-moe",
        "split_mode": "--split-mode",
        "flash_attention": "--flash-attn",
        "kv_dtype": "--cache-type-k",
        "value_dtype": "--cache-type-v",
    }

    @classmethod
    def own_version(cls, name: str, version: str | None) -> str | None:
        return None if _is_ollama(name) else version

    def obstacle(self, device: Device) -> str | None:
        is_tpu_or_gaudi = device.link in ("ici", "roce")
        return NO_BACKEND if is_tpu_or_gaudi else None

    @property
    def alternative(self) -> str:
        return "Use --engine vllm"

    def remark_on_setup(self, model: Model, setup: Setup, remarks: Remarks) -> None:
        if not _is_ollama(setup.engine):
            return
        remarks.notes.append("Ollama is modelled as llama.cpp, which it is built on.")
        if not (setup.weights or setup.weights_gib or model.gguf or model.fixed_expert_format):
            remarks.warnings.append(
                remark(
                    "Assumed the checkpoint's weights, but Ollama's are usually Q4_K_M: see "
                    "`ollama show`, and set {weights}."
                )
            )

    def default_cache(
        self, device: Device, model: Model, weights: WeightFormat, remarks: Remarks
    ) -> CacheFormat:
        return cache_format("fp16")

    def uses_flash_attention(self, asked: bool | None, cache: CacheFormat) -> bool:
        if cache.element_bytes >= 2:
            return super().uses_flash_attention(asked, cache)
        if asked is False:
            raise UnsupportedError(
                "llama.cpp's quantised cache needs flash attention; drop --no-flash-attention.",
                field="kv_dtype",
            )
        return True

    def matmul_peak(self, device: Device, weights: WeightFormat, backend: str) -> float | None:
        """On CUDA it multiplies quantised weights as integers, and accumulates the rest in FP16."""
        if backend != "cuda":
            return super().matmul_peak(device, weights, backend)
        peak = max(device.fp16_flops or 0, device.half_flops)
        as_integers = weights.bits < 16 and _WIDENS not in self.tags_on(device)
        return max(peak, device.int8_ops or 0) if as_integers else peak

    def attends_on_shaders(self, device: Device) -> bool:
        """On Metal, the builds that were measured use the M5's matrix units only for matmuls."""
        return device.vendor == "Apple"

    def tags_on(self, device: Device) -> set[str]:
        return set(self.tags) if device.matrix_units else set(self.tags) - {_WIDENS}

    def logit_rows(self, step_tokens: int, max_seqs: int) -> int:
        return step_tokens

    def stage_weight_bytes(
        self, stored: WeightBytes, device: Device, *, pp: int, layer_share: float
    ) -> float:
        """It leaves the input embedding with the CPU, and evens out its stages by size."""
        lookup = stored.lookup if device.shares_memory else 0
        return (stored.dense + stored.experts + stored.head + lookup) / pp

    def command(self, estimate: Estimate, notes: list[str]) -> Command:
        deployment, token_budget = estimate.deployment, estimate.token_budget
        program = ["llama-server", *_model_arguments(deployment, notes)]
        slots, cache_tokens = _slots_and_tokens(estimate)
        cache = _CACHE_NAMES.get(estimate.kv_dtype, estimate.kv_dtype)
        settings: dict[str, object] = {
            "cache_tokens": cache_tokens,
            "max_seqs": slots,
            "shared_cache": cache_tokens < slots * estimate.max_context,
            "logical_batch": token_budget if token_budget > _LOGICAL_BATCH else None,
            "token_budget": token_budget,
            "gpu_layers": _gpu_layers(deployment),
            "cpu_experts": deployment.setup.cpu_experts or None,
            "split_mode": "row" if estimate.tp > 1 else "layer" if estimate.pp > 1 else None,
            "flash_attention": "on" if deployment.flash_attention else "off",
            "kv_dtype": cache,
            "value_dtype": cache,
        }
        if speculation := deployment.speculation:
            settings["draft_tokens"] = speculation.tokens
            if speculation.method is None:
                program += _model_arguments(speculation.draft, notes, is_draft=True)
                settings["draft_method"] = "draft-simple"
            elif speculation.method == EAGLE3:
                notes.append("Add the GGUF of EAGLE-3 heads for this model, with --model-draft.")
                settings["draft_method"] = "draft-eagle3"
            else:
                notes.append("This drafts with the model's MTP layer, which the GGUF must hold.")
                settings["draft_method"] = "draft-mtp"
        return Command(program, settings)


def _is_ollama(name: str | None) -> bool:
    return (name or "").lower() == "ollama"


def _gpu_layers(deployment: Deployment) -> int | str:
    if deployment.device.kind == "cpu":
        return 0
    if not deployment.setup.cpu_layers:
        return "all"
    # llama.cpp counts the output head as one more layer, and puts it on the GPU first.
    return deployment.model.layers + 1 - deployment.setup.cpu_layers


def _model_arguments(
    deployment: Deployment, notes: list[str], *, is_draft: bool = False
) -> list[str]:
    """The flags that name the GGUF file."""
    model, weights = deployment.model, deployment.weights.name
    path_flag = "--model-draft" if is_draft else "--model"
    if not (model.gguf and weights == model.weights):
        return [path_flag, arguments.placeholder(deployment, "GGUF", notes, is_draft=is_draft)]
    if not model.hub_id:
        return [path_flag, arguments.location(model)]
    if is_draft:  # there is no flag for a draft's file
        return ["--hf-repo-draft", f"{model.hub_id}:{weights}"]
    file = re.sub(r"^/(blob/[^/]+/)?", "", model.reference.removeprefix(model.hub_id))
    return ["--hf-repo", model.hub_id, "--hf-file", file]


def _slots_and_tokens(estimate: Estimate) -> tuple[int, int]:
    """Each slot gets a whole context if there is room. Otherwise they share all that there is."""
    max_seqs, max_context = estimate.max_seqs, estimate.max_context
    if estimate.kv_capacity_requests >= max_seqs:
        return max_seqs, max_seqs * max_context
    replica = start_server(estimate.deployment, estimate.load).replica
    layout, cache_bytes = replica.kv_layout, replica.kv_cache_bytes
    # Windows and recurrent states are reserved for each slot, however short its request.
    slot_bytes = layout.window_token_bytes * min(layout.window, max_context) + layout.state_bytes
    spare_bytes = cache_bytes - layout.full_token_bytes * max_context
    slots = max(min(max_seqs, int(spare_bytes / slot_bytes)), 1) if slot_bytes else max_seqs
    tokens = int((cache_bytes - slots * slot_bytes) / layout.full_token_bytes)
    tokens -= tokens % _CONTEXT_PADDING
    return slots, min(max(tokens, max_context), slots * max_context)
