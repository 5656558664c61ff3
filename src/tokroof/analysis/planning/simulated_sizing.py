"""Targets that the simulator checks: a percentile, or a recorded trace."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from tokroof.analysis.planning.result import Simulated
from tokroof.analysis.planning.sizing import Latency, Sizer, predict_means
from tokroof.analysis.planning.variants import Variant
from tokroof.analysis.simulate import MAX_REPLICAS, SimulateOptions, simulate_deployment
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load
from tokroof.errors import InputError
from tokroof.inputs.traces import Trace

_TAIL_REQUESTS = 20  # a run is long enough to have this many above the percentile
_FEWEST_REQUESTS, _MOST_REQUESTS = 2000, 50_000  # in a run
_LEAST_BATCHES = 8  # a run has at least this many times the requests that run at once
_WARM_UP_BATCHES = 2  # the first of those only fill the server, and aren't counted
_LEAST_STRETCH_S = 120  # of a trace
_PROMISING = 1.05  # a tail that is projected this far past the target is still simulated


class _TailRatios(NamedTuple):
    """The simulated latencies over the closed form's means."""

    ttft: float
    tpot: float


@dataclass(frozen=True)
class SimulatedSizer(Sizer):
    """The means must meet the target, and then the simulator must."""

    trace: Trace | None = None
    lengths: str = "uniform"  # where there is no trace
    simulates: ClassVar[bool] = True
    growth_divisor: ClassVar[int] = 3

    @functools.cached_property
    def _long_prompt(self) -> Load:
        """A lone request whose prompt is as long as the percentile's."""
        percent, load = self.target.percentile, self.load
        tokens = load.input_tokens * (1 - load.prefix_hit)
        if percent and self.trace:
            left = self.trace.input_tokens - self.trace.cached_tokens
            tokens = np.percentile(left, percent, method="lower")
        elif percent and self.lengths == "uniform":
            spread = dataclasses.replace(load, lengths=self.lengths).length_spread
            tokens *= 1 + spread * (2 * percent / 100 - 1)
        return Load(input_tokens=max(int(tokens), 1), output_tokens=1)

    def idle_latency(self, deployment: Deployment) -> Latency:
        ttft_ms, tpot_ms = super().idle_latency(deployment)
        if self._long_prompt.total_tokens <= (deployment.setup.max_context or 0):
            ttft_ms = max(ttft_ms, predict_means(deployment, self._long_prompt).ttft_s * 1e3)
        return Latency(ttft_ms, tpot_ms)

    def simulated(
        self, deployment: Deployment, replicas: int, amount: float | None = None
    ) -> Simulated:
        amount, percent = amount or self.asked, self.target.percentile
        if self.trace:
            return _replay(
                deployment,
                self.trace,
                replicas=min(replicas, MAX_REPLICAS),
                speedup=amount / self.asked,
                percent=percent,
            )
        return _play(deployment, self.resized(amount / replicas), self.lengths, percent)

    def _excess(self, deployment: Deployment, replicas: int, amount: float) -> float:
        tail = self.simulated(deployment, replicas, amount)
        return self.target.excess(tail.ttft_ms, tail.tpot_ms)

    def _tail_ratios(self, deployment: Deployment, replicas: int) -> _TailRatios:
        """At the asked load with its headroom."""
        tail = self.simulated(deployment, replicas, self.with_headroom)
        mean = predict_means(deployment, self.resized(self.with_headroom / replicas))
        return _TailRatios(
            ttft=tail.ttft_ms / (mean.ttft_s * 1e3), tpot=tail.tpot_ms / (mean.tpot_s * 1e3)
        )

    def meets(self, variant: Variant, deployment: Deployment, replicas: int) -> bool:
        if not super().meets(variant, deployment, replicas):
            return False
        # A simulation is slow, so the fastest variant on this hardware is simulated first. It has
        # about the lowest ratio of tail to mean. A variant that would miss the target even at that
        # ratio needn't be simulated.
        request_s = {
            other: served.ttft_s + served.tpot_s * self.load.output_tokens
            for sibling in variant.siblings
            if (other := sibling.deployment)
            and (served := self.served(other, self.with_headroom / replicas))
        }
        ratios = self._tail_ratios(min(request_s, key=request_s.__getitem__), replicas)
        mean = predict_means(deployment, self.resized(self.with_headroom / replicas))
        projected = self.target.excess(
            mean.ttft_s * 1e3 * ratios.ttft, mean.tpot_s * 1e3 * ratios.tpot
        )
        return projected <= _PROMISING and all(
            self._excess(deployment, replicas, amount) <= 1
            for amount in (self.with_headroom, self.asked)
        )

    def max_load(self, deployment: Deployment, replicas: int) -> float:
        """Project the limit from the tail ratios, and lower it if a simulation there misses."""
        ttft, tpot = (max(ratio, 1) for ratio in self._tail_ratios(deployment, replicas))
        target = self.target
        tighter = dataclasses.replace(
            target,
            ttft_s=target.ttft_s and target.ttft_s / ttft,
            tpot_s=target.tpot_s and target.tpot_s / tpot,
        )
        high = Sizer(self.load, tighter).max_load(deployment, replicas)
        under = self._excess(deployment, replicas, self.with_headroom)
        over = self._excess(deployment, replicas, high)
        if over <= 1:
            return high
        # Latency is convex in load, so a straight line crosses the limit early, on the safe side.
        amount = self.with_headroom + (high - self.with_headroom) * (1 - under) / (over - under)
        return amount if self.load.rate else math.floor(amount)


def _run_length(percent: float | None) -> int:
    return max(round(_TAIL_REQUESTS / (1 - (percent or 0) / 100)), _FEWEST_REQUESTS)


def _tail(
    deployment: Deployment,
    traffic: Load | Trace,
    options: SimulateOptions,
    percent: float | None,
    *,
    skip: int,
) -> Simulated:
    run = simulate_deployment(deployment, traffic, options)
    ttft, tpot = (run.samples[name][skip:] for name in ("ttft_ms", "tpot_ms"))
    ttft_ms, tpot_ms = (
        float(np.percentile(sample, percent) if percent else sample.mean()) if sample.size else 0
        for sample in (ttft, tpot)
    )
    return Simulated(ttft_ms=ttft_ms, tpot_ms=tpot_ms, requests=ttft.size)


@functools.lru_cache(maxsize=4096)
def _play(deployment: Deployment, load: Load, lengths: str, percent: float | None) -> Simulated:
    """Simulate one replica's share. That assumes random routing; least-loaded routing is better."""
    running = math.ceil(predict_means(deployment, load).running)
    warm_up = _WARM_UP_BATCHES * running
    count = max(_run_length(percent) + warm_up, _LEAST_BATCHES * running)
    run = dataclasses.replace(load, requests=count)
    return _tail(
        deployment, run, SimulateOptions(lengths=lengths, spread=load.spread), percent, skip=warm_up
    )


@functools.lru_cache(maxsize=4096)
def _replay(
    deployment: Deployment, trace: Trace, replicas: int, speedup: float, percent: float | None
) -> Simulated:
    faster = dataclasses.replace(trace, arrival_s=trace.arrival_s / speedup)
    return _tail(deployment, faster, SimulateOptions(replicas=replicas), percent, skip=0)


def busiest_stretch(trace: Trace, max_context: int, percent: float | None) -> tuple[Trace, int]:
    """The stretch in which tokens arrive fastest, and the number of requests that are too long."""
    total = trace.input_tokens + trace.output_tokens
    kept = np.flatnonzero(total <= max_context)
    times = trace.arrival_s[kept]
    if not kept.size:
        raise InputError(
            f"Every request of {trace.name} is over {max_context:,} tokens; raise --max-context.",
            field="max_context",
        )
    if times[-1] == times[0]:
        raise InputError(
            f"The requests of {trace.name} all arrive at once, so it has no rate; give --users.",
            field="trace",
        )
    in_stretch = round(kept.size * _LEAST_STRETCH_S / (times[-1] - times[0]))
    size = min(max(_run_length(percent), min(in_stretch, _MOST_REQUESTS)), kept.size)
    tokens = np.concatenate(([0], np.cumsum(total[kept])))
    spans = times[size - 1 :] - times[: kept.size - size + 1]
    first = int(np.argmax((tokens[size:] - tokens[:-size]) / np.where(spans > 0, spans, np.inf)))
    rows = kept[first : first + size]
    stretch = dataclasses.replace(
        trace,
        arrival_s=trace.arrival_s[rows] - times[first],
        input_tokens=trace.input_tokens[rows],
        output_tokens=trace.output_tokens[rows],
        cached_tokens=trace.cached_tokens[rows],
    )
    return stretch, trace.requests - kept.size
