"""Parts of a trace that stand for the whole, so that a search needn't play it all."""

import dataclasses
import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokroof.analysis.planning.sizing import Latency
from tokroof.analysis.simulate import Simulation
from tokroof.inputs.traces import Trace

_LEAST_STRETCH_REQUESTS = 200
_LEAD_IN_SHARE = 4  # a stretch is this many times the requests before it that only fill the server
_TOKEN_S = 0.04  # a usual TPOT, from which the requests in flight are guessed
_FEWEST_STRETCHES = 8
_LEAST_SAVING = 2  # a sample is taken only if the trace is this many times as long


class Sample(NamedTuple):
    """Some of a trace's requests, at their own times."""

    trace: Trace
    weights: NDArray[np.float64] | None  # the requests that each stands for; None if it is whole

    def latencies(self, run: Simulation, percent: float | None) -> Latency:
        """What a run of the sample says of the whole trace."""
        assert self.weights is not None
        figures = []
        for name in Latency._fields:
            values = run.samples[name]
            has_value = self.trace.output_tokens > 1 if name == "tpot_ms" else slice(None)
            weights = self.weights[has_value]
            if not weights.any():
                figures.append(0.0)
            elif percent:
                figures.append(
                    np.percentile(values, percent, weights=weights, method="inverted_cdf")
                )
            else:
                figures.append(np.average(values, weights=weights))
        return Latency(*map(float, figures))


def pressures(trace: Trace, size: int) -> NDArray[np.float64]:
    """For each run of `size` requests, how fast it brings work, in mean requests a second.

    Prompts and replies strain a server differently, so the heavier of the two counts.
    """
    times = trace.arrival_s
    spans = np.maximum(times[size - 1 :] - times[: times.size - size + 1], 1e-9)
    work = np.zeros(spans.size)
    for tokens in (trace.input_tokens - trace.cached_tokens, trace.output_tokens):
        sums = np.concatenate(([0], np.cumsum(tokens, dtype=np.int64)))
        np.maximum(work, (sums[size:] - sums[:-size]) / tokens.mean(), out=work)
    return np.asarray(work / spans)


def busiest(trace: Trace, size: int) -> Trace:
    """The run of this many requests that brings work fastest."""
    if size >= trace.requests:
        return trace
    first = int(np.argmax(pressures(trace, size)))
    return trace.take(np.arange(first, first + size))


def stretch_size(trace: Trace) -> int:
    """Enough requests for the batch to turn over several times."""
    in_flight = (trace.load().rate or 0) * trace.output_tokens.mean() * _TOKEN_S
    return max(_LEAST_STRETCH_REQUESTS, math.ceil(2 * _LEAD_IN_SHARE * in_flight))


def shares_prefixes(trace: Trace) -> bool:
    """Whether most of its hits are on blocks that requests near each other have in common."""
    if trace.blocks is None or not trace.cached_tokens.any():
        return False
    part = busiest(trace, _LEAST_STRETCH_REQUESTS)
    assert part.blocks is not None
    hashes = part.blocks.hashes
    repeated_tokens = (hashes.size - np.unique(hashes).size) * part.blocks.block_size
    return bool(2 * repeated_tokens > part.cached_tokens.sum())


def for_stretches(trace: Trace) -> Trace:
    """A stretch starts with a cold cache, so it is given the hits that the whole trace allows.

    Where requests share their prefixes, the hashes stay: the cache warms at once, and it holds
    only one copy.
    """
    if shares_prefixes(trace):
        return trace
    return dataclasses.replace(trace, blocks=None, conversations=None)


def stratified_sample(trace: Trace, share: float = 0) -> Sample:
    """The hardest stretches, and one for each ever larger band of easier ones.

    Most misses are in the hardest few, so those stand only for themselves. There are a few
    stretches, or as many as hold about this `share` of the requests.
    """
    size = stretch_size(trace)
    count = max(int(share * trace.requests / size), _FEWEST_STRETCHES)
    if trace.requests <= _LEAST_SAVING * count * size:
        return Sample(trace, None)
    starts = np.minimum(np.arange(0, trace.requests, size), trace.requests - size)
    hardest_first = starts[np.argsort(-pressures(trace, size)[starts], kind="stable")]
    edges = np.geomspace(1, starts.size, count).round().astype(int)
    weights, is_played = np.zeros(trace.requests), np.zeros(trace.requests, dtype=bool)
    for low, high in pairwise([0, *np.unique(edges)]):
        start = hardest_first[(low + high - 1) // 2]
        weights[start : start + size] = high - low
        is_played[max(start - size // _LEAD_IN_SHARE, 0) : start + size] = True
    rows = np.flatnonzero(is_played)
    return Sample(for_stretches(trace).take(rows), weights[rows])
