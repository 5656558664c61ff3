"""Mean latency and throughput in closed form for an arrival rate, on numbers or arrays."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from tokroof.core.closed_loop import (
    LONG_RUN,
    TINY,
    Lengths,
    Served,
    cache_places,
    chunk_tokens,
    cycle,
    decode_steps,
    front_end_s,
    redone_share,
    serve_closed,
)
from tokroof.core.replica import Machine
from tokroof.core.specs.load import Load
from tokroof.core.step import step

QUEUE_RUN_S = 600  # a growing queue has no mean, so that of an endless run is taken over this
_QUEUE_RUN = 10_000  # and the most that chance builds, over this many requests
_LUMPINESS = 2  # chosen to match the simulator
_BISECTIONS = 3


def serve(m: Machine, load: Load) -> Served:
    """Any load."""
    if load.rate:
        return serve_rate(m, load, load.rate)
    users, requests = load.batch or load.users or 1, load.batch or load.requests or LONG_RUN
    return serve_closed(m, Lengths.of(load), users, requests, bool(load.batch))


def serve_rate(m: Machine, load: Load, rate: float) -> Served:
    """The load's requests, arriving at this rate."""
    requests = load.requests or LONG_RUN
    return serve_open(m, Lengths.of(load), rate, requests, load.arrivals == "poisson")


class _Pace(NamedTuple):
    """How a server steps with some number of requests decoding."""

    mean_s: float  # of the steps that a request decodes in, with the stalls between them
    decode_s: float
    prompt_s: float  # a step that carries prompts
    prompt_steps: float  # a prompt's share of those
    fullness: float  # of such a step's room for prompts


def _chance_of_company(m: Machine, others: float, poisson: float) -> float:
    """That any other request is running, when this many are on average."""
    return m.ops.where(poisson, 1 - math.e**-others, m.ops.min(others, 1))


def _pace(
    m: Machine, x: Lengths, poisson: float, most: float, one_s: float, decoding: float
) -> _Pace:
    ops, mixes, steps = m.ops, m.policy.mixes, decode_steps(m, x)
    # Kernels change between one token and a few, so the time alone is counted apart.
    others = ops.max(decoding - 1, TINY)
    accompanied = _chance_of_company(m, others, poisson)
    accompanied = ops.max(accompanied, ops.min(others / ops.max(most - 1, TINY), 1))
    company_s = step(m, 1 + others / accompanied, x.context).total_s
    decode_s = one_s + accompanied * (company_s - one_s)
    chunk = chunk_tokens(m, x, decoding, x.prompt * ops.max(decoding / (steps + 1), 1))
    riders = mixes * ops.min(decoding - 1, chunk * steps / x.prompt)
    prompt_s = step(m, riders, x.context, chunk, x.cached, x.prefilled).total_s
    arriving = decoding - 1 + (1 - poisson) * ops.min(decoding - 1, 0.5)  # during one reply
    carrying = arriving * x.prompt / (chunk * ops.max(steps, 1))  # prompt steps a step
    # A short reply ends before it has ridden out a run of long prompts.
    lumps = 1 + _LUMPINESS * carrying * ops.max(x.prompt / chunk - 1, 0) / ops.max(steps, 1)
    carrying = ops.where(mixes, ops.min(carrying / lumps, 1), carrying)
    mean_s = decode_s + carrying * ops.max(prompt_s - mixes * decode_s, 0)
    return _Pace(mean_s, decode_s, prompt_s, x.prompt / chunk, chunk / m.policy.token_budget)


def _chance_of_waiting(occupied: float, places: float) -> float:
    """That a random arrival finds every place taken: Sakasegawa's form of Erlang's formula."""
    chance: float = occupied ** ((2 * (places + 1)) ** 0.5 - 1)
    return chance


def _batch_size(
    m: Machine, x: Lengths, pace_at: Callable[[float], _Pace],
    rate: float, requests: float, poisson: float, most: float,
) -> float:  # fmt: skip
    """The batch that a request decodes in, by Little's law."""
    ops, steps = m.ops, decode_steps(m, x)

    def excess(decoding: float) -> float:
        pace = pace_at(decoding)
        # Prompts that arrive while its own waits or is computed, run during its decode too.
        own_s = pace.prompt_steps * pace.prompt_s
        stay_s = steps * pace.mean_s + poisson * own_s * (1 + ops.min(rate * own_s, 1))
        # A short run ends before the batch has filled.
        found = requests * stay_s / (requests / rate + m.k.ramp_share * stay_s)
        # A Poisson arrival finds the mean batch and adds itself, unless it is full. Even ones
        # hold it between two whole numbers, and more requests see the larger.
        joins = 1 - _chance_of_waiting(ops.min(found / most, 1), most)
        part = found - ops.floor(found)
        seen = found + ops.where(poisson, joins, part * (1 - part) / ops.max(found, TINY))
        return ops.max(seen, 1) / decoding - 1

    low, high = 1 + 0 * most, most
    at_low, at_high = excess(low), excess(high)
    overfull = at_high >= 0

    def secant() -> float:
        """Where the excess is 0: exact for a step that is linear."""
        along = ops.min(at_low / ops.max(at_low - at_high, TINY), 1)
        return 1 / (1 / low + along * (1 / high - 1 / low))

    for turn in range(_BISECTIONS + 1):
        batch = (low * high) ** 0.5 if turn < _BISECTIONS else secant()
        at = excess(batch)
        low, at_low = ops.where(at > 0, batch, low), ops.where(at > 0, at, at_low)
        high, at_high = ops.where(at > 0, high, batch), ops.where(at > 0, at_high, at)
    return ops.where(overfull, most, secant())


def serve_open(m: Machine, x: Lengths, rate: float, requests: float, poisson: float) -> Served:
    """Requests that arrive at `rate` a second, at random or evenly."""
    ops, steps = m.ops, decode_steps(m, x)
    places = cache_places(m, x)
    most = ops.min(places, m.policy.max_seqs)
    full = cycle(m, x, most, 1, False, redone_share(m, x, LONG_RUN, places))
    max_rate = most / full.time_s
    load = ops.min(rate / max_rate, 1 - 1e-6)
    one_s = step(m, 1, x.context).total_s
    pace_at = functools.partial(_pace, m, x, poisson, most, one_s)
    pace = pace_at(_batch_size(m, x, pace_at, rate, requests, poisson, most))
    tpot_s = ops.where(
        steps > 0, steps * pace.mean_s / ops.max(x.output - 1, 1), one_s / m.yield_tokens
    )
    own_s = ops.max(pace.prompt_steps, 1) * pace.prompt_s
    stay_s = own_s + tpot_s * (x.output - 1)
    prefill_share = ops.min(rate * pace.prompt_steps * pace.prompt_s, 1)

    # A prompt waits out the step in progress, and those already scheduled.
    decoding = _chance_of_company(m, rate * steps * pace.mean_s, poisson)
    prompting = poisson * prefill_share  # even arrivals don't meet each other's prompts
    plain_s = ops.where(poisson, (1 - prefill_share) * pace.decode_s, pace.mean_s)
    lag_s = decoding * (plain_s / 2 + m.k.lag_steps * pace.mean_s) + prompting * own_s / 2
    # It shares its step with the prompts that came meanwhile, or waits for them (M/D/1).
    shared = prompting * ops.min(load / ops.max(prefill_share, TINY), 1)
    behind_s = shared**2 * own_s / (2 * (1 - shared * ops.max(pace.fullness, load)))

    # It may wait for a place in the batch. Where the batch slows as it grows, its size swings
    # more, as if there were fewer places.
    servers = 1 + (most - 1) * ops.min(one_s / pace.mean_s, 1)
    occupied = ops.where(most > 1, ops.min(rate * stay_s / most, load), load)
    waits = _chance_of_waiting(occupied, servers)
    queue_s = poisson * waits / (2 * max_rate * (1 - load)) + (most > 1) * behind_s
    # Chance builds only so long a queue in a finite run. Past capacity, each request after the
    # first batch waits a little longer than the one before.
    endless = requests >= LONG_RUN
    queue_s = ops.min(queue_s, 0.5 * ops.where(endless, _QUEUE_RUN, requests) ** 0.5 / max_rate)
    unplaced = ops.where(endless, QUEUE_RUN_S * rate, ops.max(requests - most, 0))
    backlog_s = unplaced * ops.max(1 / max_rate - 1 / rate, 0)  # the last request's wait
    queue_s = queue_s + backlog_s / 2

    ttft_s = front_end_s(m, x) + (most > 1) * lag_s + own_s + queue_s
    drain_s = backlog_s + stay_s * (1 + pace.decode_s / pace.mean_s) / 2
    served = ops.min(ops.where(endless, rate, requests / (requests / rate + drain_s)), max_rate)
    running, queued = ops.min(rate * stay_s, most), ops.min(rate, max_rate) * queue_s
    return Served(ttft_s, tpot_s, served * x.output, running, queued, most, max_rate)
