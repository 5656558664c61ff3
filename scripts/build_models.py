"""Build src/tokroof/data/models.json from a folder of Hugging Face configs.

    python scripts/build_models.py ../shared/models/configs

Configs are named ORG--NAME.json. Beside the folder may lie aliases.csv (`model`, `file`: ids with
the shape of another's config) and extra/ORG--NAME.hf_quant_config.json.
"""

import csv
import dataclasses
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

from tokroof.inputs.files import DATA, parse_json, read_text, write_text
from tokroof.inputs.models.config import read_config


def own_code(*classes):
    return {"auto_map": dict.fromkeys(classes, "")}


def dspark(layers, markov_rank):
    """What DeepSeek's configs gain with a DSpark draft, which reads the last three layers."""
    return {
        "dspark_block_size": 5,
        "dspark_noise_token_id": 128799,
        "dspark_target_layer_ids": [layers - 3, layers - 2, layers - 1],
        "dspark_markov_rank": markov_rank,
    }


# Copies that aren't worth a name, or whose id no longer resolves.
LEFT_OUT = ("decapoda-research/", "ShipItMind/", "unsloth/", "humain-ai/", "mlx-community/")
# More ids with another's shape. These and the next table are recalled from the publishers' model
# cards, and not checked against their configs.
STAND_INS = {
    "deepseek-ai/DeepSeek-R1-Distill-Llama-8B": "meta-llama--Llama-3.1-8B.json",
    "deepseek-ai/DeepSeek-R1-Distill-Llama-70B": "meta-llama--Llama-3.1-70B.json",
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": "Qwen--Qwen2-7B.json",
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-14B": "Qwen--Qwen2.5-14B.json",
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-32B": "Qwen--Qwen2.5-32B.json",
    "deepseek-ai/DeepSeek-R1-0528-Qwen3-8B": "Qwen--Qwen3-8B.json",
    "deepseek-ai/DeepSeek-V2-Lite-Chat": "deepseek-ai--DeepSeek-V2-Lite.json",
    "deepseek-ai/DeepSeek-V4-Flash-DSpark": "deepseek-ai--DeepSeek-V4-Flash.json",
    "deepseek-ai/DeepSeek-V4-Pro-DSpark": "deepseek-ai--DeepSeek-V4-Pro.json",
    "google/gemma-2-9b-it": "google--gemma-2-9b.json",
    "meta-llama/Llama-2-7b-chat-hf": "meta-llama--Llama-2-7b-hf.json",
    "meta-llama/Llama-2-70b-chat-hf": "meta-llama--Llama-2-70b-hf.json",
    "meta-llama/Meta-Llama-3.1-8B-Instruct": "meta-llama--Llama-3.1-8B-Instruct.json",
    "meta-llama/Meta-Llama-3.1-70B-Instruct": "meta-llama--Llama-3.1-70B-Instruct.json",
    "mistralai/Mixtral-8x22B-Instruct-v0.1": "mistralai--Mixtral-8x22B-v0.1.json",
    "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16": (
        "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4.json"
    ),
}
# Fields in which a model differs from its stand-in, or from a copy that was edited.
CONTEXT = "max_position_embeddings"
CORRECTIONS = {
    "Qwen/Qwen2-72B": {CONTEXT: 131072},
    "Qwen/Qwen2.5-14B-Instruct": {CONTEXT: 32768},
    "Qwen/Qwen2.5-32B-Instruct": {CONTEXT: 32768},
    "Qwen/Qwen2.5-72B-Instruct": {CONTEXT: 32768},
    "Qwen/Qwen2.5-Coder-14B-Instruct": {CONTEXT: 32768},
    "Qwen/Qwen2.5-Coder-32B-Instruct": {CONTEXT: 32768},
    "Qwen/Qwen3-235B-A22B-Instruct-2507": {CONTEXT: 262144, "rope_theta": 5000000},
    "Qwen/Qwen3-235B-A22B-Thinking-2507": {CONTEXT: 262144, "rope_theta": 5000000},
    # The config doesn't state the MTP layer, which the hub's count of parameters includes.
    "Qwen/Qwen3-Next-80B-A3B-Instruct": {"num_nextn_predict_layers": 1},
    "deepseek-ai/DeepSeek-R1-0528-Qwen3-8B": {
        CONTEXT: 131072,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 32768,
        },
    },
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": {"rope_theta": 10000},
    "deepseek-ai/DeepSeek-V4-Flash-DSpark": dspark(layers=43, markov_rank=256),
    "deepseek-ai/DeepSeek-V4-Pro-DSpark": dspark(layers=61, markov_rank=512),
    # The base model's checkpoint is 32-bit, and the tuned one's is not.
    "google/gemma-2-9b-it": {"torch_dtype": "bfloat16"},
    "huggyllama/llama-7b": {"architectures": ["LlamaForCausalLM"]},
    "huggyllama/llama-13b": {CONTEXT: 2048},
    "huggyllama/llama-30b": {CONTEXT: 2048},
    "microsoft/phi-2": {"torch_dtype": "float16"},  # the copy was saved again in 32 bits
    "mistralai/Mistral-7B-Instruct-v0.2": {CONTEXT: 32768},
    "mistralai/Mistral-7B-Instruct-v0.3": {CONTEXT: 32768, "vocab_size": 32768},
    "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16": {"quantization_config": None},
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8": {
        "quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}
    },
}
# Modules that these checkpoints keep in 16 bits, and that their copies no longer list.
UNQUANTISED = {
    "XiaomiMiMo/MiMo-V2-Flash": ["o_proj"],  # the hub's count of 16-bit parameters holds them
    "meta-llama/Llama-3.1-405B-Instruct-FP8": ["self_attn", "layers.0", "layers.125"],
    "meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8": [
        r"re:.*(self_attn|shared_expert|feed_forward\.\w+_proj)",
        "lm_head",
    ],
}
# What trimmed copies lack. A copy of only the text model goes under `text_config`, with the fields
# stated there. Sources: the hub's configs in BrendanJamesLynskey/llm-architectures-explained at
# 203a8742e; for Step-3.7, Megatron Bridge's tests and the defaults of transformers 5.25.1.
RESTORED = {
    "MiniMaxAI/MiniMax-M3": {
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "model_type": "minimax_m3_vl",
        **own_code("AutoConfig"),
        "text_config": {"model_type": "minimax_m3_vl_text"},
        "vision_config": {
            "hidden_size": 1280,
            "intermediate_size": 5120,
            "num_hidden_layers": 32,
            "num_attention_heads": 16,
            "image_size": 2016,
            "patch_size": 14,
        },
    },
    "XiaomiMiMo/MiMo-V2-Flash": own_code("AutoConfig", "AutoModel", "AutoModelForCausalLM"),
    "stepfun-ai/Step-3.7-Flash": {
        "architectures": ["Step3p7ForConditionalGeneration"],
        "model_type": "step3p7",
        **own_code("AutoConfig", "AutoModelForCausalLM", "AutoProcessor"),
        "text_config": {
            "model_type": "step3p5",
            CONTEXT: 262144,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 2.0,
                "original_max_position_embeddings": 131072,
                "low_freq_factor": 1.0,
                "high_freq_factor": 32.0,
            },
            "attention_other_setting": {"num_attention_heads": 96},
        },
        "vision_config": {
            "model_type": "perception_encoder",
            "width": 1536,
            "layers": 47,
            "heads": 16,
            "image_size": 728,
            "patch_size": 14,
        },
    },
}
NOISE = re.compile(
    r"^(meta|nvidia|c4ai)-|-(instruct|it|chat|hf|bf16|dspark|17b-\d+e|v0\.?\d)(?=-|$)"
)
TUNED = re.compile(r"-(instruct|it|chat)(-|$)", re.I)
RELEASE = re.compile(r"-2[4-9][01]\d$")


def compact(value):
    """A shape as JSON data, without the fields that have their defaults."""
    if dataclasses.is_dataclass(value):
        pairs = ((f, getattr(value, f.name)) for f in dataclasses.fields(value))
        return {f.name: compact(x) for f, x in pairs if x is not None and x != f.default}
    if isinstance(value, tuple):
        return [compact(item) for item in value]
    return round(value) if isinstance(value, float) and value > 1e6 else value


def restored(config, lacking):
    if "text_config" in lacking:
        return lacking | {"text_config": config | lacking["text_config"]}
    return config | lacking


def read_configs(folder):
    """Each hub id, with its corrected config and any hf_quant_config.json."""
    files = {path.stem.replace("--", "/", 1): path.name for path in folder.glob("*.json")}
    stand_ins = dict(STAND_INS)
    if (aliases := folder.parent / "aliases.csv").exists():
        stand_ins |= {r["model"]: r["file"] for r in csv.DictReader(read_text(aliases).split("\n"))}
    for hub_id, file in (stand_ins | files).items():
        if hub_id.startswith(LEFT_OUT) or not (folder / file).exists():
            continue
        config = parse_json(read_text(folder / file), file) | CORRECTIONS.get(hub_id, {})
        config = restored(config, RESTORED.get(hub_id, {}))
        if hub_id in UNQUANTISED:
            config["quantization_config"]["ignore"] = UNQUANTISED[hub_id]
        extra = folder.parent / "extra" / file.replace(".json", ".hf_quant_config.json")
        is_wide = config.get("quantization_config", {}) is None  # as a correction says
        beside = (
            parse_json(read_text(extra), extra.name) if extra.exists() and not is_wide else None
        )
        yield hub_id, config, beside


def read_models(folder):
    """Each hub id's model."""
    for hub_id, config, beside in read_configs(folder):
        yield hub_id, read_config(config, hub_id, hub_id, beside)


def short_names(hub_ids):
    """A release date stays in a name only where it tells two models apart."""
    names = {i: NOISE.sub("", i.partition("/")[2].lower()) for i in hub_ids}
    undated = {i: RELEASE.sub("", name) for i, name in names.items()}
    older = {*names.values(), *(f"{name}-thinking" for name in names.values())}
    return {i: names[i] if undated[i] in older else undated[i] for i in hub_ids}


def build(folder):
    """The catalog's text. A name's first id is the latest tuned model's."""
    models = dict(read_models(folder))
    by_name = defaultdict(list)
    for hub_id, name in short_names(sorted(models)).items():
        by_name[name].append(hub_id)
    rows = []
    for name, ids in sorted(by_name.items()):
        first = max(ids, key=lambda i: (bool(TUNED.search(i)), -len(i), i))
        shapes = {i: dataclasses.replace(models[i], name=name, reference=name) for i in ids}
        row = compact(dataclasses.replace(shapes[first], hub_id=first))
        del row["reference"]
        also = {
            other: {
                field.name: compact(getattr(shape, field.name))
                for field in dataclasses.fields(shape)
                if getattr(shape, field.name) != getattr(shapes[first], field.name)
            }
            for other, shape in shapes.items()
            if other != first
        }
        rows.append(json.dumps(row | ({"also": also} if also else {}), separators=(",", ":")))
    source = "Computed by scripts/build_models.py from each hub_id's config.json"
    return f'{{"version":1,"source":"{source}","models":[\n' + ",\n".join(rows) + "\n]}\n"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_text(DATA / "models.json", build(Path(sys.argv[1])))
