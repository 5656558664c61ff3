"""Attention ranks that step together. Each has its own requests and cache, and waits for the rest.

As on one rank, a run of alike steps is one event. It ends when any rank's batch changes.
"""

import itertools
import math
from collections import deque
from dataclasses import replace
from enum import Enum, auto

from tokroof.core.replica import Replica
from tokroof.simulator.rank import ROUNDING_STEPS, Prompts, Rank, draft_luck
from tokroof.simulator.routing import Caches, Route, in_turn, least_loaded
from tokroof.simulator.scheduler import SchedulerConfig, ready_step
from tokroof.simulator.sequence import Sequence
from tokroof.simulator.step_times import StepTimes

# A run's steps are all timed as its middle one, and it may be cut short, so it is kept this short.
_MAX_RUN_STEPS = 64


class Role(Enum):
    """The work that a replica is given."""

    BOTH = auto()
    PREFILL = auto()
    DECODE = auto()


class Lockstep:
    """A replica with DP attention, or a pool's worker. It is driven as a `Scheduler` is."""

    def __init__(
        self,
        replica: Replica,
        step_times: StepTimes,
        config: SchedulerConfig,
        route: Route,
        role: Role = Role.BOTH,
    ) -> None:
        limits, coeff, dp = replica.limits, replica.coefficients, int(replica.dp)
        own_limits = replace(
            limits,
            token_budget=limits.token_budget // dp,
            max_seqs=limits.max_seqs // dp,
            mixed_batch=limits.mixed_batch and limits.decodes_use_budget,
        )
        luck = draft_luck(replica) if role is Role.BOTH else None
        self.ranks = [Rank(replica, own_limits, config.reserve_fraction, luck) for _ in range(dp)]
        self.prefix_cache = Caches([rank.prefix_cache for rank in self.ranks])
        self.step_times, self.route, self.role = step_times, route, role
        if limits.ranks_in_turn and role is Role.BOTH and route is least_loaded:
            self.route = in_turn()
        self.accept_length = replica.accept_length
        self.mixes_ranks = limits.mixed_batch  # some may decode while others prefill
        self.lag_steps = coeff.lag_steps if role is Role.BOTH else 0
        self.hold_steps = round(coeff.hold_steps) if role is Role.BOTH and dp > 1 else 0
        self.hold_tokens = coeff.hold_fill * limits.token_budget

        self.num_unfinished = [0] * dp
        self.queues = [
            each.received if role is Role.DECODE else each.waiting for each in self.ranks
        ]
        self.arrived: deque[tuple[int, int, Sequence]] = deque()  # with its ready step and rank
        self.num_past_steps = 0
        self.released_at = 0  # the last step at which prompts weren't held back
        self.peak_waiting = 0

        # The run under way.
        self.decoders: list[Rank] = []
        self.num_steps = 0
        self.step_s = 0.0
        self.run_start_s = 0.0
        self.run_end_s = math.inf

    @property
    def num_running(self) -> int:
        return sum([rank.num_running for rank in self.ranks])

    @property
    def num_waiting(self) -> int:
        return sum(self.num_unfinished) - self.num_running

    def add(self, sequence: Sequence, now_s: float) -> bool:
        """Give a sequence to a rank. True if that brings `run_end_s` forward."""
        index = self.route(self.num_unfinished, self.prefix_cache.each, sequence.path)
        self.num_unfinished[index] += 1
        if not self.num_steps:
            self.queues[index].append(sequence)
            was_idle, self.run_end_s = self.run_end_s != now_s, now_s
            return was_idle

        steps_begun = max(math.ceil((now_s - self.run_start_s) / self.step_s - ROUNDING_STEPS), 1)
        ready_at = ready_step(self.num_past_steps + steps_begun, self.lag_steps)
        self.arrived.append((ready_at, index, sequence))
        if ready_at - self.num_past_steps >= self.num_steps:
            return False
        self.num_steps = ready_at - self.num_past_steps
        self.run_end_s = max(self.run_start_s + self.num_steps * self.step_s, now_s)
        return True

    def advance(self) -> list[Sequence]:
        """End this run and schedule the next. It returns the sequences that finished."""
        finished: list[Sequence] = []
        now_s = self.run_start_s = self.run_end_s
        self.num_past_steps += self.num_steps
        for rank in self.decoders:
            rank.decode(self.num_steps, finished)
        for rank in self.ranks:
            if rank.prefilled:
                rank.start_decoding(now_s, finished)
            rank.make_room()

        arrived, is_idle = self.arrived, not self.num_running
        while arrived and (is_idle or arrived[0][0] <= self.num_past_steps):
            _, index, sequence = arrived.popleft()
            self.queues[index].append(sequence)
        if self.role is Role.DECODE:
            self._receive(finished)
        self._schedule()

        if finished:
            self.num_unfinished = [
                rank.num_running + len(rank.waiting) + len(rank.received) for rank in self.ranks
            ]
            for _, index, _ in arrived:
                self.num_unfinished[index] += 1
        self.peak_waiting = max(self.peak_waiting, self.num_waiting)
        return finished

    def cache_bytes(self, now_s: float) -> float:
        """The cache in use at a time within this run, summed over the ranks."""
        used_bytes = sum(rank.kv_cache.used_bytes for rank in self.ranks)
        if not self.decoders:
            return used_bytes
        steps_done = (now_s - self.run_start_s) / self.step_s
        return used_bytes + steps_done * sum(rank.kv_cache.growth_bytes for rank in self.decoders)

    def _receive(self, finished: list[Sequence]) -> None:
        """A sequence that comes with its cache joins the batch with no prefill."""
        for rank in self.ranks:
            while rank.received and rank.take_received():
                rank.start_decoding(self.run_start_s, finished)

    def _schedule(self) -> None:
        """Begin a step with prompts if any rank takes some, or else a run of decode steps."""
        held_steps = self._steps_to_hold() if self.hold_steps else 0
        prompts: dict[Rank, Prompts] = {}
        for rank in self.ranks:
            if rank.chunked or (rank.waiting and not held_steps):
                taken = rank.take_prompts()
                if taken[0]:
                    prompts[rank] = taken
            rank.kv_cache.peak_bytes = max(rank.kv_cache.peak_bytes, rank.kv_cache.used_bytes)

        self.decoders = [
            rank
            for rank in self.ranks
            if rank.decoding and (rank.limits.mixed_batch or rank not in prompts)
        ]
        if prompts:
            self.num_steps = 1
            if not self.mixes_ranks:
                self.decoders = []
        elif self.decoders:
            ends = [rank.steps_until_batch_changes() for rank in self.decoders]
            if self.arrived:
                ends.append(self.arrived[0][0] - self.num_past_steps)
            self.num_steps = min(*ends, held_steps or _MAX_RUN_STEPS, _MAX_RUN_STEPS)
        else:
            self.num_steps, self.run_end_s = 0, math.inf
            return
        self.step_s = self._time(list(prompts.values()))
        self.run_end_s = self.run_start_s + self.num_steps * self.step_s

    def _steps_to_hold(self) -> int:
        """The steps for which prompts must still wait, unless every rank gets one before then.

        This is TensorRT-LLM's rule (`_balance_adp_requests`). Its count of steps runs on even
        while there is no prompt to hold.
        """
        ranks, now = self.ranks, self.num_past_steps
        if all(rank.decoding for rank in ranks) and not self._has_gathered():
            return (self.released_at - now) % self.hold_steps
        self.released_at = now
        return 0

    def _has_gathered(self) -> bool:
        """Whether every rank has a prompt and a place for it, and the prompts fill enough."""
        if not all(rank.waiting and rank.num_running < rank.limits.max_seqs for rank in self.ranks):
            return False
        lengths = (sequence.num_tokens for rank in self.ranks for sequence in rank.waiting)
        return any(tokens >= self.hold_tokens for tokens in itertools.accumulate(lengths))

    def _time(self, prompts: list[Prompts]) -> float:
        """The run's middle step. The experts take every token, and the rest waits for one rank."""
        num_decodes = most_decodes = 0
        context_len = 0.0
        if self.decoders:
            counts = [len(rank.decoding) for rank in self.decoders]
            num_decodes, most_decodes = sum(counts), max(counts)
            context_len = max([rank.num_context_tokens for rank in self.decoders]) / most_decodes
            context_len += (self.num_steps - 1) / 2 * self.accept_length
        num_tokens = most_tokens = 0
        piece = (0.0, 0.0)
        if prompts:
            num_tokens = sum([tokens for tokens, _, _ in prompts])
            most_tokens, num_prompts, _ = max(prompts)
            position = max([position_sum for _, _, position_sum in prompts]) / most_tokens
            half_chunk = min(most_tokens / num_prompts / 2, position)
            piece = (position - half_chunk, position + half_chunk)
        return self.step_times.ranks_s(
            (num_decodes, num_tokens), (most_decodes, most_tokens), context_len, piece
        )
