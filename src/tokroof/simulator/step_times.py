"""`step`'s times, remembered and interpolated so that a run of steps costs one look-up."""

import functools
import math
from bisect import bisect_right
from itertools import accumulate, pairwise

from tokroof.core.replica import Replica
from tokroof.core.step import step

_KNOTS_A_DOUBLING = 4
_FIRST_DOUBLING_TOKENS = 256
_CONTEXT_BITS = 7  # of the mean context beside a prompt: within 0.8%


def _rounded(context: float) -> float:
    shift = max(int(context).bit_length() - _CONTEXT_BITS, 0)
    return round(context / (1 << shift)) << shift


class StepTimes:
    """A decode step's time is taken as linear in the context between knots, and integrated."""

    def __init__(self, m: Replica, longest_tokens: float) -> None:
        self._m, self._gain = m, m.accept_length
        doublings = math.log2(1 + (longest_tokens + self._gain) / _FIRST_DOUBLING_TOKENS)
        self._knots = [
            _FIRST_DOUBLING_TOKENS * (2 ** (i / _KNOTS_A_DOUBLING) - 1)
            for i in range(int(doublings * _KNOTS_A_DOUBLING) + 2)
        ]
        self._curve = functools.lru_cache(maxsize=8192)(self._tabulate)
        self._mixed_s = functools.lru_cache(maxsize=65536)(lambda *work: step(m, *work).seconds)

    def _tabulate(self, decodes: int) -> tuple[list[float], list[float], list[float]]:
        """At each knot: the area so far, the step's time, and half of its slope."""
        times = [step(self._m, decodes, knot).seconds for knot in self._knots]
        pieces = list(zip(pairwise(self._knots), pairwise(times), strict=True))
        areas = accumulate(((b - a) * (s + t) / 2 for (a, b), (s, t) in pieces[:-1]), initial=0.0)
        return list(areas), times, [(t - s) / (b - a) / 2 for (a, b), (s, t) in pieces]

    def _area(self, decodes: int, context: float) -> float:
        areas, times, slopes = self._curve(decodes)
        i = bisect_right(self._knots, context, 1, len(areas)) - 1
        past = context - self._knots[i]
        return areas[i] + past * (times[i] + past * slopes[i])

    def decode_s(self, decodes: int, context: float, steps: int) -> float:
        """The time of `steps` decode steps, the first at this mean context."""
        gain = self._gain
        low = context - gain / 2
        return (self._area(decodes, low + steps * gain) - self._area(decodes, low)) / gain

    def decode_steps(self, decodes: int, context: float, seconds: float) -> float:
        """The inverse of `decode_s`."""
        areas, times, slopes = self._curve(decodes)
        low = context - self._gain / 2
        area = self._area(decodes, low) + seconds * self._gain
        i = bisect_right(areas, area, 1) - 1
        rest, time_s = area - areas[i], times[i]
        past = 2 * rest / (time_s + math.sqrt(time_s * time_s + 4 * slopes[i] * rest))
        return (self._knots[i] + past - low) / self._gain

    def prompt_s(
        self, decodes: int, context: float, tokens: int, prompts: int, position: float
    ) -> float:
        """One step with `tokens` of so many prompts, at this mean position, beside decodes."""
        half = tokens / prompts / 2
        return self._mixed_s(decodes, _rounded(context), tokens, position - half, position + half)
