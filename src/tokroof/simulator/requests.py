"""The requests of a simulated run, drawn from a load."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokroof.core.open_loop import QUEUE_RUN_S
from tokroof.core.specs.load import MAX_TOKENS, Load

Counts = NDArray[np.int64]
Times = NDArray[np.float64]

# The length of a run, where none is given.
_MIN_REQUESTS = 5_000
_MAX_REQUESTS = 100_000
_MIN_REQUESTS_PER_USER = 2
_REQUESTS_PER_USER = 200  # so that the opening burst stays out of the 99th percentile


class Requests(NamedTuple):
    """Parallel arrays, in the order of sending."""

    sent_s: Times  # a closed loop has only each user's first; the rest are sent as replies end
    cached: Counts  # the prompt's tokens that are already in the KV cache
    prefill: Counts  # the rest of the prompt, at least 1
    output: Counts

    @property
    def total(self) -> Counts:
        """Each request's length when it ends."""
        return self.cached + self.prefill + self.output

    def only(self, kept: NDArray[np.bool_]) -> "Requests":
        """The marked requests. A closed loop keeps all its users, if enough requests remain."""
        closed_loop = self.sent_s.size < kept.size
        sent_s = self.sent_s[: kept.sum()] if closed_loop else self.sent_s[kept]
        return Requests(sent_s, self.cached[kept], self.prefill[kept], self.output[kept])


def run_length(load: Load) -> int:
    """The load's number of requests, or enough for a steady 99th percentile."""
    if given := load.batch or load.requests:
        return given
    users = load.users or 1
    wanted = round(load.rate * QUEUE_RUN_S) if load.rate else _REQUESTS_PER_USER * users
    return max(min(wanted, _MAX_REQUESTS), _MIN_REQUESTS, _MIN_REQUESTS_PER_USER * users)


def _draw_lengths(
    rng: np.random.Generator, mean: int, *, count: int, kind: str, spread: float
) -> Counts:
    if kind == "uniform":
        scale = rng.uniform(1 - spread, 1 + spread, count)
    elif kind == "lognormal":
        variance = math.log1p(spread**2)
        scale = rng.lognormal(-variance / 2, variance**0.5, count)
    else:
        scale = np.ones(count)
    return np.clip(np.rint(mean * scale), 1, MAX_TOKENS).astype(np.int64)


def draw(load: Load, seed: int) -> Requests:
    """A load's requests. With the same seed, another rate only rescales the arrival times."""
    count, lengths, spread = run_length(load), load.lengths, load.length_spread
    gap_rng, input_rng, output_rng = np.random.default_rng(seed).spawn(3)
    if load.rate:
        gaps = gap_rng.exponential(size=count) if load.arrivals == "poisson" else np.ones(count)
        sent_s = (np.cumsum(gaps) - gaps[0]) / load.rate
    else:
        sent_s = np.zeros(min(load.batch or load.users or 1, count))
    inputs = _draw_lengths(input_rng, load.input_tokens, count=count, kind=lengths, spread=spread)
    output = _draw_lengths(output_rng, load.output_tokens, count=count, kind=lengths, spread=spread)
    prefill = np.maximum(np.rint(inputs * (1 - load.prefix_hit)), 1).astype(np.int64)
    cached = load.context_tokens + inputs - prefill
    return Requests(sent_s=sent_s, cached=cached, prefill=prefill, output=output)
