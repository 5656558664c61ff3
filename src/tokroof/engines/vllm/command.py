"""The command that starts vLLM."""

import json
from collections.abc import Mapping
from typing import ClassVar

from tokroof.core.server import Server
from tokroof.core.specs.deployment import Deployment, Speculation
from tokroof.core.specs.setup import MTP
from tokroof.engines import arguments, checkpoints, positions, roles
from tokroof.engines.flags import Command
from tokroof.engines.releases import version_numbers
from tokroof.engines.roles import ClusterRules, Node, RoleCommand, Worker
from tokroof.inputs.families import family_of

_CACHE_NAMES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "int8": "int8_per_token_head",
    "int4": "int4_per_token_head",
}
_DEPRECATED_METHODS = ("fbgemm_fp8",)
_NO_MEDIA = {"image": 0, "video": 0, "audio": 0}
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_SIDE_CHANNEL_PORTS = {"prefill": 5600, "decode": 6600}  # each rank takes the next one
_NEW_KERNELS_SINCE = (0, 35)  # the first release in which `auto` and deepep_v2 were read


class CommandRules(ClusterRules):
    FLAGS: ClassVar[Mapping[str, str]] = {
        "revision": "--revision",
        "tp": "--tensor-parallel-size",
        "pp": "--pipeline-parallel-size",
        "dp": "--data-parallel-size",
        "expert_parallel": "--enable-expert-parallel",
        "all_to_all": "--all2all-backend",
        "batch_overlap": "--enable-dbo",
        "balance_experts": "--enable-eplb",
        "balancer": "--eplb-config",
        "transfer": "--kv-transfer-config",
        "dtype": "--dtype",
        "weights": "--quantization",
        "deprecated_weights": "--allow-deprecated-quantization",
        "kv_dtype": "--kv-cache-dtype",
        "max_context": "--max-model-len",
        "max_seqs": "--max-num-seqs",
        "token_budget": "--max-num-batched-tokens",
        "memory_fraction": "--gpu-memory-utilization",
        "fixed_cache": "--no-enable-extensible-kv-cache",
        "eager": "--enforce-eager",
        "text_only": "--language-model-only",
        "media_limits": "--limit-mm-per-prompt",
        "speculation": "--speculative-config",
        "draft": "--speculative-model",  # these two until there was a --speculative-config
        "draft_tokens": "--num-speculative-tokens",
        "overrides": "--hf-overrides",
        "remote_code": "--trust-remote-code",
        "tokenizer_mode": "--tokenizer-mode",
        "tools": "--enable-auto-tool-choice",
        "tool_parser": "--tool-call-parser",
        "reasoning": "--enable-reasoning",  # until the parser implied it
        "reasoning_parser": "--reasoning-parser",
    }

    @property
    def larger_fraction_hint(self) -> str:
        return f" (and vLLM's {self.FLAGS['fixed_cache']})" if self.margin_mib else ""

    def invocation(self, deployment: Deployment, server: Server, notes: list[str]) -> Command:
        model, layout, accepts = deployment.model, deployment.layout, self.accepts
        checkpoint = checkpoints.choose_checkpoint(
            deployment, notes, memory=server.memory, can_narrow=True
        )
        online_fp8 = "fp8_per_tensor" if "fp8_per_tensor" in accepts.features else "fp8"
        if 1 < layout.ep < layout.stage_gpus:
            notes.append(
                f"vLLM spreads experts over all {layout.stage_gpus} GPUs, not {layout.ep}."
            )
        overrides = positions.config_overrides(model, server.max_context, accepts, notes)
        settings: dict[str, object] = {
            "revision": checkpoint.revision,
            "tp": arguments.above_one(layout.tp),
            "pp": arguments.above_one(layout.pp),
            "expert_parallel": layout.ep > 1,
            "dtype": arguments.dtype(deployment),
            "weights": checkpoint.is_narrowed and online_fp8,
            "kv_dtype": arguments.cache_dtype(deployment, checkpoint, _CACHE_NAMES, accepts),
            "max_context": server.max_context,
            "max_seqs": int(server.replica.limits.max_seqs) // layout.dp,
            "token_budget": server.token_budget,
            "eager": deployment.setup.eager,
            "overrides": overrides,
            "remote_code": checkpoints.trusts_remote_code(deployment, checkpoint, accepts, notes),
            **self._memory(server),
            **self._chat(deployment, notes),
        }
        if checkpoint.quant_method in _DEPRECATED_METHODS:
            settings["deprecated_weights"] = "deprecated_weights" in self.spellings
        if arguments.is_text_only(deployment):
            settings |= self._text_only()
        if deployment.speculation:
            settings |= self._speculation(deployment.speculation, checkpoint.name, notes)
        # Some configs state their limit under a second name too, which no override changes.
        environment = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"} if overrides else {}
        return Command(["vllm", "serve", checkpoint.name], settings, environment)

    def with_role(self, command: Command, worker: Worker, notes: list[str]) -> RoleCommand:
        deployment, role = worker.deployment, worker.role
        spare = deployment.layout.redundant_experts
        backend = self._all_to_all(worker, notes)
        settings = command.settings | {
            "dp": arguments.above_one(deployment.layout.dp),
            "all_to_all": backend,
            "batch_overlap": deployment.setup.batch_overlap,
            "balance_experts": spare is not None,
            "balancer": json.dumps({"num_redundant_experts": spare}) if spare else None,
        }
        if backend and backend.startswith("deepep"):
            notes.append("The all-to-all kernels need DeepEP, and RDMA between machines.")
        if backend == "deepep_low_latency":  # its buffers hold a whole token budget
            limit = int(worker.server.replica.limits.max_seqs) // deployment.layout.dp
            seqs = roles.low_latency_seqs(worker, limit, notes)
            settings |= {"max_seqs": seqs, "token_budget": seqs * worker.tokens_per_decode}
        if not role:
            return RoleCommand(command.program, settings, command.environment)
        transfer = {"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[role]}
        environment = command.environment | {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": roles.OWN_ADDRESS,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(_SIDE_CHANNEL_PORTS[role]),
        }
        if worker.server.replica.kv_layout.state_bytes:  # NIXL sends states only in this layout
            environment["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS"
        notes.append(f"{roles.OWN_ADDRESS} is the address of the machine that runs the command.")
        settings["transfer"] = json.dumps(transfer)
        return RoleCommand(command.program, settings, environment, roles.listening(role))

    def nodes(self, gpus: int, machines: int) -> list[Node]:
        if not self.accepts.has_flag("--nnodes"):  # until then it took a Ray cluster
            return []
        return roles.ranked_nodes(machines, ("--master-addr", roles.HEAD), ("--headless",))

    def router(self, prefills: list[str], decodes: list[str], notes: list[str]) -> RoleCommand:
        notes.append("The router is the vllm-router package. The cache crosses by NIXL, over RDMA.")
        words = ["--vllm-pd-disaggregation", *roles.pool_words(prefills, decodes, [])]
        return RoleCommand(["vllm-router"], {}, trailing=words)

    def _all_to_all(self, worker: Worker, notes: list[str]) -> str | None:
        """None leaves it to vLLM, which takes FlashInfer's kernels on Blackwell's NVLink."""
        deployment = worker.deployment
        is_recent = version_numbers(self.accepts.version) >= _NEW_KERNELS_SINCE
        has_overlap = deployment.setup.batch_overlap  # which takes only the first DeepEP's kernels
        is_near = roles.shares_one_link(deployment) and (
            is_recent or roles.num_machines(deployment) == 1
        )
        if not worker.has_whole_experts or (is_near and not has_overlap):
            return None
        has_kernels = has_overlap or deployment.model.hidden in roles.DEEPEP_WIDTHS
        if worker.runs_deepep and worker.role and has_kernels:
            return "deepep_low_latency" if worker.role == "decode" else "deepep_high_throughput"
        if worker.runs_deepep and has_overlap:
            notes.append(
                "With batch overlap and no pools, vLLM needs kernels that run without CUDA "
                "graphs, so expect small batches to decode as with --eager."
            )
            return "deepep_high_throughput"
        if worker.runs_deepep and is_recent:
            notes.append("DeepEP's second version needs NCCL 2.30.4 or later.")
            return "deepep_v2"
        notes.append(roles.no_all_to_all_note(self.FLAGS["all_to_all"]))
        return None

    def _memory(self, server: Server) -> dict[str, object]:
        fraction, usual = server.memory_fraction, server.default_memory_fraction
        if self.margin_mib and fraction == usual:  # it measures the margin that we only estimate
            return {}
        return {
            "memory_fraction": arguments.fraction(fraction),
            # The extensible cache always leaves its margin, so a larger share turns it off.
            "fixed_cache": bool(self.margin_mib) and fraction > usual,
        }

    def _chat(self, deployment: Deployment, notes: list[str]) -> dict[str, object]:
        family, settings = family_of(deployment.model), self.parsers(deployment, notes)
        settings["tools"] = bool(settings["tool_parser"])
        settings["reasoning"] = bool(settings["reasoning_parser"]) and "reasoning" in self.spellings
        if settings["tools"] and "tokenizer_by_architecture" not in self.accepts.features:
            settings["tokenizer_mode"] = family.tokenizer
        if settings["tools"] and family.template:
            notes.append(
                f"For tool calls, also give --chat-template vLLM's examples/{family.template}."
            )
        return settings

    def _text_only(self) -> dict[str, object]:
        if "text_only" in self.spellings:
            return {"text_only": True}
        if "json_mm_limits" in self.accepts.features:
            return {"media_limits": json.dumps(_NO_MEDIA)}
        return {"media_limits": ",".join(f"{kind}=0" for kind in _NO_MEDIA)}

    def _speculation(
        self, speculation: Speculation, checkpoint: str, notes: list[str]
    ) -> dict[str, object]:
        method: str | None = speculation.method or "draft_model"
        draft = checkpoints.draft_checkpoint(speculation, notes)
        if method == MTP and MTP not in self.accepts.features:
            method, draft = None, checkpoint  # it finds the layer, whose method had many names
        if "speculation" not in self.spellings:
            return {"draft": draft, "draft_tokens": speculation.tokens}
        config = {"method": method, "model": draft, "num_speculative_tokens": speculation.tokens}
        return {"speculation": json.dumps({key: value for key, value in config.items() if value})}
