"""Continuous batching in the mean: what the closed loop and the open loop have in common."""

import math
from typing import NamedTuple

from tokroof.core.arithmetic import TINY, Arithmetic
from tokroof.core.lengths import Lengths
from tokroof.core.ops import Limit
from tokroof.core.ranks import busiest_rank
from tokroof.core.replica import Replica
from tokroof.core.step import Step, step

ENDLESS = 1e12  # the requests in a run that has no stated end
_EULER = 0.577  # the harmonic number H(n) is about ln(n) plus this
_SMOOTH_FROM_SEQS = 32  # a cache that holds more requests than this is not rounded to whole ones


class PoolLoad(NamedTuple):
    """How a disaggregated system's two pools bear a load."""

    prefill_rate: float  # requests a second that the prefill pool sustains
    decode_rate: float  # and the decode pool
    worker_batch: float  # the batch in which a request decodes
    full_chunk: float  # the tokens of a busy prefill worker's step
    prefill_wait_s: float  # for a prefill worker
    prefill_s: float
    transfer_s: float
    transfer_bytes: float  # that one GPU sends or receives
    decode_wait_s: float  # for a place in a decode worker's batch, and for its next step

    @property
    def limit(self) -> str:
        """The pool that sustains fewer requests."""
        return "prefill" if self.prefill_rate < self.decode_rate else "decode"


class Served(NamedTuple):
    """Means over a run."""

    ttft_s: float
    median_ttft_s: float
    tpot_s: float
    output_tok_s: float
    running: float  # requests in the batch
    queued: float  # requests waiting to join it
    max_running: float
    max_rate: float  # requests a second that the replica sustains; 0 in a closed loop
    decode: Step  # a step of the running batch with no prefill
    prefill: Step  # a typical step with one
    lengths: Lengths  # of a mean request, with the hits that it got in the prefix cache
    pools: PoolLoad | None = None

    @property
    def batch_size(self) -> float:
        """The requests of one decode step. In a disaggregated system, that is one worker's."""
        return self.pools.worker_batch if self.pools else self.running

    @property
    def e2e_s(self) -> float:
        """From a request's sending to its last token."""
        return self.ttft_s + self.tpot_s * (self.lengths.output - 1)

    @property
    def requests_per_s(self) -> float:
        return self.output_tok_s / self.lengths.output


def tpot_parts(replica: Replica, served: Served) -> tuple[float, float]:
    """TPOT as a token's share of a decode step, and what other users' prefills add to it."""
    decode_s = min(served.decode.seconds / replica.accept_length, served.tpot_s)
    return decode_s, served.tpot_s - decode_s


def tpot_by_limit(replica: Replica, served: Served) -> dict[Limit, float]:
    """All of TPOT, by what each part of it waits for."""
    decode_s, others_prefills_s = tpot_parts(replica, served)
    seconds = served.decode.seconds_by_limit(decode_s / served.decode.seconds)
    for limit, limit_s in served.prefill.seconds_by_limit(
        others_prefills_s / served.prefill.seconds
    ).items():
        seconds[limit] = seconds.get(limit, 0) + limit_s
    return seconds


class Cycle(NamedTuple):
    """The time in which each running request starts and ends once."""

    seconds: float
    prefill_s: float  # from a request's admission to its first token
    tpot_s: float
    prefill_step_s: float  # a step that has prompt tokens, with what preemption repeats of it
    prefill: Step
    decode: Step  # a step that has none
    num_decode_steps: float  # of one request
    num_mixed_steps: float  # a request's decode steps that it shares with others' prefills
    mixed_step_decodes: float  # the decodes in such a step
    num_queued_steps: float  # others' prefill steps that it waits out before its first token


def max_seqs_in_kv_cache(replica: Replica, lengths: Lengths) -> float:
    """How many requests the ranks' caches hold at once. Some engines reserve the whole reply."""
    xp, layout = replica.xp, replica.kv_layout
    reserved_output = replica.coefficients.reserve_share * lengths.running_output
    held_tokens = lengths.prompt + reserved_output + layout.block_tokens / 2
    shared_bytes = layout.full_token_bytes * lengths.shared  # windows and states aren't shared
    own_bytes = layout.request_bytes(held_tokens, xp) - shared_bytes
    num_seqs = (replica.kv_cache_bytes - shared_bytes) / own_bytes
    num_seqs = xp.where(num_seqs < _SMOOTH_FROM_SEQS, xp.floor(num_seqs), num_seqs)
    return replica.dp * xp.max(num_seqs, 1)


def num_decode_steps(replica: Replica, lengths: Lengths) -> float:
    """The steps that a request decodes for. Its first token comes with its prefill."""
    # With a draft, the last step is a whole one however few of its tokens are needed.
    last_step_waste = (1 - 1 / replica.accept_length) / 2
    steps = (lengths.output - 1) / replica.accept_length + last_step_waste
    return replica.xp.where(lengths.output > 1, replica.xp.max(steps, 1), 0)


def prefill_chunk(
    replica: Replica, lengths: Lengths, *, batch_size: float, waiting_tokens: float
) -> float:
    """The prompt tokens that one step takes, when this many are waiting."""
    xp, limits, prefill = replica.xp, replica.limits, lengths.prefill
    # Decodes come first, but in the long run prompts must get their share of the tokens.
    decode_tokens = 1 + replica.num_draft_tokens
    reply_tokens = lengths.output * decode_tokens / replica.accept_length
    fair_share = limits.token_budget * prefill / (prefill + reply_tokens)
    beside_decodes = xp.max(limits.token_budget - (batch_size - 1) * decode_tokens, fair_share)
    room = xp.where(
        limits.mixed_batch * limits.decodes_use_budget, beside_decodes, limits.token_budget
    )
    rank_room = room / replica.dp
    rank_room = xp.where(limits.chunked_prefill, rank_room, xp.max(rank_room, prefill))
    # A prompt's last, partial chunk is a step too, so its chunks share its tokens evenly.
    own_chunk = prefill / xp.ceil(prefill / rank_room)
    # A prompt stays on one rank, so only as many ranks work as there are prompts.
    busy_ranks = xp.min(xp.max(waiting_tokens / prefill, 1), replica.dp)
    return xp.min(busy_ranks * (own_chunk - prefill) + waiting_tokens, busy_ranks * rank_room)


def prompt_steps(replica: Replica, lengths: Lengths, chunk: float, num_prompts: float) -> float:
    """The steps of one prompt, when this many are prefilled together in steps of `chunk` tokens."""
    xp = replica.xp
    return xp.max(xp.min(xp.max(num_prompts, 1), replica.dp) * lengths.prefill / chunk, 1)


def decoding_share(replica: Replica, num_prompts: float, variance: float = 0) -> float:
    """The share of the running requests that decode in a step with this many prompts.

    Where a rank doesn't mix its batches, those on the ranks that have no prompt still decode.
    Where the count has a `variance`, some steps leave a rank free even though the mean one doesn't.
    """
    xp, limits = replica.xp, replica.limits
    spare = replica.dp - num_prompts
    idle_ranks = (spare + (spare**2 + 2 / math.pi * variance) ** 0.5) / 2 / replica.dp
    return limits.mixed_batch * xp.where(limits.decodes_use_budget, 1, idle_ranks)


class Hold(NamedTuple):
    """What comes of ranks holding a prompt back until the others have one too."""

    prompts: float  # that then start together
    steps: float  # the decode steps for which a mean prompt is held


def hold(replica: Replica, lengths: Lengths, batch_size: float) -> Hold:
    """Prompts are held for up to `hold_steps`, but only while every rank has decodes to run."""
    xp, coeff = replica.xp, replica.coefficients
    if not xp.any(replica.dp > 1):
        return Hold(1, 0)
    others = xp.max(batch_size - 1, 0)
    reply_steps = num_decode_steps(replica, lengths)
    arrivals_per_step = others / (reply_steps + 1) + TINY
    # A prompt takes the place of a reply that has ended. Where those end on ranks at random, it
    # takes about dp x ln(dp) prompts to reach every rank, as in the coupon collector's problem.
    scatter = 1 - xp.exp(-lengths.variance * others / replica.dp)
    on_every_rank = replica.dp * (1 + scatter * xp.max(xp.log(replica.dp) + _EULER - 1, 0))
    enough = xp.max(coeff.hold_fill * replica.limits.token_budget / lengths.prefill, on_every_rank)
    longest = (replica.dp > 1) * coeff.hold_steps
    # In a small batch, some rank soon runs out of decodes, and that ends the hold.
    until_a_rank_is_idle = batch_size * replica.dp ** (-replica.dp / xp.max(batch_size, 1))
    enough = xp.min(enough, xp.max(until_a_rank_is_idle, 1))
    steps = xp.min((enough - 1) / arrivals_per_step, longest)
    prompts = xp.min(1 + arrivals_per_step * steps, xp.max(batch_size, 1))
    # The first prompt waits all of that time, and the later ones half of it.
    return Hold(prompts, steps * (1 + 1 / prompts) / 2)


def together(xp: Arithmetic, mean_count: float) -> float:
    """The mean count of random events in the intervals that have any, given the mean in all."""
    return (mean_count + TINY) / (1 - xp.exp(-mean_count - TINY))


def _prefilling_at_once(replica: Replica, lengths: Lengths, batch_size: float) -> float:
    """The ranks that have a prompt, where others' replies go on ending while one is prefilled."""
    xp, limits = replica.xp, replica.limits
    own_chunk = prefill_chunk(replica, lengths, batch_size=0, waiting_tokens=lengths.prefill)
    own_steps = lengths.prefill / own_chunk
    # Unless its batches are mixed, a rank's replies also stall for each of its prompts.
    stalled_steps = xp.where(limits.decodes_use_budget, 0, batch_size / replica.dp * own_steps)
    stay_steps = own_steps + num_decode_steps(replica, lengths) + stalled_steps
    at_once = together(xp, xp.max(batch_size - 1, 0) * own_steps / stay_steps)
    return (replica.dp > 1) * limits.mixed_batch * xp.min(at_once, replica.dp)


def decode_step(replica: Replica, lengths: Lengths, num_decodes: float) -> Step:
    """A step of these requests with no prefill."""
    return step(replica, num_decodes, lengths.context)


def prefill_step(replica: Replica, lengths: Lengths, chunk: float, num_decodes: float) -> Step:
    """A step with a chunk of these requests' prompts, beside some of them decoding."""
    xp, end, busiest = replica.xp, lengths.prefill_end, None
    if xp.any(replica.dp > 1):
        # The ranks wait for the one that has the longest prompt.
        longest = lengths.longest(xp.where(replica.dp > 1, chunk / lengths.prefill, 1), xp)
        busiest = busiest_rank(replica, num_decodes, chunk, lengths.prefill, longest)
        end = xp.max(end, lengths.cached + lengths.prefill * longest)
    return step(replica, num_decodes, lengths.context, chunk, lengths.cached, end, busiest)


def cycle(
    replica: Replica,
    lengths: Lengths,
    *,
    batch_size: float,
    burst_size: float,
    recompute_fraction: float,
    prefill_first: float = False,
    decode: Step | None = None,
) -> Cycle:
    """`batch_size` requests are running, and they start `burst_size` at a time.

    With `prefill_first`, no request decodes until its whole burst is prefilled. Pass the
    `decode` step if it is already known.

    For example, 32 requests have prompts of 512 tokens and replies of 257, and start one by one.
    A cycle has 32 prefill steps, and one is a request's own. So of its 256 decode steps, 31 are
    mixed with another's prefill, and the other 225 are plain.
    """
    xp = replica.xp
    decode_steps = num_decode_steps(replica, lengths)

    # How many steps it takes to prefill every request once. Where replies are short, several
    # requests end in each step, so that their successors share a step too.
    ends_per_step = batch_size / (decode_steps + 1)
    if xp.any(lengths.variance):
        by_chance = xp.min(together(xp, ends_per_step), batch_size)
        ends_per_step = xp.where(lengths.variance > 0, by_chance, ends_per_step)
    held = hold(replica, lengths, batch_size)
    num_starting = xp.max(xp.max(burst_size, ends_per_step), held.prompts)
    if xp.any(replica.dp > 1):
        num_starting = xp.max(num_starting, _prefilling_at_once(replica, lengths, batch_size))
    chunk = prefill_chunk(
        replica,
        lengths,
        batch_size=xp.where(prefill_first, 0, batch_size),
        waiting_tokens=num_starting * lengths.prefill,
    )
    prefill_steps = batch_size * lengths.prefill / chunk

    # Some of those pass before a request's first token: its own, and half of its burst's.
    one_prompt_steps = prompt_steps(replica, lengths, chunk, num_starting)
    burst_steps = xp.max(burst_size * lengths.prefill / chunk, one_prompt_steps)
    own_steps = xp.where(prefill_first, burst_steps, (one_prompt_steps + burst_steps) / 2)
    others_steps = prefill_steps - xp.min(own_steps, prefill_steps)

    # The rest fall in its reply. It decodes in them if batches are mixed, and stalls if not.
    mixed_share = xp.where(prefill_first, 0, decoding_share(replica, num_starting))
    mixed_steps = xp.min(others_steps * mixed_share, decode_steps)
    stalled_steps = others_steps * (1 - mixed_share) * (decode_steps > 0)
    mixed_step_decodes = batch_size * mixed_steps / prefill_steps

    prefill = prefill_step(replica, lengths, chunk, mixed_step_decodes)
    prefill_step_s = prefill.seconds * (1 + recompute_fraction)
    decode = decode or decode_step(replica, lengths, batch_size)
    decode_only_s = (decode_steps - mixed_steps) * decode.seconds
    reply_s = decode_only_s + (mixed_steps + stalled_steps) * prefill_step_s
    seconds = prefill_steps * prefill_step_s + decode_only_s
    return Cycle(
        seconds=seconds,
        prefill_s=seconds - reply_s,
        tpot_s=time_per_token_s(replica, lengths, reply_s, decode.seconds),
        prefill_step_s=prefill_step_s,
        prefill=prefill,
        decode=decode,
        num_decode_steps=decode_steps,
        num_mixed_steps=mixed_steps,
        num_queued_steps=others_steps - mixed_steps - stalled_steps,
        mixed_step_decodes=mixed_step_decodes,
    )


def time_per_token_s(replica: Replica, lengths: Lengths, reply_s: float, step_s: float) -> float:
    """TPOT. A reply of one token has none, so it is given the time that a next token would take."""
    xp = replica.xp
    later_tokens = xp.max(lengths.output - 1, 1)
    return xp.where(lengths.output > 1, reply_s / later_tokens, step_s / replica.accept_length)


def front_end_s(replica: Replica, lengths: Lengths) -> float:
    """A server's time for HTTP, tokenising and streaming, which is part of every TTFT."""
    coeff = replica.coefficients
    return coeff.request_s + coeff.prompt_token_s * lengths.prompt


def recompute_fraction(
    replica: Replica, lengths: Lengths, *, wanted_seqs: float, cache_seqs: float
) -> float:
    """The prefill work that is repeated, because a full cache preempts growing requests."""
    xp = replica.xp
    excess_seqs = xp.min(wanted_seqs, replica.limits.max_seqs) - cache_seqs
    if not xp.any(excess_seqs > 0):
        return 0
    fullness = xp.where(cache_seqs > 1, xp.min(xp.max(excess_seqs, 0), 1), 0)
    output_share = lengths.output / (lengths.prompt + lengths.output)
    return fullness * replica.coefficients.recompute_share * output_share
