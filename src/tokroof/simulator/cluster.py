"""Requests played against replicas behind least-loaded routing, in order of time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np

from tokroof.core.batching import front_end_s
from tokroof.core.lengths import Lengths
from tokroof.core.replica import Replica
from tokroof.simulator.requests import Requests, Times
from tokroof.simulator.scheduler import Scheduler, SchedulerConfig
from tokroof.simulator.sequence import Sequence
from tokroof.simulator.step_times import StepTimes

MAX_MOMENTS = 200
_FIRST_MOMENT_GAP_S = 2.0**-10
_PROGRESS_EVERY_REQUESTS = 4096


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
    first_token_s: Times
    end_s: Times
    timeline: tuple[Moment, ...]
    preemptions: int
    recomputed_tokens: int
    peak_queued: int
    peak_cache_use: float


class _Timeline:
    """Evenly spaced moments. The run's length isn't known, so the spacing doubles as it fills."""

    def __init__(self, schedulers: list[Scheduler], cache_bytes: float) -> None:
        self.schedulers = schedulers
        self.total_cache_bytes = cache_bytes * len(schedulers)
        self.moments: list[Moment] = []
        self.gap_s = _FIRST_MOMENT_GAP_S

    def record(self, now_s: float) -> float:
        """Add the moments before `now_s`, and return the time of the next."""
        while now_s > MAX_MOMENTS * self.gap_s:
            self.moments = self.moments[::2]
            self.gap_s *= 2
        while (time_s := len(self.moments) * self.gap_s) < now_s:
            used_bytes = sum(scheduler.cache_bytes(time_s) for scheduler in self.schedulers)
            moment = Moment(
                time_s=time_s,
                queued=sum(len(scheduler.waiting) for scheduler in self.schedulers),
                running=sum(scheduler.num_running for scheduler in self.schedulers),
                cache_use=min(used_bytes / self.total_cache_bytes, 1),
            )
            self.moments.append(moment)
        return time_s


def route(num_unfinished: list[int]) -> int:
    """The replica that gets the next request: the first with the fewest unfinished requests."""
    return num_unfinished.index(min(num_unfinished))


def play(
    replica: Replica,
    config: SchedulerConfig,
    requests: Requests,
    *,
    num_replicas: int = 1,
    progress: Callable[[int, int], None] | None = None,
) -> Outcome:
    """Serve every request on copies of a replica. Each request must fit in an empty cache.

    The front end's time is added to a reply rather than before its request, which is the same to
    the user and keeps requests in the order in which they were sent.
    """
    num_requests = requests.output.size
    step_times = StepTimes(replica, longest_tokens=int(requests.total.max(initial=1)))
    schedulers = [Scheduler(replica, step_times, config) for _ in range(num_replicas)]
    num_unfinished = [0] * num_replicas
    cache_bytes = max(replica.kv_cache_bytes, 1)
    timeline = _Timeline(schedulers, cache_bytes)
    front_s = _front_end_times(replica, config, requests)
    sent_s, first_token_s, end_s = np.full((3, num_requests), np.nan)

    # Two heaps hold what happens next. A run that is cut short leaves a stale entry behind.
    arrivals_s = [*requests.sent_s.tolist(), math.inf]  # sorted, so already a heap
    run_ends = [(math.inf, 0)]  # (time, replica's index)
    num_unsent = num_requests - requests.sent_s.size  # in a closed loop, these wait for replies
    sequences = _sequences(requests)
    num_finished, next_moment_s = 0, 0.0
    while num_finished < num_requests:
        is_arrival = arrivals_s[0] <= run_ends[0][0]
        if is_arrival:
            now_s, index = heappop(arrivals_s), route(num_unfinished)
        else:
            now_s, index = heappop(run_ends)
            if now_s != schedulers[index].run_end_s:
                continue
        scheduler = schedulers[index]
        if now_s > next_moment_s:
            next_moment_s = timeline.record(now_s)

        if is_arrival:
            sequence = next(sequences)
            sent_s[sequence.request_id] = now_s
            num_unfinished[index] += 1
            if scheduler.add(sequence, now_s):
                heappush(run_ends, (scheduler.run_end_s, index))
            continue

        for sequence in scheduler.advance():
            first_token_s[sequence.request_id] = sequence.first_token_s
            end_s[sequence.request_id] = now_s
            num_unfinished[index] -= 1
            num_finished += 1
            if num_unsent:
                num_unsent -= 1
                heappush(arrivals_s, now_s + front_s.item(sequence.request_id))
            if progress and (
                num_finished % _PROGRESS_EVERY_REQUESTS == 0 or num_finished == num_requests
            ):
                progress(num_finished, num_requests)
        if scheduler.run_end_s < math.inf:
            heappush(run_ends, (scheduler.run_end_s, index))

    peak_bytes = max(scheduler.kv_cache.peak_bytes for scheduler in schedulers)
    return Outcome(
        sent_s=sent_s,
        first_token_s=first_token_s + front_s,
        end_s=end_s + front_s,
        timeline=tuple(timeline.moments),
        preemptions=sum(scheduler.num_preemptions for scheduler in schedulers),
        recomputed_tokens=sum(scheduler.num_recomputed_tokens for scheduler in schedulers),
        peak_queued=max(scheduler.peak_waiting for scheduler in schedulers),
        peak_cache_use=min(peak_bytes / cache_bytes, 1),
    )


def _sequences(requests: Requests) -> Iterator[Sequence]:
    """A sequence for each request. They are made one at a time, to save memory."""
    # Python's ints are faster than NumPy's, and sharing equal ones keeps a long queue small.
    shared_int = functools.cache(int)
    cached = map(shared_int, requests.cached.data)
    prompt = map(shared_int, (requests.cached + requests.prefill).data)
    total = map(shared_int, requests.total.data)
    return map(Sequence, itertools.count(), cached, prompt, total)


def _front_end_times(replica: Replica, config: SchedulerConfig, requests: Requests) -> Times:
    """Each request's time in the server's front end. An in-process batch has no front end."""
    times_s = np.zeros(requests.output.size)
    if not config.in_process_batch:
        arrays: Any = requests.cached, requests.prefill, requests.output
        times_s += front_end_s(replica, Lengths(*arrays))
    return times_s
