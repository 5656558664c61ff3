"""Targets that the simulator checks, under a rate, users or people."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from tokroof.analysis.planning.request import Target
from tokroof.analysis.planning.result import Simulated
from tokroof.analysis.planning.sizing import (
    Latency,
    Sizer,
    TooLargeError,
    predict_means,
    slow_ratios,
)
from tokroof.analysis.planning.variants import Variant
from tokroof.analysis.simulate import (
    SimulateOptions,
    Simulation,
    simulate_deployment,
    unless_tail_misses,
)
from tokroof.core.batching import Served
from tokroof.core.lengths import Lengths
from tokroof.core.server import start_server
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load

_MOST_GPU_TYPES = 3  # each takes several runs of the simulator
_TAIL_REQUESTS = 20  # a run is long enough to have this many above the percentile
_FEWEST_REQUESTS = 2000  # in a run
_LEAST_BATCHES = 8  # a run has at least this many times the requests that run at once
_WARM_UP_BATCHES = 2  # the first of those only fill the server, and aren't counted
# Of a larger fleet, only as many replicas as these allow are played, with their share of the load.
_MOST_RUNNING, _MOST_PLAYED_REPLICAS = 500, 64
# One replica is played whole, so a larger one than this is refused. These take about 20 s and 4 s.
_MOST_IN_FLIGHT, _MOST_IN_FLIGHT_FOR_ASIDE = 25_000, 5000
_PROMISING = 1.05  # a tail that is projected this far past the target is still simulated
_LOAD_TRIES = 3  # runs spent on finding the highest load
_LEAST_GAIN = 1.03  # a load that is no more than this ratio above a proved one isn't worth a run
_LOAD_MARGIN = 0.9  # each try goes this far towards the projected limit, so that it likely passes


@dataclass(frozen=True)
class SimulatedSizer(Sizer):
    """The means must meet the target, and then the simulator must."""

    proves: bool = True  # if not, the run with the headroom stands for that at the asked load
    most_in_flight: int = _MOST_IN_FLIGHT
    simulates: ClassVar[bool] = True
    growth_divisor: ClassVar[int] = 3

    @property
    def most_gpu_types(self) -> int:
        return _MOST_GPU_TYPES

    @property
    def quickly(self) -> Self:
        return dataclasses.replace(self, proves=False)

    @property
    def for_aside(self) -> Self:
        return dataclasses.replace(self.quickly, most_in_flight=_MOST_IN_FLIGHT_FOR_ASIDE)

    @property
    def long_prompt_tokens(self) -> float:
        return max(super().long_prompt_tokens, self._long_prompt.input_tokens)

    @property
    def _leeway(self) -> float:
        """How far past the target a run may be, where a better run then decides."""
        return 1

    @property
    def _stops_early(self) -> bool:
        """Whether a run can tell midway that it misses."""
        return bool(self.target.percentile) and self.load.turns == 1

    @functools.cached_property
    def _long_prompt(self) -> Load:
        """A lone request whose prompt is as long as the percentile's."""
        return Load(input_tokens=max(int(self._long_prefill_tokens()), 1), output_tokens=1)

    def _long_prefill_tokens(self) -> float:
        percent, load = self.target.percentile, self.load
        if load.reuses_prompts:
            return load.input_tokens - load.shared_prefix_tokens
        tokens = Lengths.of(load).prefill
        if percent and load.lengths == "uniform":
            tokens *= 1 + load.length_spread * (2 * percent / 100 - 1)
        return tokens

    def idle_latency(self, deployment: Deployment) -> Latency:
        idle = super().idle_latency(deployment)
        if self._long_prompt.total_tokens > (deployment.setup.max_context or 0):
            return idle
        long_ms = predict_means(deployment, self._long_prompt).ttft_s * 1e3
        return idle._replace(ttft_ms=max(idle.ttft_ms, long_ms))

    def simulated(self, deployment: Deployment, replicas: int) -> Simulated:
        return self._tail(deployment, replicas, self.asked)

    def _tail(self, deployment: Deployment, replicas: int, amount: float) -> Simulated:
        """The simulated latencies that the search goes by."""
        return self._trial(deployment, replicas, amount).figures()

    def _trial(self, deployment: Deployment, replicas: int, amount: float) -> "_Trial":
        running = predict_means(deployment, self.resized(amount / replicas)).running
        if running > self.most_in_flight:
            raise TooLargeError(
                f"A system of {deployment.total_gpus:,} x {deployment.device.name} would have "
                f"about {round(running, -2):,.0f} requests in flight, and a plan simulates up to "
                f"{self.most_in_flight:,}. Drop --percentile to plan by the means, or plan for a "
                "part of the load and rent that several times.",
                field="percentile",
            )
        played = min(replicas, max(int(_MOST_RUNNING / max(running, 1)), 1), _MOST_PLAYED_REPLICAS)
        return _remembered_trial(
            deployment,
            self.resized(amount * played / replicas),
            SimulateOptions(replicas=played, routing=self.routing),
            running=math.ceil(running * played),
            percent=self.target.percentile,
            rejected=self.rejected,
        )

    def _excess(self, deployment: Deployment, replicas: int, amount: float) -> float:
        return self.target.excess(*Latency.of(self._tail(deployment, replicas, amount)))

    def _mean(self, deployment: Deployment, replicas: int, amount: float) -> Latency:
        """The closed form's latencies, from which a tail is projected."""
        return Latency.mean(predict_means(deployment, self.resized(amount / replicas)))

    def _tail_ratios(self, deployment: Deployment, replicas: int, amount: float) -> Latency:
        tail = Latency.of(self._tail(deployment, replicas, amount))
        return tail.over(self._mean(deployment, replicas, amount))

    def _served_at_most(self, deployment: Deployment, replicas: int) -> Served | None:
        """A replica's means under the most load that the target names."""
        return self.served(deployment, self.with_headroom / replicas)

    def _leaders(self, reply_s: Mapping[Deployment, float]) -> list[Deployment]:
        """Of variants with these reply times, those with about the lowest ratio of tail to mean."""
        return [min(reply_s, key=reply_s.__getitem__)]

    def _is_promising(self, variant: Variant, mean: Latency, replicas: int, amount: float) -> bool:
        """A simulation is slow, so a leader's stands for every variant that is surely worse."""
        reply_s = {
            other: served.e2e_s
            for sibling in variant.siblings
            if (other := sibling.deployment) and (served := self._served_at_most(other, replicas))
        }

        def projected(leader: Deployment) -> Latency:
            return mean.times(self._tail_ratios(leader, replicas, amount))

        def budget(deployment: Deployment) -> int:
            return start_server(deployment, self.load).token_budget

        leaders, most = self._leaders(reply_s), _PROMISING * self._leeway
        if any(self.target.excess(*projected(leader)) <= most for leader in leaders):
            return True
        # A smaller token budget cuts the tail of TPOT, so the smallest has a leader of its own.
        least = min(map(budget, reply_s))
        assert variant.deployment
        if (
            budget(variant.deployment) >= budget(leaders[0])
            or self.target.excess(*projected(leaders[0])._replace(tpot_ms=0)) > most
        ):
            return False
        steadiest = min(
            (each for each in reply_s if budget(each) == least), key=reply_s.__getitem__
        )
        return self.target.excess(*projected(steadiest)) <= most

    def passes(self, deployment: Deployment, replicas: int, amount: float) -> bool:
        return (
            self.holds(deployment, amount / replicas)
            and self._excess(deployment, replicas, amount) <= 1
        )

    def is_safe(self, deployment: Deployment, replicas: int) -> bool:
        if not super().is_safe(deployment, replicas):
            return False
        tail = Latency.of(self.simulated(deployment, replicas))
        return self.target.excess(*tail.times(slow_ratios(deployment, self.share(replicas)))) <= 1

    def meets(self, variant: Variant, deployment: Deployment, replicas: int) -> bool:
        if not super().meets(variant, deployment, replicas):
            return False
        if self.must_be_safe(variant):
            slow = self._mean(deployment, replicas, self.asked).times(
                slow_ratios(deployment, self.share(replicas))
            )
            if not (
                self._is_promising(variant, slow, replicas, self.asked)
                and self.is_safe(deployment, replicas)
            ):
                return False
        elif not self._stops_early:  # otherwise its own run is as quick as a leader's
            mean = self._mean(deployment, replicas, self.with_headroom)
            if not self._is_promising(variant, mean, replicas, self.with_headroom):
                return False
        amounts = (self.with_headroom, self.asked) if self.proves else (self.with_headroom,)
        return all(self._trial(deployment, replicas, each).meets(self.target) for each in amounts)

    def max_load(self, deployment: Deployment, replicas: int) -> float:
        """The highest load that passed in the simulator, of a few that close in on the limit."""
        low, target = self.with_headroom, self.target
        ttft, tpot, e2e = (max(ratio, 1) for ratio in self._tail_ratios(deployment, replicas, low))
        tighter = dataclasses.replace(
            target,
            ttft_s=target.ttft_s and target.ttft_s / ttft,
            tpot_s=target.tpot_s and target.tpot_s / tpot,
            e2e_s=target.e2e_s and target.e2e_s / e2e,
        )
        high, along = Sizer(self.load, tighter).max_load(deployment, replicas), _LOAD_MARGIN
        under = self._excess(deployment, replicas, low)
        for _ in range(_LOAD_TRIES):
            high = low + (high - low) * along
            high = high if self.load.rate else math.floor(high)
            if high < _LEAST_GAIN * low:
                break
            try:
                if self.passes(deployment, replicas, high):
                    return high
                over = max(self._excess(deployment, replicas, high), 1 + 1e-9)
            except TooLargeError:
                break
            along = _LOAD_MARGIN * (1 - under) / (over - under)
        return low


def served_percent(percent: float | None, rejected: float) -> float | None:
    """The percentile of the requests served that is this percentile of all, if the rest miss."""
    return percent and percent / (1 - rejected)


def latencies(run: Simulation, percent: float | None, skip: int = 0) -> Latency:
    """A run's latencies at a percentile of the requests served, or their means."""

    def figure(name: str) -> float:
        sample = run.samples[name][skip:]
        if percent and percent > 100:
            return math.inf
        if not sample.size:
            return 0
        return float(np.percentile(sample, percent) if percent else sample.mean())

    return Latency(*map(figure, Latency._fields))


def summary(run: Simulation, latency: Latency, skip: int = 0) -> Simulated:
    """What a plan keeps of a run."""
    return Simulated(
        **latency._asdict(),
        requests=run.requests - skip,
        rejected=run.too_long,
        replicas=run.replicas,
        longest_ttft_ms=float(run.samples["ttft_ms"][skip:].max(initial=0)),
        overloaded=run.overloaded,
        prefix_hit_rate=run.prefix_hit_rate,
    )


class _Trial:
    """A run under a steady load, which is played only as far as the questions about it need."""

    def __init__(
        self,
        deployment: Deployment,
        load: Load,
        options: SimulateOptions,
        *,
        running: int,
        percent: float | None,
        rejected: float,
    ) -> None:
        self._warm_up = _WARM_UP_BATCHES * running
        steady = max(round(_TAIL_REQUESTS / (1 - (percent or 0) / 100)), _FEWEST_REQUESTS)
        count = max(steady + self._warm_up, _LEAST_BATCHES * running)
        self._deployment, self._load = deployment, dataclasses.replace(load, requests=count)
        self._options, self._percent, self._rejected = options, percent, rejected
        self._figures: Simulated | None = None
        self._missed: set[SimulateOptions] = set()

    def figures(self) -> Simulated:
        """The latencies after the warm-up."""
        return self._figures or self._keep(
            simulate_deployment(self._deployment, self._load, self._options)
        )

    def meets(self, target: Target) -> bool:
        """Whether `figures` are within the limits. A run stops once it is sure to miss them."""
        if self._percent and not self._figures:
            limits = dataclasses.replace(
                self._options,
                ttft_limit_s=target.ttft_s,
                tpot_limit_s=target.tpot_s,
                e2e_limit_s=target.e2e_s,
            )
            run = limits not in self._missed and unless_tail_misses(
                self._deployment, self._load, limits, self._percent, self._warm_up
            )
            if not run:
                self._missed.add(limits)
                return False
            self._keep(run)
        return target.excess(*Latency.of(self.figures())) <= 1

    def _keep(self, run: Simulation) -> Simulated:
        rejected = max(self._rejected, run.too_long / (run.requests + 1))
        tail = latencies(run, served_percent(self._percent, rejected), self._warm_up)
        self._figures = summary(run, tail, self._warm_up)
        return self._figures


_remembered_trial = functools.lru_cache(maxsize=4096)(_Trial)
