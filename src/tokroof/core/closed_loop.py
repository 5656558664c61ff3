"""Mean latency and throughput for a fixed number of users, each with one request in flight."""

import math
from typing import NamedTuple

from tokroof.core.arithmetic import TINY
from tokroof.core.batching import (
    ENDLESS,
    Cycle,
    Served,
    cycle,
    decode_step,
    front_end_s,
    hold,
    max_seqs_in_kv_cache,
    num_decode_steps,
    recompute_fraction,
)
from tokroof.core.disaggregated import serve_pools_closed
from tokroof.core.lengths import Lengths
from tokroof.core.replica import Replica

_DRAFT_VARIANCE = 0.15**2  # a guess at how the accept length varies from request to request
_PREFILL_BOUND_SHARE = 0.2  # of a cycle in decode steps, below which prefills set its pace


def serve_closed(
    replica: Replica,
    lengths: Lengths,
    *,
    users: float,
    requests: float,
    is_batch: float,
    drift: float = 0,
) -> Served:
    """Keep `users` in flight until `requests` are done. A batch is one request a user.

    Users who pause for random times drift apart. A `drift` of 1 halves their bursts.
    """
    if replica.pools:
        return serve_pools_closed(replica, lengths, users=users, requests=requests, drift=drift)
    xp, limits = replica.xp, replica.limits
    users = xp.min(users, requests)
    cache_seqs = max_seqs_in_kv_cache(replica, lengths)
    max_running = xp.min(cache_seqs, limits.max_seqs)
    batch_size = xp.min(users, max_running)
    recomputed = recompute_fraction(replica, lengths, wanted_seqs=users, cache_seqs=cache_seqs)
    in_process = is_batch * limits.in_process_batch
    front_s = xp.where(in_process, 0, front_end_s(replica, lengths))

    lockstep = _lockstep_share(replica, lengths, drift)
    in_wave = 0.0
    if xp.any(replica.dp > 1):
        waves = xp.where(requests < ENDLESS, requests / users, replica.coefficients.run_waves)
        in_wave = _ends_in_wave(replica, lengths, batch_size, waves) / (1 + drift**2)
    steady = cycle(
        replica,
        lengths,
        batch_size=batch_size,
        burst_size=xp.max(_burst_size(replica, lengths, batch_size, lockstep), in_wave),
        recompute_fraction=recomputed,
    )
    # While a user's request is on its way, its slot is empty, unless other users are queued.
    lag = _scheduling_lag(replica, lengths, steady, batch_size, lockstep, in_wave)
    lag_s = lag.added_s + hold(replica, lengths, batch_size).steps * steady.decode.seconds
    round_trip_s = steady.seconds + front_s + lag_s
    period_s = xp.max(steady.seconds, round_trip_s * batch_size / users)
    requests_per_s = batch_size / period_s
    moved_s = lag.moved_s * xp.max(1 - (users - batch_size), 0)  # a queue fills a slot at once
    tpot_s = steady.tpot_s - moved_s / xp.max(lengths.output - 1, 1)
    ttft_s = users / requests_per_s - tpot_s * (lengths.output - 1)  # Little's law

    median_ttft_s = ttft_s

    if xp.any(requests < ENDLESS):
        # A finite run starts with one burst of prompts, and ends with a batch that thins out.
        opening = cycle(
            replica,
            lengths,
            batch_size=batch_size,
            burst_size=batch_size,
            recompute_fraction=recomputed,
            prefill_first=in_process,
            decode=steady.decode,
        )
        waves = requests / batch_size
        drain_s = _drain_s(replica, lengths, opening, batch_size=batch_size, waves=waves)
        run_s = front_s + opening.seconds + (waves - 1) * period_s + drain_s
        requests_per_s = requests / run_s
        tpot_s = (_opening_tpot_s(replica, lengths, opening) + (waves - 1) * tpot_s) / waves

        # Of the users' first requests, those that don't fit in the batch wait their turn.
        queued_ttft_s = steady.prefill_s + steady.seconds * users / (2 * batch_size)
        first_ttfts_s = (
            users * front_s + batch_size * opening.prefill_s + (users - batch_size) * queued_ttft_s
        )
        ttft_s = (first_ttfts_s + (requests - users) * ttft_s) / requests
        median_ttft_s = xp.where(requests > 2 * users, median_ttft_s, ttft_s)

    return Served(
        ttft_s=ttft_s,
        median_ttft_s=median_ttft_s,
        tpot_s=tpot_s,
        output_tok_s=requests_per_s * lengths.output,
        running=batch_size,
        queued=users - batch_size,
        max_running=max_running,
        max_rate=0,
        decode=steady.decode,
        prefill=steady.prefill,
        lengths=lengths,
    )


def _lockstep_share(replica: Replica, lengths: Lengths, drift: float) -> float:
    """Users who start together also end together, until their replies drift apart."""
    coeff = replica.coefficients
    # With a draft, replies of one length still take different numbers of steps.
    variance = lengths.variance + replica.xp.where(replica.accept_length > 1, _DRAFT_VARIANCE, 0)
    steps = num_decode_steps(replica, lengths) if replica.xp.any(variance) else 0
    step_variance = variance * steps**2
    # Requests stay together only while they end in the same step.
    by_chance = (lengths.output / coeff.bunch_tokens) ** 2
    return 1 / (1 + by_chance + step_variance + drift**2)


def _burst_size(replica: Replica, lengths: Lengths, batch_size: float, lockstep: float) -> float:
    """How many users send their next request at the same moment."""
    xp, limits = replica.xp, replica.limits
    burst_tokens = replica.coefficients.bunch_steps * replica.limits.token_budget
    largest = xp.min(batch_size, xp.max(burst_tokens / lengths.prefill, 1))
    # In a mixed batch a burst breaks up: its first get ahead while the rest are prefilled.
    largest = xp.where(limits.mixed_batch * limits.decodes_use_budget, largest, batch_size)
    return 1 + (largest - 1) * lockstep


def _ends_in_wave(replica: Replica, lengths: Lengths, batch_size: float, waves: float) -> float:
    """The replies that end in one step, while the users who started together are still a wave.

    That matters with attention ranks, since each can prefill one of the next prompts at once.
    """
    xp = replica.xp
    draft_spread = xp.where(replica.accept_length > 1, replica.coefficients.draft_spread, 0)
    variance = (lengths.variance + draft_spread**2) * waves / 2  # halfway through the run
    width_steps: float = num_decode_steps(replica, lengths) * (2 * math.pi * variance + TINY) ** 0.5
    return (replica.dp > 1) * xp.min((batch_size - 1) / (1 + width_steps), replica.dp)


class _Lag(NamedTuple):
    """What comes of a new request's wait for the steps that are already scheduled."""

    added_s: float  # to its round trip
    moved_s: float  # others' prefills that run during the wait, and so not during its reply


def _scheduling_lag(
    replica: Replica,
    lengths: Lengths,
    steady: Cycle,
    batch_size: float,
    lockstep: float,
    in_wave: float,
) -> _Lag:
    """It waits only if anyone else is running. Their prefills are in the cycle's time already."""
    xp, steps, decode_s = replica.xp, steady.num_decode_steps, steady.decode.seconds
    lag_steps = xp.where(batch_size > 1, replica.coefficients.lag_steps, 0)
    added_steps = (steps > 0) * xp.max(lag_steps - steady.num_queued_steps, 0)
    reply_s = xp.max(steady.seconds - steady.prefill_s, 0)
    others_prefills_s = xp.max(reply_s - steps * decode_s, 0)

    # Users in lockstep arrive just behind each other, so they meet each other's prefill steps.
    past_first_step = xp.max(1 - replica.limits.token_budget / (batch_size * lengths.prefill), 0)
    meets_prefill = lockstep * past_first_step + (1 - lockstep) * (1 - xp.exp(-in_wave))
    # Where the server does little but prefill, that wait keeps it busy and adds nothing.
    decode_share = steps * decode_s / steady.seconds
    meets_prefill = meets_prefill * xp.min(decode_share / _PREFILL_BOUND_SHARE, 1)
    longer_s = xp.max(steady.prefill_step_s - reply_s / xp.max(steps, 1), 0)
    # Where decodes stall, a burst's prefills run in one chain, and its replies wait for all of it.
    spread_share = xp.where(replica.limits.mixed_batch, 1, 1 - lockstep)
    spread_out_s = others_prefills_s * added_steps / xp.max(steps + lag_steps, 1)
    moved_s = spread_share * xp.min(spread_out_s, added_steps * steady.prefill_step_s)
    return _Lag(
        added_s=added_steps * decode_s + lag_steps * meets_prefill * longer_s,
        moved_s=moved_s,
    )


def _drain_s(
    replica: Replica, lengths: Lengths, opening: Cycle, *, batch_size: float, waves: float
) -> float:
    """The time that the end of a run adds, because its last steps aren't full."""
    lone_step_s = decode_step(replica, lengths, 1).seconds
    xp, steps = replica.xp, opening.num_decode_steps
    # A last wave that is only partly full still takes a whole reply's steps.
    unfilled_share = xp.ceil(waves - TINY) - waves
    # Where lengths vary, the run lasts until its longest reply ends. The users' totals drift apart
    # with each wave, until the last replies are at random points of their course.
    longest = lengths.longest(batch_size, xp)
    still_to_go = xp.min((1 + lengths.variance) / 2, 1)
    straggler_share = xp.min((longest - 1) * waves**0.5, longest - still_to_go)
    last_wave_s = xp.max(unfilled_share * (1 - xp.min(straggler_share, 1)), 0) + straggler_share
    # The last requests have no later prefills to share steps with, so they decode on their own.
    fullness = opening.mixed_step_decodes / batch_size
    thinning_step_s = lone_step_s + (opening.decode.seconds - lone_step_s) * fullness
    return last_wave_s * steps * lone_step_s + opening.num_mixed_steps * thinning_step_s


def _opening_tpot_s(replica: Replica, lengths: Lengths, opening: Cycle) -> float:
    """The first wave's mean TPOT. The burst of prefills weighs most on its short replies."""
    xp, steps = replica.xp, replica.xp.max(opening.num_decode_steps, 1)
    decode_s = opening.decode.seconds / replica.accept_length
    delay_s = xp.max(opening.tpot_s - decode_s, 0)
    mean_inverse = lengths.mean_inverse(xp)
    # In a mixed batch, no reply can have more than all of its steps slowed.
    slowed_share = xp.where(replica.limits.mixed_batch, opening.num_mixed_steps / steps, 0)
    return opening.tpot_s + delay_s * (mean_inverse - 1) * (1 - slowed_share) ** 2
