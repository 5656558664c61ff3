"""One replica's continuous-batching scheduler. docs/simulate.md gives its rules in words.

It moves in runs: steps that are alike, up to the next one at which a request ends, can be
admitted or outgrows the cache. All decoding requests gain the same tokens a step, so one counter
and a few sums stand for them, and a run costs the same whatever the batch.
"""

import math
from collections import deque
from heapq import heappop, heappush
from typing import NamedTuple

from tokroof.core.replica import Replica
from tokroof.simulator.step_times import StepTimes

_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, so a lag of 0.3 is 1 step in 30% of cases
_SLACK = 1e-9  # of a step, against rounding


class Rules(NamedTuple):
    """What a scheduler needs beyond `Replica.policy`."""

    reserve: float  # the share of the replies still to come that admission leaves room for
    together: bool  # a batch in process: no token comes until all of its prompts are done


class Ledger(NamedTuple):
    """A value for each request, shared by the replicas."""

    cached: "memoryview[int]"
    known: "memoryview[int]"  # its length when it is next admitted
    total: "memoryview[int]"
    ready: "memoryview[int]"  # the first of its replica's steps that may take it
    first_s: "memoryview[float]"  # NaN until then
    end_s: "memoryview[float]"


class Scheduler:
    """Call `advance` at `until_s`, and `receive` at any time before it."""

    __slots__ = (  # noqa: RUF023
        "m", "times", "rules", "ledger", "pad", "waiting", "partial", "position", "prefilled",
        "decoding", "ends", "bends", "running", "step", "clock", "tokens", "used_bytes",
        "final_bytes", "growth_bytes", "steps", "riders", "prompting", "start_s", "until_s",
        "preemptions", "recomputed_tokens", "peak_bytes", "peak_queued",
    )  # fmt: skip

    def __init__(self, m: Replica, times: StepTimes, rules: Rules, ledger: Ledger) -> None:
        self.m, self.times, self.rules, self.ledger = m, times, rules, ledger
        self.pad = (m.kv_layout.block_tokens - 1) / 2  # the mean empty part of a last block
        self.waiting: deque[int] = deque()
        self.partial: int | None = None  # the request whose prompt is computed up to `position`
        self.position = 0
        self.prefilled: list[int] = []  # those whose prompts end in this run
        # In order of admission: request -> (clock at its end, request, clock and length at start).
        self.decoding: dict[int, tuple[int, int, int, int]] = {}
        self.ends: list[tuple[int, int, int, int]] = []  # a heap of those, preempted ones too
        self.bends: list[tuple[int, tuple[int, int, int, int]]] = []  # when each fills its window
        self.running = 0
        self.step = self.clock = 0  # steps before this run: all, and those that decoded
        self.tokens = 0.0  # the decoding requests' lengths
        self.used_bytes = self.final_bytes = 0.0  # the running requests' cache, now and at the end
        self.growth_bytes = 0.0  # a decode step
        self.steps = self.riders = 0  # this run's steps, and the decodes in each
        self.prompting = False
        self.start_s, self.until_s = 0.0, math.inf
        self.preemptions = self.recomputed_tokens = self.peak_queued = 0
        self.peak_bytes = 0.0

    def receive(self, request: int, now_s: float) -> bool:
        """Queue a request. True if that brings `until_s` forward."""
        self.waiting.append(request)
        if not self.steps:
            idle, self.until_s = self.until_s != now_s, now_s
            return idle
        if self.prompting:
            done = self.steps * (now_s - self.start_s) / (self.until_s - self.start_s)
        else:
            context = self.tokens / self.riders
            done = self.times.decode_steps(self.riders, context, now_s - self.start_s)
        begun = self.step + max(math.ceil(done - _SLACK), 1)
        ready = self.ledger.ready[request] = begun + int(
            self.m.coefficients.lag_steps + begun * _GOLDEN % 1
        )
        if self.prompting or len(self.waiting) > 1 or ready >= self.step + self.steps:
            return False
        self.steps = ready - self.step
        self.until_s = self.start_s + self.times.decode_s(self.riders, context, self.steps)
        return True

    def advance(self) -> list[int]:
        """End this run and begin the next. It returns the requests that ended."""
        ended: list[int] = []
        self.start_s = self.until_s
        self.step += self.steps
        if self.riders:
            self._decode(ended)
        if self.prefilled and not self.rules.together:
            self._start_decoding(ended)
        while self.used_bytes > self.m.kv_cache_bytes and self.decoding and self.running > 1:
            self._preempt()
        tokens, prompts, position = self._take_prompts()
        if self.prefilled and not tokens:
            self._start_decoding(ended)
            self.steps = self.riders = 0  # an empty run, to schedule afresh
        else:
            self._begin_run(tokens, prompts, position)
        return ended

    def cache_bytes(self, now_s: float) -> float:
        """The cache in use at a time within this run."""
        if not self.riders:
            return self.used_bytes
        done = self.steps * (now_s - self.start_s) / (self.until_s - self.start_s or 1)
        return self.used_bytes + self.growth_bytes * done

    def _decode(self, ended: list[int]) -> None:
        """Give the decoding requests the tokens of this run."""
        m, ends, bends = self.m, self.ends, self.bends
        clock = self.clock = self.clock + self.steps
        self.tokens += self.steps * self.riders * m.accept_length
        self.used_bytes += self.steps * self.growth_bytes
        if self.used_bytes > self.peak_bytes:
            self.peak_bytes = self.used_bytes
        while bends and bends[0][0] <= clock:
            _, entry = heappop(bends)
            if self.decoding.get(entry[1]) is entry:
                past = (
                    entry[3] + (clock - entry[2]) * m.accept_length + self.pad - m.kv_layout.window
                )
                self.used_bytes -= m.kv_layout.window_token_bytes * past
                self.growth_bytes -= m.kv_layout.window_token_bytes * m.accept_length
        while ends and ends[0][0] <= clock:
            entry = heappop(ends)
            request = entry[1]
            if self.decoding.get(request) is entry:
                self._stop_decoding(request)
                self.ledger.end_s[request] = self.start_s
                ended.append(request)

    def _start_decoding(self, ended: list[int]) -> None:
        """A prompt's last step gives one token."""
        m, ledger, clock = self.m, self.ledger, self.clock
        policy, gain = m.kv_layout, m.accept_length
        for request in self.prefilled:
            if math.isnan(ledger.first_s[request]):
                ledger.first_s[request] = self.start_s
            length = ledger.known[request] + 1
            if length == ledger.total[request]:
                self._release(request, length - 1)
                ledger.end_s[request] = self.start_s
                ended.append(request)
                continue
            end = clock + math.ceil((ledger.total[request] - length) / gain - _SLACK)
            entry = self.decoding[request] = end, request, clock, length
            heappush(self.ends, entry)
            self.tokens += length
            self.used_bytes += policy.full_token_bytes
            self.growth_bytes += policy.full_token_bytes * gain
            if policy.window_token_bytes:
                room = policy.window - length - self.pad
                self.used_bytes += policy.window_token_bytes * min(max(room + 1, 0), 1)
                if room > 0:
                    self.growth_bytes += policy.window_token_bytes * gain
                    heappush(self.bends, (clock + math.ceil(room / gain), entry))
        self.prefilled.clear()

    def _stop_decoding(self, request: int) -> float:
        """Take a request out of the batch, and return its length."""
        policy, gain = self.m.kv_layout, self.m.accept_length
        _, _, since, first = self.decoding.pop(request)
        steps = self.clock - since
        growing = steps < (policy.window - first - self.pad) / gain
        self.growth_bytes -= (policy.full_token_bytes + growing * policy.window_token_bytes) * gain
        length = first + steps * gain
        self.tokens -= length
        self._release(request, length)
        return length

    def _release(self, request: int, length: float) -> None:
        self.running -= 1
        if self.running:
            self.used_bytes -= self.m.kv_layout.request_bytes(length + self.pad)
            if self.rules.reserve:
                self.final_bytes -= self.m.kv_layout.request_bytes(
                    self.ledger.total[request] + self.pad
                )
        else:  # and rounding errors go too
            self.used_bytes = self.final_bytes = self.growth_bytes = self.tokens = 0.0

    def _preempt(self) -> None:
        """The last request admitted loses its cache, and goes to the head of the queue."""
        known = self.ledger.known
        if self.partial is not None:
            request, self.partial, computed = self.partial, None, self.position
            self._release(request, known[request])
        else:
            request = next(reversed(self.decoding))
            known[request] = int(self._stop_decoding(request))
            computed = known[request] - 1
        self.waiting.appendleft(request)
        self.preemptions += 1
        self.recomputed_tokens += computed - self.ledger.cached[request]

    def _admit(self, request: int) -> bool:
        """Give a request a place and its prompt's cache, if it has arrived and there is room."""
        m, ledger, reserve = self.m, self.ledger, self.rules.reserve
        busy = self.running
        if busy + 1 > m.limits.max_seqs or (busy and ledger.ready[request] > self.step):
            return False
        used = self.used_bytes + m.kv_layout.request_bytes(ledger.known[request] + self.pad)
        final = reserve and self.final_bytes + m.kv_layout.request_bytes(
            ledger.total[request] + self.pad
        )
        if busy and used + reserve * (final - used) > m.kv_cache_bytes:
            return False
        self.used_bytes, self.final_bytes, self.running = used, final, busy + 1
        return True

    def _take_prompts(self) -> tuple[int, int, float]:
        """Fill the next step's budget: its prompt tokens, their prompts and their mean position."""
        waiting = self.waiting
        if not waiting and self.partial is None:
            return 0, 0, 0
        policy, ledger = self.m.limits, self.ledger
        room = int(policy.token_budget) - policy.mixed_batch * len(self.decoding)
        tokens, prompts, positions = 0, 0, 0.0
        while tokens < room:
            if self.partial is not None:
                request, start = self.partial, self.position
            elif waiting:
                request = waiting[0]
                start = ledger.cached[request]
                too_big = tokens and tokens + ledger.known[request] - start > room
                if (too_big and not policy.chunked_prefill) or not self._admit(request):
                    break
                waiting.popleft()
            else:
                break
            chunk = ledger.known[request] - start
            if policy.chunked_prefill and chunk > room - tokens:
                chunk = room - tokens
                self.partial, self.position = request, start + chunk
            else:
                self.partial = None
                self.prefilled.append(request)
            tokens += chunk
            prompts += 1
            positions += chunk * (start + chunk / 2)
        return tokens, prompts, tokens and positions / tokens

    def _begin_run(self, tokens: int, prompts: int, position: float) -> None:
        m = self.m
        if len(self.waiting) > self.peak_queued:
            self.peak_queued = len(self.waiting)
        if self.used_bytes > self.peak_bytes:
            self.peak_bytes = self.used_bytes
        mixes = m.limits.mixed_batch and not self.rules.together
        riders = self.riders = len(self.decoding) if mixes or not tokens else 0
        self.prompting = tokens > 0
        context = riders and self.tokens / riders
        if tokens:
            steps = 1
            if prompts == 1 and self.partial is not None:  # full chunks, timed at their middle
                steps += (self.ledger.known[self.partial] - self.position - 1) // tokens
                if riders:
                    steps = min(steps, self._steps_to_change())
                    context += (steps - 1) / 2 * m.accept_length
                position += (steps - 1) / 2 * tokens
                self.position += (steps - 1) * tokens
            run_s = steps * self.times.prompt_s(riders, context, tokens, prompts, position)
        elif riders:
            steps = self._steps_to_change()
            if self.waiting and 0 < (lag := self.ledger.ready[self.waiting[0]] - self.step) < steps:
                steps = lag
            run_s = self.times.decode_s(riders, context, steps)
        else:
            steps, run_s = 0, math.inf
        self.steps, self.until_s = steps, self.start_s + run_s

    def _steps_to_change(self) -> int:
        """Decode steps until a request ends or fills its window, or the cache overflows."""
        steps = self.ends[0][0] - self.clock
        if self.bends:
            steps = min(steps, self.bends[0][0] - self.clock)
        free = self.m.kv_cache_bytes - self.used_bytes
        if steps * self.growth_bytes > free and self.running > 1:
            return int(free / self.growth_bytes) + 1 if free > 0 else 1
        return steps
