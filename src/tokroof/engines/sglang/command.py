"""The command that starts SGLang."""

import math
from collections.abc import Mapping
from typing import ClassVar

from tokroof.core.server import Server
from tokroof.core.specs.deployment import Deployment, Speculation
from tokroof.core.specs.model import Dense
from tokroof.core.specs.setup import DSPARK, EAGLE3, MTP
from tokroof.engines import arguments, checkpoints, positions, roles
from tokroof.engines.flags import Command
from tokroof.engines.releases import version_numbers
from tokroof.engines.roles import ClusterRules, Node, RoleCommand, Worker

_CACHE_NAMES = {"fp8": "fp8_e4m3"}
_DRAFT_METHODS = {None: "STANDALONE", MTP: "EAGLE", EAGLE3: "EAGLE3", DSPARK: "DSPARK"}
_DEEPEP_MODES = {None: "auto", "prefill": "normal", "decode": "low_latency"}
_BOOTSTRAP_PORT = 8998  # its default, on which a prefill worker meets the decode workers
_GRAPH_PADDING = 8
_MEETING_PORT = 20000  # on which a replica's machines meet
_LEAST_BUSY_SINCE = (0, 5, 9)  # the first release in which total_requests was read


class CommandRules(ClusterRules):
    FLAGS: ClassVar[Mapping[str, str]] = {
        "model": "--model-path",
        "revision": "--revision",
        "tp": "--tp-size",
        "pp": "--pp-size",
        "attention_dp": "--attn-dp-size",
        "dp": "--dp-size",  # these two until there was an --attn-dp-size
        "dp_attention": "--enable-dp-attention",
        "rank_routing": "--load-balance-method",
        "rank_heads": "--enable-dp-lm-head",
        "dense_tp": "--moe-dense-tp-size",
        "ep": "--ep-size",
        "expert_parallel": "--enable-ep-moe",  # until --ep-size implied it
        "all_to_all": "--moe-a2a-backend",
        "all_to_all_mode": "--deepep-mode",
        "batch_overlap": "--enable-two-batch-overlap",
        "balance_experts": "--enable-eplb",
        "redundant_experts": "--ep-num-redundant-experts",
        "role": "--disaggregation-mode",
        "dtype": "--dtype",
        "weights": "--quantization",
        "kv_dtype": "--kv-cache-dtype",
        "max_context": "--context-length",
        "max_seqs": "--max-running-requests",
        "token_budget": "--chunked-prefill-size",
        "memory_fraction": "--mem-fraction-static",
        "eager_prefill": "--disable-prefill-cuda-graph",
        "eager": "--disable-decode-cuda-graph",
        "graph_seqs": "--cuda-graph-max-bs-decode",
        "text_only": "--language-model-only",
        "no_media": "--disable-multimodal",
        "draft_method": "--speculative-algorithm",
        "draft": "--speculative-draft-model-path",
        "draft_tokens": "--speculative-num-steps",
        "draft_branches": "--speculative-eagle-topk",
        "verified_tokens": "--speculative-num-draft-tokens",
        "draft_block": "--speculative-dspark-block-size",
        "overrides": "--json-model-override-args",
        "remote_code": "--trust-remote-code",
        "tool_parser": "--tool-call-parser",
        "reasoning_parser": "--reasoning-parser",
    }
    FORMER_FLAGS: ClassVar[Mapping[str, str]] = {
        "eager_prefill": "--disable-piecewise-cuda-graph",
        "eager": "--disable-cuda-graph",
        "graph_seqs": "--cuda-graph-max-bs",
    }

    def invocation(self, deployment: Deployment, server: Server, notes: list[str]) -> Command:
        model, layout, accepts = deployment.model, deployment.layout, self.accepts
        checkpoint = checkpoints.choose_checkpoint(
            deployment, notes, memory=server.memory, can_narrow=True
        )
        overrides = positions.config_overrides(model, server.max_context, accepts, notes)
        is_spread = 1 < layout.ep == layout.stage_gpus
        settings: dict[str, object] = {
            "model": checkpoint.name,
            "revision": checkpoint.revision,
            "tp": arguments.above_one(layout.stage_gpus),
            "pp": arguments.above_one(layout.pp),
            "ep": arguments.above_one(layout.ep),
            "expert_parallel": is_spread and "expert_parallel" in self.spellings,
            "dtype": arguments.dtype(deployment),
            "weights": checkpoint.is_narrowed and "fp8",
            "kv_dtype": arguments.cache_dtype(deployment, checkpoint, _CACHE_NAMES, accepts),
            "max_context": server.max_context,
            "max_seqs": server.max_seqs * layout.dp,  # it divides both among the ranks
            "token_budget": server.token_budget * layout.dp,
            "memory_fraction": arguments.fraction(server.memory_fraction),
            "eager_prefill": deployment.setup.eager and "eager_prefill" in self.spellings,
            "eager": deployment.setup.eager,
            "overrides": overrides,
            "remote_code": checkpoints.trusts_remote_code(deployment, checkpoint, accepts, notes),
            **self.parsers(deployment, notes),
        }
        if arguments.is_text_only(deployment):
            settings |= self._text_only(deployment, notes)
        is_long = bool(overrides)
        if speculation := deployment.speculation:
            settings |= {
                "draft_method": _DRAFT_METHODS[speculation.method],
                "draft": checkpoints.draft_checkpoint(speculation, notes),
                **_draft_depth(speculation),
            }
            if speculation.block and layout.dp > 1:  # it won't start without
                settings["rank_heads"] = True
            # It checks the draft's limit too, which heads often state as very short.
            is_long |= speculation.method == EAGLE3
            is_long |= positions.is_past_limit(speculation.draft.model, server.max_context)
        environment = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"} if is_long else {}
        return Command(["python", "-m", "sglang.launch_server"], settings, environment)

    def with_role(self, command: Command, worker: Worker, notes: list[str]) -> RoleCommand:
        deployment, role = worker.deployment, worker.role
        settings, environment = command.settings | {"role": role}, dict(command.environment)
        if deployment.layout.dp > 1:
            settings |= self._ranks(worker)
        if _takes_deepep(worker):
            notes.append("The all-to-all kernels need DeepEP, and RDMA between machines.")
            settings |= {"all_to_all": "deepep", "all_to_all_mode": _DEEPEP_MODES[role]}
            settings["rank_heads"] = True
            if role != "prefill":
                seqs = roles.low_latency_seqs(worker, worker.server.max_seqs, notes)
                settings["max_seqs"] = seqs * deployment.layout.dp
                # A batch is padded to the size of a CUDA graph.
                padded = math.ceil(seqs / _GRAPH_PADDING) * _GRAPH_PADDING
                tokens = min(padded * worker.tokens_per_decode, roles.DEEPEP_MAX_TOKENS)
                environment["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = str(tokens)
        elif worker.has_whole_experts:
            notes.append(roles.no_all_to_all_note(self.FLAGS["all_to_all"]))
            if deployment.setup.batch_overlap:
                notes.append("Without those kernels, batch overlap may not start.")
        listening = roles.listening(role) if role else []
        return RoleCommand(command.program, settings, environment, listening)

    def nodes(self, gpus: int, machines: int) -> list[Node]:
        meeting = ("--dist-init-addr", f"{roles.HEAD}:{_MEETING_PORT}")
        return roles.ranked_nodes(machines, meeting, ())

    def router(self, prefills: list[str], decodes: list[str], notes: list[str]) -> RoleCommand:
        notes.append(
            "The router is the sglang-router package. The cache crosses by Mooncake, over RDMA."
        )
        words = roles.pool_words(prefills, decodes, [str(_BOOTSTRAP_PORT)])
        program = ["python", "-m", "sglang_router.launch_router", "--pd-disaggregation"]
        return RoleCommand(program, {}, trailing=words)

    def _ranks(self, worker: Worker) -> dict[str, object]:
        deployment, layout = worker.deployment, worker.deployment.layout
        has_dense_layers = any(isinstance(each.block, Dense) for each in deployment.model.groups)
        is_recent = version_numbers(self.accepts.version) >= _LEAST_BUSY_SINCE
        settings: dict[str, object] = {
            # The estimate has a pool's ranks evenly loaded, and other ranks take turns by default.
            "rank_routing": "total_requests" if is_recent and worker.role else None,
            "dense_tp": has_dense_layers and 1,  # by default these span all the ranks' GPUs
            "batch_overlap": deployment.setup.batch_overlap,
            "balance_experts": layout.redundant_experts is not None,
            "redundant_experts": layout.redundant_experts or None,
        }
        if "attention_dp" in self.spellings:
            return settings | {"attention_dp": layout.dp}
        return settings | {"dp": layout.dp, "dp_attention": True}

    def _text_only(self, deployment: Deployment, notes: list[str]) -> dict[str, object]:
        if deployment.model.architecture in self.accepts.text_only_architectures:
            return {"text_only": True}
        notes.append(f"SGLang {self.version} loads this model's towers even to serve only text.")
        return {"no_media": "no_media" in self.spellings}


def _draft_depth(speculation: Speculation) -> dict[str, object]:
    tokens = speculation.tokens
    if speculation.block:
        return {"draft_block": tokens}
    return {"draft_tokens": tokens, "draft_branches": 1, "verified_tokens": tokens + 1}


def _takes_deepep(worker: Worker) -> bool:
    """DeepEP's experts run on DeepGEMM, which takes FP8 in blocks."""
    deployment, model = worker.deployment, worker.deployment.model
    is_checkpoint = deployment.weights.name == model.weights
    is_block_fp8 = is_checkpoint and model.weight_block and not model.fixed_expert_format
    return worker.runs_deepep and bool(is_block_fp8) and model.hidden in roles.DEEPEP_WIDTHS
