"""Plans with DP attention and disaggregation. The laws hold under any reasonable constants."""

import dataclasses
import itertools
import math
import random

import numpy as np
import pytest

from tokroof.analysis.estimate import estimate
from tokroof.analysis.planning import simulated_sizing
from tokroof.analysis.planning.request import ApiPrice, Ownership, PlanOptions, Target
from tokroof.analysis.planning.search import plan
from tokroof.analysis.simulate import SimulateOptions, simulate
from tokroof.core.specs.load import Load
from tokroof.core.specs.setup import Setup
from tokroof.errors import InputError
from tokroof.inputs.traces import read_trace

R1 = "deepseek-r1"
LENGTHS = {"input_tokens": 2048, "output_tokens": 1024}
TARGET = Target(ttft_s=5, tpot_s=0.1, headroom=0)
ONE_FORMAT = Setup(weights="fp8", kv_dtype="fp8")
H200 = PlanOptions(gpus=["h200"], setup=ONE_FORMAT)


def best(model, load, target, options):
    return plan(model, load, target, options, chart=False).options[0]


def with_setup(options, **changes):
    return dataclasses.replace(options, setup=dataclasses.replace(options.setup, **changes))


def meets(model, gpu, load, setup, target):
    predicted = estimate(model, gpu, load, setup)
    return (
        predicted.fits
        and not predicted.overloaded
        and target.excess(predicted.ttft_ms, predicted.tpot_ms) <= 1
    )


@pytest.mark.parametrize("seed", range(4))
def test_no_ratio_of_workers_meets_the_target_on_a_machine_fewer(seed):
    rng = random.Random(seed)
    load = Load(rate=rng.uniform(30, 70), input_tokens=rng.choice([2048, 4096]), output_tokens=1024)
    target = Target(ttft_s=rng.uniform(2, 5), tpot_s=rng.uniform(0.05, 0.1), headroom=0)
    option = best(R1, load, target, H200)
    assert option.prefill_workers
    assert meets(R1, "h200", load, option.estimate.deployment.setup, target)
    layouts = [(8, 1), (1, 8), (1, 16), (1, 32)]
    for (prefill_tp, prefill_dp), (tp, dp) in itertools.product(layouts, layouts):
        gpus = option.total_gpus - 8
        for decode_workers in range(1, gpus // (tp * dp) + 1):
            if prefill_workers := (gpus - decode_workers * tp * dp) // (prefill_tp * prefill_dp):
                pools = {"prefill_workers": prefill_workers, "decode_workers": decode_workers}
                setup = dataclasses.replace(
                    ONE_FORMAT,
                    **pools,
                    tp=tp,
                    dp=dp,
                    prefill_tp=prefill_tp,
                    prefill_dp=prefill_dp,
                    max_context=option.max_context,
                )
                assert not meets(R1, "h200", load, setup, target), setup


def test_longer_prompts_take_more_prefill_workers_for_each_decode_worker():
    def prefill_share(tokens_in, tokens_out):
        load = Load(rate=100, input_tokens=tokens_in, output_tokens=tokens_out)
        option = best(R1, load, TARGET, H200)
        return 1 - option.decode_workers * option.gpu_count / option.total_gpus

    assert prefill_share(1024, 2048) < 0.5 < prefill_share(4096, 256) < 1


def test_a_looser_target_never_costs_more():
    rng, target, costs = random.Random(0), Target(ttft_s=0.8, tpot_s=0.035), []
    for name in ["ttft_s", "tpot_s"] * 3:
        costs.append(best(R1, Load(rate=100, **LENGTHS), target, H200).usd_per_hour)
        target = dataclasses.replace(target, **{name: getattr(target, name) * rng.uniform(1.2, 2)})
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] < costs[0]


def test_the_plain_deployment_beside_the_winner_is_what_a_plan_without_clusters_gives():
    load = Load(rate=100, **LENGTHS)
    result = plan(R1, load, TARGET, H200)
    without = plan(R1, load, TARGET, dataclasses.replace(H200, clusters=False))
    assert result.plain == without.options[0]
    assert (result.plain.dp, result.plain.prefill_workers, without.plain) == (1, 0, None)
    assert result.options[0].usd_per_hour < result.plain.usd_per_hour
    tight = plan(R1, load, TARGET, dataclasses.replace(H200, budget=result.plain.usd_per_hour - 1))
    assert (tight.options, tight.plain) == (result.options, None)
    assert "No plain deployment meets the target within the budget." in tight.notes


def test_a_load_that_one_machine_carries_stays_plain():
    result = plan(R1, Load(users=4), TARGET, H200)
    assert (result.options[0].total_gpus, result.options[0].dp, result.plain) == (8, 1, None)


def test_a_system_is_on_whole_machines_that_a_cloud_rents(tmp_path):
    def on(*rows):
        prices = tmp_path / f"{len(rows)}.csv"
        prices.write_text("\n".join(["gpu,gpu_count,usd_per_hour,provider,marketplace", *rows]))
        sellers = [row.split(",")[3] for row in rows]
        options = with_setup(PlanOptions(providers=sellers, setup=ONE_FORMAT), prices=prices)
        return best(
            "llama-3.1-70b", Load(rate=25, input_tokens=4096), Target(tpot_s=0.017), options
        )

    single, market = "b200,1,5,small,false", "b200,8,47,bazaar,true"
    assert not on(single, market).prefill_workers
    option = on(single, market, "b200,8,48,cloud,false")
    assert (option.provider, option.prefill_workers > 0) == ("cloud", True)
    assert option.instances == math.ceil(option.total_gpus / 8)
    assert option.usd_per_hour == 48 * option.instances


def test_a_rack_is_rented_by_its_trays_of_four():
    option = best(R1, Load(rate=100, **LENGTHS), TARGET, dataclasses.replace(H200, gpus=["gb200"]))
    assert option.instances == math.ceil(option.total_gpus / 4) > 2
    assert option.estimate.usd_per_hour == option.usd_per_hour
    assert "--price" not in option.estimate_args


@pytest.mark.parametrize(
    ("fixed", "replica_gpus"),
    [
        ({"dp": 16}, 16),
        ({"dp": 4, "tp": 2}, 8),
        ({"dp": 16, "prefill_workers": 3, "prefill_tp": 8, "decode_workers": 2}, 56),
        ({"prefill_workers": 2, "tp": 8}, 24),
        ({"gpu_count": 8}, 8),
    ],
)
def test_a_fixed_layout_is_kept_and_all_its_gpus_are_paid_for(fixed, replica_gpus):
    result = plan(R1, Load(rate=60, **LENGTHS), TARGET, with_setup(H200, **fixed), chart=False)
    option = result.options[0]
    assert all(getattr(option.estimate.deployment.setup, name) == fixed[name] for name in fixed)
    assert option.total_gpus == option.replicas * replica_gpus == 8 * option.instances
    assert (option.idle_gpus, result.plain) == (0, None)


def test_each_kind_of_layout_can_be_ruled_out():
    load = Load(rate=100, **LENGTHS)
    assert not best(R1, load, TARGET, with_setup(H200, prefill_workers=0)).prefill_workers
    assert best(R1, load, TARGET, H200).dp > 1
    assert best(R1, load, TARGET, with_setup(H200, dp=1)).dp == 1
    pools = best(R1, load, TARGET, with_setup(H200, dp=1, prefill_workers=4)).estimate.deployment
    assert pools.layout.dp == pools.disaggregation.prefill.layout.dp == 1
    bought = dataclasses.replace(H200, buy=Ownership(purchase_usd={"h200": 30_000}))
    assert not best(R1, load, TARGET, bought).prefill_workers
    with pytest.raises(InputError, match="--no-clusters rules out --dp"):
        PlanOptions(clusters=False, setup=Setup(dp=8))


def test_dp_attention_is_not_sized_on_users_who_stay_in_step():
    options = with_setup(dataclasses.replace(H200, gpus=["b200"]), dp=8)
    option = best(R1, Load(users=4000, **LENGTHS), TARGET, options)
    varied = dataclasses.replace(option.estimate.load, lengths="uniform")
    assert meets(R1, "b200", varied, option.estimate.deployment.setup, TARGET)


@pytest.mark.parametrize("load", [{"users": 3000}, {"people": 9000, "think_time_s": 60}])
def test_users_and_people_get_pools_that_hold_them(load):
    option = best(R1, Load(**load, **LENGTHS), TARGET, H200)
    assert option.prefill_workers
    assert TARGET.excess(option.ttft_ms, option.tpot_ms) <= 1
    assert option.estimate.queued < 0.25 * option.estimate.running


def test_fewer_users_never_need_a_dearer_fleet():
    loads = (Load(users=users, **LENGTHS) for users in range(2500, 4501, 500))
    costs = [best(R1, load, TARGET, H200).usd_per_hour for load in loads]
    assert costs == sorted(costs)
    assert costs[0] < costs[-1]


def test_a_safe_system_has_more_workers_and_not_a_second_copy():
    load = Load(rate=100, **LENGTHS)
    usual, safe = (
        best(R1, load, dataclasses.replace(TARGET, safe=safe), H200) for safe in (False, True)
    )
    assert (usual.holds_at_worst, safe.holds_at_worst, safe.replicas) == (False, True, 1)
    assert safe.total_gpus > usual.total_gpus


def test_a_huge_load_gets_several_systems():
    option = best(R1, Load(rate=30_000, **LENGTHS), TARGET, H200)
    assert (option.replicas > 1, option.prefill_workers > 0) == (True, True)
    assert option.max_load >= 30_000


def test_a_system_for_a_trace_holds_on_all_of_it():
    rng, count = np.random.default_rng(0), 500
    columns = {
        "arrival_s": np.cumsum(rng.exponential(1 / 25, count)),
        "input_tokens": rng.integers(2000, 6000, count),
        "output_tokens": rng.integers(20, 60, count),
    }
    trace, target = read_trace(columns), Target(ttft_s=2, tpot_s=0.03, percentile=95)
    setup = dataclasses.replace(ONE_FORMAT, max_seqs=256, token_budget=8192)
    options = PlanOptions(gpus=["b200"], api=ApiPrice(output=1), setup=setup)
    option = best("llama-3.1-70b", trace, target, options)
    assert option.prefill_workers > option.decode_workers > 0
    limits = SimulateOptions(replicas=option.replicas, ttft_limit_s=2, tpot_limit_s=0.03)
    for speedup in (1, 1.25):
        faster = dataclasses.replace(trace, arrival_s=trace.arrival_s / speedup)
        run = simulate(
            "llama-3.1-70b", "b200", faster, option.estimate.deployment.setup, options=limits
        )
        assert run.meets(95)
        assert run.usd_per_hour == option.usd_per_hour


def test_a_plain_fleet_that_wins_by_following_the_day_is_named(tmp_path):
    curve = tmp_path / "day.csv"
    rows = (f"{hour},{200_000 if hour == 12 else 100}" for hour in range(24))
    curve.write_text("\n".join(["hour,requests", *rows]))
    options = dataclasses.replace(H200, hourly=curve, api=ApiPrice(output=1000))
    result = plan(R1, Load(**LENGTHS), TARGET, options, chart=False)
    assert result.plain.autoscaled_usd_per_month < result.options[0].autoscaled_usd_per_month
    assert any("the plain deployment is the cheapest way" in text for text in result.warnings)


def test_a_replica_is_paid_for_with_all_the_gpus_that_its_experts_are_spread_over():
    options = PlanOptions(gpus=["h100"], setup=Setup(ep=8))
    option = best("qwen3-30b-a3b", Load(rate=5), TARGET, options)
    assert (option.gpu_count, option.total_gpus, option.idle_gpus) == (8, 8, 0)
    with pytest.raises(InputError, match="--ep must divide"):
        estimate("qwen3-30b-a3b", "h100", setup=Setup(gpu_count=4, ep=8))


def test_a_refusal_of_load_balancing_gives_the_engines_own_reason():
    options = PlanOptions(gpus=["h100"], setup=Setup(redundant_experts=32))
    with pytest.raises(InputError) as refusal:
        plan("gpt-oss-120b", Load(rate=5), TARGET, options)
    assert "add --dp" not in str(refusal.value)


def test_a_system_that_is_too_large_to_simulate_is_refused_before_any_run(monkeypatch):
    monkeypatch.delattr(simulated_sizing, "_remembered_trial")
    load = Load(rate=600, input_tokens=512, output_tokens=2048)
    with pytest.raises(InputError, match=r"in flight.*up to 25,000\. Drop --percentile"):
        plan(R1, load, dataclasses.replace(TARGET, percentile=99), H200)


def test_an_aside_that_is_too_large_to_simulate_names_its_flag_and_claims_nothing(monkeypatch):
    monkeypatch.setattr(simulated_sizing, "_MOST_IN_FLIGHT_FOR_ASIDE", 1)
    target = Target(ttft_s=0.5, tpot_s=0.04, percentile=99)
    result = plan("llama-3.1-70b", Load(rate=10), target, PlanOptions(gpus=["mi300x"]), chart=False)
    assert result.options
    assert result.safest is None
    notes = " ".join(result.notes)
    assert "slow to simulate at this size; see --safe" in notes
    assert "Nothing within" not in notes
