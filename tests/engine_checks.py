"""Gives launch commands to vLLM's or SGLang's own checks, which run in engines/*_checks.py.

The only change to a command is that its model becomes a local folder that holds the config.
The config has no `auto_map`, since we don't have the repositories' own code.
"""

import json
import re
import runpy
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest

from tokroof.core.specs.model import Model
from tokroof.engines.launch import launch_command
from tokroof.inputs.hardware.catalog import load_device

HERE = Path(__file__).parent
DRAFT = "Qwen/Qwen2.5-0.5B-Instruct"  # the one whole draft model that a command may name
# What the engines' checks read of Kimi-K3's two DSpark drafts.
K3_DRAFT = {"hidden_size": 7168, "intermediate_size": 14336, "num_hidden_layers": 5}
K3_DRAFT |= {"num_attention_heads": 64, "vocab_size": 163840, "markov_rank": 256}
K3_DRAFT |= {"max_position_embeddings": 1048576, "dtype": "bfloat16"}
DSPARK_DRAFTS = {
    "Inferact/Kimi-K3-DSpark": {
        "architectures": ["K3DSparkModel"],
        "model_type": "k3_dspark",
        "num_key_value_heads": 64,
        "num_target_layers": 5,
        "target_layer_ids": [2, 23, 47, 71, 89],
        "mask_token_id": 163839,
    },
    "RadixArk/Kimi-K3-DSpark": {
        "architectures": ["DSparkDraftModel"],
        "model_type": "qwen3",
        "num_key_value_heads": 16,
        "head_dim": 64,
        "block_size": 7,
        "markov_head_type": "vanilla",
        "dflash_config": {"mask_token_id": 163824, "target_layer_ids": [7, 23, 51, 67, 83]},
    },
}
# These change a model's layers, so a model is built again with each.
REBUILT_FLAGS = {
    "--data-parallel-size",
    "--enable-eplb",
    "--enable-expert-parallel",
    "--hf-overrides",
    "--language-model-only",
    "--speculative-config",
}

# A publisher's quantised config, for a command that names a repository whose config we lack.
# Groups of 32 weights fit any width.
WIDE_MODULES = ["lm_head", "mlp.gate", "router", "shared_expert_gate", "in_proj_a", "in_proj_b"]
WIDE_MODULES += ["in_proj_ba", "visual", "vision_tower", "vision_model", "multi_modal_projector"]
QUANTISATIONS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False},
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
}
# vLLM reads a tokenizer or an image processor as it builds these, so their checks stop before that.
NOT_BUILT = ("mistral3", "deepseek_v41")


class Case(NamedTuple):
    """One server's command. A set-up with several kinds of server is a case for each."""

    model: Model
    gpu: str
    gpu_count: int
    weights: str
    command: str
    error: str | None = None  # some words of it, where the engine must refuse


def server_lines(script):
    """The commands of a script that start a server, one for each kind of machine and role."""
    lines = script.replace("--node-rank NODE_RANK", "--node-rank 1").splitlines()
    return [line for line in lines if "vllm serve " in line or "sglang.launch_server" in line]


def cases_of(estimate, error=None):
    deployment = estimate.deployment
    facts = deployment.model, deployment.device.slug, estimate.gpu_count, estimate.weights
    return [Case(*facts, line, error) for line in server_lines(launch_command(estimate))]


def case_of(estimate, error=None):
    """The first machine's, or the last pool's where there are two."""
    return [case for case in cases_of(estimate, error) if "--node-rank 1" not in case.command][-1]


def without(config, name):
    """The config with this key left out of every section."""
    if not isinstance(config, dict):
        return config
    return {key: without(value, name) for key, value in config.items() if key != name}


def write_checkpoint(folder, config, beside=None):
    folder.mkdir(parents=True)
    if beside:  # Model Optimizer writes this into the config too
        config = {
            "quantization_config": beside["quantization"] | {"quant_method": "modelopt"}
        } | config
        (folder / "hf_quant_config.json").write_text(json.dumps(beside))
    (folder / "config.json").write_text(json.dumps(without(config, "auto_map")))


def converted(config, weights):
    """The config of a model's release in another format."""
    modules = WIDE_MODULES
    if "re:.*self_attn.*" in json.dumps(config):  # its own quantised release leaves these wide
        modules = [*modules, "self_attn"]
    config = without(config, "quantization_config")
    if weights not in QUANTISATIONS:
        return config
    wide = {"modules_to_not_convert": modules, "ignore": [f"*{m}*" for m in modules]}
    return config | {"quantization_config": QUANTISATIONS[weights] | wide}


def for_engine(case, folder, configs, built):
    """A case as stand_in.py reads it. `built` has the kinds of case that came before it."""
    words = shlex.split(case.command)
    variables = dict(word.split("=", 1) for word in words if re.match(r"[A-Z_]+=", word))
    arguments = words[words.index("serve" if "serve" in words else "sglang.launch_server") + 1 :]
    position = arguments.index("--model-path") + 1 if "--model-path" in arguments else 0
    model, device = case.model, load_device(case.gpu)
    config, beside = configs[model.hub_id]
    if arguments[position] == model.hub_id:
        write_checkpoint(folder, config, beside)
    else:
        write_checkpoint(folder, converted(config, case.weights))
    arguments[position] = str(folder)

    # Building is slow, and a model's other sizes on the same GPUs would show nothing new.
    kind = (model.architecture, model.quant_method, case.weights, case.gpu, case.gpu_count)
    kind += (frozenset(word for word in arguments if word.startswith("--")) & REBUILT_FLAGS,)
    is_new = case.error or kind not in built or "--kv-cache-dtype" in arguments
    built.add(kind)
    major, minor = divmod(round(device.capability * 10), 10)
    gpu = {"name": f"NVIDIA {device.name}", "major": major, "minor": minor}
    return {
        "gpu": gpu | {"total_memory": int(device.usable_bytes), "count": case.gpu_count},
        "variables": variables,
        "arguments": arguments,
        "builds": bool(is_new) and model.model_type not in NOT_BUILT,
    }


@pytest.fixture
def ask_engine(run_with_vllm, shared, tmp_path):
    """Start the cases with an engine, and describe each that didn't end as it should."""
    read_configs = runpy.run_path(HERE.parent / "scripts" / "build_models.py")["read_configs"]
    configs = {hub_id: files for hub_id, *files in read_configs(shared / "models" / "configs")}
    write_checkpoint(tmp_path / DRAFT, *configs[DRAFT])
    for hub_id, config in DSPARK_DRAFTS.items():
        write_checkpoint(tmp_path / hub_id, K3_DRAFT | config)

    def ask(engine, cases):
        built, paths = set(), (tmp_path / "cases.json", tmp_path / "errors.json")
        inputs = [
            for_engine(case, tmp_path / engine / str(number), configs, built)
            for number, case in enumerate(cases)
        ]
        paths[0].write_text(json.dumps(inputs))
        run_with_vllm(HERE / "engines" / f"{engine}_checks.py", *paths)
        return [
            f"{case.model.name} on {case.gpu}: {case.command}\n    {error or 'It starts.':.500}"
            for case, error in zip(cases, json.loads(paths[1].read_text()), strict=True)
            if (case.error not in (error or "") if case.error else error)
        ]

    return ask
