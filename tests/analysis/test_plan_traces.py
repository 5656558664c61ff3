"""A plan for a trace holds on all of it, as `simulate` plays it."""

import dataclasses

import numpy as np
import pytest

from tokroof.analysis.planning import trace_sizing
from tokroof.analysis.planning.request import ApiPrice, PlanOptions, Target
from tokroof.analysis.planning.search import plan
from tokroof.analysis.planning.stretches import stratified_sample
from tokroof.analysis.simulate import SimulateOptions, simulate
from tokroof.core.specs.setup import Setup
from tokroof.inputs.traces import read_trace

MODEL = "llama-3.1-8b"
ONE_VARIANT = Setup(weights="fp8", kv_dtype="fp8", max_seqs=64, token_budget=2048, price=1)
API = ApiPrice(output=1, input=1)


def as_trace(times, inputs, outputs, **more):
    columns = {"arrival_s": times, "input_tokens": inputs, "output_tokens": outputs, **more}
    return read_trace({name: np.asarray(column) for name, column in columns.items()})


def rough_trace(rng, count):
    """Phases with their own rates and lengths, a burst or two, and lognormal tails."""
    phase = np.sort(rng.integers(0, 3, count))
    gaps = rng.exponential(size=count) / rng.uniform(0.5, 4, 3)[phase]
    for start in rng.integers(0, count - 40, rng.integers(1, 3)):
        gaps[start : start + rng.integers(10, 40)] /= 20

    def lengths(means, longest):
        drawn = rng.choice(means, 3)[phase] * rng.lognormal(-0.3, 0.8, count)
        return np.clip(drawn, 2, longest).astype(int)

    return as_trace(np.cumsum(gaps), lengths([100, 500, 1500], 5000), lengths([20, 60, 200], 900))


def replay(option, trace, target, *, replicas=None, speedup=1, routing="least-loaded"):
    options = SimulateOptions(
        replicas=replicas or option.replicas,
        routing=routing,
        ttft_limit_s=target.ttft_s,
        tpot_limit_s=target.tpot_s,
        e2e_limit_s=target.e2e_s,
    )
    faster = dataclasses.replace(trace, arrival_s=trace.arrival_s / speedup)
    return simulate(MODEL, option.gpu, faster, option.estimate.deployment.setup, options=options)


def check_is_the_fewest(option, trace, target):
    percent, faster = target.percentile, 1 + target.headroom
    run = replay(option, trace, target)
    assert run.meets(percent)
    assert not run.overloaded
    assert option.simulated.requests == run.requests
    for name in ("ttft_ms", "tpot_ms", "e2e_ms"):
        assert getattr(option.simulated, name) == pytest.approx(run.latency_ms(name, percent))
    assert replay(option, trace, target, speedup=faster).meets(percent)
    if fewer := option.replicas - 1:
        runs = (replay(option, trace, target, replicas=fewer, speedup=x) for x in (faster, 1))
        assert not all(run.meets(percent) for run in runs)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_the_chosen_fleet_meets_the_target_on_the_whole_trace_and_one_fewer_does_not(seed):
    rng = np.random.default_rng(seed)
    # Every tenth is long enough to be searched on stretches.
    trace = rough_trace(rng, 3400 if seed % 10 == 0 else 200)
    target = Target(
        ttft_s=rng.uniform(0.6, 1.2),
        tpot_s=rng.uniform(0.02, 0.04),
        e2e_s=rng.choice([None, 15]),
        percentile=rng.choice([90, 95, 99]) if seed % 5 else 99 if seed % 2 == 0 else None,
        headroom=rng.choice([0, 0.25, 0.5]),
    )
    if not target.percentile:
        target = dataclasses.replace(target, ttft_s=0.2, tpot_s=0.016)
    options = PlanOptions(gpus=["4090"], api=API, setup=ONE_VARIANT)
    (option,) = plan(MODEL, trace, target, options, chart=False).options
    check_is_the_fewest(option, trace, target)
    assert replay(option, trace, target, speedup=1 + option.headroom).meets(target.percentile)


@pytest.fixture
def hidden_burst():
    """A burst of 60 requests in a quiet stretch, which ranks below the busy half of the trace."""
    gaps = np.concatenate([np.full(2000, 0.25), np.linspace(2, 6, 2000)])
    gaps[3420:3480] = 0.001
    return as_trace(np.cumsum(gaps), np.full(4000, 1000), np.full(4000, 10))


@pytest.mark.parametrize("is_long", [False, True])
def test_a_burst_that_the_stretches_miss_is_caught_by_the_proof(hidden_burst, is_long, monkeypatch):
    sample = stratified_sample(hidden_burst).trace
    assert np.diff(sample.arrival_s).min() > 0.1
    if is_long:
        monkeypatch.setattr(trace_sizing, "LONG_TRACE_REQUESTS", 1000)
    target = Target(ttft_s=1, percentile=99.5)
    options = PlanOptions(gpus=["4090"], api=API, setup=ONE_VARIANT)
    result = plan(MODEL, hidden_burst, target, options, chart=False)
    assert result.options[0].replicas > 1
    check_is_the_fewest(result.options[0], hidden_burst, target)
    assert not result.safest or result.safest.replicas >= result.options[0].replicas


def test_a_fleet_that_misses_its_rehearsal_is_spared_a_run_of_the_whole_trace(monkeypatch):
    """Bursts fill a quiet tenth of the trace, which lies between the first few stretches."""
    count = 24_000
    gaps = np.linspace(0.5, 2, count)
    for start in range(19_200, 21_600, 200):
        gaps[start : start + 40] = 0.001
        gaps[start + 40] *= 41
    trace = as_trace(np.cumsum(gaps), np.full(count, 1000), np.full(count, 2))
    assert np.diff(stratified_sample(trace).trace.arrival_s).min() > 0.1

    proved, prove = [], trace_sizing.prove

    def record(deployment, part, limits, percent):
        if part.requests == count:
            proved.append(limits.replicas)
        return prove(deployment, part, limits, percent)

    monkeypatch.setattr(trace_sizing, "prove", record)
    target = Target(ttft_s=1.2, percentile=99.5)
    options = PlanOptions(gpus=["4090"], api=API, setup=ONE_VARIANT)
    (option,) = plan(MODEL, trace, target, options, chart=False).options
    assert proved[0] > 1
    check_is_the_fewest(option, trace, target)


def test_rejected_requests_are_misses():
    inputs = np.where(np.arange(400) % 50 == 7, 6000, np.arange(400) + 100)  # 2% are long
    trace = as_trace(np.arange(400), inputs, np.full(400, 10))
    setup = dataclasses.replace(ONE_VARIANT, max_context=4096)
    options = PlanOptions(gpus=["4090"], api=API, setup=setup)
    strict = plan(MODEL, trace, Target(ttft_s=2, percentile=99), options)
    assert not strict.options
    assert "8 of 400 requests are over 4,096 tokens" in strict.warnings[0]
    assert strict.relax[0].args == ("--max-context", "6144")
    target = Target(ttft_s=2, percentile=90)
    option = plan(MODEL, trace, target, options).options[0]
    run = replay(option, trace, target)
    assert option.simulated.rejected == run.too_long == 8
    assert option.simulated.ttft_ms == pytest.approx(run.latency_ms("ttft_ms", 90), rel=0.01)
    assert option.simulated.ttft_ms > run.ttft_ms.p90


def test_a_fleet_that_falls_behind_is_no_plan_even_with_no_limit_on_the_wait():
    trace = as_trace(np.arange(600) / 30, np.full(600, 2000), np.full(600, 20))
    target = Target(tpot_s=1)
    options = PlanOptions(gpus=["4090"], api=API, setup=ONE_VARIANT)
    option = plan(MODEL, trace, target, options).options[0]
    assert replay(option, trace, target, replicas=1).meets(None)
    assert not replay(option, trace, target, speedup=1.25).overloaded


def test_conversations_are_routed_by_prefix_unless_that_is_ruled_out():
    turn, conversation = np.divmod(np.arange(400), 40)
    times = np.cumsum(np.random.default_rng(0).exponential(0.1, 400))
    trace = as_trace(times, 800 * (turn + 1), np.full(400, 20), conversation_id=conversation)
    target = Target(ttft_s=0.8, percentile=90)
    options = PlanOptions(gpus=["4090"], api=API, setup=ONE_VARIANT)
    sticky = plan(MODEL, trace, target, options)
    blind = plan(MODEL, trace, target, dataclasses.replace(options, routing="least-loaded"))
    assert (sticky.routing, blind.routing) == ("prefix", "least-loaded")
    assert sticky.options[0].replicas < blind.options[0].replicas
    for result in (sticky, blind):
        run = replay(result.options[0], trace, target, routing=result.routing)
        assert run.meets(90)
        assert result.options[0].simulated.prefix_hit_rate == run.prefix_hit_rate


def test_each_hour_of_an_autoscaled_fleet_meets_the_target():
    rng = np.random.default_rng(1)
    bursts = [3600 * hour + rng.uniform(0, 2, size) for hour, size in ((0, 8), (1, 70), (3, 36))]
    times = np.sort(np.concatenate([[0, 4 * 3600 - 200], *bursts]))
    trace = as_trace(times, np.full(times.size, 1000), np.full(times.size, 20))
    target = Target(ttft_s=0.4, percentile=90, headroom=0)
    options = PlanOptions(gpus=["4090"], api=API, setup=ONE_VARIANT)
    option = plan(MODEL, trace, target, options).options[0]
    quiet, peak, empty, middling = option.replicas_by_hour
    assert quiet == empty == 1 < middling < peak == option.replicas
    hour = trace.take(np.flatnonzero(times >= 3 * 3600))
    verdicts = [
        replay(option, hour, target, replicas=n).meets(90) for n in (middling, middling - 1)
    ]
    assert verdicts == [True, False]
    assert 730 < option.autoscaled_usd_per_month < option.usd_per_month


def test_requests_that_share_a_document_hold_it_once():
    count, blocks = 300, 58
    hashes = [[*range(blocks), 1000 + 2 * n, 1001 + 2 * n] for n in range(count)]
    columns = {"input_tokens": [512 * (blocks + 2)] * count, "output_tokens": [500] * count}
    trace = read_trace({"arrival_s": np.arange(count) * 2, "hash_ids": hashes, **columns})
    target = Target(ttft_s=1, percentile=90)
    options = PlanOptions(gpus=["4090"], api=API, setup=ONE_VARIANT)
    option = plan(MODEL, trace, target, options).options[0]
    assert option.replicas == 1
    assert replay(option, trace, target).meets(90)
    private = dataclasses.replace(trace, blocks=None)
    assert not replay(option, private, target).meets(90)
