import dataclasses
import math
import random
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tokroof.analysis.estimate import estimate
from tokroof.analysis.simulate import (
    SimulateOptions,
    prove,
    simulate,
    simulate_deployment,
    unless_tail_misses,
)
from tokroof.core.specs.load import Load
from tokroof.core.specs.setup import Setup
from tokroof.engines.resolve import deploy
from tokroof.simulator.requests import draw

MODEL = "llama-3.1-8b"
COMMAND = ("simulate", MODEL, "--gpu", "h100-sxm")


def run(setup=None, options=None, gpu="h100", **load):
    return simulate(MODEL, gpu, Load(**load), setup, options=SimulateOptions(**options or {}))


def write_trace(tmp_path, *rows):
    path = tmp_path / "trace.csv"
    lines = ["arrival_s,input_tokens,output_tokens", *(",".join(map(str, row)) for row in rows)]
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize("busy", [0.3, 0.7])
def test_one_request_at_a_time_waits_as_in_an_md1_queue(busy):
    setup = Setup(max_seqs=1)
    alone, two = run(setup, batch=1), run(setup, batch=2)
    service_s = two.duration_s - alone.duration_s
    queue = run(setup, rate=busy / service_s, requests=40_000)
    wait_s = (queue.ttft_ms.mean - alone.ttft_ms.mean) / 1e3
    assert wait_s == pytest.approx(busy * service_s / (2 * (1 - busy)), rel=0.05)


@pytest.mark.parametrize(
    "setup",
    [Setup(), Setup(engine="sglang"), Setup(engine="trtllm"), Setup(weights="Q4_K_M")],
    ids=["vllm", "sglang", "trtllm", "llamacpp"],
)
@pytest.mark.parametrize("kind", ["poisson", "even", "closed"])
def test_mean_tpot_is_near_the_closed_form_below_saturation(setup, kind):
    most = estimate(MODEL, "h100", Load(rate=1), setup).max_rate
    loads = [Load(users=users, requests=400) for users in (1, 4, 16)]
    if kind != "closed":
        loads = [Load(rate=most * share, arrivals=kind, requests=4000) for share in (0.1, 0.4, 0.6)]
    for load in loads:
        simulated = simulate(MODEL, "h100", load, setup)
        expected = estimate(MODEL, "h100", load, setup)
        assert simulated.tpot_ms.mean == pytest.approx(expected.tpot_ms, rel=0.07), load
        assert not simulated.overloaded


@pytest.mark.parametrize(
    ("setup", "load"),
    [
        (Setup(), Load(requests=3)),
        (Setup(), Load(requests=3, input_tokens=4000, context_tokens=1000, prefix_hit=0.8)),
        (Setup(draft="heads", acceptance=0.8), Load(requests=3)),
        (Setup(weights="Q4_K_M", cpu_layers=8), Load(requests=3)),
        (Setup(engine="trtllm"), Load(batch=32)),
        (Setup(weights="Q4_K_M"), Load(batch=8)),
    ],
    ids=["plain", "prefix", "speculation", "offload", "trtllm-batch", "llamacpp-batch"],
)
def test_with_nothing_random_it_gives_the_figures_of_estimate(setup, load):
    simulated, expected = (ask(MODEL, "h100", load, setup) for ask in (simulate, estimate))
    assert simulated.ttft_ms.p99 == pytest.approx(expected.ttft_ms, rel=0.03)
    assert simulated.tpot_ms.mean == pytest.approx(expected.tpot_ms, rel=0.03)
    assert simulated.usd_per_million_tokens == pytest.approx(expected.usd_per_million_tokens, 0.03)
    assert set(expected.warnings) <= set(simulated.warnings)


def test_speculation_gains_less_in_a_large_batch():
    def gain(users):
        plain = run(users=users, requests=4 * users)
        return (
            run(Setup(draft="heads"), users=users, requests=4 * users).total_tok_s
            / plain.total_tok_s
        )

    assert gain(1) > 1.5
    assert gain(512) < 1.2


@pytest.mark.parametrize(
    ("engine", "preempts"), [("vllm", True), ("sglang", True), ("trtllm", False)]
)
def test_a_full_cache_preempts_unless_the_engine_reserves_whole_replies(engine, preempts):
    result = run(Setup(engine=engine), users=400, requests=800, output_tokens=4000)
    assert (result.preemptions > 0, result.recomputed_tokens > 0) == (preempts, preempts)
    assert result.peak_cache_use > 0.95
    assert result.total_tok_s * result.duration_s == pytest.approx(800 * 4000)


def test_replicas_share_users_evenly_and_are_all_paid_for():
    one, four = run(users=8, requests=80), run(options={"replicas": 4}, users=32, requests=320)
    assert four.total_tok_s == pytest.approx(4 * one.total_tok_s, rel=0.01)
    assert four.usd_per_hour <= 4 * one.usd_per_hour
    assert run(Setup(price=2), {"replicas": 4}, requests=1).usd_per_hour == 8


def test_replicas_are_packed_into_instances_as_in_a_plan(cli, tmp_path):
    prices = tmp_path / "prices.csv"
    prices.write_text("provider,gpu,gpu_count,usd_per_hour\nacme,b200,8,40\n")
    flags = "--gpu", "b200", "--gpu-count", "4", "--prices", prices, "--requests", "9"
    six = cli("simulate", MODEL, *flags, "--replicas", "6", "--json").json
    assert (six["instances"], six["usd_per_hour"]) == (3, 120)
    five = cli("simulate", MODEL, *flags, "--replicas", "5").text
    assert "3 instances of 8 GPUs; the cost includes 4 idle GPUs" in five


def test_a_price_a_token_says_which_tokens_it_counts(cli):
    flags = *COMMAND, "--input", "1500", "--output", "60", "--price", "2", "--requests", "9"
    data = cli(*flags, "--json").json
    usd = 2 * data["duration_s"] / 3600
    assert data["usd_per_million_tokens"] == pytest.approx(usd / (9 * 60) * 1e6)
    assert data["usd_per_million_all_tokens"] == pytest.approx(usd / (9 * 1560) * 1e6)
    assert all(words in cli(*flags).text for words in ("output tokens", "all tokens"))


def test_routing_avoids_the_busy_replica(tmp_path):
    path = write_trace(tmp_path, (0, 10, 50_000), *((sent_s, 10, 5) for sent_s in range(1, 9)))
    options = SimulateOptions(replicas=2)
    result = simulate(MODEL, "h100", path, Setup(max_seqs=1), options=options)
    assert result.percentile("ttft_ms", 100) == pytest.approx(result.ttft_ms.p50)


def test_overload_is_named_and_shows_in_the_timeline():
    result = run(rate=300, requests=5000)
    assert result.overloaded
    assert any("Overloaded" in warning for warning in result.warnings)
    assert 100 <= len(result.timeline) <= 200
    assert 1000 < max(moment.queued for moment in result.timeline) <= result.peak_queued
    assert not run(batch=5000).overloaded


@pytest.mark.parametrize(
    ("replies", "words"),
    [((50, 1500), "still growing"), ((50, 1500, 50), "until the traffic eased")],
    ids=["at the end", "in the middle"],
)
def test_a_phase_that_the_server_cannot_keep_up_with_is_an_overload(tmp_path, replies, words):
    """The first is cases' two-phase.csv. Its second phase needs about 75 requests at once."""
    outputs = np.repeat(replies, 2000)
    rows = ((i / 2, 2000 if out == 50 else 100, out) for i, out in enumerate(outputs))
    setup = Setup(kv_dtype="fp8", max_context=4096, max_seqs=64, token_budget=1024)
    path = write_trace(tmp_path, *rows)
    result = simulate(MODEL, "4090", path, setup)
    assert result.ttft_ms.p99 > 30_000
    assert result.overloaded
    assert any("Overloaded" in text and words in text for text in result.warnings)
    assert not simulate(MODEL, "4090", path, setup, options=SimulateOptions(replicas=2)).overloaded


def test_a_short_burst_that_clears_is_no_overload(tmp_path):
    times_s = sorted([*range(0, 2000, 2), *np.linspace(1000, 1002, 500)])
    result = simulate(MODEL, "4090", write_trace(tmp_path, *((t, 512, 256) for t in times_s)))
    assert result.peak_queued > 300
    assert not result.overloaded


@pytest.mark.parametrize("seed", range(5))
def test_a_busy_queue_that_keeps_up_is_no_overload(seed):
    setup, options = Setup(max_seqs=1), {"seed": seed, "lengths": "lognormal"}
    most = run(setup, options, batch=2000).requests_per_s
    result = run(setup, options, rate=0.85 * most, requests=2000)
    assert result.peak_queued > 10
    assert not result.overloaded


@pytest.mark.parametrize("turns", [1, 10])
@pytest.mark.parametrize("people", [20, 100])
def test_people_obey_littles_law(people, turns):
    result = run(people=people, think_time_s=2, turns=turns, requests=4000)
    assert result.requests == 4000
    cycle_s = 2 + result.e2e_ms.mean / 1e3
    assert result.requests_per_s * cycle_s == pytest.approx(people, rel=0.04)


def test_people_who_never_pause_are_users():
    people, users = run(people=8, think_time_s=0, requests=80), run(users=8, requests=80)
    assert (people.ttft_ms, people.tpot_ms) == (users.ttft_ms, users.tpot_ms)


def test_the_whole_reply_can_be_limited(cli):
    p90_s = run(rate=10, requests=1000).e2e_ms.p90 / 1e3
    ran = cli(*COMMAND, "--rate", "10", "--requests", "1000", "--e2e", f"{p90_s}s")
    assert "90% within" in ran.text
    assert "for the whole reply" in ran.text


def test_a_rejected_request_misses_any_target(tmp_path):
    path = write_trace(tmp_path, *((i, 100 if i % 20 else 9000, 10) for i in range(100)))
    options = SimulateOptions(ttft_limit_s=100)
    result = simulate(MODEL, "h100", path, Setup(max_context=1000), options=options)
    assert result.within_target == 0.95
    assert [result.meets(percentile) for percentile in (90, 99, None)] == [True, False, False]
    assert result.latency_ms("tpot_ms", 99) == math.inf


@pytest.mark.parametrize("seed", range(30))
def test_a_proof_gives_the_whole_runs_verdict(seed):
    rng = random.Random(seed)
    deployment = deploy(MODEL, "h100", Setup(max_context=rng.choice([None, 4000])))
    load = Load(rate=10, requests=600, lengths="lognormal", output_tokens=rng.choice([2, 50]))
    whole = simulate_deployment(deployment, load, SimulateOptions(seed=seed))
    name, percentile = rng.choice(["ttft", "tpot", "e2e"]), rng.choice([None, 50, 90, 99, 100])
    figure_s = whole.latency_ms(f"{name}_ms", percentile) / 1e3
    if not whole.failed and percentile:
        assert figure_s * 1e3 == pytest.approx(whole.percentile(f"{name}_ms", percentile))
    for margin in (0.9999, 1.0001):
        limit_s = min(figure_s * margin, 1e6)
        options = SimulateOptions(seed=seed, **{f"{name}_limit_s": limit_s})
        proof = prove(deployment, load, options, percentile)
        assert (proof and proof.ttft_ms) == (whole.ttft_ms if figure_s <= limit_s else None)


def test_a_proof_stops_once_the_target_is_surely_missed():
    done = []
    options = SimulateOptions(ttft_limit_s=0.5, progress=lambda count, _: done.append(count))
    assert prove(deploy(MODEL, "h100"), Load(rate=100, requests=100_000), options, 99) is None
    assert done[-1] < 3000


def test_a_dataframe_is_played_like_its_file(tmp_path):
    path = write_trace(tmp_path, *((i / 4, 100 + i, 20) for i in range(50)))
    assert simulate(MODEL, "h100", pd.read_csv(path)).e2e_ms == simulate(MODEL, "h100", path).e2e_ms


def test_a_file_of_lengths_is_sent_at_a_rate(cli, tmp_path):
    path = tmp_path / "lengths.csv"
    path.write_text("input_tokens,output_tokens\n" + "100,10\n300,30\n" * 100)
    data = cli(*COMMAND, "--trace", path, "--rate", "2", "--json").json
    assert (data["requests"], data["input_tokens"], data["output_tokens"]) == (200, 200, 20)
    assert data["requests_per_s"] == pytest.approx(2, rel=0.01)


def test_the_flags_of_a_trace_reach_its_reader(cli, tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("sent,input_tokens,output_tokens\n0,10,1\n2,10,1\n")
    flags = "--trace", path, "--time-column", "sent", "--time-unit", "min", "--json"
    assert cli(*COMMAND, *flags).json["duration_s"] == pytest.approx(120, abs=0.1)


def test_the_timeline_obeys_littles_law():
    result = run(rate=10, requests=5000)
    present = np.mean([moment.queued + moment.running for moment in result.timeline])
    assert present == pytest.approx(result.requests_per_s * result.e2e_ms.mean / 1e3, rel=0.05)


def test_goodput_counts_the_requests_within_the_target():
    p90_s = run(rate=10, requests=1000).ttft_ms.p90 / 1e3
    result = run(options={"ttft_limit_s": p90_s}, rate=10, requests=1000)
    assert result.within_target == 0.9
    assert result.goodput_per_s == pytest.approx(0.9 * result.requests_per_s)


@pytest.mark.parametrize(("kind", "deviation"), [("uniform", 0.6 / 3**0.5), ("lognormal", 0.6)])
def test_drawn_lengths_have_the_asked_mean_and_spread(kind, deviation):
    requests = draw(Load(rate=5, requests=50_000, lengths=kind, spread=0.6), seed=0)
    assert requests.prefill.mean() == pytest.approx(512, rel=0.01)
    assert requests.output.std() == pytest.approx(256 * deviation, rel=0.02)
    assert np.diff(requests.sent_s).std() == pytest.approx(1 / 5, rel=0.02)


def test_a_seed_repeats_a_run():
    first, again, other = (run(None, {"seed": seed}, rate=5, requests=200) for seed in (1, 1, 2))
    assert first == again != other


def test_progress_reaches_the_end():
    calls = []
    run(options={"progress": lambda *call: calls.append(call)}, users=8, requests=9000)
    assert len(calls) > 1
    assert calls[-1] == (9000, 9000)


@pytest.mark.parametrize(
    ("gpu", "flags", "served", "cause"),
    [
        ("h100", (), 100_010, "model's limit of 131,072"),
        ("l4", (), 5010, "cache"),
        ("h100", ("--max-context", "1k"), 1024, "--max-context"),
    ],
)
def test_too_long_requests_fail_and_are_reported(cli, tmp_path, gpu, flags, served, cause):
    lengths = (100, 5000, 100_000, 200_000)
    path = write_trace(tmp_path, *((i, length, 10) for i, length in enumerate(lengths)))
    ran = cli("simulate", MODEL, "--gpu", gpu, "--trace", path, *flags, "--json")
    failed = sum(length > served for length in lengths)
    assert (ran.status, ran.json["requests"], ran.json["max_context"]) == (0, 4, served)
    assert ran.json["failed"] == ran.json["too_long"] == failed
    assert any(f"{failed} of 4" in text and cause in text for text in ran.json["warnings"])


def test_a_run_in_which_nothing_succeeds_is_a_no(cli, tmp_path):
    ran = cli(*COMMAND, "--trace", write_trace(tmp_path, (0, 500_000, 10)))
    assert ran.status == 1
    assert "No request succeeded" in ran.text


def test_a_model_that_does_not_fit_is_a_no_with_its_json(cli, tmp_path):
    path = write_trace(tmp_path, (0, 10, 10), (1, 900, 10))
    ran = cli("simulate", "llama-3.1-70b", "--gpu", "l4", "--trace", path, "--json")
    assert (ran.status, ran.json["fits"], ran.json["ttft_ms"]) == (1, False, None)
    assert (ran.json["failed"], ran.json["too_long"]) == (2, 0)
    assert ran.json["fixes"]


def test_the_command_prints_percentiles_and_states_its_count(cli):
    ran = cli(*COMMAND, "--rate", "2", "--ttft", "0.5s", "--tpot", "40ms")
    for words in ("p99", "Goodput", "Cache use", "5,000 requests long"):
        assert words in ran.text
    assert max(map(len, ran.out.splitlines())) <= 80
    data = cli(*COMMAND, "--users", "4", "--requests", "20", "--json").json
    assert (data["requests"], data["failed"]) == (20, 0)
    assert list(data["ttft_ms"]) == list(data["tpot_ms"]) == ["mean", "p50", "p90", "p99"]
    assert cli(*COMMAND, "--batch", "2", "--csv").out.startswith(
        "time_s,queued,running,cache_use\n"
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--replicas 0", "--replicas"),
        ("--lengths normal", "lognormal"),
        ("--spread 0.3", "--lengths"),
        ("--lengths uniform --spread 2", "--spread"),
        ("--ttft 500", "unit"),
        ("--speedup 2", "--trace"),
        ("--time-unit ms", "--trace"),
        ("--routing sticky", "least-loaded or prefix"),
        ("--e2e 5", "unit"),
        ("--trace TRACE --turns 3", "drop --turns"),
        ("--users 1000000 --turns 100", "turns that a run can have open"),
        ("--trace TRACE --rate 3", "drop --rate"),
        ("--trace TRACE --lengths uniform", "drop --lengths"),
        ("--trace TRACE --speedup 0", "--speedup"),
        ("--requests 1e12", "--requests"),
        ("--max-context 100", "--max-context"),
    ],
)
def test_bad_flags_are_refused(cli, tmp_path, flags, words):
    path = write_trace(tmp_path, (0, 10, 10))
    cli(*COMMAND, *(path if flag == "TRACE" else flag for flag in flags.split())).refused(words)


@pytest.mark.parametrize("seed", range(60))
def test_every_request_is_served_or_counted(seed):
    rng = random.Random(seed)
    setup = rng.choice(
        [
            Setup(),
            Setup(engine_version="0.6.0"),
            Setup(draft="heads"),
            Setup(gpu_count=2, pp=2),
            *(Setup(engine=name) for name in ("sglang", "trtllm", "llamacpp", "transformers")),
        ]
    )
    setup = dataclasses.replace(setup, token_budget=rng.choice([None, None, 1, 64]), text_only=True)
    load = Load(
        input_tokens=rng.choice([1, 300, 20_000]),
        output_tokens=rng.choice([1, 2, 5000]),
        context_tokens=rng.choice([0, 1000]),
        prefix_hit=rng.choice([0, 0.5, 1]),
        requests=60,
        **rng.choice([{"rate": 1e-6}, {"rate": 1e6}, {"rate": 2}, {"users": 99}, {"batch": 60}]),
    )
    options = SimulateOptions(replicas=rng.choice([1, 3]), lengths="lognormal", seed=seed)
    models = [MODEL] if setup.engine_version else [MODEL, "gemma-3-4b", "qwen3-0.6b"]
    deployment = deploy(rng.choice(models), "rtx-4090", setup)
    result = simulate_deployment(deployment, load, options)
    sent = draw(dataclasses.replace(load, lengths="lognormal"), seed)
    served = sent.total <= result.max_context
    assert (result.requests, result.failed) == (60, 60 - served.sum())
    assert result.total_tok_s * result.duration_s == pytest.approx(sent.output[served].sum())
    assert all((sample > 0).all() for sample in result.samples.values())


def test_the_estimates_range_holds_the_simulator_on_seeded_setups():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "score_agreement.py"))
    outcomes = [script["try_seed"](seed) for seed in range(30)]
    assert sum(outcome.inside[0] for outcome in outcomes) >= 27
    clusters = [script["try_seed"](seed, script["draw_cluster"]) for seed in range(10)]
    assert {outcome.kind for outcome in clusters} == set(script["CLUSTER_KINDS"])
    assert sum(outcome.inside[0] for outcome in clusters) >= 8


@pytest.mark.parametrize("seed", range(12))
def test_a_run_stops_early_only_if_its_tail_after_the_warm_up_misses(seed):
    rng = random.Random(seed)
    amount = rng.choice([{"rate": 20}, {"users": 30}])
    load = Load(**amount, output_tokens=rng.choice([3, 50]), lengths="lognormal", requests=700)
    deployment = deploy("llama-3.1-8b", "h100", Setup(max_context=2048))
    name, percent = rng.choice(["ttft", "tpot", "e2e"]), rng.choice([90, 99])
    tail_ms = np.percentile(
        simulate_deployment(deployment, load).samples[f"{name}_ms"][60:], percent
    )
    for share, is_whole in (1.0001, True), (0.3, False):
        options = SimulateOptions(**{f"{name}_limit_s": share * tail_ms / 1e3})
        assert bool(unless_tail_misses(deployment, load, options, percent, 60)) == is_whole


@pytest.mark.parametrize(
    ("engine", "users"), [("vllm", 3), ("vllm", 5), ("vllm", 8), ("sglang", 32)]
)
def test_the_estimate_agrees_where_the_server_does_little_but_prefill(engine, users):
    question = "llama-3.1-8b", "a100"
    lengths = {"input_tokens": 4106, "output_tokens": 2, "users": users}
    played = simulate(*question, Load(**lengths, requests=100 * users), Setup(engine=engine))
    predicted = estimate(*question, Load(**lengths), Setup(engine=engine))
    assert predicted.total_tok_s == pytest.approx(played.total_tok_s, rel=0.07)
    assert predicted.tpot_ms == pytest.approx(played.tpot_ms.mean, rel=0.1)
