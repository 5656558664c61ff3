"""Runs one level of load."""

import asyncio
import math
import random
from collections import Counter
from time import perf_counter, thread_time

from tokroof.benchmark.handshake import Sender
from tokroof.benchmark.metrics import summarize
from tokroof.benchmark.monitor import Monitor
from tokroof.benchmark.options import BenchOptions, LevelLoad
from tokroof.benchmark.record import Level, Timing, describe_load

_TICK_S = 0.01


def poisson_arrivals(requests: int, rate: float) -> list[float]:
    """Arrival times of a Poisson process. Fixing their number and span makes the rate exact."""
    draw = random.SystemRandom().uniform
    return [0.0, *sorted(draw(0, requests / rate) for _ in range(requests - 1))]


class LevelRun:
    """`result` holds what has been measured, even if `run` was cancelled."""

    def __init__(self, sender: Sender, options: BenchOptions, load: LevelLoad) -> None:
        self._sender, self._options = sender, options
        self._users, self._rate, self._requests = load.users, load.rate, load.requests
        self._monitor = Monitor(sender.client)
        self._started = 0
        self._origin_s = self._cpu_s = self._wall_s = 0.0
        self._lag_integral = 0.0  # the client's lag integrated over time, in seconds squared
        self._stopped: str | None = "interrupt"
        self.timings: list[Timing] = []

    def status(self) -> str:
        """A line of progress."""
        load = describe_load(self._users, self._rate)
        return f"{load}: {len(self.timings):,} of {self._requests:,} requests"

    def _now_s(self) -> float:
        return perf_counter() - self._origin_s

    async def _request(self) -> None:
        lengths = self._options.input_tokens, self._options.output_tokens
        self.timings.append(await self._sender.send(*lengths, self._origin_s))

    async def _user(self) -> None:
        while self._started < self._requests:
            self._started += 1
            await self._request()
            if self._now_s() > self._options.time_limit_s:
                return

    async def _arrive(self, group: asyncio.TaskGroup, arrivals_s: list[float]) -> None:
        for due_s in arrivals_s:
            if due_s > self._options.time_limit_s:
                return
            await asyncio.sleep(due_s - self._now_s())
            if self._started - len(self.timings) < self._options.max_streams:
                group.create_task(self._request())
            else:
                detail = f"{self._options.max_streams:,} were already in flight; lower --rate"
                self.timings.append(Timing(due_s, failure="client_limit", detail=detail))
            self._started += 1

    async def _watch_own_lag(self) -> None:
        cpu_start_s = thread_time()
        while True:
            due_s = self._now_s() + _TICK_S
            await asyncio.sleep(_TICK_S)
            self._wall_s, self._cpu_s = self._now_s(), thread_time() - cpu_start_s
            # Data that arrives during a stall waits, on average, for half of it.
            self._lag_integral += max(self._wall_s - due_s, 0) ** 2 / 2

    async def run(self) -> None:
        """Send the level's requests and wait for the last."""
        arrivals_s = poisson_arrivals(self._requests, self._rate) if self._rate else []
        await self._monitor.scrape()
        self._origin_s = perf_counter()
        async with asyncio.TaskGroup() as watchers:
            watching = [*map(watchers.create_task, (self._watch_own_lag(), self._monitor.watch()))]
            async with asyncio.TaskGroup() as group:
                for _ in range(self._users or 0):
                    group.create_task(self._user())
                    await asyncio.sleep(0)  # so that the first needn't wait for the last to connect
                await self._arrive(group, arrivals_s)
            for task in watching:
                task.cancel()
        self._stopped = "time_limit" if self._started < self._requests else None
        await self._monitor.scrape()

    def _prefix_hit(self) -> float | None:
        replies = [timing for timing in self.timings if not timing.failure]
        cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
        if not cached:
            return self._monitor.prefix_hit()
        return min(sum(cached) / sum(reply.input_tokens for reply in replies), 1)

    def result(self) -> Level:
        """The requests that have ended, summarised."""
        timings = sorted(self.timings, key=lambda timing: timing.sent_s)
        summary = summarize(
            sent_s=[timing.sent_s for timing in timings],
            first_s=[math.nan if timing.first_s is None else timing.first_s for timing in timings],
            end_s=[math.nan if timing.end_s is None else timing.end_s for timing in timings],
            input_tokens=[timing.input_tokens for timing in timings],
            output_tokens=[timing.output_tokens for timing in timings],
            duration_s=max((timing.end_s or 0 for timing in timings), default=0),
            ttft_limit_s=self._options.ttft_limit_s,
            tpot_limit_s=self._options.tpot_limit_s,
        )
        wall_s = self._wall_s or 1
        return Level(
            **summary.values(),
            **vars(self._monitor.load()),
            users=self._users,
            rate=self._rate,
            stopped=self._stopped,
            failures=dict(Counter(timing.failure for timing in timings if timing.failure)),
            prefix_hit=self._prefix_hit(),
            client_cpu=self._cpu_s / wall_s,
            client_lag_ms=1e3 * self._lag_integral / wall_s,
            timings=tuple(timings),
        )
