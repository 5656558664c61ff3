"""Requests played against replicas behind least-loaded routing, in order of time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np

from tokroof.core.batching import Lengths, front_end_s
from tokroof.core.replica import Replica
from tokroof.simulator.requests import Requests, Times
from tokroof.simulator.scheduler import Ledger, Rules, Scheduler
from tokroof.simulator.step_times import StepTimes

MAX_MOMENTS = 200
_PROGRESS_EVERY = 4096  # requests


@dataclass(frozen=True, slots=True)
class Moment:
    """All replicas together, at one instant."""

    time_s: float
    queued: int
    running: int
    cache_use: float  # a share


class Outcome(NamedTuple):
    """When each request was sent, began its reply and ended, and what the replicas went through."""

    sent_s: Times
    first_s: Times
    end_s: Times
    timeline: tuple[Moment, ...]
    preemptions: int
    recomputed_tokens: int
    peak_queued: int
    peak_cache_use: float


class _Timeline:
    """Evenly spaced moments. The run's length isn't known, so the spacing doubles as it fills."""

    def __init__(self, replicas: Sequence[Scheduler], cache_bytes: float) -> None:
        self.replicas, self.cache_bytes = replicas, cache_bytes * len(replicas)
        self.moments: list[Moment] = []
        self.gap_s = 2.0**-10

    def record(self, now_s: float) -> float:
        """Add the moments before `now_s`, and return the time of the next."""
        while now_s > MAX_MOMENTS * self.gap_s:
            self.moments, self.gap_s = self.moments[::2], 2 * self.gap_s
        while (time_s := len(self.moments) * self.gap_s) < now_s:
            queued = sum(len(replica.waiting) for replica in self.replicas)
            running = sum(replica.running for replica in self.replicas)
            used = sum(replica.cache_bytes(time_s) for replica in self.replicas)
            self.moments.append(Moment(time_s, queued, running, min(used / self.cache_bytes, 1)))
        return time_s


def play(
    m: Replica, rules: Rules, requests: Requests, count: int = 1,
    progress: Callable[[int, int], None] | None = None,
) -> Outcome:  # fmt: skip
    """Serve every request on `count` replicas. Each must fit in an empty cache.

    The front end's time is added to a reply rather than before its request, which is the same to
    the user and keeps requests in the order in which they were sent.
    """
    size, total = requests.output.size, requests.total
    arrays: Any = requests.cached, requests.prompt, requests.output
    front_s = np.zeros(size) + front_end_s(m, Lengths(*arrays)) * (not rules.together)
    sent_s, first_s, end_s = np.full((3, size), np.nan)
    columns: Any = requests.cached, total - requests.output, total, 0 * total, first_s, end_s
    ledger = Ledger(*(column.data for column in columns))
    times = StepTimes(m, int(total.max(initial=1)))
    replicas = [Scheduler(m, times, rules, ledger) for _ in range(count)]
    cache_bytes = max(m.kv_cache_bytes, 1)
    timeline = _Timeline(replicas, cache_bytes)

    sends = [*requests.sent_s.tolist(), math.inf]  # sorted, so already a heap
    wakes = [(math.inf, 0)]  # each replica's `until_s`, among earlier values of it
    loads = [0] * count
    unsent, arrived, done, moment_s = size - requests.sent_s.size, 0, 0, 0.0
    while done < size:
        arrival = sends[0] <= wakes[0][0]
        now_s, index = (heappop(sends), loads.index(min(loads))) if arrival else heappop(wakes)
        replica = replicas[index]
        if not arrival and now_s != replica.until_s:
            continue
        if now_s > moment_s:
            moment_s = timeline.record(now_s)
        if arrival:
            loads[index] += 1
            sent_s[arrived] = now_s
            if replica.receive(arrived, now_s):
                heappush(wakes, (replica.until_s, index))
            arrived += 1
            continue
        for request in replica.advance():
            loads[index] -= 1
            done += 1
            if unsent:
                unsent -= 1
                heappush(sends, now_s + front_s.item(request))
            if progress and (done % _PROGRESS_EVERY == 0 or done == size):
                progress(done, size)
        if replica.until_s < math.inf:
            heappush(wakes, (replica.until_s, index))

    return Outcome(
        sent_s,
        first_s + front_s,
        end_s + front_s,
        tuple(timeline.moments),
        sum(replica.preemptions for replica in replicas),
        sum(replica.recomputed_tokens for replica in replicas),
        max(replica.peak_queued for replica in replicas),
        min(max(replica.peak_bytes for replica in replicas) / cache_bytes, 1),
    )
