"""Percentiles under real traffic, from a scheduler played on the predictor's step time."""

import dataclasses
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import field
from typing import Any

import numpy as np

from tokroof.analysis import run_remarks
from tokroof.analysis.fixes import find_fixes
from tokroof.analysis.misses import MissCounter, TailCounter, TargetMissedError
from tokroof.analysis.packing import Bill, Offer, Unit, rent
from tokroof.benchmark.metrics import Latency, Summary, summarize
from tokroof.core.display import Displayed
from tokroof.core.estimate import Estimate, Fix
from tokroof.core.frozen import frozen
from tokroof.core.predict import predict
from tokroof.core.server import start_server
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import MAX_TOKENS, Load, check_lengths
from tokroof.core.specs.price import Price
from tokroof.core.specs.setup import Setup
from tokroof.engines.resolve import DeviceLike, ModelLike, deploy
from tokroof.errors import InputError
from tokroof.inputs.hardware.prices import stale_note
from tokroof.inputs.traces import Trace, TraceLike, read_trace
from tokroof.simulator.cluster import Moment, Outcome, Replies, play
from tokroof.simulator.overload import find_overload
from tokroof.simulator.pools import Passage
from tokroof.simulator.requests import Requests, draw, of_trace
from tokroof.simulator.routing import check_routing
from tokroof.simulator.scheduler import SchedulerConfig
from tokroof.units import check_count, check_range, usd_per_million

MAX_REPLICAS = 4096
_FROM_ESTIMATE = (
    "model",
    "gpu",
    "gpu_count",
    "total_gpus",
    "dp",
    "prefill_workers",
    "decode_workers",
    "engine",
    "weights",
    "kv_dtype",
    "max_context",
    "max_seqs",
    "token_budget",
    "memory_fraction",
    "fits",
    "kv_capacity_tokens",
)
_MAX_SEED = 2**32
_LIMIT_RANGE_S = (1e-6, 1e6)
_ANY_LENGTH_TOKENS = 3 * MAX_TOKENS  # the longest context, input and output together


@frozen(slots=True, kw_only=True)
class SimulateOptions:
    """How a load is played. Its rate, users or batch is for all replicas together."""

    replicas: int = 1
    lengths: str = "fixed"  # any other replaces the load's `lengths`, and `spread` its `spread`
    spread: float | None = None
    seed: int = 0
    ttft_limit_s: float | None = None  # for goodput
    tpot_limit_s: float | None = None
    e2e_limit_s: float | None = None
    routing: str = "least-loaded"  # or prefix
    progress: Callable[[int, int], None] | None = None  # called with (requests done, total)

    def __post_init__(self) -> None:
        check_count("replicas", self.replicas, 1, MAX_REPLICAS)
        check_count("seed", self.seed, 0, _MAX_SEED)
        check_range("ttft", self.ttft_limit_s, *_LIMIT_RANGE_S)
        check_range("tpot", self.tpot_limit_s, *_LIMIT_RANGE_S)
        check_range("e2e", self.e2e_limit_s, *_LIMIT_RANGE_S)
        check_lengths(self.lengths, self.spread)
        check_routing(self.routing)

    @property
    def limits_s(self) -> dict[Latency, float]:
        """The limits that are set, by the latency's name."""
        limits_s: dict[Latency, float | None] = {
            "ttft_ms": self.ttft_limit_s,
            "tpot_ms": self.tpot_limit_s,
            "e2e_ms": self.e2e_limit_s,
        }
        return {name: limit_s for name, limit_s in limits_s.items() if limit_s}


@frozen(kw_only=True)
class Simulation(Summary, Displayed):
    """One run, over all replicas. Where the model doesn't fit, every request fails."""

    model: str
    gpu: str
    gpu_count: int  # this and the limits are one replica's, or one decode worker's
    total_gpus: int = 0  # of all replicas
    dp: int = 1
    prefill_workers: int = 0  # of one replica, which is then a whole disaggregated system; else 0
    decode_workers: int = 0
    replicas: int
    routing: str = "least-loaded"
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
    overloaded: bool  # the queue kept growing, to the end of the arrivals or for a long stretch
    prefix_hit_rate: float | None = None  # the cached share of the served prompts' tokens
    preemptions: int
    recomputed_tokens: int
    ttft_parts_ms: dict[str, float] | None = None  # prefill, transfer and decode_wait
    peak_queued: int  # at any one replica
    peak_cache_use: float
    usd_per_hour: float | None  # all replicas
    usd_per_million_tokens: float | None  # output tokens
    usd_per_million_all_tokens: float | None = None  # whole prompts and output
    price: Price | None  # of one instance, which may hold several replicas
    instances: int | None = None  # None without a `price`
    basis: str | None  # of the step times: a key of `ranges.BASES`
    timeline: tuple[Moment, ...]
    fixes: tuple[Fix, ...] = ()
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    estimate: Estimate = field(repr=False, compare=False)  # for the longest request served
    load: Load | Trace = field(repr=False, compare=False)
    options: SimulateOptions = field(repr=False, compare=False)

    def latency_ms(self, latency: Latency, percentile: float | None = None) -> float:
        """A percentile or the mean, over all requests. A rejected one is infinitely slow."""
        sample = self.samples[latency]
        if not sample.size or percentile is None:
            return math.inf if self.failed else float(sample.sum() / max(sample.size, 1))
        place = percentile / 100 * (sample.size + self.failed - 1)
        if place > sample.size - 1:
            return math.inf
        return float(np.quantile(sample, place / max(sample.size - 1, 1)))

    def meets(self, percentile: float | None = None) -> bool:
        """Whether each `latency_ms` is within its limit in the options."""
        limits_s = self.options.limits_s.items()
        return all(self.latency_ms(name, percentile) <= limit * 1e3 for name, limit in limits_s)


def simulate(
    model: ModelLike,
    gpu: DeviceLike,
    load: Load | Trace | TraceLike | None = None,
    setup: Setup | None = None,
    *,
    options: SimulateOptions | None = None,
) -> Simulation:
    """Play a load, a trace, a trace file or a DataFrame against the engine's scheduler."""
    deployment = deploy(model, gpu, setup, load if isinstance(load, Load) else None)
    options = options or SimulateOptions()
    if not isinstance(load, Load | Trace):
        load = Load() if load is None else read_trace(load)
    bill = _own_bill(deployment, options) or rent(
        deployment.device, deployment.total_gpus, int(options.replicas), deployment.setup.prices
    )
    result = _Run(deployment, load, options).simulate(bill)
    if stale := result.price and stale_note([result.price]):
        result = dataclasses.replace(result, notes=(*result.notes, stale))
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
    """`simulate` with no I/O. The replicas are packed into instances of `price`."""
    options = options or SimulateOptions()
    bill = _own_bill(deployment, options)
    if price and not bill:
        unit = Unit(price.gpu_count, Bill(price.usd_per_hour, price=price))
        bill = Offer(deployment.device, deployment.total_gpus, (unit,)).bill(options.replicas)
    return _Run(deployment, load, options).simulate(bill)


def prove(
    deployment: Deployment, load: Load | Trace, options: SimulateOptions, percentile: float | None
) -> Simulation | None:
    """The run, if it `meets` the options' limits. Otherwise None, as soon as that is certain."""
    run = _Run(deployment, load, options)
    misses = MissCounter(run.requests, options.limits_s, percentile)
    try:
        result = run.simulate(_own_bill(deployment, options), misses.add)
    except TargetMissedError:
        return None
    return result if result.meets(percentile) else None


def unless_tail_misses(
    deployment: Deployment, load: Load, options: SimulateOptions, percentile: float, warm_up: int
) -> Simulation | None:
    """The run, or None once the percentile after the warm-up is sure to miss a limit.

    A run of conversations is played whole, since its warm-up isn't its first rows.
    """
    run = _Run(deployment, load, options)
    misses = TailCounter(
        run.requests,
        options.limits_s,
        percentile=percentile,
        warm_up=warm_up,
        max_tokens=run.estimate.max_context,
    )
    try:
        return run.simulate(None, misses.add if load.turns == 1 else None)
    except TargetMissedError:
        return None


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


def _own_bill(deployment: Deployment, options: SimulateOptions) -> Bill | None:
    """The bill at the user's own price, which is one replica's."""
    price = deployment.setup.price
    return Bill(price).times(int(options.replicas)) if price else None


def _ttft_parts_ms(passage: Passage | None, num_served: int) -> dict[str, float] | None:
    if not (passage and num_served):
        return None
    sums_s = passage._asdict().items()
    return {name.removesuffix("_s"): 1e3 * seconds / num_served for name, seconds in sums_s}


class _Run:
    """Some requests, and a replica that was started for the longest of them that it can serve."""

    def __init__(
        self, deployment: Deployment, load: Load | Trace, options: SimulateOptions
    ) -> None:
        if options.lengths != "fixed":
            if isinstance(load, Trace):
                raise InputError("A trace has its own lengths; drop --lengths.", field="lengths")
            load = dataclasses.replace(load, lengths=options.lengths, spread=options.spread)
        self.deployment, self.load, self.options = deployment, load, options
        self.requests = of_trace(load) if isinstance(load, Trace) else draw(load, int(options.seed))
        self.longest = _longest_served(deployment, load, self.requests, options)
        self.estimate = predict(deployment, self.longest)
        self.replica = start_server(deployment, self.longest).replica

    def simulate(
        self, bill: Bill | None, check: Callable[[Replies], None] | None = None
    ) -> Simulation:
        """Play the requests and sum up. `check` sees the replies as they end."""
        requests, estimate, options = self.requests, self.estimate, self.options
        outcome = self._play(check)
        rows, sent_s, first_token_s, end_s = outcome.replies
        is_served = ~np.isnan(end_s)
        context_tokens = self.longest.context_tokens
        given_tokens = requests.cached[rows] - context_tokens
        input_tokens = given_tokens + requests.prefill[rows]
        summary = summarize(
            sent_s,
            first_token_s,
            end_s,
            input_tokens,
            requests.output[rows],
            ttft_limit_s=options.ttft_limit_s,
            tpot_limit_s=options.tpot_limit_s,
            e2e_limit_s=options.e2e_limit_s,
        )
        facts: dict[str, Any] = summary.values() | {
            name: getattr(estimate, name) for name in _FROM_ESTIMATE
        }
        facts.update(requests=requests.count, failed=requests.count - int(is_served.sum()))
        facts["total_gpus"] *= int(options.replicas)

        notes, warnings = self._remarks()
        if too_long := facts["failed"] if estimate.fits else 0:
            warnings.append(run_remarks.too_long_warning(estimate, requests.total[rows], too_long))
        overload = None
        if not requests.is_closed_loop:
            overload = find_overload(sent_s[is_served], first_token_s[is_served])
        if overload:
            warnings.append(run_remarks.overload_warning(overload, summary.requests_per_s))

        within_target = hit_rate = None
        if summary.goodput_per_s is not None:
            within_target = round(summary.goodput_per_s * summary.duration_s) / requests.count
        if is_served.any():
            hit_tokens = outcome.hit_tokens + given_tokens[is_served].sum()
            hit_rate = float(hit_tokens / input_tokens[is_served].sum())
        prompt_tok_s = summary.requests_per_s * (context_tokens + (summary.input_tokens or 0))
        usd_per_hour = bill.usd_per_hour if bill else None
        # Few measurements have prefix hits.
        basis = "relatives" if hit_rate and estimate.basis == "measured" else estimate.basis
        return Simulation(
            **facts,
            replicas=options.replicas,
            routing=options.routing,
            too_long=too_long,
            within_target=within_target,
            overloaded=bool(overload),
            prefix_hit_rate=hit_rate,
            preemptions=outcome.preemptions,
            recomputed_tokens=outcome.recomputed_tokens,
            ttft_parts_ms=_ttft_parts_ms(outcome.passage, int(is_served.sum())),
            peak_queued=outcome.peak_queued,
            peak_cache_use=outcome.peak_cache_use,
            usd_per_hour=usd_per_hour,
            usd_per_million_tokens=usd_per_million(usd_per_hour, summary.total_tok_s),
            usd_per_million_all_tokens=usd_per_million(
                usd_per_hour, prompt_tok_s + summary.total_tok_s
            ),
            price=bill.price if bill else None,
            instances=bill.instances if bill and bill.price else None,
            basis=basis,
            timeline=outcome.timeline,
            notes=tuple(notes),
            warnings=tuple(warnings),
            estimate=estimate,
            load=self.load,
            options=options,
        )

    def _play(self, check: Callable[[Replies], None] | None) -> Outcome:
        requests, progress, num_done = self.requests, self.options.progress, 0

        def watch(replies: Replies) -> None:
            nonlocal num_done
            num_done += replies.rows.size
            if progress:
                progress(num_done, requests.count)
            if check:
                check(replies)

        return play(
            self.replica,
            scheduler_config(self.deployment, batch=bool(self.longest.batch)),
            requests if self.estimate.fits else dataclasses.replace(requests, count=0),
            num_replicas=int(self.options.replicas),
            routing=self.options.routing,
            max_tokens=self.estimate.max_context,
            watch=watch,
        )

    def _remarks(self) -> tuple[list[str], list[str]]:
        """The notes and warnings that don't depend on how the run goes."""
        load, requests, layout = self.load, self.requests, self.replica.kv_layout
        if isinstance(load, Trace):
            notes, warnings = list(load.notes), list(load.warnings)
        else:
            notes, warnings = run_remarks.load_notes(load, requests), []
        notes += run_remarks.cache_notes(load, layout)
        warnings += run_remarks.cache_warnings(load, requests, self.estimate, layout)
        has_ranks = self.replica.prefill_worker.dp > 1
        if self.options.replicas > 1 or has_ranks or self.estimate.prefill_workers > 1:
            # Every replica soon has a prefix that all requests share, however they are routed.
            differ = isinstance(load, Trace) or load.turns > 1
            may_gain_hits = bool(differ and requests.prefixes and layout.reuses_prefix)
            notes.append(
                run_remarks.routing_note(self.options.routing, may_gain_hits=may_gain_hits)
            )
        takes_turns = self.replica.limits.ranks_in_turn and self.options.routing != "prefix"
        if self.replica.pools or (has_ranks and not takes_turns):
            notes.append("Workers and attention ranks get their requests as replicas do.")
        elif has_ranks:
            notes.append("A replica's attention ranks take its requests in turn.")
        return [*notes, *self.estimate.notes], [*warnings, *self.estimate.warnings]


def _longest_served(
    deployment: Deployment, load: Load | Trace, requests: Requests, options: SimulateOptions
) -> Load:
    """The load for which a replica is started: its longest request, with the longest prompt."""
    given = load if isinstance(load, Load) else Load(prefix_hit=load.load().prefix_hit)
    one_replica = Load(
        input_tokens=given.longest_prefill_tokens,
        output_tokens=given.output_tokens,
        context_tokens=given.context_tokens,
        prefix_hit=given.prefix_hit,
        batch=given.batch and math.ceil(given.batch / options.replicas),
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
