"""Whether a number of replicas meets the target, and the fewest that do."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from tokroof.analysis.planning.request import Target
from tokroof.analysis.planning.result import Simulated
from tokroof.analysis.planning.variants import Variant
from tokroof.core.batching import Served
from tokroof.core.estimate import Estimate
from tokroof.core.predict import predict
from tokroof.core.server import start_server
from tokroof.core.serving import serve
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import MAX_USERS, Load

_LEAST_RATE = 1e-6
_MOST_TIMES_LEAST, _MOST_REPLICAS = 16, 64  # past both, more replicas are no sensible answer


@functools.lru_cache(maxsize=32768)
def means(d: Deployment, load: Load) -> Served:
    """`predict`'s core, without the cost of building an estimate."""
    return serve(start_server(d, load).replica, load)


@functools.lru_cache(maxsize=4096)
def _resized(load: Load, amount: float) -> Load:
    if load.rate:
        return dataclasses.replace(load, rate=min(max(amount, _LEAST_RATE), MAX_USERS))
    return dataclasses.replace(load, users=min(max(math.ceil(amount), 1), MAX_USERS))


@dataclass(frozen=True)
class Judge:
    """A load and its target. An amount of load is a rate or a number of users."""

    load: Load
    target: Target
    simulates: ClassVar[bool] = False
    growth: ClassVar[int] = 8  # the counts tried grow by one in this many, before a bisection

    @property
    def asked(self) -> float:
        return self.load.rate or self.load.users or 1

    @property
    def padded(self) -> float:
        """The asked load with its headroom. Part of a user is none."""
        amount = self.asked * (1 + self.target.headroom)
        return amount if self.load.rate else math.floor(amount + 1e-9)

    @functools.cached_property
    def _alone(self) -> Load:
        return dataclasses.replace(self.load, rate=None, users=1)

    def resized(self, amount: float) -> Load:
        """The same lengths at this amount of load."""
        return _resized(self.load, amount)

    def share(self, replicas: int) -> Load:
        """The busiest replica's part of the asked load."""
        return self.resized(self.asked / replicas)

    def served(self, d: Deployment, amount: float) -> Served | None:
        """One replica's means under this much load; None where it falls behind or users queue."""
        load = self.resized(amount)
        served = means(d, load)
        keeps_up = load.rate < served.max_rate if load.rate else served.queued <= 0
        return served if keeps_up else None

    def holds(self, d: Deployment, amount: float) -> bool:
        """Whether one replica's means meet the target under this much load."""
        served = self.served(d, amount)
        return bool(served and self.target.excess(served.ttft_s * 1e3, served.tpot_s * 1e3) <= 1)

    def floor(self, d: Deployment) -> tuple[float, float]:
        """TTFT and TPOT in ms on an idle replica, which no number of replicas improves on."""
        idle = means(d, self._alone)
        return idle.ttft_s * 1e3, idle.tpot_s * 1e3

    def capacity(self, d: Deployment) -> float:
        """The most load that one replica keeps up with, whatever the latency."""
        if self.load.rate:
            return means(d, self.resized(self.padded)).max_rate
        return math.floor(means(d, self._alone).max_running)

    def least_replicas(self, d: Deployment) -> int:
        """The fewest that keep up with the load and its headroom."""
        return math.ceil(self.padded / self.capacity(d))

    def holds_at_worst(self, e: Estimate, ttft_ms: float, tpot_ms: float) -> bool:
        """Whether these latencies meet the target if the replica is as slow as its ranges allow."""
        ttft, tpot = (e.ranges[name][1] / getattr(e, name) for name in ("ttft_ms", "tpot_ms"))
        keeps_up = not e.rate or e.rate * tpot < (e.max_rate or 0)
        return keeps_up and self.target.excess(ttft_ms * ttft, tpot_ms * tpot) <= 1

    def simulated(self, d: Deployment, replicas: int) -> Simulated | None:
        """The latencies that the target is held to, where those aren't the closed form's."""
        return None

    def meets(self, variant: Variant, d: Deployment, replicas: int) -> bool:
        """Whether the target is met, at the asked load and with the headroom."""
        if not (self.holds(d, self.padded / replicas) and self.holds(d, self.asked / replicas)):
            return False
        if not variant.wary:
            return True
        e = predict(d, self.share(replicas))
        return self.holds_at_worst(e, e.ttft_ms or 0, e.tpot_ms or 0)

    def ladder(self, variant: Variant, d: Deployment) -> Iterator[tuple[int, bool]]:
        """Rising bounds on the fewest replicas, each with whether it is the answer.

        Which count is tried next never depends on the target, only on the verdicts so far. So a
        looser target can't need more replicas, even where latency isn't monotone in load.
        """
        if self.target.excess(*self.floor(d)) > 1:
            return
        low = high = self.least_replicas(d)
        most = max(_MOST_TIMES_LEAST * low, _MOST_REPLICAS)
        while True:
            yield low, False
            if self.meets(variant, d, high):
                break
            if high >= most or (not self.load.rate and high >= self.padded):
                return
            low, high = high + 1, high + max(high // self.growth, 1)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self.meets(variant, d, middle) else (middle + 1, high)
        yield high, True

    def max_load(self, d: Deployment, replicas: int) -> float:
        """The load past which replicas that meet the target stop meeting it."""
        if self.load.rate:
            low, high = self.padded / replicas, self.capacity(d)
            while high > 1.01 * low:
                middle = math.sqrt(low * high)
                low, high = (middle, high) if self.holds(d, middle) else (low, middle)
        else:
            low, high = math.ceil(self.padded / replicas), self.capacity(d)
            while low < high:
                middle = (low + high + 1) // 2
                low, high = (middle, high) if self.holds(d, middle) else (low, middle - 1)
        return low * replicas
