"""DP attention and disaggregated serving, against published figures and laws."""

import dataclasses
import math
import random

import numpy as np
import pytest

from tokroof import InputError, Load, Setup, diagnose, estimate, explain, simulate, sweep
from tokroof.core.server import start_server
from tokroof.core.step import step
from tokroof.engines.resolve import deploy
from tokroof.fitting.arrays import Questions
from tokroof.inputs.constants import all_constants, fitted
from tokroof.units import GIB

R1 = "deepseek-r1"
CHAT = {"input_tokens": 2048, "output_tokens": 1024}
POOLS = Setup(engine="sglang", kv_dtype="fp8", dp=16, prefill_workers=2, decode_workers=2)


def timed(gpu, *batch, model=R1, **setup):
    """A step, and the seconds of each of its operations."""
    replica = start_server(deploy(model, gpu, Setup(**setup)), Load()).replica
    whole = step(replica, *batch)
    return whole.seconds, {op.name: op.seconds for op in whole.ops}


def pools(load, **changes):
    return estimate(R1, "h100", load, dataclasses.replace(POOLS, **changes))


def test_a_rank_holds_all_of_attention_and_its_share_of_the_experts():
    ranks = estimate(R1, "h200", setup=Setup(dp=16))
    assert (ranks.gpu_count, ranks.total_gpus, ranks.tp, ranks.ep) == (16, 16, 1, 16)
    # Of 671B parameters in FP8, 654B are routed experts. The embedding and head are 16-bit.
    expected_bytes = 654e9 / 16 + 17e9 + 1.85e9
    assert ranks.memory.weight_bytes == pytest.approx(expected_bytes, rel=0.02)
    spare = estimate(R1, "h200", setup=Setup(dp=16, redundant_experts=32))
    added_bytes = spare.memory.weight_bytes - ranks.memory.weight_bytes
    assert added_bytes == pytest.approx(654e9 / 256 * 2, rel=0.02)


def test_each_rank_has_a_cache_of_its_own_where_tp_would_copy_it():
    ranks, sliced = (estimate(R1, "b300", setup=each) for each in (Setup(dp=8), Setup(tp=8)))
    assert 6.5 < ranks.kv_capacity_tokens / sliced.kv_capacity_tokens < 8
    assert ranks.kv_capacity_requests == int(8 * ranks.max_concurrency)


def test_a_lone_prompt_is_one_ranks_work_and_eight_take_little_longer():
    alone, eight = (timed("h200", 0, 0, n * 4096, 0, 4096, dp=8)[1] for n in (1, 8))
    sliced = timed("h200", 0, 0, 4096, 0, 4096, tp=8)[1]
    assert alone["attention"] == pytest.approx(8 * sliced["attention"])
    assert alone["attention"] <= eight["attention"] <= 2 * alone["attention"]


@pytest.mark.parametrize(("ranks", "round_trip_us"), [(16, 313), (32, 428), (64, 487)])
def test_the_exchange_across_machines_is_near_deepeps_timings(ranks, round_trip_us):
    """DeepEP's low-latency mode on H800s, for 128 tokens a rank with even routing."""
    ops = timed("h800-sxm", 128 * ranks, 1024, dp=ranks, redundant_experts=0)[1]
    assert 1 < ops["all-to-all"] / 58 * 1e6 / round_trip_us < 1.7


def test_a_rack_exchanges_and_reduces_without_the_network():
    rack, machines = (timed(gpu, 4096, 1024, dp=32)[1] for gpu in ("gb200", "b200"))
    assert machines["all-to-all"] > 3 * rack["all-to-all"]
    rack, machines = (timed(gpu, 8, 1024, tp=16)[1] for gpu in ("gb200", "b200"))
    assert machines["collectives"] > 2 * rack["collectives"]


def test_batch_overlap_speeds_a_large_step_and_slows_a_small_one():
    """LMSYS measured +25% at 256 tokens a GPU, and -27% at 32."""

    def gain(tokens_a_rank):
        setup = {"engine": "sglang", "dp": 32, "redundant_experts": 0}
        plain, halved = (
            timed("h100", 32 * tokens_a_rank, 2048, batch_overlap=on, **setup)[0]
            for on in (False, True)
        )
        return plain / halved

    assert gain(32) < 0.9
    assert 1.1 < gain(240) < 1.5


def test_balancing_helps_more_the_fewer_experts_a_gpu_holds():
    def gain(ranks):
        plain, balanced = (
            timed("h100", 200 * ranks, 2048, dp=ranks, redundant_experts=spare)[0]
            for spare in (None, 0)
        )
        return plain / balanced

    assert 1 < gain(16) < gain(64)


def test_sparse_attention_stops_growing_while_its_indexer_goes_on():
    short, long = (timed("b200", 64, n, model="deepseek-v3.2", tp=8)[1] for n in (8192, 65536))
    assert long["attention"] == pytest.approx(short["attention"])
    assert long["indexer"] == pytest.approx(8 * short["indexer"])
    replica = start_server(deploy("deepseek-v3.2", "b200", Setup(tp=8)), Load()).replica
    indexer = next(op for op in step(replica, 1, 1000).ops if op.name == "indexer")
    assert (indexer.flops, indexer.bytes) == (61 * 1000 * 16_384, 61 * 1000 * 128)


@pytest.mark.parametrize(
    ("engine", "dp", "lengths", "sending"),
    [
        ("trtllm", 8, (3700, 54, "fixed"), 0.6),  # a held prompt delays no reply that ends first
        ("trtllm", 8, (40, 110, "lognormal"), 0.2),  # it takes many prompts to reach every rank
        ("trtllm", 16, (1000, 27, "fixed"), 5),  # nothing is held while a rank is idle
        ("sglang", 8, (6800, 32, "lognormal"), 39),  # long prompts overlap on different ranks
        ("sglang", 8, (4200, 280, "fixed"), 0.4),  # so an arrival doesn't wait for a whole one
    ],
)
def test_ranks_prefill_side_by_side_as_in_the_simulator(engine, dp, lengths, sending):
    """`sending` is users, or a share of the highest rate."""
    load = Load(input_tokens=lengths[0], output_tokens=lengths[1], lengths=lengths[2])

    def question(**sent):
        return "qwen3-30b-a3b", "h200", dataclasses.replace(load, **sent), setup

    setup = Setup(engine=engine, dp=dp)
    most_rate = estimate(*question(rate=1)).max_rate
    sent = {"users": sending} if sending >= 1 else {"rate": sending * most_rate}
    expected, run = (each(*question(requests=2000, **sent)) for each in (estimate, simulate))
    assert 1 / 1.4 < expected.tpot_ms / run.tpot_ms.mean < 1.4
    assert 1 / 1.7 < expected.ttft_ms / run.ttft_ms.mean < 1.7


def test_equal_lengths_flatter_ranks_and_a_warning_says_so():
    fixed, varied = (
        estimate(R1, "b200", Load(users=1024, lengths=kind, **CHAT), Setup(engine="sglang", dp=8))
        for kind in ("fixed", "lognormal")
    )
    assert fixed.total_tok_s > 1.2 * varied.total_tok_s
    warned = ["--lengths" in "".join(each.warnings) for each in (fixed, varied)]
    assert warned == [True, False]
    assert "--lengths" not in "".join(pools(Load(users=1024, **CHAT)).warnings)


def test_the_slower_pool_is_the_limit_and_each_worker_adds_its_share():
    few, many = (pools(Load(rate=1, **CHAT), prefill_workers=n) for n in (1, 8))
    assert (few.total_gpus, few.gpu_count, many.total_gpus) == (48, 16, 160)
    assert (few.limiting_pool, many.limiting_pool) == ("prefill", "decode")
    assert (few.max_rate, many.max_rate) == (few.prefill_pool_rate, many.decode_pool_rate)
    assert many.prefill_pool_rate == pytest.approx(8 * few.prefill_pool_rate)
    flooded = pools(Load(rate=2 * few.max_rate, **CHAT), prefill_workers=1)
    assert flooded.overloaded
    assert flooded.requests_per_s == pytest.approx(few.max_rate)
    assert any("the prefill pool sustains at most" in each for each in flooded.warnings)


def test_a_node_prefills_and_decodes_about_as_fast_as_lmsys_measured():
    """Theirs took 50-58k prompt tokens a second at EP32, and gave 22.3k at EP72."""
    tuned = {"redundant_experts": 32, "batch_overlap": True, "dp": 72, "prefill_dp": 32}
    load = Load(rate=1, input_tokens=2048, output_tokens=128)
    result = pools(load, prefill_workers=1, decode_workers=1, max_seqs=72 * 230, **tuned)
    assert result.prefill_pool_rate * 2048 / 4 == pytest.approx(54_000, rel=0.3)
    assert result.decode_pool_rate * 128 / 9 == pytest.approx(22_300, rel=0.3)


def test_the_working_adds_up_and_no_prompt_slows_a_reply():
    for load in (Load(rate=30, **CHAT), Load(users=900, **CHAT), Load(people=2000, think_time_s=9)):
        result = pools(load)
        working = explain(result)
        way = [value for name, value in vars_of(working.pools).items() if name.endswith("_ms")]
        assert sum(way) == pytest.approx(result.ttft_ms)
        assert min(way) >= 0
        assert working.others_prefill_ms < 0.1 * result.tpot_ms
    # 61 layers keep 576 bytes for each of a prompt's tokens.
    assert explain(pools(Load(**CHAT))).pools.transfer_bytes == 2048 * 61 * 576


def vars_of(value):
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def test_a_prefill_worker_that_is_too_small_is_named():
    result = pools(Load(), prefill_dp=4)
    assert not result.fits
    assert result.memory.short_bytes > 50 * GIB
    assert "A prefill worker" in result.memory.shortfall
    assert all(estimate(R1, "h100", Load(), fix.setup).fits for fix in result.fixes)


def test_whole_machines_are_paid_for():
    one = estimate("llama-3.1-70b", "h100", setup=Setup(gpu_count=8, engine="sglang"))
    result = pools(Load(users=100))
    assert result.price.gpu_count == 64
    assert result.usd_per_hour >= 8 * one.usd_per_hour


def test_a_sweep_goes_on_until_a_pool_is_full():
    setup = dataclasses.replace(POOLS, prefill_workers=4, decode_workers=12)
    last = sweep(R1, "h100", Load(**CHAT), setup).points[-1]
    assert last.users > 4096
    assert last.requests_per_s > 0.8 * min(last.prefill_pool_rate, last.decode_pool_rate)


@pytest.mark.parametrize(("share", "verdict"), [(1, "normal"), (0.2, "slow"), (60, "impossible")])
def test_a_system_is_diagnosed(share, verdict):
    load = Load(users=1000, **CHAT)
    tok_s = share * pools(load).total_tok_s
    assert diagnose(R1, "h100", load, POOLS, tok_s=tok_s).verdict == verdict


@pytest.mark.parametrize(
    ("model", "setup", "said"),
    [
        ("llama-3.1-8b", {"dp": 2}, "has no experts"),
        (R1, {"dp": 8, "gpu_count": 12}, "--gpu-count is 12"),
        (R1, {"dp": 8, "tp": 1, "ep": 16}, "must divide the 8 GPUs"),
        (R1, {"dp": 72}, "--redundant-experts 32"),
        (R1, {"dp": 16, "max_seqs": 3}, "sum over the 16 ranks"),
        (R1, {"tp": 16, "batch_overlap": True}, "add --dp"),
        (R1, {"dp": 16, "ep": 1, "batch_overlap": True}, "--ep 16"),
        (R1, {"dp": 16, "decode_workers": 2}, "needs --prefill-workers"),
        (R1, {"dp": 16, "prefill_workers": 1, "decode_workers": 0}, "need a decode worker"),
        (R1, {"dp": 16, "prefill_workers": 1, "prefill_tp": 3}, "In a prefill worker"),
        (R1, {"dp": 16, "engine": "llamacpp"}, "doesn't model DP attention"),
        (R1, {"tp": 8, "engine": "atom"}, "AMD Instinct"),
    ],
)
def test_a_layout_that_cannot_run_is_refused(model, setup, said):
    with pytest.raises(InputError, match=said):
        estimate(model, "h100", setup=Setup(**setup))


def test_a_count_in_the_gpus_name_is_ambiguous_for_two_pools():
    with pytest.raises(InputError, match="one worker's or the whole system's"):
        estimate("llama-3.1-8b", "2xh100", setup=Setup(prefill_workers=1))


def test_the_flags_have_their_own_group_and_json_keys(cli):
    usual, clusters = cli("estimate", "--help").out.split("Clusters:")
    assert "--prefill-workers" in clusters
    assert "--prefill-workers" not in usual
    flags = ("--gpu", "h200", "--dp", "8", "--prefill-workers", "1", "--prefill-tp", "8")
    answer = cli("estimate", R1, *flags, "--decode-workers", "3", "--json").json
    assert (answer["dp"], answer["gpu_count"], answer["total_gpus"]) == (8, 8, 32)
    assert "and is the limit" in " ".join(cli("estimate", R1, *flags, "--explain").out.split())


def random_questions(count=60):
    rng = random.Random(16)
    while count:
        setup = {
            "engine": rng.choice(["vllm", "sglang", "trtllm"]),
            "dp": rng.choice([1, 2, 8, 32]),
            "tp": rng.choice([1, 2, 8]),
            "draft": rng.choice([None, None, "heads"]),
            "batch_overlap": rng.random() < 0.2,
        }
        if rng.random() < 0.6:
            setup |= {"prefill_workers": rng.randint(1, 6), "decode_workers": rng.randint(1, 6)}
        model = rng.choice([R1, "qwen3-235b-a22b", "gpt-oss-120b", "deepseek-v3.2"])
        load = Load(
            input_tokens=rng.choice([1, 100, 2000, 30_000]),
            output_tokens=rng.choice([1, 2, 100, 2000]),
            lengths=rng.choice(["fixed", "lognormal"]),
            requests=rng.choice([None, None, 10_000]),
            **rng.choice([{"users": 4 ** rng.randint(0, 6)}, {"rate": 4.0 ** rng.randint(-2, 4)}]),
        )
        try:
            result = estimate(model, rng.choice(["h200", "gb200"]), load, Setup(**setup))
        except InputError:
            continue
        if result.fits and (result.dp > 1 or result.prefill_workers):
            count -= 1
            yield result


def test_any_cluster_obeys_littles_law_and_its_pools_rates():
    for result in random_questions():
        assert all(0 < low <= high < math.inf for low, high in result.ranges.values())
        if result.users:
            assert 0.4 < result.requests_per_s * result.e2e_ms / 1e3 / result.users < 1.05
        if result.prefill_workers:
            most_rate = min(result.prefill_pool_rate, result.decode_pool_rate)
            assert result.requests_per_s <= 1.001 * most_rate


def test_the_fit_gets_the_same_figures_from_arrays():
    results = list(random_questions())
    logs = np.log([fitted()["constants"][constant.name] for constant in all_constants()])
    stacked = Questions([(each.deployment, each.load) for each in results]).predict(logs)
    one_by_one = [(each.ttft_ms, each.tpot_ms, each.total_tok_s) for each in results]
    assert stacked == pytest.approx(np.log(one_by_one), abs=1e-4)


def test_atom_runs_prefills_first_with_its_own_limits():
    """The defaults of ROCm/ATOM at ffdf3bb5d, in model_engine/arg_utils.py and scheduler.py."""
    setup = Setup(engine="atom", tp=8, draft="mtp")
    limits = start_server(estimate(R1, "mi355x", setup=setup).deployment, Load()).replica.limits
    assert (limits.token_budget, limits.max_seqs, limits.max_graph_seqs) == (16_384, 512, 512)
    assert not limits.mixed_batch
