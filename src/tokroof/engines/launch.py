"""The command that starts one replica, for each engine that has a server."""

import json
import math
import os
import re
import shlex
from dataclasses import dataclass

from tokroof.core import memory
from tokroof.core.closed_loop import Lengths, cache_places
from tokroof.core.predict import Estimate
from tokroof.core.server import assemble
from tokroof.core.specs.model import Model
from tokroof.engines.layout import NODE_GPUS
from tokroof.engines.resolve import Deployment
from tokroof.errors import InputError, UnsupportedError
from tokroof.inputs.formats import weight_format

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_VLLM_CACHES = {"bf16": "bfloat16", "int8": "int8_per_token_head", "int4": "int4_per_token_head"}
_GGUF_FLOATS = {"fp16": "f16", "fp32": "f32"}
_LLAMA_BATCH = 2048  # llama.cpp's logical batch, which must hold a step
_HEADS = "PATH_TO_EAGLE3_HEADS"
_REVISION = re.compile(r"/(?:blob|resolve|raw|tree)/([^/]+)")

Flags = dict[str, object]  # None and False leave a flag out; True gives it without a value


@dataclass(frozen=True, slots=True)
class Launch:
    """A command for a POSIX shell, and what must be done before it runs."""

    command: str
    notes: tuple[str, ...]


def launch_command(estimate: Estimate) -> str:
    """The command that starts the replica of this estimate."""
    return launch(estimate).command


def launch(estimate: Estimate) -> Launch:
    """`launch_command` with its notes: placeholders to fill in, and other machines to start."""
    e, d = estimate, estimate.deployment
    if e.engine not in _ENGINES:
        raise UnsupportedError(
            f"There is no launch command for {d.engine.title}; choose another engine.",
            field="engine",
        )
    if not e.fits:
        raise InputError(f"{e.model} doesn't fit on the {d.device.name}, so it wouldn't start.")
    notes: list[str] = []
    words, flags = _ENGINES[e.engine](e, notes)
    for name, value in flags.items():
        if value is not None and value is not False:
            words += [name] if value is True else [name, str(value)]
    if e.gpu_count > NODE_GPUS:
        notes.append(
            f"A replica spans {-(-e.gpu_count // NODE_GPUS)} machines, which need a fast network: "
            f"add {d.engine.title}'s multi-node flags for each."
        )
    if d.model.hub_id and (pinned := _REVISION.search(d.model.reference)) and pinned[1] != "main":
        notes.append(f"The command takes the hub's main branch, not {pinned[1]}; pin it yourself.")
    if not d.engine.is_current:
        notes.append(f"The flags are those of the current {d.engine.title}; check them on yours.")
    return Launch(shlex.join(words), tuple(notes))


def _location(model: Model) -> str:
    """The hub id, or the folder or file that the model was read from."""
    path = os.path.expanduser(model.reference)  # noqa: PTH111 (Path would drop a leading ./)
    if path.lower().endswith(".json"):
        path = os.path.dirname(path) or "."  # noqa: PTH120
    found = model.hub_id or path
    return f"./{found}" if found.startswith("-") else found


def _placeholder(d: Deployment, kind: str, notes: list[str], role: str = "") -> str:
    name = f"PATH_TO_{role}{d.weights.name}_{kind}".upper().replace("-", "_")
    notes.append(f"Replace {name} with a {kind} of {d.model.name} in {d.weights.name}.")
    return name


def _quantises(d: Deployment) -> bool:
    """Whether the engine itself narrows a 16-bit checkpoint to FP8 as it loads."""
    wide = weight_format(d.model.weights).family == "float" and not d.model.gguf
    return wide and d.weights.name == "fp8" and d.engine.name != "trtllm"


def _checkpoint(d: Deployment, notes: list[str], role: str = "") -> str:
    floats = weight_format(d.model.weights).family == d.weights.family == "float"
    same = d.weights.name == d.model.weights or floats
    if _quantises(d) or (same and not d.model.gguf):
        return _location(d.model)
    return _placeholder(d, "checkpoint", notes, role)


def _dtype(d: Deployment) -> str | None:
    if d.weights.name in _DTYPES and d.weights.name != d.model.weights:
        return _DTYPES[d.weights.name]
    return None if d.device.bf16 or d.weights.name in _DTYPES else "float16"


def _cache(e: Estimate, spellings: dict[str, str]) -> str | None:
    """The cache type, unless it is the 16 bits that the engine would take anyway."""
    d = e.deployment
    if d.cache.element_bytes < 2:
        return spellings.get(e.kv_dtype, e.kv_dtype)
    return spellings.get("bf16") if d.model.kv_dtype else None


def _above_one(count: int) -> int | None:
    return count if count > 1 else None


def _share(share: float) -> str:
    """Rounded down, and never the whole."""
    return f"{min(math.floor(share * 1000 + 1e-6), 999) / 1000:g}"


def _extends(e: Estimate, variable: str) -> list[str]:
    limit = e.deployment.model.max_context
    return [f"{variable}=1"] if limit and e.max_context > limit else []


def _vllm(e: Estimate, notes: list[str]) -> tuple[list[str], Flags]:
    d = e.deployment
    activations, _ = memory.runtime_bytes(
        d, d.coefficients, e.token_budget, e.max_seqs, e.max_context
    )
    # The extensible cache always leaves its margin, so a larger share must switch it off.
    usual = memory.default_share(d, e.token_budget, activations)
    share = min(e.memory_fraction, max(usual, memory.LARGEST_SHARE))
    seqs = min(e.max_seqs, e.token_budget)
    if d.model.state_elements:  # it won't start with more requests than the cache has states for
        seqs = min(seqs, _most_running(e))
    speculation = None
    if s := d.speculation:
        separate = isinstance(d.setup.draft, Model)
        draft = _checkpoint(s.draft, notes, "DRAFT_") if separate else _heads(notes)
        method = "draft_model" if separate else "eagle3"
        speculation = json.dumps(
            {"method": method, "model": draft, "num_speculative_tokens": s.tokens}
        )
    if 1 < e.ep < e.tp:
        notes.append(f"vLLM spreads experts over all {e.tp} GPUs, not {e.ep}.")
    online = "fp8_per_tensor" if d.engine.is_current else "fp8"
    words = [*_extends(e, "VLLM_ALLOW_LONG_MAX_MODEL_LEN"), "vllm", "serve", _checkpoint(d, notes)]
    return words, {
        "--tensor-parallel-size": _above_one(e.tp),
        "--pipeline-parallel-size": _above_one(e.pp),
        "--enable-expert-parallel": e.ep > 1,
        "--dtype": _dtype(d),
        "--quantization": _quantises(d) and online,
        "--kv-cache-dtype": _cache(e, _VLLM_CACHES),
        "--max-model-len": e.max_context,
        "--max-num-seqs": seqs,
        "--max-num-batched-tokens": e.token_budget,
        "--gpu-memory-utilization": _share(share),
        "--no-enable-extensible-kv-cache": bool(d.engine.margin_mib) and share > usual,
        "--enforce-eager": d.setup.eager,
        "--speculative-config": speculation,
    }


def _most_running(e: Estimate) -> int:
    """How many of the load's requests the cache holds."""
    machine = assemble(e.deployment, e.load).machine
    return int(cache_places(machine, Lengths.of(e.load)))


def _heads(notes: list[str]) -> str:
    notes.append(f"Replace {_HEADS} with heads trained for this model, or use its own MTP heads.")
    return _HEADS


def _sglang(e: Estimate, notes: list[str]) -> tuple[list[str], Flags]:
    d = e.deployment
    flags: Flags = {
        "--model-path": _checkpoint(d, notes),
        "--tp-size": _above_one(e.tp),
        "--pp-size": _above_one(e.pp),
        "--ep-size": _above_one(e.ep),
        "--dtype": _dtype(d),
        "--quantization": _quantises(d) and "fp8",
        "--kv-cache-dtype": _cache(e, {"fp8": "fp8_e4m3", "bf16": "bf16"}),
        "--context-length": e.max_context,
        "--max-running-requests": e.max_seqs,
        "--chunked-prefill-size": e.token_budget,
        "--mem-fraction-static": _share(min(e.memory_fraction, memory.LARGEST_SHARE)),
        "--disable-prefill-cuda-graph": d.setup.eager,
        "--disable-decode-cuda-graph": d.setup.eager,
    }
    if s := d.speculation:
        separate = isinstance(d.setup.draft, Model)
        flags |= {
            "--speculative-algorithm": "STANDALONE" if separate else "EAGLE3",
            "--speculative-draft-model-path": _checkpoint(s.draft, notes, "DRAFT_")
            if separate
            else _heads(notes),
            "--speculative-num-steps": s.tokens,
            "--speculative-eagle-topk": 1,
            "--speculative-num-draft-tokens": s.tokens + 1,
        }
    extends = _extends(e, "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN")
    return [*extends, "python", "-m", "sglang.launch_server"], flags


def _trtllm(e: Estimate, notes: list[str]) -> tuple[list[str], Flags]:
    d = e.deployment
    if d.speculation or d.setup.eager:
        notes.append("Set speculation and CUDA graphs in TensorRT-LLM's YAML configuration.")
    if e.token_budget < e.max_context:
        notes.append(
            f"A prompt over {e.token_budget:,} tokens needs a larger --max_num_tokens, or chunked "
            "prefill turned on; see trtllm-serve --help."
        )
    cache = _cache(e, {})
    if cache not in (None, "fp8"):
        notes.append(f"Check in trtllm-serve --help that --kv_cache_dtype takes {cache}.")
    return ["trtllm-serve", _checkpoint(d, notes)], {
        "--tp_size": _above_one(e.tp),
        "--pp_size": _above_one(e.pp),
        "--ep_size": _above_one(e.ep),
        "--kv_cache_dtype": cache,
        "--max_seq_len": e.max_context,
        "--max_batch_size": min(e.max_seqs, e.token_budget),
        "--max_num_tokens": e.token_budget,
        "--free_gpu_memory_fraction": _share(min(e.memory_fraction, memory.LARGEST_SHARE)),
    }


def _gguf(d: Deployment, notes: list[str], role: str = "") -> list[str]:
    """The flags that name the file."""
    draft = "-draft" if role else ""
    if not (d.model.gguf and d.weights.name == d.model.weights):
        return [f"--model{draft}", _placeholder(d, "GGUF", notes, role)]
    if not d.model.hub_id:
        return [f"--model{draft}", _location(d.model)]
    file = re.sub(r"^/(blob/[^/]+/)?", "", d.model.reference.removeprefix(d.model.hub_id))
    if role:  # there is no flag for a draft's file
        return ["--hf-repo-draft", f"{d.model.hub_id}:{d.weights.name}"]
    return ["--hf-repo", d.model.hub_id, "--hf-file", file]


def _slots(e: Estimate) -> tuple[int, int]:
    """llama.cpp's slots and their tokens: a whole context each, or else all that there is."""
    if e.kv_capacity_requests >= e.max_seqs:
        return e.max_seqs, e.max_seqs * e.max_context
    p = assemble(e.deployment, e.load).machine.policy
    # Windows and recurrent states are reserved for each slot, however short its request.
    each = p.window_token_bytes * min(p.window, e.max_context) + p.state_bytes
    spare = p.cache_bytes - p.full_token_bytes * e.max_context
    slots = max(min(e.max_seqs, int(spare / each)), 1) if each else e.max_seqs
    tokens = int((p.cache_bytes - slots * each) / max(p.full_token_bytes, 1)) // 256 * 256
    return slots, min(max(tokens, e.max_context), slots * e.max_context)


def _llamacpp(e: Estimate, notes: list[str]) -> tuple[list[str], Flags]:
    d = e.deployment
    words = ["llama-server", *_gguf(d, notes)]
    slots, tokens = _slots(e)
    cache = None if e.kv_dtype == "fp16" else _GGUF_FLOATS.get(e.kv_dtype, e.kv_dtype)
    # llama.cpp counts the output projection as one more layer, and offloads it first.
    layers = d.model.layers + 1 - d.setup.cpu_layers if d.setup.cpu_layers else "all"
    if d.speculation and isinstance(d.setup.draft, Model):
        words += [*_gguf(d.speculation.draft, notes, "DRAFT_"), "--spec-type", "draft-simple"]
    elif d.speculation:
        words += ["--spec-type", "draft-mtp"]
        notes.append("The GGUF must hold the model's MTP heads.")
    return words, {
        "--spec-draft-n-max": d.speculation and d.speculation.tokens,
        "--ctx-size": tokens,
        "--parallel": slots,
        "--kv-unified": tokens < slots * e.max_context,
        "--batch-size": e.token_budget if e.token_budget > _LLAMA_BATCH else None,
        "--ubatch-size": e.token_budget,
        "--gpu-layers": 0 if d.device.kind == "cpu" else layers,
        "--n-cpu-moe": d.setup.cpu_experts or None,
        "--split-mode": "row" if e.tp > 1 else "layer" if e.pp > 1 else None,
        "--flash-attn": "on" if d.flash_attention else "off",
        "--cache-type-k": cache,
        "--cache-type-v": cache,
    }


_ENGINES = {"vllm": _vllm, "sglang": _sglang, "trtllm": _trtllm, "llamacpp": _llamacpp}
