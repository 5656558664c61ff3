"""Targets under a recorded trace: searched for on stretches, and proved on the whole."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from tokroof.analysis.planning.request import Target
from tokroof.analysis.planning.result import Simulated
from tokroof.analysis.planning.simulated_sizing import (
    SimulatedSizer,
    latencies,
    served_percent,
    summary,
)
from tokroof.analysis.planning.sizing import Latency, ReplicaBound, Sizer, slow_ratios
from tokroof.analysis.planning.stretches import (
    Sample,
    busiest,
    for_stretches,
    shares_prefixes,
    stratified_sample,
    stretch_size,
)
from tokroof.analysis.planning.variants import Variant
from tokroof.analysis.simulate import MAX_REPLICAS, SimulateOptions, prove, simulate_deployment
from tokroof.core.batching import Served
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load
from tokroof.inputs.traces import Trace

LONG_TRACE_REQUESTS = 20_000  # a longer trace is played whole only for what the answer rests on
# The closed form screens variants on the busiest run of this many times the misses allowed. It
# takes a load to be steady, so the run must also outlast a queue that the target permits.
_PEAK_TIMES_MISSES, _LEAST_PEAK_S, _PEAK_TIMES_WAIT = 10, 600, 50
_SAMPLE_ERROR = 1.1  # a short trace is played whole unless its stretches miss by this much
_CLEAR_MISS = 1.5  # stretches that miss a limit by this much refute a count on a long trace
_CLEARLY_BETTER = 0.8  # after a failed proof, a sibling must beat its excess by this ratio
_REHEARSED_SHARE = 0.1  # of a long trace, which is played before all of it is
_LEAST_SHARED_TOKENS = 256  # a shorter mean prefix would be lost in rounding to whole blocks
_SPEEDUP_BISECTIONS = 5
_HOUR_STRETCHES = 4  # an hour of a long trace is judged on its busiest run of this many stretches


class Replays:
    """A trace, and the runs of it so far. Sizers for other targets share them."""

    def __init__(self, trace: Trace, percent: float | None, routing: str) -> None:
        self.trace, self.percent, self.routing = trace, percent, routing
        self.sample: Sample = stratified_sample(trace)
        # For hardware that missed a target on the whole trace, its excess on the stretches.
        self.refuted: dict[Hashable, float] = {}
        self._whole: dict[tuple[Deployment, int, float], Simulated] = {}
        self._sampled: dict[tuple[Trace, Deployment, int, float], Simulated] = {}

    def sampled(self, deployment: Deployment, replicas: int, speedup: float) -> Simulated:
        """The whole trace's latencies, as its stretches foretell them."""
        key = deployment, replicas, speedup
        if self.sample.weights is None:
            return self.whole(*key)
        return self._play(self.sample, *key)

    def rehearsed(self, deployment: Deployment, replicas: int, speedup: float) -> Latency:
        """The same from many more stretches, which foretell a long trace's tail far better."""
        return Latency.of(self._play(self._large_sample, deployment, replicas, speedup))

    @functools.cached_property
    def _large_sample(self) -> Sample:
        return stratified_sample(self.trace, _REHEARSED_SHARE)

    def _play(
        self, sample: Sample, deployment: Deployment, replicas: int, speedup: float
    ) -> Simulated:
        key = sample.trace, deployment, replicas, speedup
        if key not in self._sampled:
            options = SimulateOptions(replicas=replicas, routing=self.routing)
            run = simulate_deployment(deployment, faster(sample.trace, speedup), options)
            figures = summary(run, sample.latencies(run, self.percent))
            self._sampled[key] = dataclasses.replace(figures, overloaded=False)
        return self._sampled[key]

    def whole(self, deployment: Deployment, replicas: int, speedup: float) -> Simulated:
        key = deployment, replicas, speedup
        if key not in self._whole:
            options = SimulateOptions(replicas=replicas, routing=self.routing)
            run = simulate_deployment(deployment, faster(self.trace, speedup), options)
            self._whole[key] = summary(run, latencies(run, self.percent))
        return self._whole[key]

    def unless_missed(
        self, deployment: Deployment, speedup: float, limits: SimulateOptions
    ) -> Simulated | None:
        """`whole`, or None as soon as the run is sure to miss these limits."""
        key = deployment, limits.replicas, speedup
        if key not in self._whole and (
            run := prove(deployment, faster(self.trace, speedup), limits, self.percent)
        ):
            self._whole[key] = summary(run, latencies(run, self.percent))
        return self._whole.get(key)


def faster(trace: Trace, speedup: float) -> Trace:
    return dataclasses.replace(trace, arrival_s=trace.arrival_s / speedup)


def mean_load(trace: Trace, max_context: int) -> Load:
    """A trace's means as a steady load, rounded so that they can be typed."""
    mean = trace.load()
    shared = math.floor(mean.prefix_hit * mean.input_tokens) if shares_prefixes(trace) else 0
    shared = shared if shared >= _LEAST_SHARED_TOKENS else 0
    return dataclasses.replace(
        mean,
        rate=float(f"{mean.rate:.4g}"),
        prefix_hit=0 if shared else round(mean.prefix_hit, 3),
        shared_prefix_tokens=shared,
        output_tokens=min(mean.output_tokens, max_context - mean.input_tokens),  # both are rounded
        requests=None,
    )


@dataclass(frozen=True, kw_only=True)
class TraceSizer(SimulatedSizer):
    """Only the simulator decides, on all of the trace. `load` holds the trace's means.

    Without `proves`, the stretches decide.
    """

    replays: Replays  # of the requests that aren't rejected
    max_context: int

    @property
    def is_long(self) -> bool:
        return self.replays.trace.requests > LONG_TRACE_REQUESTS

    @property
    def most_gpu_types(self) -> int:
        return 1 if self.is_long else super().most_gpu_types

    @property
    def quickly(self) -> Self:
        return dataclasses.replace(self, proves=False) if self.is_long else self

    @property
    def _leeway(self) -> float:
        is_sampled = self.replays.sample.weights is not None
        return _SAMPLE_ERROR if is_sampled and not self.is_long else 1

    @functools.cached_property
    def _peak(self) -> Sizer:
        """The means at the trace's peak. They are hopeful, so that they rule out only the slow."""
        trace, target = self.replays.trace, self.target
        share = _PEAK_TIMES_MISSES * target.allowed_misses if target.percentile else 1
        least_s = max(_LEAST_PEAK_S, _PEAK_TIMES_WAIT * (target.ttft_s or target.e2e_s or 0))
        peak = busiest(trace, max(math.ceil(share * trace.requests), 2))
        while peak is not trace and peak.arrival_s[-1] < least_s:
            peak = busiest(trace, 2 * peak.requests)
        load = dataclasses.replace(mean_load(peak, self.max_context), arrivals="even")
        return Sizer(load, target)

    @property
    def screen(self) -> Sizer:
        return self._peak

    def _at_peak(self, amount: float) -> float:
        return self._peak.asked * amount / self.asked

    def _speedup(self, amount: float) -> float:
        return round(amount / self.asked, 12)

    def simulate_args(self, replicas: int) -> tuple[str, ...]:
        return "--replicas", str(replicas), "--routing", self.routing

    def _long_prefill_tokens(self) -> float:
        trace = self.replays.trace
        left = trace.input_tokens - trace.cached_tokens
        percent = self.target.percentile
        return float(np.percentile(left, percent, method="lower") if percent else left.mean())

    def least_replicas(self, deployment: Deployment) -> int:
        return max(self._peak.least_replicas(deployment), self._fewest_that_keep_up(deployment))

    def _fewest_that_keep_up(self, deployment: Deployment) -> int:
        """A short trace may end before a queue shows, but the month that repeats it doesn't."""
        return math.floor(self.asked / self.capacity(deployment)) + 1

    def simulated(self, deployment: Deployment, replicas: int) -> Simulated:
        run = self.replays.whole(deployment, replicas, 1.0)
        num_rejected = round(run.requests * self.rejected / (1 - self.rejected))
        return dataclasses.replace(run, requests=run.requests + num_rejected, rejected=num_rejected)

    def _tail(self, deployment: Deployment, replicas: int, amount: float) -> Simulated:
        return self.replays.sampled(deployment, replicas, self._speedup(amount))

    def _mean(self, deployment: Deployment, replicas: int, amount: float) -> Latency:
        served = self._served_at_most(deployment, replicas)
        assert served
        return Latency.mean(served)

    def _served_at_most(self, deployment: Deployment, replicas: int) -> Served | None:
        return self._peak.served(deployment, self._at_peak(self.with_headroom) / replicas)

    def _leaders(self, reply_s: Mapping[Deployment, float]) -> list[Deployment]:
        """For bursts, also the one with the most capacity."""
        return [*super()._leaders(reply_s), max(reply_s, key=self._peak.capacity)]

    def limits(self, replicas: int) -> SimulateOptions:
        """The target, as the simulator takes it."""
        return SimulateOptions(
            replicas=replicas,
            routing=self.routing,
            ttft_limit_s=self.target.ttft_s,
            tpot_limit_s=self.target.tpot_s,
            e2e_limit_s=self.target.e2e_s,
        )

    def passes(self, deployment: Deployment, replicas: int, amount: float) -> bool:
        """On the whole trace. A queue that keeps growing is a miss where no limit bounds it."""
        run = self.replays.unless_missed(deployment, self._speedup(amount), self.limits(replicas))
        if not run or self.target.excess(*Latency.of(run)) > 1:
            return False
        is_wait_limited = self.target.ttft_s or self.target.e2e_s
        return not run.overloaded or bool(is_wait_limited and amount > self.asked)

    def _slow_end(self, deployment: Deployment, replicas: int) -> tuple[float, Latency]:
        """A slower replica is a faster trace with its latencies stretched: the load and ratios."""
        ratios = slow_ratios(deployment, self.share(replicas))
        return self.asked * ratios.tpot_ms, ratios

    def _seems_safe(self, deployment: Deployment, replicas: int) -> bool:
        amount, ratios = self._slow_end(deployment, replicas)
        if amount / replicas >= self.capacity(deployment):
            return False
        tail = self._tail(deployment, replicas, amount)
        return not tail.overloaded and self.target.excess(*Latency.of(tail).times(ratios)) <= 1

    def is_safe(self, deployment: Deployment, replicas: int) -> bool:
        if not self._seems_safe(deployment, replicas):
            return False
        if not self.proves:
            return True
        amount, ratios = self._slow_end(deployment, replicas)
        # The run with the headroom is at hand, and shows a burst that the stretches may lack.
        speedup = self._speedup(self.with_headroom if self.is_long else amount)
        run = self.replays.whole(deployment, replicas, speedup)
        return self.target.excess(*Latency.of(run).times(ratios)) <= 1

    def meets(self, variant: Variant, deployment: Deployment, replicas: int) -> bool:
        """On the stretches."""
        amount = self.with_headroom
        if replicas > MAX_REPLICAS or not self._peak.holds(
            deployment, self._at_peak(amount) / replicas
        ):
            return False
        mean = self._mean(deployment, replicas, amount)
        if self.must_be_safe(variant):
            # The leaders' runs with the headroom are at hand, and near the slow end's load.
            mean = mean.times(self._slow_end(deployment, replicas)[1])
            if self.target.excess(*mean) > 1:
                return False
        refuted = self.replays.refuted.get(self._hardware(deployment, replicas), math.inf)
        most_excess = min(_CLEARLY_BETTER * refuted, self._leeway)
        return (
            self._is_promising(variant, mean, replicas, amount)
            and self._excess(deployment, replicas, amount) <= most_excess
            and (not self.must_be_safe(variant) or self._seems_safe(deployment, replicas))
        )

    def _hardware(self, deployment: Deployment, replicas: int) -> Hashable:
        """What variants have in common if one's failed proof is to speak for the others."""
        limits = dataclasses.replace(self.target, safe=False)
        budget = None if self.is_long else deployment.setup.token_budget
        return (
            deployment.device,
            deployment.total_gpus,
            deployment.layout.dp,
            budget,
            replicas,
            limits,
        )

    def _is_proved(self, variant: Variant, deployment: Deployment, replicas: int) -> bool:
        amounts = self.with_headroom, self.asked
        if all(self.passes(deployment, replicas, amount) for amount in amounts):
            return not self.must_be_safe(variant) or self.is_safe(deployment, replicas)
        self._refute(deployment, replicas)
        return False

    def _refute(self, deployment: Deployment, replicas: int) -> None:
        if self.replays.sample.weights is not None:
            excess = self._excess(deployment, replicas, self.with_headroom)
            self.replays.refuted[self._hardware(deployment, replicas)] = excess

    def _is_worth_proving(self, variant: Variant, deployment: Deployment, replicas: int) -> bool:
        """A proof that fails narrowly takes nearly a whole run, so a long one is rehearsed."""
        if not self.is_long or self.replays.sample.weights is None:
            return True
        tail = self.replays.rehearsed(deployment, replicas, self._speedup(self.with_headroom))
        if self.target.excess(*tail) > 1:
            self._refute(deployment, replicas)
            return False
        _, ratios = self._slow_end(deployment, replicas)
        return not self.must_be_safe(variant) or self.target.excess(*tail.times(ratios)) <= 1

    def suffices(self, variant: Variant, deployment: Deployment, replicas: int) -> bool:
        if not self.meets(variant, deployment, replicas):
            return False
        if replicas < self._fewest_that_keep_up(deployment):
            return False
        return not self.proves or (
            self._is_worth_proving(variant, deployment, replicas)
            and self._is_proved(variant, deployment, replicas)
        )

    def _may_do_with(self, deployment: Deployment, replicas: int) -> bool:
        """Whether this count is worth a run of the whole trace."""
        return replicas >= self._fewest_that_keep_up(deployment) and (
            not self.is_long or self._excess(deployment, replicas, self.with_headroom) < _CLEAR_MISS
        )

    def has_spare_replica(self, deployment: Deployment, replicas: int) -> bool:
        return self._may_do_with(deployment, replicas - 1) and self.passes(
            deployment, replicas - 1, self.with_headroom
        )

    def replica_bounds(self, variant: Variant, deployment: Deployment) -> Iterator[ReplicaBound]:
        """The count that the stretches give, and then the fewest that pass on the whole trace."""
        bound = None
        for bound in super().replica_bounds(variant, deployment):
            yield ReplicaBound(bound.replicas, bound.is_exact and not self.proves)
        if not (bound and bound.is_exact and self.proves):
            return
        suffice = functools.partial(self.suffices, variant, deployment)
        for replicas, is_exact in self._bounds_from(bound.replicas, suffice):
            while (
                is_exact
                and not self.target.safe
                and self._may_do_with(deployment, replicas - 1)
                and self._is_proved(variant, deployment, replicas - 1)
            ):
                replicas -= 1
            yield ReplicaBound(replicas, is_exact)

    def max_load(self, deployment: Deployment, replicas: int) -> float:
        """The highest mean rate that passed. For a long trace, the stretches project it."""
        low = self.with_headroom
        high = max(self.capacity(deployment) * replicas, low)
        whole = self.replays.whole(deployment, replicas, self._speedup(low))
        proved = self.target.excess(*Latency.of(whole))
        # The stretches are set right by what they said of the run that was proved.
        most_excess = self._excess(deployment, replicas, low) / proved if proved else 1
        for _ in range(_SPEEDUP_BISECTIONS + max(round(math.log2(1 + math.log(high / low))), 0)):
            middle = math.sqrt(low * high)
            passes = self._excess(deployment, replicas, middle) <= most_excess and (
                self.is_long or self.passes(deployment, replicas, middle)
            )
            low, high = (middle, high) if passes else (low, middle)
        return low

    def fewest_for(self, part: Trace, deployment: Deployment, *, guess: int, most: int) -> int:
        """The fewest replicas that meet the target on this part alone, or else `most`."""
        if self.is_long:
            part = busiest(for_stretches(part), _HOUR_STRETCHES * stretch_size(part))
        part = faster(part, 1 + self.target.headroom)

        def suffice(replicas: int) -> bool:
            run = prove(deployment, part, self.limits(replicas), self.replays.percent)
            return bool(run and not run.overloaded)

        replicas = min(guess, most - 1)
        if suffice(replicas):
            while replicas > 1 and suffice(replicas - 1):
                replicas -= 1
            return replicas
        return next(filter(suffice, range(replicas + 1, most)), most)


def trace_sizer(
    served: Trace, target: Target, *, routing: str, rejected: float, max_context: int
) -> TraceSizer:
    """A sizer for the requests of a trace that fit the context."""
    percent = served_percent(target.percentile, rejected)
    return TraceSizer(
        mean_load(served, max_context),
        target,
        routing,
        rejected,
        replays=Replays(served, percent and min(percent, 100), routing),
        max_context=max_context,
    )
