"""One replica's continuous-batching scheduler. docs/simulate.md gives its rules in words.

It jumps over a run of alike steps at once. A run lasts until the batch changes: a sequence
finishes, is admitted, fills its sliding window or overflows the cache. A run is as quick to
simulate for a large batch as for a small one.
"""

import math
import random
from typing import NamedTuple

from tokroof.core.replica import Replica
from tokroof.simulator.rank import ROUNDING_STEPS, Rank
from tokroof.simulator.sequence import Sequence
from tokroof.simulator.step_times import StepTimes

# Its multiples spread evenly between whole numbers, so they round a lag of 0.3 steps up to one
# step for 30% of arrivals, with no random numbers.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class SchedulerConfig(NamedTuple):
    """What a scheduler needs beyond `Replica.limits`."""

    reserve_fraction: float  # of the output still to come, for which admission leaves room
    in_process_batch: bool  # no token comes until all of the batch's prompts are done


def ready_step(steps_begun: int, lag_steps: float) -> int:
    """The first step that may admit a request, which arrives when this many have begun."""
    return steps_begun + int(lag_steps + steps_begun * _GOLDEN_RATIO % 1)


class Scheduler(Rank):
    """A replica that has one rank. Call `advance` at `run_end_s`, and `add` any time before it."""

    def __init__(
        self,
        replica: Replica,
        step_times: StepTimes,
        config: SchedulerConfig,
        luck: random.Random | None = None,
    ) -> None:
        super().__init__(replica, replica.limits, config.reserve_fraction, luck)
        self.lag_steps = replica.coefficients.lag_steps
        self.in_process_batch = config.in_process_batch
        self.step_times = step_times
        self.peak_waiting = 0

        # The run under way.
        self.num_steps = 0
        self.num_decodes = 0  # in each of its steps
        self.has_prefill = False
        self.run_start_s = 0.0
        self.run_end_s = math.inf

    @property
    def ranks(self) -> list[Rank]:
        return [self]

    @property
    def num_waiting(self) -> int:
        return len(self.waiting)

    def add(self, sequence: Sequence, now_s: float) -> bool:
        """Queue a sequence. True if that brings `run_end_s` forward."""
        self.waiting.append(sequence)
        if not self.num_steps:
            was_idle = self.run_end_s != now_s
            self.run_end_s = now_s
            return was_idle

        # It waits for the step under way, and for any that the engine has scheduled ahead.
        elapsed_s = now_s - self.run_start_s
        if self.has_prefill:
            steps_done = self.num_steps * elapsed_s / (self.run_end_s - self.run_start_s)
        else:
            context_len = self.num_context_tokens / self.num_decodes
            steps_done = self.step_times.decode_steps(self.num_decodes, context_len, elapsed_s)
        steps_begun = self.num_past_steps + (math.ceil(steps_done - ROUNDING_STEPS) or 1)
        sequence.ready_step = ready_step(steps_begun, self.lag_steps)

        # A run of decodes is cut short for the sequence at the head of the queue.
        num_steps = sequence.ready_step - self.num_past_steps
        if self.has_prefill or len(self.waiting) > 1 or num_steps >= self.num_steps:
            return False
        self.num_steps = num_steps
        run_s = self.step_times.decode_s(self.num_decodes, context_len, num_steps)
        self.run_end_s = self.run_start_s + run_s
        return True

    def advance(self) -> list[Sequence]:
        """End this run and schedule the next. It returns the sequences that finished."""
        finished: list[Sequence] = []
        self.run_start_s = self.run_end_s
        self.num_past_steps += self.num_steps
        if self.num_decodes:
            self.decode(self.num_steps, finished)
        if self.prefilled and not self.in_process_batch:
            self.start_decoding(self.run_start_s, finished)

        kv_cache = self.kv_cache
        if kv_cache.used_bytes > kv_cache.capacity_bytes:
            self.make_room()

        took_prompts = (self.waiting or self.chunked) and self._schedule_prefill()
        if not took_prompts:
            if self.prefilled:  # an in-process batch has been waiting for this
                self.start_decoding(self.run_start_s, finished)
                self.num_steps = self.num_decodes = 0  # an empty run, to schedule afresh
                return finished
            self._schedule_decode()
        if kv_cache.used_bytes > kv_cache.peak_bytes:
            kv_cache.peak_bytes = kv_cache.used_bytes
        if len(self.waiting) > self.peak_waiting:
            self.peak_waiting = len(self.waiting)
        return finished

    def cache_bytes(self, now_s: float) -> float:
        """The cache in use at a time within this run."""
        if not self.num_decodes:
            return self.kv_cache.used_bytes
        run_s = self.run_end_s - self.run_start_s
        steps_done = self.num_steps * (now_s - self.run_start_s) / (run_s or 1)
        return self.kv_cache.used_bytes + self.kv_cache.growth_bytes * steps_done

    def _schedule_prefill(self) -> bool:
        """Begin a run that fills the token budget with prompts. False if it can take none."""
        num_tokens, num_prompts, position_sum = self.take_prompts()
        if num_tokens:
            self._begin_prefill_run(num_tokens, num_prompts, position_sum / num_tokens)
        return num_tokens > 0

    def _begin_prefill_run(self, num_tokens: int, num_prompts: int, position: float) -> None:
        """Time a step with these prompt tokens, and any steps like it that follow."""
        mixed_batch = self.limits.mixed_batch and not self.in_process_batch
        num_decodes = len(self.decoding) if mixed_batch else 0
        context_len = self.num_context_tokens / num_decodes if num_decodes else 0
        num_steps = 1
        if num_prompts == 1 and (sequence := self.chunked):
            # A long prompt's full chunks make one run, which is timed at its middle step.
            num_steps += (sequence.num_tokens - sequence.num_computed_tokens - 1) // num_tokens
            if num_decodes:
                num_steps = min(num_steps, self.steps_until_batch_changes())
                context_len += (num_steps - 1) / 2 * self.accept_length
            position += (num_steps - 1) / 2 * num_tokens
            sequence.num_computed_tokens += (num_steps - 1) * num_tokens
        step_s = self.step_times.prefill_s(
            num_decodes,
            context_len,
            num_tokens=num_tokens,
            num_prompts=num_prompts,
            position=position,
        )
        self.num_steps, self.num_decodes, self.has_prefill = num_steps, num_decodes, True
        self.run_end_s = self.run_start_s + num_steps * step_s

    def _schedule_decode(self) -> None:
        """Begin a run of decode steps, or fall idle if nothing is decoding."""
        num_decodes = self.num_decodes = len(self.decoding)
        self.has_prefill = False
        if not num_decodes:
            self.num_steps, self.run_end_s = 0, math.inf
            return
        num_steps = self.steps_until_batch_changes()
        if self.waiting:
            steps_until_ready = self.waiting[0].ready_step - self.num_past_steps
            if 0 < steps_until_ready < num_steps:
                num_steps = steps_until_ready
        context_len = self.num_context_tokens / num_decodes
        run_s = self.step_times.decode_s(num_decodes, context_len, num_steps)
        self.num_steps, self.run_end_s = num_steps, self.run_start_s + run_s
