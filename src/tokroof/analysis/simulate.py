"""Percentiles under real traffic, from a scheduler played on the predictor's step time."""

import dataclasses
import functools
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokroof.analysis.estimate import priced
from tokroof.analysis.fixes import find_fixes
from tokroof.benchmark.metrics import Summary, summarize
from tokroof.core.display import Displayed
from tokroof.core.estimate import Estimate, Fix
from tokroof.core.predict import predict
from tokroof.core.remarks import remark
from tokroof.core.server import start_server
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import MAX_TOKENS, Load, check_lengths
from tokroof.core.specs.price import Price
from tokroof.core.specs.setup import Setup
from tokroof.engines.resolve import DeviceLike, ModelLike, deploy
from tokroof.errors import InputError
from tokroof.inputs.files import StrPath
from tokroof.inputs.traces import Trace, read_trace
from tokroof.simulator.cluster import Moment, Outcome, play
from tokroof.simulator.requests import Requests, draw
from tokroof.simulator.scheduler import SchedulerConfig
from tokroof.units import check_count, check_range, plural, show_number, usd_per_million

MAX_REPLICAS = 4096
_FROM_ESTIMATE = (
    "model",
    "gpu",
    "gpu_count",
    "engine",
    "weights",
    "kv_dtype",
    "max_context",
    "max_seqs",
    "token_budget",
    "memory_fraction",
    "fits",
    "kv_capacity_tokens",
    "basis",
    "price",
)
_MAX_SEED = 2**32
_LIMIT_RANGE_S = (1e-6, 1e6)
_ANY_LENGTH_TOKENS = 3 * MAX_TOKENS  # the longest context, input and output together

# A queue counts as growing if the run's last quarter finds it this much longer than its second
# did. A steady growth from empty would give a ratio of 7 to 3.
_GROWTH_RATIO = 1.5
_MIN_GROWTH_REQUESTS = 10
_MIN_GROWTH_SHARE = 1 / 200  # of all requests


@dataclass(frozen=True, slots=True, kw_only=True)
class SimulateOptions:
    """How a load is played. Its rate, users or batch is for all replicas together."""

    replicas: int = 1
    lengths: str = "fixed"  # any other replaces the load's `lengths`, and `spread` its `spread`
    spread: float | None = None
    seed: int = 0
    ttft_limit_s: float | None = None  # for goodput
    tpot_limit_s: float | None = None
    progress: Callable[[int, int], None] | None = None  # called with (requests done, total)

    def __post_init__(self) -> None:
        check_count("replicas", self.replicas, 1, MAX_REPLICAS)
        check_count("seed", self.seed, 0, _MAX_SEED)
        check_range("ttft", self.ttft_limit_s, *_LIMIT_RANGE_S)
        check_range("tpot", self.tpot_limit_s, *_LIMIT_RANGE_S)
        check_lengths(self.lengths, self.spread)


@dataclass(frozen=True, kw_only=True)
class Simulation(Summary, Displayed):
    """One run, over all replicas. Where the model doesn't fit, every request fails."""

    model: str
    gpu: str
    gpu_count: int  # this and the limits are one replica's
    replicas: int
    engine: str
    weights: str
    kv_dtype: str
    max_context: int
    max_seqs: int
    token_budget: int
    memory_fraction: float
    fits: bool
    kv_capacity_tokens: int
    too_long: int  # requests that failed for being longer than `max_context`
    within_target: float | None  # the share of all requests; None without limits
    overloaded: bool  # the queue was still growing when arrivals stopped
    preemptions: int
    recomputed_tokens: int
    peak_queued: int  # at any one replica
    peak_cache_use: float
    usd_per_hour: float | None  # all replicas
    usd_per_million_tokens: float | None
    price: Price | None  # one replica's instance
    basis: str | None  # of the step times: a key of `ranges.BASES`
    timeline: tuple[Moment, ...]
    fixes: tuple[Fix, ...] = ()
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    estimate: Estimate = field(repr=False, compare=False)  # for the longest request served
    load: Load | Trace = field(repr=False, compare=False)
    options: SimulateOptions = field(repr=False, compare=False)


def simulate(
    model: ModelLike,
    gpu: DeviceLike,
    load: Load | Trace | StrPath | None = None,
    setup: Setup | None = None,
    *,
    options: SimulateOptions | None = None,
) -> Simulation:
    """Play a load, a trace or a trace file against the engine's scheduler."""
    deployment = deploy(model, gpu, setup)
    if not isinstance(load, Load | Trace):
        load = Load() if load is None else read_trace(load)
    result = _simulate(deployment, load, options or SimulateOptions(), priced)
    if result.fits:
        return result
    fixes = find_fixes(result.estimate)
    return dataclasses.replace(
        result, fixes=fixes, estimate=dataclasses.replace(result.estimate, fixes=fixes)
    )


def simulate_deployment(
    deployment: Deployment,
    load: Load | Trace,
    options: SimulateOptions | None = None,
    price: Price | None = None,
) -> Simulation:
    """`simulate` with no I/O. `price` is one replica's."""
    at_price = functools.partial(predict, price=price)
    return _simulate(deployment, load, options or SimulateOptions(), at_price)


def scheduler_config(deployment: Deployment, *, batch: bool) -> SchedulerConfig:
    """How an engine admits requests."""
    # On average a request has produced half of its reply. To hold `reserve_share` of the reply in
    # the mean, it must reserve this fraction of what is left. vLLM reserves nothing: its
    # `reserve_share` stands for the cost of preemption, which the simulator plays out.
    engine = deployment.engine
    return SchedulerConfig(
        reserve_fraction=0 if engine.preempts else 2 * deployment.coefficients.reserve_share - 1,
        in_process_batch=batch and engine.in_process_batch,
    )


def _simulate(
    deployment: Deployment,
    load: Load | Trace,
    options: SimulateOptions,
    estimate_for: Callable[[Deployment, Load], Estimate],
) -> Simulation:
    if options.lengths != "fixed":
        if isinstance(load, Trace):
            raise InputError("A trace has its own lengths; drop --lengths.", field="lengths")
        load = dataclasses.replace(load, lengths=options.lengths, spread=options.spread)
    requests, notes = _requests(load, options)
    longest = _longest_served(deployment, load, requests, options)
    estimate = estimate_for(deployment, longest)
    too_long = (requests.total > estimate.max_context) & estimate.fits
    served = requests.only(~too_long & estimate.fits)
    outcome = play(
        start_server(deployment, longest).replica,
        scheduler_config(deployment, batch=bool(longest.batch)),
        served,
        num_replicas=int(options.replicas),
        progress=options.progress,
    )

    num_requests, num_too_long = too_long.size, int(too_long.sum())
    summary = summarize(
        outcome.sent_s,
        outcome.first_token_s,
        outcome.end_s,
        served.cached + served.prefill - longest.context_tokens,
        served.output,
        ttft_limit_s=options.ttft_limit_s,
        tpot_limit_s=options.tpot_limit_s,
    )
    warnings = [*(load.warnings if isinstance(load, Trace) else ()), *estimate.warnings]
    if num_too_long:
        warnings.append(_too_long_warning(estimate, requests, num_too_long))
    all_sent_on_time = served.sent_s.size == served.output.size  # none waited for a reply
    overloaded = all_sent_on_time and _queue_grows(outcome)
    if overloaded:
        warnings.append(
            "Overloaded: the queue was still growing when arrivals stopped, so waits would be "
            "longer in a longer run. "
            f"This run served {show_number(summary.requests_per_s)} requests/s."
        )
    within_target = None
    if summary.goodput_per_s is not None:
        within_target = round(summary.goodput_per_s * summary.duration_s) / num_requests
    usd_per_hour = estimate.usd_per_hour and estimate.usd_per_hour * options.replicas
    facts: dict[str, Any] = summary.values() | {
        name: getattr(estimate, name) for name in _FROM_ESTIMATE
    }
    facts.update(requests=num_requests, failed=num_requests - summary.requests)
    return Simulation(
        **facts,
        replicas=options.replicas,
        too_long=num_too_long,
        within_target=within_target,
        overloaded=overloaded,
        preemptions=outcome.preemptions,
        recomputed_tokens=outcome.recomputed_tokens,
        peak_queued=outcome.peak_queued,
        peak_cache_use=outcome.peak_cache_use,
        usd_per_hour=usd_per_hour,
        usd_per_million_tokens=usd_per_million(usd_per_hour, summary.total_tok_s),
        timeline=outcome.timeline,
        notes=(*notes, *estimate.notes),
        warnings=tuple(warnings),
        estimate=estimate,
        load=load,
        options=options,
    )


def _requests(load: Load | Trace, options: SimulateOptions) -> tuple[Requests, list[str]]:
    """What is sent, and notes on how it was chosen."""
    if isinstance(load, Trace):
        requests = Requests(
            sent_s=load.arrival_s,
            cached=load.cached_tokens,
            prefill=load.input_tokens - load.cached_tokens,
            output=load.output_tokens,
        )
        return requests, list(load.notes)
    requests = draw(load, int(options.seed))
    notes = [_lengths_note(load.lengths, load.length_spread)]
    if not (load.requests or load.batch):
        template = "The run is {count:,} requests long; set {requests} to change that."
        notes.append(remark(template, count=requests.output.size))
    return requests, notes


def _lengths_note(lengths: str, spread: float) -> str:
    if lengths == "uniform":
        return f"Lengths are uniform, up to {spread:.0%} either side of their means."
    if lengths == "lognormal":
        return f"Lengths are lognormal, with a deviation of {spread:.0%} of their means."
    return remark("Every request has the same lengths; real tails are longer (see {lengths}).")


def _longest_served(
    deployment: Deployment, load: Load | Trace, requests: Requests, options: SimulateOptions
) -> Load:
    """The load for which a replica is started: its longest request, with the longest prompt."""
    given = load if isinstance(load, Load) else Load(prefix_hit=load.load().prefix_hit)
    batch = given.batch and math.ceil(given.batch / options.replicas)
    one_replica = dataclasses.replace(
        given, users=None, rate=None, batch=batch, requests=None, lengths="fixed", spread=None
    )
    if isinstance(load, Load) and load.lengths == "fixed":
        return one_replica
    totals = requests.total - one_replica.context_tokens
    inputs = totals - requests.output

    def up_to(length: int) -> Load:
        """The load of this total length, with the longest prompt of any request within it."""
        prompt = int(inputs.max(where=totals <= length, initial=1))
        return dataclasses.replace(
            one_replica, input_tokens=prompt, output_tokens=min(length - prompt, MAX_TOKENS)
        )

    def fits(length: int) -> bool:
        return start_server(deployment, up_to(length)).fits

    # As in `estimate`, mean lengths past the model's limit are only a warning.
    asked = load.total_tokens if isinstance(load, Load) else 0
    limit = deployment.setup.max_context or max(
        deployment.model.max_context or _ANY_LENGTH_TOKENS, asked
    )
    limit = max(limit - one_replica.context_tokens, 2)
    lengths = np.unique(totals[totals <= limit]).tolist() or [limit]
    if deployment.setup.max_context or fits(lengths[-1]):
        return up_to(lengths[-1])
    num_fitting = bisect_left(lengths, True, key=lambda length: not fits(length))
    return up_to(lengths[max(num_fitting - 1, 0)])


def _too_long_warning(estimate: Estimate, requests: Requests, num_too_long: int) -> str:
    longest_tokens = int(requests.total.max())
    model_limit = estimate.deployment.model.max_context
    if estimate.deployment.setup.max_context:
        cause = "{max_context}"
    elif model_limit and longest_tokens > model_limit:
        cause = "the longest that the cache and the model's limit of {model_limit:,} allow"
    else:
        cause = "the longest that the cache holds"
    return remark(
        "{failed:,} of {sent} failed for being over {limit:,} tokens (" + cause + "); "
        "the longest has {longest:,}. Latencies and speeds leave them out.",
        failed=num_too_long,
        sent=plural(requests.output.size, "request"),
        limit=estimate.max_context,
        model_limit=model_limit,
        longest=longest_tokens,
    )


def _queue_grows(outcome: Outcome) -> bool:
    """Whether the queue grew markedly, and never emptied in the second half of the arrivals."""
    num_requests = outcome.sent_s.size
    if num_requests < 4 or not outcome.sent_s[-1]:
        return False
    # For each arrival, the earlier requests that were still waiting for their first token.
    num_answered = np.searchsorted(np.sort(outcome.first_token_s), outcome.sent_s)
    num_ahead = np.arange(num_requests) - num_answered
    _, second_quarter, third_quarter, last_quarter = np.array_split(num_ahead, 4)
    margin = max(_MIN_GROWTH_REQUESTS, _MIN_GROWTH_SHARE * num_requests)
    grew = last_quarter.mean() > _GROWTH_RATIO * second_quarter.mean() + margin
    return bool(grew and third_quarter.min() > 0 and last_quarter.min() > 0)
