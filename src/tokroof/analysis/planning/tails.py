"""Targets that the simulator checks: a percentile, or a recorded trace."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tokroof.analysis.planning.judge import Judge, means
from tokroof.analysis.planning.result import Simulated
from tokroof.analysis.planning.variants import Variant
from tokroof.analysis.simulate import MAX_REPLICAS, SimulateOptions, simulate_deployment
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load
from tokroof.errors import InputError
from tokroof.inputs.traces import Trace

_TAIL_REQUESTS = 20  # in a run, past the percentile
_FEWEST, _MOST = 2000, 50_000  # requests in a run
_TURNS = 8  # of the running batch in a run, at least; the first two only fill it
_STRETCH_S = 120  # of a trace, at least
_PROMISING = 1.05  # a tail that is projected this far past the target is still simulated


@dataclass(frozen=True)
class TailJudge(Judge):
    """The means must meet the target, and then the simulator must."""

    trace: Trace | None = None
    lengths: str = "uniform"  # where there is no trace
    simulates: ClassVar[bool] = True
    growth: ClassVar[int] = 3

    @functools.cached_property
    def _long_prompt(self) -> Load:
        """A lone request whose prompt is as long as the percentile's."""
        percent, load = self.target.percentile, self.load
        tokens = load.input_tokens * (1 - load.prefix_hit)
        if percent and self.trace:
            left = self.trace.input_tokens - self.trace.cached_tokens
            tokens = np.percentile(left, percent, method="lower")
        elif percent and self.lengths == "uniform":
            tokens *= 0.5 + percent / 100
        return Load(input_tokens=max(int(tokens), 1), output_tokens=1)

    def floor(self, d: Deployment) -> tuple[float, float]:
        ttft_ms, tpot_ms = super().floor(d)
        if self._long_prompt.total_tokens <= (d.setup.max_context or 0):
            ttft_ms = max(ttft_ms, means(d, self._long_prompt).ttft_s * 1e3)
        return ttft_ms, tpot_ms

    def simulated(self, d: Deployment, replicas: int, amount: float | None = None) -> Simulated:
        amount, percent = amount or self.asked, self.target.percentile
        if self.trace:
            return _replay(d, self.trace, min(replicas, MAX_REPLICAS), amount / self.asked, percent)
        return _play(d, self.resized(amount / replicas), self.lengths, percent)

    def _excess(self, d: Deployment, replicas: int, amount: float) -> float:
        tail = self.simulated(d, replicas, amount)
        return self.target.excess(tail.ttft_ms, tail.tpot_ms)

    def _stretch(self, d: Deployment, replicas: int) -> tuple[float, float]:
        """The simulated latencies over the closed form's, with the headroom."""
        tail = self.simulated(d, replicas, self.padded)
        mean = means(d, self.resized(self.padded / replicas))
        return tail.ttft_ms / (mean.ttft_s * 1e3), tail.tpot_ms / (mean.tpot_s * 1e3)

    def meets(self, variant: Variant, d: Deployment, replicas: int) -> bool:
        if not super().meets(variant, d, replicas):
            return False
        # A run is slow, so the most comfortable variant on this hardware goes first. Its tail is
        # about the shortest for its mean; whatever would miss with that tail needs no run.
        easy = {
            other: served.ttft_s + served.tpot_s * self.load.output_tokens
            for sibling in variant.siblings
            if (other := sibling.deployment)
            and (served := self.served(other, self.padded / replicas))
        }
        ttft, tpot = self._stretch(min(easy, key=easy.__getitem__), replicas)
        mean = means(d, self.resized(self.padded / replicas))
        projected = self.target.excess(mean.ttft_s * 1e3 * ttft, mean.tpot_s * 1e3 * tpot)
        return projected <= _PROMISING and all(
            self._excess(d, replicas, amount) <= 1 for amount in (self.padded, self.asked)
        )

    def max_load(self, d: Deployment, replicas: int) -> float:
        """Projected from the tail with the headroom, and drawn back where a run there misses."""
        ttft, tpot = (max(ratio, 1) for ratio in self._stretch(d, replicas))
        t = self.target
        tighter = dataclasses.replace(
            t, ttft_s=t.ttft_s and t.ttft_s / ttft, tpot_s=t.tpot_s and t.tpot_s / tpot
        )
        high = Judge(self.load, tighter).max_load(d, replicas)
        under, over = self._excess(d, replicas, self.padded), self._excess(d, replicas, high)
        if over <= 1:
            return high
        # Latency is convex in load, so a straight line crosses the limit early, on the safe side.
        amount = self.padded + (high - self.padded) * (1 - under) / (over - under)
        return amount if self.load.rate else math.floor(amount)


def _run_length(percent: float | None) -> int:
    return max(round(_TAIL_REQUESTS / (1 - (percent or 0) / 100)), _FEWEST)


def _tail(
    d: Deployment, traffic: Load | Trace, options: SimulateOptions, percent: float | None, skip: int
) -> Simulated:
    run = simulate_deployment(d, traffic, options)
    ttft, tpot = (run.samples[name][skip:] for name in ("ttft_ms", "tpot_ms"))
    ttft_ms, tpot_ms = (
        float(np.percentile(sample, percent) if percent else sample.mean()) if sample.size else 0
        for sample in (ttft, tpot)
    )
    return Simulated(ttft_ms=ttft_ms, tpot_ms=tpot_ms, requests=ttft.size)


@functools.lru_cache(maxsize=4096)
def _play(d: Deployment, load: Load, lengths: str, percent: float | None) -> Simulated:
    """One replica with its share: as under random routing, which least-loaded routing beats."""
    running = math.ceil(means(d, load).running)
    count = max(_run_length(percent) + 2 * running, _TURNS * running)
    run = dataclasses.replace(load, requests=count)
    return _tail(d, run, SimulateOptions(lengths=lengths), percent, 2 * running)


@functools.lru_cache(maxsize=4096)
def _replay(
    d: Deployment, trace: Trace, replicas: int, speedup: float, percent: float | None
) -> Simulated:
    faster = dataclasses.replace(trace, arrival_s=trace.arrival_s / speedup)
    return _tail(d, faster, SimulateOptions(replicas=replicas), percent, 0)


def busiest_stretch(trace: Trace, max_context: int, percent: float | None) -> tuple[Trace, int]:
    """The run of requests that brings tokens fastest, and how many of all are too long to serve."""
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
    in_stretch = round(kept.size * _STRETCH_S / (times[-1] - times[0]))
    size = min(max(_run_length(percent), min(in_stretch, _MOST)), kept.size)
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
