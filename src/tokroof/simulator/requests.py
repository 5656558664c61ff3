"""The requests of a simulated run, drawn from a load."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokroof.core.open_loop import QUEUE_RUN_S
from tokroof.core.specs.load import MAX_TOKENS, Load

Counts = NDArray[np.int64]
Times = NDArray[np.float64]

_FEWEST, _MOST = 5_000, 100_000  # requests of a default run
_TURNS = 200  # requests a user, so that the opening burst stays out of the 99th percentile


class Requests(NamedTuple):
    """Parallel arrays, in the order of sending."""

    sent_s: Times  # if it is the shorter, each later request is sent when a reply ends
    cached: Counts
    prompt: Counts  # left to compute, at least 1
    output: Counts

    @property
    def total(self) -> Counts:
        """Each request's length when it ends."""
        return self.cached + self.prompt + self.output

    def only(self, kept: NDArray[np.bool_]) -> "Requests":
        """Those marked. In a closed loop the users stay as many, while requests last."""
        closed = self.sent_s.size < kept.size
        sent_s = self.sent_s[: kept.sum()] if closed else self.sent_s[kept]
        return Requests(sent_s, self.cached[kept], self.prompt[kept], self.output[kept])


def run_length(load: Load) -> int:
    """The load's number of requests, or enough for a steady 99th percentile."""
    if given := load.batch or load.requests:
        return given
    users = load.users or 1
    wanted = round(load.rate * QUEUE_RUN_S) if load.rate else _TURNS * users
    return max(min(wanted, _MOST), _FEWEST, 2 * users)


def _lengths(rng: np.random.Generator, mean: int, count: int, kind: str, spread: float) -> Counts:
    if kind == "uniform":
        scale = rng.uniform(1 - spread, 1 + spread, count)
    elif kind == "lognormal":
        variance = math.log1p(spread**2)
        scale = rng.lognormal(-variance / 2, variance**0.5, count)
    else:
        scale = np.ones(count)
    return np.clip(np.rint(mean * scale), 1, MAX_TOKENS).astype(np.int64)


def draw(load: Load, lengths: str, spread: float, seed: int) -> Requests:
    """A load's requests. A seed gives the same lengths, and gaps in proportion, at any rate."""
    count = run_length(load)
    for_gaps, for_inputs, for_outputs = np.random.default_rng(seed).spawn(3)
    if load.rate:
        gaps = for_gaps.exponential(size=count) if load.arrivals == "poisson" else np.ones(count)
        sent_s = (np.cumsum(gaps) - gaps[0]) / load.rate
    else:
        sent_s = np.zeros(min(load.batch or load.users or 1, count))
    inputs = _lengths(for_inputs, load.input_tokens, count, lengths, spread)
    prompt = np.maximum(np.rint(inputs * (1 - load.prefix_hit)), 1).astype(np.int64)
    output = _lengths(for_outputs, load.output_tokens, count, lengths, spread)
    return Requests(sent_s, load.context_tokens + inputs - prompt, prompt, output)
