"""`step`'s times, flattened for one replica, and summed so that a run costs one look-up."""

import functools
import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

from tokroof.core.replica import Replica
from tokroof.core.step import step
from tokroof.simulator.tracing import TERMS, flatten

_KNOTS_PER_DOUBLING = 4
_FIRST_DOUBLING_TOKENS = 256
_KNOTS = [  # up to far beyond any context; only those that a run passes are computed
    _FIRST_DOUBLING_TOKENS * (2 ** (index / _KNOTS_PER_DOUBLING) - 1)
    for index in range(32 * _KNOTS_PER_DOUBLING)
]
_MAX_KEPT_LINES = 65536
_MAX_KEPT_REPLICAS = 4

Piece = tuple[float, float]  # the positions between which a prompt's tokens of one step lie


def _on_terms(replica: Replica) -> Replica:
    return replace(replica, xp=TERMS, draft=replica.draft and _on_terms(replica.draft))


class StepTimes:
    """The times of one replica's steps.

    A decode step's time is computed at a few context lengths, the knots, and taken as linear
    between them. The time of a run of steps is then an area under that curve.
    """

    def __init__(self, replica: Replica) -> None:
        self._accept_length = float(replica.accept_length)
        self._replica = _on_terms(replica)
        self._line = functools.lru_cache(_MAX_KEPT_LINES)(self._find_line)

    @functools.cached_property
    def _step_s(self) -> Callable[..., float]:
        def step_s(
            decodes: float, context: float, tokens: float, start: float, end: float
        ) -> float:
            return step(self._replica, decodes, context, tokens, start, end).seconds

        return flatten(step_s)

    @functools.cached_property
    def _ranks_step_s(self) -> Callable[..., float]:
        def step_s(
            decodes: float,
            context: float,
            tokens: float,
            start: float,
            end: float,
            most_decodes: float,
            most_tokens: float,
        ) -> float:
            busiest = most_decodes, most_tokens
            return step(self._replica, decodes, context, tokens, start, end, busiest).seconds

        return flatten(step_s)

    def decode_s(self, num_decodes: int, context_len: float, num_steps: int) -> float:
        """The time of a run of decode steps, the first of them at this mean context."""
        accept_length = self._accept_length
        start = context_len - accept_length / 2
        end = start + num_steps * accept_length
        index, area = bisect_right(_KNOTS, start, 1) - 1, 0.0
        while True:
            base_s, half_slope, next_knot = self._line(num_decodes, index)
            if end <= next_knot:  # Most runs lie between two knots.
                area += (end - start) * (base_s + half_slope * (start + end))
                return area / accept_length
            area += (next_knot - start) * (base_s + half_slope * (start + next_knot))
            start, index = next_knot, index + 1

    def decode_steps(self, num_decodes: int, context_len: float, seconds: float) -> float:
        """The decode steps that take this long: the inverse of `decode_s`."""
        accept_length = self._accept_length
        first = start = context_len - accept_length / 2
        index, area_left = bisect_right(_KNOTS, start, 1) - 1, seconds * accept_length
        while True:
            base_s, half_slope, next_knot = self._line(num_decodes, index)
            area = (next_knot - start) * (base_s + half_slope * (start + next_knot))
            if area >= area_left:
                break
            start, index, area_left = next_knot, index + 1, area_left - area
        # Solve half_slope * tokens**2 + step_s * tokens = area_left, even for a slope of 0.
        step_s = base_s + 2 * half_slope * start
        root = math.sqrt(step_s * step_s + 4 * half_slope * area_left)
        return (start + 2 * area_left / (step_s + root) - first) / accept_length

    def prefill_s(
        self,
        num_decodes: int,
        context_len: float,
        *,
        num_tokens: int,
        num_prompts: int,
        position: float,
    ) -> float:
        """One step of some decodes and some prompt tokens, whose mean position is given."""
        half_chunk = num_tokens / num_prompts / 2
        start, end = position - half_chunk, position + half_chunk
        return self._step_s(num_decodes, context_len, num_tokens, start, end)

    def ranks_s(
        self, total: tuple[int, int], busiest: tuple[int, int], context_len: float, piece: Piece
    ) -> float:
        """One step of several ranks. The pairs are the decodes and the prompt tokens."""
        num_decodes, num_tokens = total
        return self._ranks_step_s(num_decodes, context_len, num_tokens, *piece, *busiest)

    def _find_line(self, num_decodes: int, index: int) -> tuple[float, float, float]:
        """The curve from a knot on: its value at no context, half its slope, and where it ends."""
        start, end = _KNOTS[index : index + 2]
        start_s = self._step_s(num_decodes, start, 0, 0, 0)
        end_s = self._step_s(num_decodes, end, 0, 0, 0)
        slope = (end_s - start_s) / (end - start)
        return start_s - slope * start, slope / 2, end


@functools.lru_cache(_MAX_KEPT_REPLICAS)
def step_times_of(replica: Replica) -> StepTimes:
    """A replica's step times. A plan plays one replica many times, so the last few are kept."""
    return StepTimes(replica)
