"""Drafts: their accept lengths, and the published ones that propose a block at once."""

import dataclasses
import json

import pytest

from tokroof import (
    InputError,
    Load,
    PlanOptions,
    Profile,
    Setup,
    Target,
    UnsupportedError,
    diagnose,
    estimate,
    explain,
    plan,
    read_server,
    server_setup,
    simulate,
)
from tokroof.inputs.models.dspark import dspark_drafts
from tokroof.inputs.models.load import load_model

V4_DSPARK = "deepseek-ai/DeepSeek-V4-Flash-DSpark"


def speculation(model, **setup):
    result = estimate(model, "b300", setup=Setup(tp=8, **setup))
    return result.deployment.speculation.accept_length, result.notes


@pytest.mark.parametrize(
    ("model", "lengths"),
    [
        ("deepseek-r1", {2: 2.18, 3: 2.44}),  # LMSYS, for DeepSeek-V3
        ("deepseek-v4-pro", {1: 1.79, 2: 2.27, 3: 2.49}),  # this and the rest: InferenceX
        ("glm-5.2", {1: 1.84, 2: 2.50, 3: 2.99}),
        ("qwen3.5-397b-a17b", {1: 1.93, 2: 2.73, 3: 3.39}),
    ],
)
def test_an_mtp_layer_takes_its_published_accept_length_as_a_guess(model, lengths):
    for tokens, published in lengths.items():
        length, notes = speculation(model, draft="mtp", draft_tokens=tokens)
        assert length == pytest.approx(published, rel=0.01)
        assert any(note.startswith("A guess") and "--accept-length" in note for note in notes)


def test_other_drafts_and_a_stated_acceptance_leave_those_lengths_aside():
    eagle, _ = speculation("deepseek-r1", draft="eagle3", draft_tokens=2)
    stated, _ = speculation("deepseek-r1", draft="mtp", draft_tokens=2, acceptance=0.9)
    assert (eagle, stated) == pytest.approx((1 + 0.7 + 0.49, 1 + 0.9 + 0.81))


def test_a_guessed_accept_length_widens_the_range_more_for_a_deeper_draft():
    def widening(tokens):
        deep = {"tp": 8, "draft": "dspark", "draft_tokens": tokens}
        guessed = estimate("kimi-k3", "b300", setup=Setup(**deep))
        length = guessed.deployment.speculation.accept_length
        stated = estimate("kimi-k3", "b300", setup=Setup(**deep, accept_length=length))
        assert guessed.tpot_ms == pytest.approx(stated.tpot_ms)
        (low, high), (stated_low, stated_high) = guessed.ranges["tpot_ms"], stated.ranges["tpot_ms"]
        return high / low / (stated_high / stated_low)

    assert widening(15) > widening(7) > 1.3 > widening(1) > 1


def draft_ms(model, phase="decode", **setup):
    result = estimate(model, "b300", Load(input_tokens=8192), Setup(tp=8, **setup))
    terms = getattr(explain(result), phase).terms
    return next(term.ms for term in terms if term.name == "draft")


def test_a_block_takes_one_pass_however_long_it_is():
    def growth(draft):
        short, long = (draft_ms("deepseek-v4-pro", draft=draft, draft_tokens=n) for n in (2, 8))
        return long / short

    assert growth("mtp") == pytest.approx(4)
    assert 1 < growth("dspark") < 1.5


def test_a_prompt_passes_none_of_a_block_drafts_layers():
    """Its 8,192 tokens take one 7,168 x 35,840 matmul, at 1 to 2.25 dense PFLOPS."""
    flops = 2 * 8192 * 7168 * 35840
    assert flops / 2.25e12 < draft_ms("kimi-k3", "prefill", draft="dspark") < flops / 1e12


def added_bytes(model):
    """What the draft adds to the weights of each of 8 GPUs."""
    plain, drafted = (
        estimate(model, "b300", setup=Setup(tp=8, draft=draft)).memory.weight_bytes
        for draft in (None, "dspark")
    )
    return drafted - plain


def test_a_dspark_draft_weighs_what_its_tensors_do():
    """The shapes are those that ATOM's models/kimi_k3_dspark.py lists."""
    attention = 7168 * (1536 + 576 + 8192) + 12288 * 1536 + 16384 * 512
    layers = 5 * (attention + 3 * 14336 * 7168)
    on_every_gpu = 7168 * 35840 + 2 * 163840 * 256
    expected = 2 * (layers / 8 + on_every_gpu)
    assert added_bytes("kimi-k3") == pytest.approx(expected, rel=0.01)


def test_a_bundled_draft_has_three_of_the_models_own_layers():
    whole = estimate("deepseek-v4-pro", "b300", setup=Setup(tp=8)).memory.weight_bytes
    assert added_bytes("deepseek-v4-pro") == pytest.approx(whole * 3 / 61, rel=0.15)


def test_the_table_agrees_with_the_one_config_that_describes_its_draft(shared):
    path = shared / "models" / "configs" / "deepseek-ai--DeepSeek-V4.1-Flash.json"
    config = json.loads(path.read_text())["text_config"]
    (row,) = (each for each in dspark_drafts() if each.model_type == "deepseek_v41")
    assert (row.tokens, row.markov_rank, row.layers, row.features, dict(row.experts)) == (
        config["dspark_block_size"],
        config["dspark_markov_rank"],
        config["num_nextn_predict_layers"],
        len(config["dspark_target_layer_ids"]),
        {
            "experts": config["dspark_n_routed_experts"],
            "chosen": config["dspark_num_experts_per_tok"],
        },
    )


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("model", ["deepseek-v4-pro", "deepseek-v4.1-flash", "kimi-k3"])
@pytest.mark.parametrize("tokens", [None, 3])
def test_a_dspark_command_names_its_draft_and_reads_back(engine, model, tokens):
    setup = Setup(tp=8, engine=engine, draft="dspark", draft_tokens=tokens)
    wanted = estimate(model, "b300", setup=setup)
    assert "-DSpark " in wanted.launch_command.replace('"', " ") or "V4.1" in wanted.launch_command
    read = server_setup(read_server(wanted.launch_command), gpu="b300")
    again = estimate(read.model, "b300", setup=read.setup)
    assert not read.unmodelled
    assert again.tpot_ms == pytest.approx(wanted.tpot_ms)


def test_another_checkpoint_is_not_replaced_by_the_one_that_holds_the_draft():
    result = estimate(
        "deepseek-v4-flash", "b300", setup=Setup(tp=8, weights="bf16", draft="dspark")
    )
    assert "vllm serve PATH_TO_CHECKPOINT_WITH_DSPARK " in result.launch_command


def test_a_local_checkpoint_is_not_replaced_because_of_its_name():
    own = dataclasses.replace(load_model("deepseek-v4-flash"), hub_id=None, reference="./tuned")
    result = estimate(own, "b300", setup=Setup(tp=8, draft="dspark"))
    assert "vllm serve PATH_TO_CHECKPOINT_WITH_DSPARK " in result.launch_command


def test_a_server_with_an_unknown_dspark_draft_is_told_that_it_is_left_out():
    config = '{"method": "dspark", "model": "deepseek-ai/dspark_qwen3_8b_block7"}'
    read = server_setup(read_server(f"vllm serve Qwen/Qwen3-8B -sc '{config}'"), gpu="h100")
    assert read.setup.draft is None
    assert "a DSpark draft that tokroof doesn't know" in read.unmodelled


@pytest.mark.parametrize(
    ("model", "setup", "words"),
    [
        ("qwen3-8b", {"draft": "dspark"}, "knows no DSpark draft for qwen3-8b"),
        ("kimi-k3", {"draft": "dspark", "engine": "trtllm"}, "Use --engine vllm or"),
        ("deepseek-v4-flash", {"draft": "dspark", "engine_version": "0.24.0"}, "before 0.25"),
        (V4_DSPARK, {"draft": "mtp"}, "Use --draft dspark"),
        (V4_DSPARK, {"draft": "mtp", "engine": "trtllm"}, "Use --draft dspark"),
        ("deepseek-v4-flash", {"draft": V4_DSPARK}, "is a whole model"),
    ],
)
def test_a_draft_that_cannot_run_or_is_unknown_is_refused(model, setup, words):
    with pytest.raises(UnsupportedError, match=words):
        estimate(model, "b300", setup=Setup(tp=8, **setup))


@pytest.mark.parametrize("name", ["DFlashDraftModel", "Qwen3DSparkModel", "LlamaForCausalLMEagle3"])
def test_a_checkpoint_of_heads_is_not_taken_for_a_draft_model(tmp_path, name):
    config = {"architectures": [name], "model_type": "qwen3", "num_hidden_layers": 5}
    config |= {"hidden_size": 4096, "vocab_size": 151936}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedError, match="drafts from a model's hidden states"):
        estimate("qwen3-8b", "h100", setup=Setup(draft=str(tmp_path)))


@pytest.mark.parametrize(
    ("model", "draft", "is_usual"),
    [
        (V4_DSPARK, V4_DSPARK, True),
        ("moonshotai/Kimi-K3", "Inferact/Kimi-K3-DSpark", True),
        ("moonshotai/Kimi-K3", "RadixArk/Kimi-K3-DSpark", False),
    ],
)
def test_vllm_tells_dspark_by_its_name_and_another_checkpoint_is_called_out(model, draft, is_usual):
    config = json.dumps({"model": draft, "num_speculative_tokens": 5})
    read = server_setup(read_server(f"vllm serve {model} -tp 8 -sc '{config}'"), gpu="b300")
    assert (read.setup.draft, not read.unmodelled) == ("dspark", is_usual)


def test_a_block_longer_than_the_trained_one_is_warned_of():
    def is_warned(tokens):
        setup = Setup(tp=8, draft="dspark", draft_tokens=tokens)
        warnings = estimate(V4_DSPARK, "b300", setup=setup).warnings
        return any("trained on blocks of 5" in each for each in warnings)

    assert (is_warned(5), is_warned(6)) == (False, True)


def test_a_plan_blames_the_draft_and_not_its_first_gpu():
    options = PlanOptions(setup=Setup(draft="mtp"))
    with pytest.raises(UnsupportedError, match="Use --draft dspark"):
        plan("deepseek-v4.1-flash", Load(rate=5), Target(ttft_s=5), options)


def test_a_slow_server_with_a_guessed_draft_is_first_asked_for_its_accept_length():
    setup = Setup(tp=8, draft="dspark")
    slow = estimate("kimi-k3", "b300", setup=Setup(tp=8, draft="dspark", accept_length=1.2))
    result = diagnose("kimi-k3", "b300", Load(), setup, tok_s=slow.user_tok_s)
    assert (result.verdict, result.causes[0].name) == ("slow", "poor_draft")


def test_a_calibration_without_a_draft_does_not_vouch_for_one():
    def basis(**setup):
        profile = Profile(model="kimi-k3", gpu="b300", engine="vllm", gpu_count=8, draft="none")
        return estimate("kimi-k3", "b300", setup=Setup(tp=8, profile=profile, **setup)).basis

    assert basis() == "calibrated" != basis(draft="dspark", accept_length=3)


def test_a_draft_parts_simulated_users_as_the_estimate_expects():
    question = (
        "kimi-k3",
        "b300",
        Load(users=32, requests=320),
        Setup(tp=8, draft="dspark", accept_length=3),
    )
    low, high = estimate(*question).ranges["tpot_ms"]
    assert low < simulate(*question).tpot_ms.mean < high


def test_a_misspelt_draft_is_shown_the_kinds():
    with pytest.raises(InputError, match="may also be one of mtp, eagle3, dspark, heads"):
        estimate("kimi-k3", "b300", setup=Setup(tp=8, draft="dsprak"))
