"""Set-ups whose speed, label or explanation was once wrong, each with what is right."""

import dataclasses
from pathlib import Path

import pytest

from tokroof import Load, Setup, estimate, explain, load_device, simulate

RESULTS = Path(__file__).with_name("results")
SGLANG = Setup(engine="sglang")


@pytest.mark.parametrize(
    ("arguments", "file"),
    [
        ("gpt-oss-20b --gpu 3090 --engine-version 0.12.0 --max-seqs 32", "vllm-moe-3090.txt"),
        (
            "gemma-4-e2b --gpu h200 --engine sglang --engine-date 2026-04",
            "sglang-gemma-100-users.txt",
        ),
        ("qwen2.5-7b --gpu 2080 --weights Q4_K_M --tok-s 77", None),
        (
            "qwen3.5-35b-a3b --weights mlx-4bit --gpu m5-max --input 1479 --output 2023 "
            "--tok-s 133.5",
            None,
        ),
    ],
)
def test_a_healthy_published_run_is_normal(cli, arguments, file):
    results = ["--results", RESULTS / file] if file else []
    assert cli("diagnose", *arguments.split(), *results, "--json").json["verdict"] == "normal"


def test_diagnose_says_when_it_guesses_the_spread_of_lengths_and_takes_a_typed_one(cli):
    flags = ("gemma-4-e2b", "--gpu", "h200", "--results", RESULTS / "sglang-gemma-100-users.txt")
    assert "This guesses a uniform spread" in cli("diagnose", *flags).text
    typed = cli("diagnose", *flags, "--lengths", "lognormal", "--spread", 0.9).text
    assert "(lognormal)" in typed
    assert "guesses" not in typed


def test_an_expert_model_in_nvfp4_keeps_its_other_layers_wide_and_says_so():
    wide, narrow = (
        estimate("qwen3-30b-a3b", "b200", None, Setup(weights=w)) for w in ("bf16", "nvfp4")
    )
    assert narrow.deployment.stored.dense == wide.deployment.stored.dense
    assert narrow.deployment.stored.experts < 0.3 * wide.deployment.stored.experts
    assert any("is a guess" in note for note in narrow.notes)


def test_the_hardwares_limit_bounds_a_tuned_engine(cli):
    answer = cli("diagnose", "gpt-oss-120b", "--gpu", "dgx-spark", "--tok-s", 59.5, "--json").json
    assert answer["verdict"] != "impossible"
    assert answer["points"][0]["share_of_limit"] < 1


def test_a_kind_of_model_with_fewer_measurements_has_no_narrower_range():
    def width(model):
        low, high = estimate(model, "h200", Load(users=64), Setup(tp=8)).ranges["tpot_ms"]
        return high / low

    assert width("deepseek-v3") > width("llama-3.1-70b")


@pytest.mark.parametrize("rate", [80, 84.5, 90])
def test_near_capacity_the_range_of_tpot_holds_a_server_that_keeps_up(rate):
    setup = dataclasses.replace(SGLANG, gpu_count=4)
    near = estimate("qwen3-32b", "b200", Load(output_tokens=32, rate=rate), setup)
    lighter = estimate("qwen3-32b", "b200", Load(output_tokens=32, rate=rate / 1.15), setup)
    assert near.ranges["tpot_ms"][0] <= lighter.tpot_ms < near.tpot_ms / 2


def test_a_gpu_and_engine_that_were_measured_do_not_vouch_for_every_kind_of_model():
    assert estimate("llama-3.1-8b", "h100").basis == "measured"
    assert estimate("deepseek-v2-lite", "t4", None, Setup(weights="awq")).basis != "measured"


@pytest.mark.parametrize(
    ("model", "gpu", "gpu_count", "load"),
    [
        ("qwen3-32b", "b200", 4, Load(output_tokens=32, rate=84.5)),
        ("qwen3-8b", "h200", 2, Load(input_tokens=128, output_tokens=128, rate=86.4)),
    ],
)
def test_the_range_holds_the_simulator_where_prefills_run_first(model, gpu, gpu_count, load):
    setup = dataclasses.replace(SGLANG, gpu_count=gpu_count)
    low, high = estimate(model, gpu, load, setup).ranges["tpot_ms"]
    assert low <= simulate(model, gpu, load, setup).tpot_ms.mean <= high


@pytest.mark.parametrize(
    ("model", "gpu", "setup", "users"),
    [("qwen3-30b-a3b", "h200", Setup(gpu_count=8), 512), ("qwen3-0.6b", "t4", SGLANG, 8)],
)
def test_the_fall_past_the_largest_cuda_graph_is_named(model, gpu, setup, users):
    within, past = (estimate(model, gpu, Load(users=n), setup) for n in (users, users + 1))
    assert past.total_tok_s < within.total_tok_s
    assert any(f"--max-seqs {users}." in warning for warning in past.warnings)
    assert not any("CUDA graph" in warning for warning in within.warnings)


def test_more_users_do_not_slow_replies_of_one_token():
    few, many = (estimate("llama-3.1-8b", "h100", Load(users=n, output_tokens=1)) for n in (16, 32))
    assert many.total_tok_s >= 0.99 * few.total_tok_s


def test_a_slower_prefill_in_a_later_vllm_has_a_named_cause():
    old, new = (
        estimate("llama-3.2-3b", "v100-sxm-16gb", Load(input_tokens=8192), Setup(engine_version=v))
        for v in ("0.6.6", "0.11.0")
    )
    assert new.ttft_ms < 5 * old.ttft_ms
    assert any("without the tensor cores" in note for note in new.notes)
    assert not any("without the tensor cores" in note for note in old.notes)


def test_one_build_of_llamacpp_is_no_cliff_on_rocm():
    def ttft_ms(build):
        setup = Setup(engine="llamacpp", engine_version=build, backend="rocm", flash_attention=True)
        return estimate("llama-3.2-3b", "rx-7900-xtx", Load(input_tokens=8192), setup).ttft_ms

    assert ttft_ms("b6330") == pytest.approx(ttft_ms("b6329"), rel=0.15)


def test_compare_names_a_batch_limit(cli):
    ran = cli("compare", "llama-3.2-3b", "m5-max-40c", "4090", "--input", 128)
    assert "llama.cpp has 4 slots" in ran.text


def test_other_users_prefills_count_in_the_bottleneck_and_the_working():
    load = Load(input_tokens=1500, output_tokens=60, users=32)
    result = estimate("llama-3.1-8b", "4090", load, Setup(weights="fp8"))
    working = explain(result)
    assert (result.bottleneck, working.decode.bottleneck) == ("compute", "memory bandwidth")
    assert working.decode.ms + working.others_prefill_ms == pytest.approx(result.tpot_ms)


@pytest.mark.parametrize(
    ("model", "gpu", "engine", "users", "lengths"),
    [
        ("qwen2.5-3b", "4090", "transformers", 8, (8192, 8193)),
        ("qwen3-4b-2507", "3080", "llamacpp", 4, (2048, 4096)),
    ],
)
def test_a_longer_prompt_is_not_quicker(model, gpu, engine, users, lengths):
    shorter, longer = (
        estimate(model, gpu, Load(users=users, input_tokens=tokens), Setup(engine=engine))
        for tokens in lengths
    )
    assert longer.ttft_ms >= shorter.ttft_ms


def test_two_mi250s_are_one_machine():
    load = Load(input_tokens=8192, output_tokens=128, users=32)
    one, two = (estimate("qwen3.5-27b", "mi250", load, Setup(gpu_count=n)) for n in (1, 2))
    assert two.total_tok_s > one.total_tok_s
    assert "the network between machines" not in two.deployment.unchecked


def test_a_small_model_in_bf16_on_a_t4_is_near_the_published_speed():
    """That run had a two-core host, which isn't an input."""
    load, setup = Load(input_tokens=100, output_tokens=400), Setup(engine="llamacpp")
    assert estimate("gemma-4-e2b", "t4", load, setup).user_tok_s == pytest.approx(40, rel=0.2)


def test_runs_in_4_bits_do_not_vouch_for_narrower_weights():
    usual, narrow = (
        estimate("llama-2-7b", "t4", None, Setup(weights=weights)) for weights in ("Q4_0", "Q2_K")
    )
    assert (usual.basis, narrow.basis) == ("measured", "relatives")


def test_a_hybrid_model_decodes_on_a_small_mac_as_published():
    result = estimate("qwen3.5-9b", load_device("m4", 16), None, Setup(weights="Q4_K_M"))
    assert result.user_tok_s == pytest.approx(16, rel=0.25)
