"""vLLM's and SGLang's own checks take the commands that we print, and refuse what we refuse.

An engine is slow to import, so one test gives it all of its commands. To check another feature,
add a row to TAKEN or REFUSED.
"""

import random

import pytest
from engine_checks import QUANTISATIONS, Case, case_of, cases_of, server_lines

import tokroof
from tokroof import InputError, Load, PlanOptions, Setup, Target, UnsupportedError
from tokroof.core.predict import predict
from tokroof.core.remarks import Kind, kind_of
from tokroof.engines.resolve import deploy, deploy_measured
from tokroof.inputs.models.catalog import builtin_models
from tokroof.inputs.models.load import load_model

PLANS = 100
PLAN_GPUS = [
    "t4",
    "a100",
    "a10g",
    "3090",
    "l4",
    "l40s",
    "4090",
    "h100",
    "h200",
    "b200",
    "gb300",
    "5090",
    "rtx-pro-6000",
]
PLAN_FORMATS = [(), (), ("fp8",), ("awq",), ("gptq",), ("nvfp4",), ("fp16",)]
PLAN_SETUPS = [
    {},
    {},
    {"kv_dtype": "fp8"},
    {"gpu_count": 4},
    {"gpu_count": 8},
    {"pp": 2},
    {"tp": 2},
]

# Both engines stop at this config without the repository's own code, which we don't have.
NOT_CHECKED = ("step3p7",)
MODELS = [model for model in builtin_models() if model.model_type not in NOT_CHECKED]

# Options that neither the built-in models' defaults nor the plans reach.
TAKEN = {
    "vllm": [
        ("deepseek-r1", "h200", {"tp": 8, "draft": "mtp"}),
        ("qwen3.6-27b", "h200", {"draft": "mtp"}),
        ("qwen2.5-3b", "h100", {"draft": "qwen2.5-0.5b"}),
        ("qwen3-32b", "h200", {"max_context": 65536}),
        ("qwen3.6-27b", "h200", {"max_context": 524288}),
        ("gemma-4-31b", "h100", {"text_only": True, "token_budget": 1024}),
        ("gemma-3-4b", "t4", {"tp": 2}),
        ("minimax-m2.5", "a100", {"tp": 8, "ep": 8}),
        ("gpt-oss-120b", "dgx-spark", {}),
        ("qwen3-8b", "4090", {"eager": True, "memory_fraction": 0.98}),
    ],
    "sglang": [
        ("deepseek-r1", "h200", {"tp": 8, "draft": "mtp"}),
        ("qwen3.6-27b", "h200", {"draft": "mtp"}),
        ("qwen2.5-3b", "h100", {"draft": "qwen2.5-0.5b"}),
        ("qwen3-32b", "h200", {"max_context": 65536}),
        ("qwen3.6-27b", "h200", {"max_context": 524288}),
        ("gemma-4-31b", "h200", {"text_only": True}),
        ("minimax-m2.5", "h200", {"tp": 8, "ep": 8}),
        ("gpt-oss-120b", "dgx-spark", {}),
        ("qwen3-8b", "4090", {"eager": True, "memory_fraction": 0.98}),
    ],
}
# Both engines take each machine's command of these, and each role's.
POOLS = {"prefill_workers": 2, "decode_workers": 3}
CLUSTERS = [
    ("deepseek-r1", "h200", {"dp": 8}),
    ("deepseek-r1", "h100", {"dp": 32, "redundant_experts": 32, "batch_overlap": True}),
    ("deepseek-r1", "h100", {"dp": 4, "tp": 4, "draft": "mtp"}),
    ("deepseek-r1", "h100", {"tp": 8, "pp": 2}),
    ("deepseek-r1", "h200", {"dp": 16, "prefill_dp": 8, "draft": "mtp", **POOLS}),
    ("deepseek-v3.2", "gb200", {"dp": 16, "prefill_tp": 8, "redundant_experts": 0, **POOLS}),
    ("qwen3-235b-a22b", "b200", {"dp": 4, "tp": 2, "ep": 1}),
    ("qwen3-32b", "h100", {"tp": 2, "prefill_tp": 1, **POOLS}),
    ("qwen3.6-35b-a3b", "h200", {"dp": 2, **POOLS}),
    ("gpt-oss-120b", "h100", {"dp": 4}),
    ("nemotron-3.5-lightning-30b-a3b-nvfp4", "b200", {"dp": 16, **POOLS}),
]
V4_DSPARK = "deepseek-ai/DeepSeek-V4-Flash-DSpark"
DSPARK = [
    (V4_DSPARK, "b200", {"tp": 4, "draft": "dspark"}),
    (V4_DSPARK, "b200", {"dp": 8, "draft": "heads", "draft_tokens": 7}),
    (V4_DSPARK, "b200", {"dp": 8, "prefill_tp": 4, "draft": "dspark", **POOLS}),
    ("deepseek-v4.1-flash", "b200", {"tp": 4, "draft": "heads"}),
    ("kimi-k3", "b300", {"tp": 8, "draft": "dspark"}),
]
BALANCED = {"dp": 8, "redundant_experts": 0}
# What we refuse, and some words of the engine's own error.
REFUSED = {
    "vllm": [
        ("gemma-3-4b", "t4", {"weights": "fp16"}, "does not support float16"),
        ("gemma-2-2b", "t4", {"weights": "awq"}, "does not support float16"),
        ("qwen3.8-flash-next", "h200", {"weights": "fp16", "tp": 4}, "requires BF16"),
        ("gpt-oss-20b", "t4", {"tp": 2}, "Minimum capability: 80"),
        ("llama-3.1-70b-fp8", "t4", {"tp": 8, "kv_dtype": "fp16"}, "Minimum capability: 80"),
        ("hunyuan-7b-gptq-int4", "h100", {}, "desc_act=True"),
        ("glm-5-awq", "a100", {"tp": 8}, "No valid attention backend"),
        ("llama-3.2-1b", "t4", {"kv_dtype": "fp8"}, "requires SM89"),
        ("deepseek-v2-lite", "a100", {"kv_dtype": "fp8"}, "requires SM89"),
        ("gpt-oss-20b", "3090", {"kv_dtype": "fp8"}, "requires SM89"),
        ("gemma-4-e2b", "a10g", {"kv_dtype": "fp8"}, "requires SM89"),
        ("phi-2", "a100", {"kv_dtype": "fp8"}, "requires SM89"),
        ("mimo-v2-flash", "h200", {"tp": 4, "kv_dtype": "fp8"}, "Unsupported FP8 Diff-KV"),
        ("deepseek-v2-lite", "b200", {"kv_dtype": "nvfp4"}, "not supported with MLA"),
        ("jamba", "h200", {}, "vLLM has no other way to handle it"),
        ("minimax-m2.5", "a100", {"tp": 8}, "No FP8 MoE backend"),
        ("qwen3-32b-fp8", "h100", {"tp": 16}, "not divisible by weight quantization block"),
        ("phi-4", "h100", {"tp": 5}, "100352 is not divisible by 5"),
        ("nemotron-3-nano-30b-a3b", "h100", {"tp": 16}, "does not divide num_groups"),
        ("deepseek-v4-flash", "h200", {"tp": 16}, "8 is not divisible by 16"),
        ("qwen2.5-7b", "h100", {"draft": "qwen2.5-0.5b"}, "same vocabulary size"),
        ("deepseek-v4.1-flash", "b200", {"tp": 4, "draft": "mtp"}, "no classic-MTP draft"),
        ("gpt-oss-120b", "h200", BALANCED, "EPLB is not supported"),
        ("minimax-m2-awq", "h200", BALANCED, "EPLB is not supported"),
        ("kimi-k2.5", "h200", BALANCED, "EPLB is not supported"),
        ("nemotron-3-super-120b-a12b-fp8", "h200", BALANCED, "EPLB is not supported"),
        ("gemma-4-26b-a4b", "h200", {"dp": 2, "batch_overlap": True}, "overlap with multimodal"),
        ("qwen3-coder-next", "h200", {"dp": 4, "batch_overlap": True}, "overlap with hybrid"),
        ("qwen3-30b-a3b", "h200", {"dp": 2, "pp": 2, "batch_overlap": True}, "with pipeline"),
        ("qwen3-30b-a3b", "a100", {"dp": 4, "batch_overlap": True}, "Microbatching currently only"),
    ],
    "sglang": [
        ("qwen3-8b", "t4", {"weights": "fp8"}, "Minimum capability: 80"),
        ("gpt-oss-20b", "t4", {"tp": 2}, "Minimum capability: 80"),
        ("qwen3-8b", "t4", {"weights": "gptq"}, "Unknown quantization method: gptq"),
        ("llama-3.1-70b-fp8", "a100", {"tp": 2}, "Minimum capability: 89"),
        ("llama-3.1-405b-fp8", "h200", {"tp": 8}, "Unknown quantization method: fbgemm_fp8"),
        ("deepseek-r1", "h200", {"tp": 8, "pp": 2, "draft": "mtp"}, "PP + speculative decoding"),
        ("deepseek-v4.1-flash", "b200", {"tp": 4, "pp": 2}, "does not support pipeline"),
        ("deepseek-v4.1-flash", "b200", {"tp": 4, "draft": "mtp"}, "other than DSpark"),
        ("deepseek-v4-flash", "b200", {"tp": 4, "draft": "eagle3"}, "Only EAGLE and DSPARK"),
        (
            "qwen3-30b-a3b",
            "h100",
            {"dp": 2, "draft": "qwen2.5-0.5b"},
            "does not support dp attention",
        ),
    ],
}
# These show that a wrong flag or name wouldn't go unnoticed.
MISSPELT = {
    "vllm": [
        ("--max-requests 1", "unrecognized arguments: --max-requests"),
        ("--reasoning-parser none-such", "none-such"),
        ("--enable-auto-tool-choice --tool-call-parser none-such", "none-such"),
    ],
    "sglang": [
        ("--max-requests 1", "unrecognized arguments: --max-requests"),
        ("--tool-call-parser none-such", "none-such"),
    ],
}


def is_promised(warnings):
    return Kind.MAY_NOT_START not in map(kind_of, warnings)


def builtin_cases(engine):
    """Each built-in model that we say it runs, on the fewest H200s that hold it."""
    for model in MODELS:
        for count in (1, 2, 4, 8, 16, 32, 64):
            try:
                deployment = deploy(model, "h200", Setup(engine=engine, gpu_count=count))
            except UnsupportedError:
                continue
            estimate = predict(deployment, Load())
            if estimate.fits:
                if is_promised(estimate.warnings):
                    yield case_of(estimate)
                break


def plan_cases(engine, count):
    """The first option of seeded plans."""
    choose, found = random.Random(12).choice, []
    by_type = {model.model_type: model for model in MODELS}  # so that Llama isn't half
    for _ in range(10 * count):
        model, gpu = choose([*by_type.values()]), choose(PLAN_GPUS)
        load = Load(users=choose([1, 8, 64]), input_tokens=choose([256, 1024, 6000]))
        setup = Setup(engine=engine, **choose(PLAN_SETUPS))
        options = PlanOptions(
            gpus=[gpu], formats=choose(PLAN_FORMATS), allow_4bit=choose([False, True]), setup=setup
        )
        if load.total_tokens > (model.max_context or load.total_tokens):
            continue
        try:
            planned = tokroof.plan(model, load, Target(), options)
        except InputError:  # the engine refuses it, or nobody rents that many of the GPU
            continue
        for best in planned.options[:1]:
            layout = {"tp": best.tp, "pp": best.pp, "ep": best.ep}
            chosen = Setup(engine=engine, weights=best.weights, kv_dtype=best.kv_dtype, **layout)
            if is_promised(deploy(model, gpu, chosen).warnings):
                command = server_lines(best.launch_command)[0]
                found.append(Case(model, best.gpu, best.gpu_count, best.weights, command))
        if len(found) == count:
            return found
    raise AssertionError(f"Only {len(found)} plans have an option.")


def taken_cases(engine):
    for model, gpu, choices in (*TAKEN[engine], *CLUSTERS, *DSPARK):
        estimate = tokroof.estimate(model, gpu, Load(), Setup(engine=engine, **choices))
        assert estimate.fits, (model, gpu, choices)
        assert is_promised(estimate.warnings), (model, gpu, choices)
        yield from cases_of(estimate)


def refused_cases(engine):
    """We refuse each of these. The command is what we would print if we didn't."""
    for model, gpu, choices, error in REFUSED[engine]:
        setup = Setup(engine=engine, **choices)
        with pytest.raises(UnsupportedError):
            deploy(model, gpu, setup)
        yield case_of(predict(deploy_measured(load_model(model), gpu, setup), Load()), error)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_engine_agrees_on_what_starts(engine, ask_engine):
    builtins, planned = list(builtin_cases(engine)), plan_cases(engine, PLANS)
    assert len(builtins) > 0.9 * len(MODELS)
    assert len({case.gpu for case in planned}) >= 10
    assert {case.weights for case in planned} >= {"bf16", "fp16", *QUANTISATIONS}
    assert {case.gpu_count for case in planned} >= {1, 2, 4, 8}
    misspelt = [
        builtins[0]._replace(command=f"{builtins[0].command} {flag}", error=error)
        for flag, error in MISSPELT[engine]
    ]
    cases = [*builtins, *planned, *taken_cases(engine), *refused_cases(engine), *misspelt]
    disagreements = ask_engine(engine, cases)
    assert not disagreements, "\n".join(disagreements)
