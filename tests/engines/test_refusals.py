"""What the engines refuse. test_engine_checks.py asks the current releases themselves."""

import csv
import dataclasses
import functools
import tomllib

import pytest

from tokroof import InputError, Setup, UnsupportedError, estimate
from tokroof.core.remarks import Kind, kind_of
from tokroof.core.specs.deployment import Layout
from tokroof.engines import refusals
from tokroof.engines.resolve import deploy, deploy_measured, doubted_options
from tokroof.inputs.files import DATA
from tokroof.inputs.formats import cache_format, weight_format
from tokroof.inputs.hardware.catalog import all_devices, load_device
from tokroof.inputs.models.catalog import builtin_models
from tokroof.inputs.models.load import load_model


def doubts(deployment):
    return [each for each in deployment.warnings if kind_of(each) is Kind.MAY_NOT_START]


# A refused estimate, the flags that its message must offer, and what is then run instead.
@pytest.mark.parametrize(
    ("asked", "cause", "fix"),
    [
        ("gemma-3-1b --gpu t4 --weights fp16", "FP16 activations", "--weights bf16"),
        ("gemma-2-9b --gpu t4 --weights awq", "FP16 activations", "--weights bf16"),
        ("gemma-3-4b --gpu h100 --weights fp16", "FP16 activations", "--weights bf16"),
        ("deepseek-v3.2 --gpu a100 --gpu-count 16", "sparse MLA", "--engine llamacpp"),
        ("glm-5 --gpu l40s --engine sglang", "sparse MLA", "--engine llamacpp"),
        ("llama-3.2-3b --gpu v100 --engine vllm", "Volta", "--engine-version 0.19.1"),
        ("llama-3.2-3b --gpu v100 --engine sglang", "capability 7.5", "--engine llamacpp"),
        ("jamba --gpu h200", "dropped JambaForCausalLM", "--engine-version 0.34.0"),
        ("jamba --gpu h200 --engine sglang", "Jamba's layers", "--engine llamacpp"),
        ("llama-3.2-11b-vision --gpu h100", "dropped Mllama", "--engine-version 0.10.2"),
        ("llama-3.2-11b-vision --gpu h100 --engine llamacpp", "no code", "--engine sglang"),
        ("gpt-j-6b --gpu 4090 --engine ollama", "no code", "--engine vllm"),
        ("gemma-4-31b --gpu h100 --engine-version 0.12", "Gemma4", "--engine-version 0.19.0"),
        ("hunyuan-7b-gptq-int4 --gpu l4", "desc_act", "--engine-version 0.29"),
        ("qwen3-4b --gpu t4 --engine sglang --weights fp8", "capability 8.0", "--weights awq"),
        ("qwen3-4b --gpu t4 --weights fp8 --engine-version 0.13", "before 0.14", "--weights awq"),
        ("minimax-m2.5 --gpu h200 --tp 8 --engine sglang --engine-version 0.5.9", "128", "--ep 8"),
        ("minimax-m2.5 --gpu h200 --tp 8 --engine-version 0.28", "128", "--ep 8"),
        ("minimax-m2.5 --gpu a100 --tp 8", "128", "--ep 8"),
        ("gpt-oss-120b --gpu a100 --engine trtllm", "mxfp4", "--engine vllm"),
        ("gpt-oss-20b --gpu l40s --engine trtllm", "mxfp4", "--engine vllm"),
        ("qwen3-32b-fp8 --gpu l40s --engine trtllm", "FP8 in blocks", "--engine vllm"),
        ("qwen3-32b-fp8 --gpu a100 --engine trtllm", "no arithmetic", "--engine vllm"),
        ("qwen3-8b --gpu h100 --draft qwen3-0.6b --engine-version 0.12", "0.14", "--draft heads"),
    ],
)
def test_a_refusal_says_why_and_its_fix_is_not_refused(cli, asked, cause, fix):
    cli("estimate", *asked.split()).refused(cause, fix)
    assert cli("estimate", *asked.split(), *fix.split()).status in (0, 1)


@pytest.mark.parametrize("model", ["deepseek-v2-lite", "gpt-oss-20b", "gemma-4-e2b", "phi-2"])
def test_some_attention_needs_ada_for_an_fp8_cache(model):
    for gpu in ("a100", "3090"):
        with pytest.raises(UnsupportedError, match=r"capability 8\.9.*Drop --kv-dtype"):
            deploy(model, gpu, Setup(kv_dtype="fp8"))
    assert deploy(model, "4090", Setup(kv_dtype="fp8")).cache.name == "fp8"
    assert deploy("qwen3-8b", "a100", Setup(kv_dtype="fp8")).cache.name == "fp8"


@pytest.mark.parametrize(
    ("model", "gpu", "choices", "last_refused", "first_taken"),
    [
        ("glm-5-awq", "rtx-pro-6000", {}, "0.23.0", "0.24.0"),
        ("deepseek-v2-lite", "4090", {"kv_dtype": "fp8"}, "0.17.1", "0.18.0"),
        ("llama-3.1-70b-fp8", "a100", {}, "0.26.0", "0.27.0"),
        ("llama-3.1-8b", "b200", {}, "0.8.5", "0.9.0"),
        ("qwen3-8b", "h100", {}, "0.8.3", "0.8.4"),  # 0.8.4 wasn't read, and 0.8.5 has it
    ],
)
def test_a_refusal_ends_with_the_release_that_lifted_it(
    model, gpu, choices, last_refused, first_taken
):
    with pytest.raises(UnsupportedError):
        deploy(model, gpu, Setup(engine="vllm", engine_version=last_refused, **choices))
    assert not doubts(deploy(model, gpu, Setup(engine_version=first_taken, **choices)))


def test_sglang_takes_no_draft_in_a_pipeline(cli):
    asked = ["estimate", "qwen3-32b", "--gpu", "h100", "--pp", 2, "--draft", "eagle3"]
    cli(*asked, "--engine", "sglang").refused("pipeline", "Drop --pp or --draft")
    assert cli(*asked).status == 0


def test_glm_4_is_refused_in_fp16_by_its_model_type():
    model = dataclasses.replace(load_model("llama-3.2-1b"), model_type="glm4")
    with pytest.raises(UnsupportedError, match="FP16 activations"):
        deploy(model, "h100", Setup(weights="fp16"))


class TestDefaultsAvoidRefusals:
    def test_gemma_runs_in_fp32_where_there_is_no_bf16(self):
        on_t4, on_l4 = estimate("gemma-3-1b", "t4"), estimate("gemma-3-1b", "l4")
        assert (on_t4.weights, on_t4.kv_dtype) == ("fp32", "fp32")
        assert on_t4.deployment.stored.dense == pytest.approx(2 * on_l4.deployment.stored.dense)
        assert "--dtype float32" in on_t4.launch_command
        assert any("FP32" in warning for warning in on_t4.warnings)
        assert deploy("gemma-3-1b", "t4", Setup(engine="llamacpp")).weights.bits == 16

    def test_a_checkpoints_fp8_cache_is_widened_where_it_is_refused(self):
        assert deploy("gemma-4-31b-nvfp4", "h100").cache.name == "fp8"
        widened = estimate("gemma-4-31b-nvfp4", "a100")
        assert "--kv-cache-dtype bfloat16" in widened.launch_command
        assert any("asks for an fp8 cache" in note for note in widened.notes)

    @pytest.mark.parametrize(
        ("model", "gpu", "engine", "count", "layout"),
        [
            ("minimax-m2.5", "h200", "sglang", 8, Layout(tp=8, ep=8)),
            ("minimax-m2.5", "h200", "sglang", 4, Layout(tp=4)),
            ("minimax-m2.5", "a100", "vllm", 8, Layout(tp=8, ep=8)),
            ("phi-4", "l4", "vllm", 5, Layout(pp=5)),  # its vocabulary doesn't divide by 5
        ],
    )
    def test_a_count_of_gpus_gets_a_layout_that_starts(self, model, gpu, engine, count, layout):
        deployment = deploy(model, gpu, Setup(engine=engine, gpu_count=count))
        assert deployment.layout == layout
        assert not doubts(deployment)

    def test_a_shared_expert_is_split_as_a_dense_block(self):
        """vLLM 0.35 refuses this config at TP 8, even with EP, since 512 / 8 is under 128."""
        model = dataclasses.replace(load_model("qwen3-coder-next"), weights="fp8", weight_block=128)
        with pytest.raises(UnsupportedError, match="Lower --tp"):
            deploy(model, "h100", Setup(tp=8, ep=8))
        assert deploy(model, "h100", Setup(gpu_count=8)).layout == Layout(tp=4, pp=2)

    def test_a_v100_gets_llama_cpp_unless_an_older_vllm_is_named(self):
        assert deploy("llama-3.2-3b", "v100").engine.name == "llamacpp"
        assert deploy("llama-3.2-3b", "v100", Setup(engine_version="0.6.6")).engine.name == "vllm"

    def test_draft_heads_follow_the_models_layout(self):
        setup = Setup(tp=8, ep=8, draft="mtp")
        assert deploy("minimax-m2.5", "a100", setup).speculation.method == "mtp"


class TestWarnings:
    @pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm", "llamacpp", "transformers"])
    def test_an_unknown_architecture_is_not_promised(self, engine):
        known = load_model("llama-3.2-1b")
        unknown = dataclasses.replace(known, architecture="NewForCausalLM")
        assert not doubts(deploy(known, "h100", Setup(engine=engine)))
        (warning,) = doubts(deploy(unknown, "h100", Setup(engine=engine)))
        assert "'NewForCausalLM', so it may not start" in warning

    def test_mlx_goes_by_the_model_type(self):
        unknown = dataclasses.replace(load_model("llama-3.2-1b"), model_type="new")
        assert not doubts(deploy("llama-3.2-1b", "m4", Setup(engine="mlx")))
        assert "'new'" in doubts(deploy(unknown, "m4", Setup(engine="mlx")))[0]

    def test_sglang_1_0_slices_fp8_blocks_with_only_some_kernels(self):
        deployment = deploy("minimax-m2.5", "h200", Setup(engine="sglang", tp=8))
        assert doubted_options(deployment) == {"ep"}
        assert "Add --ep 8" in doubts(deployment)[0]

    @pytest.mark.parametrize(
        "build",
        [
            {"engine_version": "0.25.2.dev0+g752a3a5"},
            {"engine_version": "my-fork"},
            {"engine_date": "2026-11"},
        ],
    )
    def test_a_build_that_is_not_a_release_may_have_been_patched(self, build):
        (warning,) = doubts(deploy("glm-5-awq", "a100", Setup(**build)))
        assert "sparse MLA" in warning

    def test_what_was_measured_is_answered(self):
        setup = Setup(engine="sglang", engine_version="0.5.7")
        with pytest.raises(UnsupportedError):
            deploy("glm-4.7-flash", "h100", setup)
        assert doubts(deploy_measured("glm-4.7-flash", "h100", setup))


class TestPlans:
    def options(self, cli, asked):
        found = cli("plan", *asked.split(), "--json").json["options"]
        assert found
        return [option | {"capability": load_device(option["gpu"]).capability} for option in found]

    def test_gemma_is_never_planned_in_fp16(self, cli):
        (option,) = self.options(cli, "gemma-3-4b --gpus t4 --tpot 100ms")
        assert "--dtype float32" in option["launch_command"]

    def test_sparse_mla_is_planned_only_from_hopper_on(self, cli):
        options = self.options(cli, "glm-5-awq --users 8 --gpus a100,l40s,h200,b200")
        assert {option["capability"] for option in options} == {9.0, 10.0}

    def test_mla_gets_no_fp8_cache_on_ampere(self, cli):
        load = "--users 32 --input 8k --output 1k --ttft 10s --tpot 100ms"
        options = self.options(cli, f"deepseek-v2-lite {load} --gpus 3090,a5000,a100,4090")
        assert {option["capability"] for option in options if option["kv_dtype"] == "fp8"} == {8.9}

    def test_a_v100_is_not_planned_with_vllm(self, cli):
        (option,) = self.options(cli, "llama-3.2-3b --gpus v100-sxm-16gb --users 4 --price 1")
        assert option["engine"] == "llamacpp"

    @pytest.mark.parametrize("model", ["jamba", "llama-3.2-11b-vision"])
    def test_a_dropped_model_has_no_plan_and_a_way_out(self, cli, model):
        cli("plan", model, "--users", 4, "--gpus", "h200").refused("dropped", "--engine-version")


def read_table(name):
    return tomllib.loads((DATA / name).read_text("utf-8"))


class TestTheTable:
    rows = tuple(row for rows in read_table("refusals.toml").values() for row in rows)

    def test_each_row_is_a_refusal_or_a_doubt_about_an_option(self):
        names = dict.fromkeys(("model", "gpu", "weights", "cache", "tp", "block"), "")
        for row in self.rows:
            assert ("cannot" in row) != ("doubt" in row)
            assert hasattr(Setup(), row["option"])
            assert (row.get("cannot", row.get("doubt")) + row["fix"]).format_map(names)

    def test_each_condition_can_hold(self):
        """A misspelt key or value would silently turn its row off."""
        models = builtin_models()
        formats = read_table("formats.toml")
        weights = [weight_format(name) for name in (*formats["weights"], "Q4_K_M")]
        small, t4, b200 = load_model("qwen3-0.6b"), load_device("t4"), load_device("b200")
        setups = [Setup(draft=each) for each in ("mtp", "eagle3", "dspark", load_model("gpt2"))]
        setups.append(Setup(batch_overlap=True, prefill_workers=1))
        possible = frozenset().union(
            *map(refusals.device_facts, all_devices()),
            *map(refusals.model_facts, models),
            *(refusals.weight_facts(model, t4, weight_format(model.weights)) for model in models),
            *(refusals.weight_facts(small, b200, each) for each in weights),
            *(refusals.cache_facts(cache_format(name)) for name in formats["cache"]),
            *(refusals.layout_facts(model, Layout(tp=48, pp=2)) for model in models),
            refusals.layout_facts(small, Layout(tp=2, ep=2, dp=2, redundant_experts=0)),
            *(refusals.setup_facts(small, setup) for setup in setups),
            refusals.facts_of("model_type", "glm4", "shieldgemma2"),  # no built-in has these
        )
        for row in self.rows:
            for key, values in (*row["when"].items(), *row.get("unless", {}).items()):
                assert refusals.facts_of(key, *values) <= possible


def test_releases_seldom_refuse_what_was_measured_with_them(shared):
    """The exceptions are two launch-day images, and a run whose EP is probably misrecorded."""
    columns = ("engine", "engine_version", "weights", "kv_dtype")
    seen, refused, read_model = set(), set(), functools.cache(load_model)
    for path in (shared / "measurements").glob("*/*.csv"):
        for row in csv.DictReader(path.read_text("utf-8").splitlines()):
            choices = {name: row.get(name) or None for name in columns}
            choices |= {name: int(row.get(name) or 0) or None for name in ("tp", "ep")}
            key = (row["config"], row["gpu"], *choices.values())
            is_plain = row.get("dp") in (None, "", "1") and row["engine_version"]
            if key in seen or row["engine"] not in ("vllm", "sglang", "trtllm") or not is_plain:
                continue
            seen.add(key)
            model = read_model(shared / "models" / "configs" / row["config"])
            try:
                deploy(model, row["gpu"], Setup(**choices))
            except InputError:
                refused.add((row["model"], row["engine_version"]))
    assert len(seen) > 300
    assert refused == {
        ("moonshotai/Kimi-K2.5", "0.5.6.post2"),
        ("zai-org/GLM-4.7-Flash", "0.5.7"),
        ("MiniMaxAI/MiniMax-M2.5", "0.18.0"),
    }
