"""Mean latency and throughput in closed form for an arrival rate, on numbers or arrays."""

import math

from tokroof.cost.machine import Machine
from tokroof.cost.step import step
from tokroof.serving.steady import (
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
from tokroof.workload import Load

QUEUE_RUN_S = 600  # a growing queue has no mean, so that of an endless run is taken over this
_BISECTIONS, _SECANTS = 3, 3


def serve(m: Machine, load: Load) -> Served:
    """Any load."""
    x, requests = Lengths.of(load), load.requests or LONG_RUN
    if load.rate:
        return serve_open(m, x, load.rate, requests, load.arrivals == "poisson")
    return serve_closed(
        m, x, load.batch or load.users or 1, load.batch or requests, bool(load.batch)
    )


def serve_open(m: Machine, x: Lengths, rate: float, requests: float, poisson: float) -> Served:
    """Requests that arrive at `rate` a second, at random or evenly."""
    ops, k, mixes = m.ops, m.k, m.policy.mixes
    places = cache_places(m, x)
    max_running = ops.min(places, m.policy.max_seqs)
    full = cycle(m, x, max_running, 1, False, redone_share(m, x, LONG_RUN, places))
    max_rate = max_running / full.time_s
    endless = requests >= LONG_RUN
    run_s = requests / rate
    steps = decode_steps(m, x)

    def pace(decoding: float) -> tuple[float, float, float, float]:
        """The time a step takes on average, in a batch of this size, and a prompt's steps."""
        decode_s = step(m, decoding, x.context).total_s
        ready = x.prompt * ops.max(decoding / (steps + 1), 1)
        chunk = chunk_tokens(m, x, decoding, ready)
        riders = mixes * ops.min(decoding - 1, chunk * steps / x.prompt)
        prompt_s = step(m, riders, x.context, chunk, x.cached, x.prefilled).total_s
        # The share of steps that carry another request's prompt.
        crowd = (decoding - 1) * x.prompt / (chunk * ops.max(steps, 1))
        carrying = ops.where(mixes, ops.min(crowd, 1), crowd)
        mean_s = decode_s + carrying * (prompt_s - mixes * decode_s)
        return mean_s, decode_s, prompt_s, x.prompt / chunk

    # Little's law gives the batch. A Poisson arrival finds the mean batch, and adds itself; an
    # even one finds half a request fewer. A short run ends before the batch has filled.
    def excess(decoding: float) -> float:
        stay_s = steps * pace(decoding)[0]
        found = requests * stay_s / (run_s + k.ramp_share * stay_s)
        return (ops.where(poisson, found + 1, ops.max(found + 0.25, 1)) - decoding) / decoding

    low, high = 1 + 0 * max_running, max_running
    at_low, at_high = excess(low), excess(high)
    overfull = at_high >= 0
    batch = high
    for turn in range(_BISECTIONS + _SECANTS):
        along = ops.min(at_low / ops.max(at_low - at_high, TINY), 1)
        secant = 1 / (1 / low + along * (1 / high - 1 / low))  # exact for a step that is linear
        batch = (low * high) ** 0.5 if turn < _BISECTIONS else secant
        at = excess(batch)
        low, at_low = ops.where(at > 0, batch, low), ops.where(at > 0, at, at_low)
        high, at_high = ops.where(at > 0, high, batch), ops.where(at > 0, at_high, at)
    batch = ops.where(overfull, max_running, batch)
    mean_s, decode_s, prompt_s, prompt_steps = pace(batch)
    tpot_s = ops.where(steps > 0, mean_s, decode_s) / m.yield_tokens
    own_s = ops.max(prompt_steps, 1) * prompt_s

    # A prompt waits for the steps already scheduled, and for earlier prompts (M/D/1).
    prefill_share = ops.min(rate * prompt_steps * prompt_s, 1)
    others = rate * steps * mean_s
    decoding = ops.where(poisson, 1 - math.e**-others, ops.min(others, 1)) * (max_running > 1)
    lag_s = decoding * ((0.5 * (1 - poisson * prefill_share) + k.lag_steps) * mean_s)
    busy = ops.min(prefill_share, rate / max_rate)
    behind_prompts_s = (
        poisson
        * (max_running > 1)
        * busy
        * own_s
        / (2 * ops.max(1 - busy * (prompt_steps > 0.5), 0.1))
    )

    # It may also wait for a place in the batch (Sakasegawa's formula for many servers). Places
    # are worth less where the batch slows as it grows. In a finite run the wait is bounded.
    load = ops.min(rate / max_rate, 1 - 1e-6)
    fixed_share = ops.min(
        step(m, 1, x.context).total_s / ops.max(full.tpot_s * m.yield_tokens, TINY), 1
    )
    servers = 1 + (max_running - 1) * fixed_share**2
    waits = load ** ((2 * (servers + 1)) ** 0.5 - 1)
    queue_s = poisson * waits / (2 * max_rate * (1 - load))
    counted = ops.where(endless, ops.max(QUEUE_RUN_S * rate, 10_000), requests)
    queue_s = ops.min(queue_s, 0.5 * counted**0.5 / max_rate)
    counted = ops.where(endless, QUEUE_RUN_S * rate, requests)
    # Past capacity, each request after the first batch waits a little longer than the one before.
    unplaced = ops.max(ops.where(endless, counted, counted - max_running), 0)
    backlog_s = unplaced * ops.max(1 / max_rate - 1 / rate, 0)  # the last request's wait
    queue_s = queue_s + backlog_s / 2

    ttft_s = front_end_s(m, x) + lag_s + behind_prompts_s + own_s + queue_s
    last_s = own_s + tpot_s * (x.output - 1)
    done_s = ops.max(run_s + backlog_s + last_s * (1 + decode_s / mean_s) / 2, requests / max_rate)
    output_tok_s = x.output * ops.where(endless, ops.min(rate, max_rate), requests / done_s)
    running = ops.min(rate * last_s, max_running)
    queued = ops.min(rate, max_rate) * queue_s
    return Served(
        ttft_s, tpot_s, output_tok_s, running, queued, max_running, max_rate, prefill_share
    )
