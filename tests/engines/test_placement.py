"""Offloading to the CPU, and cards of different kinds."""

import itertools
import random
import shlex
import statistics

import pytest

import tokroof
from tokroof import Load, Setup, estimate
from tokroof.core.predict import predict
from tokroof.engines.resolve import deploy
from tokroof.fitting.score import answer
from tokroof.fitting.table import read_measurements
from tokroof.units import GIB


def ask(model, gpu, load=None, **options):
    return estimate(model, gpu, load, Setup(**options))


def flag(result, name):
    words = shlex.split(result.launch_command)
    return words[words.index(name) + 1]


class TestAuto:
    def test_gpt_oss_120b_runs_on_a_4090_with_64_gb(self, cli):
        asked = "estimate gpt-oss-120b --gpu 4090 --ram 64 --offload auto"
        found = cli(*asked.split(), "--json").json
        # Each of 36 layers has 1.6 GiB of experts, and about 19 GiB of the card is left for them.
        assert (found["fits"], found["cpu_layers"]) == (True, 0)
        assert 23 <= found["cpu_experts"] <= 26
        assert f"--n-cpu-moe {found['cpu_experts']}" in found["launch_command"]
        assert found["ram_bytes"] / GIB == pytest.approx(1.6 * found["cpu_experts"], rel=0.03)

    @pytest.mark.parametrize("model", ["qwen3-30b-a3b", "qwen3-32b"])
    def test_no_placement_that_keeps_the_margin_is_faster(self, model):
        best = ask(model, "3060", weights="Q4_K_M", offload="auto")
        experts = range(0, best.deployment.model.expert_layers + 1, 3)
        times = []
        for layers, count in itertools.product(range(0, 48, 3), experts):
            setup = Setup(weights="Q4_K_M", cpu_layers=layers, cpu_experts=count)
            tried = predict(deploy(model, "3060", setup), Load())
            if tried.fits and tried.memory_fraction <= best.memory_fraction:
                times.append(tried.e2e_ms)
        assert 0.85 * min(times) < best.e2e_ms <= min(times)

    def test_a_longer_context_offloads_more_and_a_long_prompt_takes_larger_steps(self):
        options = {"weights": "Q4_K_M", "offload": "auto"}
        short = ask("qwen3-30b-a3b", "3060", **options)
        long = ask("qwen3-30b-a3b", "3060", Load(input_tokens=16_000), **options)
        assert long.cpu_experts > short.cpu_experts
        assert (flag(short, "--ubatch-size"), flag(long, "--ubatch-size")) == ("512", "2048")

    @pytest.mark.parametrize("gpu", ["4090", "MBP M4 Pro 24GB"])
    def test_what_fits_is_not_offloaded(self, gpu):
        auto = ask("qwen3-8b", gpu, weights="Q4_K_M", offload="auto")
        assert auto.tpot_ms == ask("qwen3-8b", gpu, weights="Q4_K_M").tpot_ms

    def test_what_the_ram_cannot_hold_does_not_fit(self, cli):
        ran = cli("estimate", "gpt-oss-120b", "--gpu", "4090", "--ram", "32", "--offload", "auto")
        assert ran.status == 1
        assert "short of system memory" in ran.text
        assert "--ram 48" in ran.text

    def test_its_choice_gives_the_same_figures_when_typed(self):
        chance = random.Random(14)
        for _ in range(12):
            model = chance.choice(["qwen3-30b-a3b", "glm-4.7-flash", "llama-3.1-70b"])
            gpu = chance.choice(["gtx-1650", "3060", "4070 laptop", "3060+4060", "2x3060"])
            load = Load(input_tokens=chance.choice([100, 6000]), users=chance.choice([1, 3]))
            auto = ask(model, gpu, load, weights="Q5_K_M", offload="auto")
            assert auto.fits
            counts = {"cpu_layers": auto.cpu_layers, "cpu_experts": auto.cpu_experts}
            typed = ask(
                model, gpu, load, weights="Q5_K_M", token_budget=auto.token_budget, **counts
            )
            assert (typed.tpot_ms, typed.launch_command) == (auto.tpot_ms, auto.launch_command)

    def test_every_command_places_the_weights(self):
        setup, load = Setup(weights="Q4_K_M", offload="auto"), Load(input_tokens=9000, requests=2)
        swept = tokroof.sweep("qwen3-30b-a3b", "3060", load, setup, users=[1, 2]).points
        assert swept[0].cpu_experts == swept[1].cpu_experts > 0
        assert tokroof.simulate("qwen3-30b-a3b", "3060", load, setup).failed == 0

    def test_a_plan_places_them_too(self, cli):
        asked = "plan gpt-oss-120b --users 1 --gpu 3090+3060 --offload auto --buy --ttft 10s --json"
        (option, *_) = cli(*asked.split()).json["options"]
        assert "--cpu-experts" in option["estimate_args"]
        again = cli("estimate", *option["estimate_args"], "--json").json
        assert again["tpot_ms"] == pytest.approx(option["tpot_ms"])


@pytest.mark.parametrize(
    "asked",
    ["gpt-oss-120b --gpu 4090", "llama-3.1-70b --gpu 3090", "gpt-oss-120b --gpu 3060 --ram 16"],
)
def test_what_does_not_fit_a_card_shows_what_offloading_would_give(cli, asked):
    fixes = cli("estimate", *asked.split(), "--json").json["fixes"]
    (fix,) = (each for each in fixes if "on the CPU" in each["change"])
    again = cli("estimate", *asked.split(), *fix["args"], "--json").json
    assert again["user_tok_s"] == pytest.approx(fix["user_tok_s"])


class TestCounts:
    def test_999_is_every_layer(self):
        assert ask("gpt-oss-20b", "3060", cpu_experts=999).cpu_experts == 24
        assert ask("gpt-oss-20b", "3060", n_cpu_moe=999).cpu_experts == 24

    def test_llama_cpp_counts_the_dense_layers_that_lead(self):
        """DeepSeek's config has `first_k_dense_replace` 3."""
        options = {"weights": "Q4_K_M", "ram": 512}
        theirs = ask("deepseek-r1", "5090", n_cpu_moe=60, **options)
        assert (theirs.cpu_experts, flag(theirs, "--n-cpu-moe")) == (57, "60")
        assert flag(ask("deepseek-r1", "5090", cpu_experts=999, **options), "--n-cpu-moe") == "61"

    @pytest.mark.parametrize(
        ("asked", "words"),
        [
            ("gpt-oss-20b --gpu 3060 --offload yes", "write auto"),
            ("gpt-oss-20b --gpu 3060 --offload auto --cpu-layers 3", "drop it"),
            ("gpt-oss-20b --gpu 3060 --n-cpu-moe 3 --cpu-experts 3", "give one"),
            ("gpt-oss-20b --gpu 3060 --offload auto --engine vllm", "llamacpp"),
            ("gpt-oss-20b --gpu 3060 --ram-type ddr6", "ddr5-6000"),
            ("qwen3-8b --gpu 3060 --n-cpu-moe 3", "no experts"),
            ("qwen3-8b --gpu 4090+7900xtx --backend cuda", "vulkan"),
            ("qwen3-8b --gpu 4090+strix-halo", "no memory of its own"),
        ],
    )
    def test_bad_input_names_its_fix(self, cli, asked, words):
        cli("estimate", *asked.split()).refused(words)


class TestRam:
    def test_decode_follows_its_bandwidth_and_prefill_does_not(self):
        slow, fast = (
            ask("llama-3.1-70b", "3060", weights="Q4_K_M", cpu_layers=80, ram_type=ram_type)
            for ram_type in ("ddr4-1600", "ddr4-3200")
        )
        assert 1.7 < slow.tpot_ms / fast.tpot_ms <= 2
        assert fast.tpot_ms > 1e3 * 40e9 / 51.2e9  # the layers' bytes at the RAM's peak
        assert slow.ttft_ms == pytest.approx(fast.ttft_ms)

    def test_a_guess_is_stated_and_widens_the_range(self):
        guessed = ask("gpt-oss-20b", "3060", cpu_experts=12)
        stated = ask("gpt-oss-20b", "3060", cpu_experts=12, ram_type="ddr4-3200", ram_channels=2)
        assert any("A guess: the RAM is 2 x DDR4-3200" in note for note in guessed.notes)
        assert not any("the RAM is" in note for note in stated.notes)
        assert guessed.tpot_ms == stated.tpot_ms
        assert guessed.ranges["tpot_ms"][1] > stated.ranges["tpot_ms"][1]

    def test_a_named_host_brings_its_own(self):
        desktop, server = (
            ask("gpt-oss-120b", "4090", offload="auto", host=host)
            for host in ("cpu-ryzen-3700x", "cpu-epyc-7352")
        )
        assert desktop.tpot_ms > 2 * server.tpot_ms

    def test_many_channels_are_unchecked(self):
        result = ask("gpt-oss-120b", "4090", offload="auto", ram_channels=12)
        assert result.basis == "extrapolated"

    def test_it_is_an_integrated_gpus_memory(self):
        one, two = (
            ask("qwen3-8b", "Radeon 780M", weights="Q4_K_M", ram_channels=count) for count in (1, 2)
        )
        assert 1.6 < one.tpot_ms / two.tpot_ms <= 2


class TestMixedCards:
    def test_a_token_takes_each_cards_time_for_its_layers(self):
        """With two thirds of the memory, the 3090 has about two thirds of the layers."""
        fast, slow, both = (
            ask("qwen3-14b", gpu, weights="Q4_K_M") for gpu in ("3090", "3060", "3090+3060")
        )
        assert both.tpot_ms == pytest.approx((2 * fast.tpot_ms + slow.tpot_ms) / 3, rel=0.08)
        assert any("faster there" in note for note in both.notes)
        assert both.usd_per_hour is None  # and not the price of two 3090s

    def test_their_memory_adds_up(self):
        """Qwen3-32B is 25 GiB in Q6_K and 61 in BF16."""
        assert not ask("qwen3-32b", "3090", weights="Q6_K").fits
        assert not ask("qwen3-32b", "3090+3060").fits
        one, other = (ask("qwen3-32b", gpu, weights="Q6_K") for gpu in ("3090+3060", "3060+3090"))
        assert one.kv_capacity_tokens == other.kv_capacity_tokens > 0
        assert one.tpot_ms == pytest.approx(other.tpot_ms, rel=0.02)
        first, second = map(int, flag(one, "--tensor-split").split(","))
        assert first + second == 64 + 1  # the head is a layer to llama.cpp
        assert 2 < first / second < 2.5

    def test_the_split_counts_the_light_layers_whose_experts_are_on_the_cpu(self):
        """The 16 layers that keep their experts are the last, and each card can hold only half."""
        result = ask("gpt-oss-120b", "2x3090", cpu_experts=20)
        first, _ = map(int, flag(result, "--tensor-split").split(","))
        assert first - 20 in (7, 8)

    def test_a_layer_cannot_be_cut_between_cards(self):
        """A layer of DeepSeek's experts is over 6 GiB, and the rest of the model about 10."""
        options = {"weights": "Q4_K_M", "ram": 512}
        pooled = ask("deepseek-r1", "4x3060", cpu_experts=53, **options)
        assert pooled.fits
        assert any("overfill" in note for note in pooled.launch_notes)
        auto = ask("deepseek-r1", "4x3060", offload="auto", **options)
        assert auto.cpu_experts > 53
        assert not any("overfill" in note for note in auto.launch_notes)

    def test_cards_overlap_only_a_prompt_of_several_chunks(self):
        def speedup(tokens):
            load = Load(input_tokens=tokens)
            one, two = (ask("qwen3-8b", gpu, load, weights="Q8_0") for gpu in ("3090", "2x3090"))
            return one.ttft_ms / two.ttft_ms

        assert speedup(512) == pytest.approx(1, abs=0.05)
        assert speedup(8192) == pytest.approx(2 * 16 / 17, rel=0.1)

    def test_a_second_card_can_be_compared_with_offloading(self, cli):
        asked = "compare qwen3-32b 3060 3090+3060 --weights Q4_K_M --offload auto --json"
        assert cli(*asked.split()).json["gaps"][0]["ratio"] > 4


def test_every_home_measurement_is_answered_and_near(shared):
    rows = read_measurements([shared / "measurements/more"], shared / "models/configs")
    for kind, count, limit in (("Offload", 105, 0.22), ("Mixed cards", 20, 0.2)):
        answers = [(row, answer(row)) for row in rows if kind in row.classes]
        assert len(answers) == count
        assert not [result for _, result in answers if isinstance(result, str)]
        errors = [
            abs(result.tpot_ms / row.measured["tpot_ms"] - 1)
            for row, result in answers
            if "tpot_ms" in row.measured
        ]
        assert statistics.median(errors) < limit


def test_a_servers_ram_widens_the_range_of_a_decode_but_not_of_a_prefill():
    options = {"weights": "Q4_K_M", "cpu_experts": 40, "ram_type": "ddr5-4800"}
    desktop, server = (ask("qwen3-30b-a3b", "3060", ram_channels=n, **options) for n in (2, 12))

    def width(result, metric):
        return result.ranges[metric][1] / getattr(result, metric)

    assert width(server, "tpot_ms") > 1.2 * width(desktop, "tpot_ms")
    assert width(server, "ttft_ms") < 1.2 * width(desktop, "ttft_ms")
