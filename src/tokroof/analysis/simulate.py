"""Percentiles under real traffic, from a scheduler played on the predictor's step time."""

import dataclasses
import functools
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
from tokroof.core.server import start_server
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import MAX_TOKENS, Load
from tokroof.core.specs.price import Price
from tokroof.core.specs.setup import Setup
from tokroof.engines.resolve import DeviceLike, ModelLike, deploy
from tokroof.errors import InputError
from tokroof.inputs.files import StrPath
from tokroof.inputs.traces import Trace, read_trace
from tokroof.simulator.cluster import Moment, Outcome, play
from tokroof.simulator.requests import Requests, draw
from tokroof.simulator.scheduler import Rules
from tokroof.units import check_count, check_range, plural, show_number, usd_per_million

MAX_REPLICAS = 4096
SPREADS = {"fixed": 0.0, "uniform": 0.5, "lognormal": 1.0}  # each distribution's default
_FROM_ESTIMATE = (
    "model", "gpu", "gpu_count", "engine", "weights", "kv_dtype", "max_context", "max_seqs",
    "token_budget", "memory_fraction", "fits", "kv_capacity_tokens", "basis", "price",
)  # fmt: skip


@dataclass(frozen=True, slots=True, kw_only=True)
class SimulateOptions:
    """How a load is played. Its rate, users or batch is for all replicas together."""

    replicas: int = 1
    lengths: str = "fixed"  # or uniform or lognormal, about the load's mean lengths
    spread: float | None = None  # of the mean: uniform's half-width, lognormal's deviation
    seed: int = 0
    ttft_limit_s: float | None = None  # for goodput
    tpot_limit_s: float | None = None
    progress: Callable[[int, int], None] | None = None  # given requests done, and in all

    def __post_init__(self) -> None:
        check_count("replicas", self.replicas, 1, MAX_REPLICAS)
        check_count("seed", self.seed, 0, 2**32)
        check_range("ttft", self.ttft_limit_s, 1e-6, 1e6)
        check_range("tpot", self.tpot_limit_s, 1e-6, 1e6)
        if self.lengths not in SPREADS:
            raise InputError(
                f"--lengths is {self.lengths!r:.40}; choose {', '.join(SPREADS)}.", field="lengths"
            )
        if self.spread and self.lengths == "fixed":
            raise InputError("--spread needs --lengths uniform or lognormal.", field="spread")
        check_range("spread", self.spread, 0, 1 if self.lengths == "uniform" else 10)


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
    model: ModelLike, gpu: DeviceLike, load: Load | Trace | StrPath | None = None,
    setup: Setup | None = None, *, options: SimulateOptions | None = None,
) -> Simulation:  # fmt: skip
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
    deployment: Deployment, load: Load | Trace, options: SimulateOptions | None = None,
    price: Price | None = None,
) -> Simulation:  # fmt: skip
    """`simulate` with no I/O. `price` is one replica's."""
    at_price = functools.partial(predict, price=price)
    return _simulate(deployment, load, options or SimulateOptions(), at_price)


def scheduler_rules(d: Deployment, batch: bool) -> Rules:
    """How an engine admits requests."""
    # A request holds half of its reply on average, so a mean of `reserve_share` means reserving
    # this much of the rest. vLLM reserves nothing: its share stands for the cost of preemption.
    reserve = 0 if d.engine.preempts else 2 * d.coefficients.reserve_share - 1
    return Rules(reserve, batch and d.engine.in_process_batch)


def _simulate(
    d: Deployment, load: Load | Trace, options: SimulateOptions,
    estimate: Callable[[Deployment, Load], Estimate],
) -> Simulation:  # fmt: skip
    requests, notes = _requests(load, options)
    longest = _longest_served(d, load, requests, options)
    e = estimate(d, longest)
    too_long = (requests.total > e.max_context) & e.fits
    served = requests.only(~too_long & e.fits)
    rules = scheduler_rules(d, bool(longest.batch))
    machine = start_server(d, longest).replica
    outcome = play(machine, rules, served, int(options.replicas), options.progress)

    count = too_long.size
    summary = summarize(
        outcome.sent_s,
        outcome.first_s,
        outcome.end_s,
        served.cached + served.prompt - longest.context_tokens,
        served.output,
        ttft_limit_s=options.ttft_limit_s,
        tpot_limit_s=options.tpot_limit_s,
    )
    warnings = [*(load.warnings if isinstance(load, Trace) else ()), *e.warnings]
    if too_long.any():
        warnings.append(_too_long(e, int(too_long.sum()), count, int(requests.total.max())))
    if overloaded := served.sent_s.size == served.output.size and _queue_grows(outcome):
        warnings.append(
            "Overloaded: the queue was still growing when arrivals stopped, so a longer run "
            f"would wait longer. It served {show_number(summary.requests_per_s)} requests/s."
        )
    goodput = summary.goodput_per_s
    usd_per_hour = e.usd_per_hour and e.usd_per_hour * options.replicas
    facts: dict[str, Any] = summary.values() | {name: getattr(e, name) for name in _FROM_ESTIMATE}
    facts.update(requests=count, failed=count - summary.requests)
    return Simulation(
        **facts,
        replicas=options.replicas,
        too_long=int(too_long.sum()),
        within_target=None if goodput is None else round(goodput * summary.duration_s) / count,
        overloaded=overloaded,
        preemptions=outcome.preemptions,
        recomputed_tokens=outcome.recomputed_tokens,
        peak_queued=outcome.peak_queued,
        peak_cache_use=outcome.peak_cache_use,
        usd_per_hour=usd_per_hour,
        usd_per_million_tokens=usd_per_million(usd_per_hour, summary.total_tok_s),
        timeline=outcome.timeline,
        notes=(*notes, *e.notes),
        warnings=tuple(warnings),
        estimate=e,
        load=load,
        options=options,
    )


def _requests(load: Load | Trace, options: SimulateOptions) -> tuple[Requests, list[str]]:
    """What is sent, and notes on how it was chosen."""
    if isinstance(load, Trace):
        if options.lengths != "fixed":
            raise InputError("A trace has its own lengths; drop --lengths.", field="lengths")
        prompt = load.input_tokens - load.cached_tokens
        requests = Requests(load.arrival_s, load.cached_tokens, prompt, load.output_tokens)
        return requests, list(load.notes)
    spread = SPREADS[options.lengths] if options.spread is None else options.spread
    requests = draw(load, options.lengths, spread, int(options.seed))
    notes = {
        "fixed": ["Every request has the same lengths; real tails are longer (see --lengths)."],
        "uniform": [f"Lengths are uniform, up to {spread:.0%} either side of their means."],
        "lognormal": [f"Lengths are lognormal, with a deviation of {spread:.0%} of their means."],
    }[options.lengths]
    if not (load.requests or load.batch):
        notes.append(f"The run is {requests.output.size:,} requests long; set --requests.")
    return requests, notes


def _longest_served(
    d: Deployment, load: Load | Trace, requests: Requests, options: SimulateOptions
) -> Load:
    """The load for which a replica is started: its longest request, with the longest prompt."""
    given = load if isinstance(load, Load) else Load(prefix_hit=load.load().prefix_hit)
    batch = given.batch and -(-given.batch // options.replicas)
    one = dataclasses.replace(given, users=None, rate=None, batch=batch, requests=None)
    if isinstance(load, Load) and options.lengths == "fixed":
        return one
    totals = requests.total - one.context_tokens
    inputs = totals - requests.output

    def up_to(length: int) -> Load:
        prompt = int(inputs.max(where=totals <= length, initial=1))
        return dataclasses.replace(
            one, input_tokens=prompt, output_tokens=min(length - prompt, MAX_TOKENS)
        )

    # As in `estimate`, mean lengths past the model's limit are only a warning.
    asked = load.total_tokens if isinstance(load, Load) else 0
    limit = d.setup.max_context or max(d.model.max_context or 3 * MAX_TOKENS, asked)
    limit = max(limit - one.context_tokens, 2)
    lengths = np.unique(totals[totals <= limit]).tolist() or [limit]
    if d.setup.max_context or start_server(d, up_to(lengths[-1])).fits:
        return up_to(lengths[-1])
    fitting = bisect_left(lengths, True, key=lambda length: not start_server(d, up_to(length)).fits)
    return up_to(lengths[max(fitting - 1, 0)])


def _too_long(e: Estimate, count: int, of: int, longest_tokens: int) -> str:
    stated = e.deployment.model.max_context
    if e.deployment.setup.max_context:
        cause = "--max-context"
    elif stated and longest_tokens > stated:
        cause = f"the longest that the cache and the model's limit of {stated:,} allow"
    else:
        cause = "the longest that the cache holds"
    return (
        f"{count:,} of {plural(of, 'request')} failed for being over {e.max_context:,} tokens "
        f"({cause}); the longest has {longest_tokens:,}. They are in no other figure."
    )


def _queue_grows(outcome: Outcome) -> bool:
    """Whether late arrivals found far more requests ahead of them than early ones, never none."""
    size = outcome.sent_s.size
    if size < 4 or not outcome.sent_s[-1]:
        return False
    ahead = np.arange(size) - np.searchsorted(np.sort(outcome.first_s), outcome.sent_s)
    _, second, third, last = np.array_split(ahead, 4)
    grew = last.mean() > 1.5 * second.mean() + max(10, size / 200)  # steady growth is 7 to 3
    return bool(grew and third.min() > 0 and last.min() > 0)
