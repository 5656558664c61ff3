"""Memory as each engine sizes it. Expected values are from logs and the engines' source."""

import random
import shlex

import numpy as np
import pytest

from tokroof import Load, PlanOptions, Setup, estimate, plan
from tokroof.core.server import start_server
from tokroof.engines.architectures import was_unmerged
from tokroof.errors import InputError
from tokroof.fitting.capacity import read_logs
from tokroof.inputs.constants import fitted
from tokroof.units import GIB

QWEN_ON_H100 = {
    "weights": "fp8",
    "memory_fraction": 0.95,
    "max_context": 262144,
    "engine_version": "0.19.0",
}


def ask(model, gpu, load=None, **options):
    return estimate(model, gpu, load, Setup(**options))


def server_of(result):
    return start_server(result.deployment, result.load)


def flag_value(command, flag):
    words = shlex.split(command)
    return float(words[words.index(flag) + 1])


def warned(result, words):
    return any(words in warning for warning in result.warnings)


@pytest.fixture(scope="module")
def logs(shared):
    table = shared / "measurements" / "kv-capacity-more.csv"
    logs = read_logs(table, shared / "models" / "configs")
    return [(log, log.server(fitted()["constants"])) for log in logs if not log.is_patched]


class TestLogs:
    def test_full_length_requests_are_near_the_logs(self, logs):
        """scripts/score_capacity.py gives these with each model left out, which takes longer."""
        errors = {
            log: abs(server.capacity_requests / log.logged_requests - 1)
            for log, server in logs
            if log.starts
        }
        assert len(errors) == 33
        assert np.median(list(errors.values())) <= 0.08
        assert max(errors.values()) <= 0.35

    @pytest.mark.parametrize(
        ("month", "is_unmerged"), [("2026-08", True), ("2026-09", False), ("2026-10", False)]
    )
    def test_a_build_ran_a_patch_if_a_later_release_lacked_its_model(self, month, is_unmerged):
        """SGLang 0.5.19, of 4 September, lacks it. Pull request 37500 added it later that month."""
        assert was_unmerged("sglang", "Qwen4ExpForConditionalGeneration", month) is is_unmerged
        assert not was_unmerged("sglang", "LlamaForCausalLM", month)

    def test_a_logged_cache_size_gives_the_logged_concurrency(self, logs):
        """This takes the size as known, so it checks the groups and pools of each version alone."""
        errors = [
            abs(server.budget.plan.requests(log.logged_bytes) / log.logged_requests - 1)
            for log, server in logs
            if log.logged_bytes and log.logged_requests
        ]
        assert len(errors) == 33
        assert np.quantile(errors, 0.8) < 0.005
        assert max(errors) < 0.09

    def test_what_refused_to_start_is_refused(self, logs):
        assert [server.fits for log, server in logs if not log.starts] == [False] * 3


class TestStates:
    def test_a_default_batch_limit_is_lowered_below_the_mamba_blocks(self):
        """vllm-project/recipes 551 logged 856 blocks."""
        result = ask("qwen3.6-27b", "h100", **QWEN_ON_H100)
        assert result.fits
        assert 856 / 2 < result.max_seqs <= 856
        assert flag_value(result.launch_command, "--max-num-seqs") == result.max_seqs
        assert warned(result, "Mamba cache blocks")

    def test_a_stated_limit_above_them_does_not_fit(self):
        result = ask("qwen3.6-27b", "h100", max_seqs=1024, **QWEN_ON_H100)
        assert not result.fits
        assert server_of(result).budget.states.max_seqs == pytest.approx(856, rel=0.05)
        assert "--max-seqs" in result.memory.shortfall
        assert result.fixes[0].args[0] == "--max-seqs"

    def test_a_stated_limit_near_them_is_a_risk(self):
        assert warned(ask("qwen3.6-27b", "h100", max_seqs=850, **QWEN_ON_H100), "is safer")
        assert not warned(ask("qwen3.6-27b", "h100", max_seqs=512, **QWEN_ON_H100), "Mamba")

    def test_plans_keep_below_them(self):
        options = plan("qwen3.6-27b", Load(users=64), options=PlanOptions(gpus=["l40s"])).options
        assert options
        for option in options:
            server = server_of(option.estimate)
            limit = flag_value(option.launch_command, "--max-num-seqs")
            assert limit <= server.budget.states.max_seqs

    def test_only_cuda_graphs_need_a_block_for_every_place(self):
        assert ask("qwen3.6-27b", "h100", max_seqs=1024, eager=True, **QWEN_ON_H100).fits

    def test_sglangs_state_pool_caps_the_batch(self):
        """Two DGX Sparks logged 97 states in 5.27 GiB. A request takes five."""
        options = {"engine": "sglang", "tp": 2, "weights": "nvfp4"}
        result = ask(
            "qwen3.8-flash-next",
            "dgx-spark",
            memory_fraction=0.78,
            weights_gib=2 * 76.11,
            max_seqs=64,
            **options,
        )
        assert server_of(result).budget.states.own_bytes == pytest.approx(5.27 * GIB, rel=0.05)
        assert result.max_seqs == pytest.approx(97 // 5, abs=1)
        assert warned(result, "lowers --max-seqs")


def test_sglangs_window_pool_is_a_fixed_share():
    """Its log of Gemma 4 31B on two 3090s: 8.33 GiB hold 24,248 tokens."""
    options = {"engine": "sglang", "weights": "awq", "tp": 2, "max_context": 16384}
    cache_plan = server_of(ask("gemma-4-31b", "3090", **options)).budget.plan
    assert 16384 * cache_plan.requests(8.33 * GIB) == pytest.approx(24248, rel=0.002)


class TestDeepSeekV4:
    """vllm 44376. That run was in process, where the default token budget is 16,384."""

    def on_gh200(self, **options):
        layout = {"tp": 2, "ep": 2, "memory_fraction": 0.95, "engine_version": "0.22.0"}
        return ask("deepseek-v4-flash", "gh200", **layout, **options)

    @pytest.mark.parametrize(("tokens", "gib"), [(30000, 6.66), (13528, 5.44)])
    def test_a_request_takes_what_vllm_said(self, tokens, gib):
        result = self.on_gh200(max_context=tokens, token_budget=16384)
        assert result.memory.request_bytes / GIB == pytest.approx(gib, abs=0.005)

    def test_it_does_not_start_and_a_smaller_step_is_the_fix(self):
        result = self.on_gh200(max_context=30000, token_budget=16384)
        assert not result.fits
        assert result.memory.cache_bytes / GIB == pytest.approx(5.44, abs=1)
        assert ("--token-budget", "8192") in [fix.args for fix in result.fixes]

    @pytest.mark.parametrize("engine", ["vllm", "sglang"])
    def test_its_cache_is_fp8_by_default(self, engine):
        assert ask("deepseek-v4-flash", "b200", tp=4, engine=engine).kv_dtype == "fp8"


class TestTowers:
    def test_a_step_holds_a_whole_image(self):
        assert ask("gemma-4-31b", "a100-80gb").token_budget == 2496
        with pytest.raises(InputError, match=r"2,496 tokens.*--text-only"):
            ask("gemma-4-31b", "h100", token_budget=1024)
        assert ask("gemma-4-31b", "h100", token_budget=1024, text_only=True).fits
        assert ask("gemma-4-e2b", "h100", token_budget=1024).fits  # its images are causal

    def test_plans_keep_to_that(self):
        options = plan(
            "gemma-4-31b", Load(users=8), options=PlanOptions(gpus=["h100", "l40s"])
        ).options
        assert options
        for option in options:
            assert flag_value(option.launch_command, "--max-num-batched-tokens") >= 2496

    def test_a_tight_fit_warns_of_the_encoder(self):
        """gpustack 1800: 2,400 tokens were left."""
        options = {"engine_version": "0.8.4", "max_context": 8192}
        assert warned(ask("qwen2.5-vl-7b", "3090", **options), "--limit-mm-per-prompt")
        assert not warned(ask("qwen2.5-vl-7b", "3090", text_only=True, **options), "image")

    def test_text_only_frees_the_towers_where_the_engine_drops_them(self):
        """With images off, vLLM logged 64.69 GiB of weights."""
        whole, text = (
            ask("qwen3.6-35b-a3b", "h200", text_only=off).memory for off in (False, True)
        )
        assert text.weight_bytes / GIB == pytest.approx(64.69, abs=0.2)
        assert whole.weight_bytes - text.weight_bytes > 0.8 * GIB
        kept = ask("qwen2.5-vl-7b", "h200", text_only=True, engine_version="0.8.4").memory
        assert kept.weight_bytes == ask("qwen2.5-vl-7b", "h200").memory.weight_bytes


class TestShares:
    @pytest.mark.parametrize("engine", ["vllm", "sglang"])
    def test_a_dgx_spark_keeps_memory_for_its_system(self, engine):
        result = ask("gpt-oss-120b", "dgx-spark", engine=engine)
        assert result.fits
        assert result.memory_fraction == 0.8
        assert result.memory.total_bytes == 121 * GIB
        assert " 0.8 " in f"{result.launch_command} "
        assert warned(ask("gpt-oss-120b", "dgx-spark", memory_fraction=0.95), "freeze")

    def test_a_share_of_everything_is_lowered_aloud(self):
        result = ask("llama-3.1-8b", "h100", memory_fraction=1, engine_version="0.19.0")
        assert result.memory_fraction == 0.98
        assert warned(result, "no margin")

    def test_a_raised_share_leaves_sglang_room_for_a_step(self):
        result = ask("llama-3.1-8b", "4090", engine="sglang", max_context=55000)
        assert result.fits
        assert warned(result, "too small")
        assert result.memory.unused_bytes >= GIB / 2


class TestSystemMemory:
    def test_ngram_tables_share_a_dgx_sparks_memory(self):
        """The layers alone would fit: 126 billion weights of 4.5 bits are 66 GiB."""
        result = ask("qwen3.8-flash-next", "dgx-spark", weights="nvfp4")
        assert not result.fits
        assert warned(result, "counts them as weights")

    def test_two_sparks_hold_the_8_bit_tables_of_an_nvfp4_checkpoint(self):
        """kv-capacity-more.csv has such a server, which started."""
        assert ask("qwen3.8-flash-next", "dgx-spark", weights="nvfp4", tp=2, engine="sglang").fits

    @pytest.mark.parametrize(
        ("engine", "version", "fits"),
        [("vllm", None, False), ("sglang", "0.5.23", False), ("sglang", "1.0.1", True)],
    )
    def test_pinned_tables_are_rounded_up_to_a_power_of_two(self, engine, version, fits):
        """95 GiB of tables take all of 128 GiB from torch.empty(pin_memory=True)."""
        setup = {"engine": engine, "engine_version": version, "tp": 4}
        assert ask("qwen3.8-flash-next", "h200", ram=128, **setup).fits is fits
        assert ask("qwen3.8-flash-next", "h200", ram=192, **setup).fits

    def test_experts_must_fit_in_it(self, cli):
        asked = "estimate deepseek-r1 --gpu 5090 --weights Q4_K_M --cpu-experts 58"
        short = cli(*asked.split(), "--ram", "128")
        assert short.status == 1
        assert "short of system memory" in short.text
        assert "--ram 384" in short.text
        assert cli(*asked.split(), "--ram", "384").status == 0
        assert warned(ask("deepseek-r1", "5090", weights="Q4_K_M", cpu_experts=58), "--ram")

    @pytest.mark.parametrize("layers", [16, 32])
    def test_it_limits_the_cache_of_layers_on_the_cpu(self, layers):
        """A layer takes 4 KiB a token, and the system keeps 4 of 16 GB."""
        result = ask("llama-3.1-8b", "4090", weights="Q4_K_M", cpu_layers=layers, ram=16)
        room_bytes = 12 * GIB - server_of(result).host.weight_bytes
        assert result.kv_capacity_tokens == pytest.approx(room_bytes / (4096 * layers), abs=1)


class TestFixes:
    def test_a_lower_batch_limit_comes_first(self):
        """vllm 17238: before 0.8.4 the sampler was profiled for 1,024 requests on every GPU."""
        options = {"tp": 2, "weights": "w8a16", "memory_fraction": 0.9, "max_context": 4096}
        result = ask("qwen2.5-32b", "3090", engine_version="0.8.1", eager=True, **options)
        assert not result.fits
        assert result.fixes[0].args[0] == "--max-seqs"
        assert ask("qwen2.5-32b", "3090", engine_version="0.8.4", eager=True, **options).fits

    def test_a_context_that_the_load_does_not_need_comes_before_other_weights(self):
        fixes = ask("llama-3.1-8b", "4090", max_context=131072).fixes
        assert fixes[0].args[0] == "--max-context"
        assert any("--weights" in fix.args for fix in fixes[1:])


def test_what_we_choose_starts_and_adds_up():
    rng, lowered = random.Random(12), 0
    models = ["qwen3.5-9b", "qwen3.6-27b", "granite-4.0-h-small", "gemma-4-12b", "gpt-oss-20b"]
    for _ in range(150):
        setup = Setup(
            engine=rng.choice(["vllm", "vllm", "sglang"]),
            weights=rng.choice([None, "fp8", "awq"]),
            tp=rng.choice([1, 2]),
            max_context=rng.choice([None, 8192, 100000]),
            draft=rng.choice([None, None, "mtp"]),
        )
        try:
            result = estimate(rng.choice(models), rng.choice(["4090", "l40s", "h100"]), None, setup)
        except InputError:
            continue
        if not result.fits:
            assert all(
                estimate(result.model, result.gpu, None, fix.setup).fits
                for fix in result.fixes
                if "--input" not in fix.args
            )
            continue
        server, memory = server_of(result), result.memory
        parts = memory.weight_bytes + memory.runtime_bytes + memory.cache_bytes
        assert parts + memory.unused_bytes == pytest.approx(memory.total_bytes)
        assert memory.unused_bytes >= 0.499 * GIB
        assert result.max_concurrency >= 1
        assert result.max_seqs <= server.budget.states.max_seqs
        lowered += result.max_seqs < server.asked_seqs
    assert lowered > 10
