"""Requests played against replicas behind a router, in order of time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np

from tokroof.core.batching import front_end_s
from tokroof.core.lengths import Lengths
from tokroof.core.replica import Replica
from tokroof.simulator.lockstep import Lockstep
from tokroof.simulator.pools import Passage, Pools
from tokroof.simulator.prefixes import Counts
from tokroof.simulator.rank import draft_luck
from tokroof.simulator.requests import Requests, Times
from tokroof.simulator.routing import ROUTERS, Route
from tokroof.simulator.scheduler import Scheduler, SchedulerConfig
from tokroof.simulator.senders import Senders
from tokroof.simulator.sequence import Path, Sequence
from tokroof.simulator.step_times import step_times_of

MAX_MOMENTS = 200
_FIRST_MOMENT_GAP_S = math.pi / 3200  # not round, so that moments don't keep meeting even arrivals
_WATCH_EVERY_REQUESTS = 256
_NO_PATH: Path = []

# Each takes `add` and `advance`, and has a `run_end_s`, its `ranks` and a `prefix_cache`.
_Server = Scheduler | Lockstep | Pools


@dataclass(frozen=True, slots=True)
class Moment:
    """All replicas together, at one instant."""

    time_s: float
    queued: int
    running: int
    cache_use: float  # a share


class Replies(NamedTuple):
    """When some requests were sent, began their replies and ended. A rejected one has NaNs."""

    rows: Counts  # their places in `Requests`
    sent_s: Times
    first_token_s: Times
    end_s: Times


class Outcome(NamedTuple):
    """Every reply, in the order of sending, and what the replicas went through."""

    replies: Replies
    hit_tokens: int  # beyond those that were given as cached
    timeline: tuple[Moment, ...]
    preemptions: int
    recomputed_tokens: int
    peak_queued: int
    peak_cache_use: float
    passage: Passage | None  # summed over the requests, where there are two pools


class _Timeline:
    """Evenly spaced moments. Only the run's least length is known, so the spacing may double."""

    def __init__(self, schedulers: list[_Server], total_cache_bytes: float, least_s: float) -> None:
        self.schedulers = schedulers
        self.total_cache_bytes = total_cache_bytes
        self.moments: list[Moment] = []
        self.gap_s = _FIRST_MOMENT_GAP_S
        self._widen(least_s)

    def _widen(self, length_s: float) -> None:
        while length_s > MAX_MOMENTS * self.gap_s:
            self.moments = self.moments[::2]
            self.gap_s *= 2

    def record(self, now_s: float) -> float:
        """Add the moments before `now_s`, and return the time of the next."""
        self._widen(now_s)
        while (time_s := len(self.moments) * self.gap_s) < now_s:
            used_bytes = sum(scheduler.cache_bytes(time_s) for scheduler in self.schedulers)
            moment = Moment(
                time_s=time_s,
                queued=sum(scheduler.num_waiting for scheduler in self.schedulers),
                running=sum(scheduler.num_running for scheduler in self.schedulers),
                cache_use=min(used_bytes / self.total_cache_bytes, 1),
            )
            self.moments.append(moment)
        return time_s


def play(
    replica: Replica,
    config: SchedulerConfig,
    requests: Requests,
    *,
    num_replicas: int = 1,
    routing: str = "least-loaded",
    max_tokens: float = math.inf,
    watch: Callable[[Replies], None] | None = None,
) -> Outcome:
    """Serve the requests on copies of a replica, and reject those longer than `max_tokens`.

    Each of the rest must fit in an empty cache. `watch` is shown every reply soon after it ends,
    some at a time, and may raise an exception to stop the run.

    The front end's time is added to a reply rather than before its request, which is the same to
    the user and keeps requests in the order in which they were sent.
    """
    totals = requests.total
    route = ROUTERS[routing].choose
    schedulers = [_start(replica, config, route) for _ in range(num_replicas)]
    caches = [scheduler.prefix_cache for scheduler in schedulers]
    num_unfinished = [0] * num_replicas
    ranks = [rank for scheduler in schedulers for rank in scheduler.ranks]
    cache_bytes = max(replica.kv_cache_bytes, 1)
    last_sent_s = 0 if requests.is_closed_loop else requests.sent_s[: requests.count].max(initial=0)
    timeline = _Timeline(schedulers, cache_bytes * len(ranks), last_sent_s)

    prefixes = requests.prefixes if replica.kv_layout.reuses_prefix else None
    block_tokens = int(replica.kv_layout.block_tokens)
    if prefixes:
        for row, num_tokens in requests.histories:
            path = prefixes.path(row, block_tokens)
            caches[prefixes.segments[row] % num_replicas].preload(path, num_tokens)

    # Memoryviews read and write an array's items as quickly as a list's.
    count = requests.count
    replies = Replies(np.zeros(count, dtype=np.int64), *np.full((3, count), np.nan))
    views: list[Any] = [column.data for column in replies]
    rows, sent_s, first_token_s, end_s = views
    cached, prompt = requests.cached.data, (requests.cached + requests.prefill).data
    total, front_s = totals.data, _front_end_times(replica, config, requests).data

    # Two heaps hold what happens next. A run that is cut short leaves a stale entry behind.
    senders = Senders(requests)
    arrivals, is_closed_loop = senders.arrivals, requests.is_closed_loop
    run_ends = [(math.inf, 0)]  # (time, replica's index)
    ended: list[int] = []  # since `watch` was last called
    num_sent, num_left, next_moment_s = 0, count, 0.0
    watch_at = max(count - _WATCH_EVERY_REQUESTS, 0)
    while num_left:
        if arrivals[0][0] <= run_ends[0][0]:
            now_s, row = senders.send()
            if now_s > next_moment_s:
                next_moment_s = timeline.record(now_s)
            request_id, num_sent = num_sent, num_sent + 1
            rows[request_id], sent_s[request_id] = row, now_s
            if total[row] <= max_tokens:
                path = prefixes.path(row, block_tokens) if prefixes else _NO_PATH
                index = route(num_unfinished, caches, path) if num_replicas > 1 else 0
                num_unfinished[index] += 1
                sequence = Sequence(request_id, cached[row], prompt[row], total[row], path)
                if schedulers[index].add(sequence, now_s):
                    heappush(run_ends, (schedulers[index].run_end_s, index))
                continue
            num_left -= 1
            ended.append(request_id)
            if is_closed_loop:
                senders.receive(row, now_s)
        else:
            now_s, index = heappop(run_ends)
            scheduler = schedulers[index]
            if now_s != scheduler.run_end_s:
                continue
            if now_s > next_moment_s:
                next_moment_s = timeline.record(now_s)
            for sequence in scheduler.advance():
                request_id = sequence.request_id
                row = rows[request_id]
                first_token_s[request_id] = sequence.first_token_s + front_s[row]
                end_s[request_id] = now_s + front_s[row]
                num_unfinished[index] -= 1
                num_left -= 1
                ended.append(request_id)
                if is_closed_loop:
                    senders.receive(row, end_s[request_id])
            if scheduler.run_end_s < math.inf:
                heappush(run_ends, (scheduler.run_end_s, index))
        if num_left <= watch_at:
            watch_at = max(num_left - _WATCH_EVERY_REQUESTS, 0)
            if watch:
                places = np.array(ended)
                watch(Replies(*(column[places] for column in replies)))
            ended.clear()

    systems = [scheduler for scheduler in schedulers if isinstance(scheduler, Pools)]
    prefilling = [rank for system in systems for rank in system.prefill.ranks] or ranks
    peak_bytes = max(rank.kv_cache.peak_bytes for rank in ranks)
    passages = zip(*(system.passage for system in systems), strict=True)
    return Outcome(
        replies=replies,
        hit_tokens=sum(rank.num_hit_tokens for rank in prefilling),
        timeline=tuple(timeline.moments),
        preemptions=sum(rank.num_preemptions for rank in ranks),
        recomputed_tokens=sum(rank.num_recomputed_tokens for rank in ranks),
        peak_queued=max(scheduler.peak_waiting for scheduler in schedulers),
        peak_cache_use=min(peak_bytes / cache_bytes, 1),
        passage=Passage(*map(sum, passages)) if systems else None,
    )


def _start(replica: Replica, config: SchedulerConfig, route: Route) -> _Server:
    if replica.pools:
        return Pools(replica, config, route)
    step_times = step_times_of(replica)
    if replica.dp > 1:
        return Lockstep(replica, step_times, config, route)
    return Scheduler(replica, step_times, config, draft_luck(replica))


def _front_end_times(replica: Replica, config: SchedulerConfig, requests: Requests) -> Times:
    """Each request's time in the server's front end. An in-process batch has no front end."""
    times_s = np.zeros(requests.output.size)
    if not config.in_process_batch:
        arrays: Any = requests.cached, requests.prefill, requests.output
        times_s += front_end_s(replica, Lengths(*arrays))
    return times_s
