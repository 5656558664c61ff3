import pytest

from tokroof.analysis.estimate import estimate
from tokroof.analysis.fits import fits
from tokroof.core.specs.load import Load
from tokroof.core.specs.setup import Setup
from tokroof.inputs.models.catalog import builtin_models
from tokroof.inputs.profiles import Profile


@pytest.fixture(scope="module")
def rtx_3060():
    return fits("3060", context_tokens=32768)


def named(result, name):
    return next(fit for fit in result.models if fit.model == name)


def test_every_model_is_accounted_for_and_the_largest_comes_first(rtx_3060):
    names = [*(fit.model for fit in rtx_3060.models), *rtx_3060.too_large, *rtx_3060.too_short]
    assert sorted(names) == sorted(model.name for model in builtin_models())
    sizes = [fit.parameters for fit in rtx_3060.models]
    assert sizes == sorted(sizes, reverse=True)
    assert "llama-3.1-70b" in rtx_3060.too_large
    assert "llama-2-7b" in rtx_3060.too_short


def test_a_12_gb_card_runs_about_14b_in_gguf_and_more_with_experts_on_the_cpu(rtx_3060):
    assert 11e9 < named(rtx_3060, rtx_3060.largest).parameters < 22e9
    assert named(rtx_3060, "llama-3.1-8b").engine == "llamacpp"
    assert rtx_3060.offloaded.parameters > 22e9
    assert "--cpu-experts" in rtx_3060.offloaded.estimate_args


def test_the_format_is_the_widest_that_fits():
    # Llama-3.1-8B is 15 GiB in 16 bits and 8 GiB in Q8_0.
    formats = [named(fits(gpu), "llama-3.1-8b").weights for gpu in ("4090", "3060", "4060")]
    assert formats[:2] == ["bf16", "Q8_0"]
    assert formats[2] in ("Q6_K", "Q5_K_M")


def test_the_longest_context_fits_and_a_longer_one_would_not(rtx_3060):
    fit = named(rtx_3060, "llama-3.1-8b")
    setup = fit.estimate.deployment.setup
    shares = [
        estimate(fit.model, "3060", Load(context_tokens=fit.max_context + more - 768), setup)
        for more in (0, 1024)
    ]
    assert shares[0].fits
    assert not shares[1].fits or shares[1].memory_fraction > shares[0].memory_fraction


def test_a_higher_speed_narrows_the_format_or_rules_the_model_out():
    slow, fast = (fits("m3-pro", Setup(memory=36), usable_tok_s=speed) for speed in (1, 15))
    assert named(slow, "llama-3.1-8b").weight_bytes > named(fast, "llama-3.1-8b").weight_bytes
    assert named(slow, "qwen3-32b").usable
    assert not named(fast, "qwen3-32b").usable  # 150 GB/s reads 17 GB under 9 times a second


def test_estimate_gives_the_same_speed(cli):
    found = cli("fits", "--gpu", "m3-max", "--memory", 36, "--context", "32k", "--json").json
    for fit in found["models"][:5]:
        estimated = cli("estimate", *fit["estimate_args"], "--json").json
        assert (estimated["user_tok_s"], estimated["max_context"]) == (fit["user_tok_s"], 32768)


def test_the_answer_comes_first_and_the_list_is_short(cli, rtx_3060):
    short, whole = (
        cli("fits", "--gpu", "3060", "--context", "32k", *flags) for flags in ([], ["--all"])
    )
    assert short.out.splitlines()[1].startswith(f"Largest at 10 tok/s or more: {rtx_3060.largest}")
    names = {fit.model for fit in rtx_3060.models}
    few, every = (names & set(ran.out.split()) for ran in (short, whole))
    assert len(few) <= 12 < len(names) == len(every)


def test_data_centre_cards_run_a_server_unless_told_otherwise():
    assert {fit.engine for fit in fits("l4").models} == {"vllm"}
    assert {fit.weights for fit in fits("l4", Setup(weights="q4_k_m")).models} == {"Q4_K_M"}


def test_nothing_fitting_is_a_no_and_bad_input_is_refused(cli):
    assert cli("fits", "--gpu", "gtx-1650", "--context", "50m").status == 1
    cli("fits", "--gpu", "3060", "--context", "lots").refused("--context")
    cli("fits", "--gpu", "3060", "--engine", "mlx").refused("Apple silicon")
    cli("fits", "--gpu", "3060", "--kv-dtype", "fp7").refused("No cache type")


def test_a_profile_changes_the_speeds_as_it_does_in_estimate(cli, tmp_path):
    path = tmp_path / "mine.toml"
    scales = (("bandwidth_share", 0.8),)
    Profile(model="qwen3-8b", gpu="l4", engine="vllm", scales=scales).save(path)
    asked = "fits", "--gpu", "l4", "--max-context", "4k", "--speed", 0, "--json"
    usual, own = (cli(*asked, *more).json["models"][0] for more in ((), ("--profile", path)))
    assert own["user_tok_s"] < 0.95 * usual["user_tok_s"]
    assert cli("estimate", *own["estimate_args"], "--json").json["user_tok_s"] == own["user_tok_s"]
    assert "isn't applied" in cli("fits", "--gpu", "t4", "--profile", path).text
