"""Mean latency and throughput in closed form: users in flight, and a batch.

Like `step`, this runs on numbers or on arrays. docs/performance-model.md has the derivation.
"""

from typing import NamedTuple

from tokroof.core.replica import Machine
from tokroof.core.specs.load import Load
from tokroof.core.step import step

LONG_RUN = 1e12  # requests
TINY = 1e-9


class Lengths(NamedTuple):
    """A mean request, in tokens."""

    cached: float  # in the cache when it starts
    prompt: float  # left to compute
    output: float

    @classmethod
    def of(cls, load: Load) -> "Lengths":
        prompt = max(load.input_tokens * (1 - load.prefix_hit), 1)
        return cls(load.context_tokens + load.input_tokens - prompt, prompt, load.output_tokens)

    @property
    def prefilled(self) -> float:
        return self.cached + self.prompt

    @property
    def context(self) -> float:
        """Its mean length while it decodes."""
        return self.cached + self.prompt + self.output / 2


class Served(NamedTuple):
    """Means over a run."""

    ttft_s: float
    tpot_s: float
    output_tok_s: float
    running: float  # requests in the batch
    queued: float  # requests waiting for a place in it
    max_running: float
    max_rate: float  # requests a second that the replica sustains; only for an arrival rate


class Cycle(NamedTuple):
    """The time in which each of `n` running requests starts and ends once."""

    time_s: float
    first_s: float  # from a request's admission to its first token
    tpot_s: float
    prompt_step_s: float
    decode_step_s: float
    tail_steps: float  # decode steps left when the last request to start has ridden out the cycle
    riders: float  # decodes in a step that carries prompts


def cache_places(m: Machine, x: Lengths) -> float:
    """How many requests the cache holds at once. Some engines reserve the whole reply."""
    held = x.prefilled + m.k.reserve_share * x.output + m.policy.block_tokens / 2
    places = m.policy.cache_bytes / m.request_bytes(held)
    return m.ops.max(m.ops.where(places < 32, m.ops.floor(places), places), 1)


def decode_steps(m: Machine, x: Lengths) -> float:
    """The steps that a request decodes for. The first token comes with its prompt."""
    # A draft's last step is whole, however few of its tokens are needed.
    steps = (x.output - 1) / m.yield_tokens + (1 - 1 / m.yield_tokens) / 2
    return m.ops.max(steps, 1) * (x.output > 1)


def chunk_tokens(m: Machine, x: Lengths, running: float, ready_tokens: float) -> float:
    """The prompt tokens in a step, when `ready_tokens` are waiting."""
    ops, budget = m.ops, m.policy.token_budget
    beside_decodes = ops.max(budget - running + 1, budget * x.prompt / (x.prompt + x.output))
    room = ops.where(m.policy.mixes, beside_decodes, budget)
    room = ops.where(m.policy.chunks, room, ops.max(ops.floor(room / x.prompt), 1) * x.prompt)
    # A prompt's last, partial chunk is a step too, so its chunks share its tokens evenly.
    alone = x.prompt / ops.ceil(x.prompt / room)
    return ops.min(alone + ready_tokens - x.prompt, room)


def cycle(
    m: Machine, x: Lengths, n: float, bunch: float, together: float = False, redone: float = 0,
    decode_step_s: float | None = None,
) -> Cycle:  # fmt: skip
    """`n` requests in flight, which start `bunch` at a time.

    With `together`, none decodes until the whole bunch is prefilled. `redone` is the share of
    prompt work that preemption repeats.
    """
    ops = m.ops
    mixes = m.policy.mixes * (1 - together)
    decodes = decode_steps(m, x)
    ready = x.prompt * ops.max(bunch, n / (decodes + 1))  # busy steps merge their prompts
    chunk = chunk_tokens(m, x, n * (1 - together), ready)
    prompt_steps = n * x.prompt / chunk
    alone, bunched = ops.max(x.prompt / chunk, 1), ops.max(bunch * x.prompt / chunk, 1)
    own_steps = ops.min(ops.where(together, bunched, (alone + bunched) / 2), prompt_steps)
    # A request decodes through the others' prompt steps: riding on them, or stalled by them.
    others_steps = prompt_steps - own_steps
    ridden_steps = mixes * ops.min(others_steps, decodes)
    riders = n * ridden_steps / prompt_steps
    prompt_step_s = step(m, riders, x.context, chunk, x.cached, x.prefilled).total_s * (1 + redone)
    if decode_step_s is None:
        decode_step_s = step(m, n, x.context).total_s
    plain_s = (decodes - ridden_steps) * decode_step_s
    decode_s = (
        plain_s + ops.where(mixes, ridden_steps, others_steps * (decodes > 0)) * prompt_step_s
    )
    time_s = prompt_steps * prompt_step_s + plain_s
    tpot_s = ops.where(
        decodes > 0, decode_s / ops.max(x.output - 1, 1), decode_step_s / m.yield_tokens
    )
    return Cycle(
        time_s,
        time_s - decode_s,
        tpot_s,
        prompt_step_s,
        decode_step_s,
        ridden_steps,
        riders,
    )


def front_end_s(m: Machine, x: Lengths) -> float:
    """A server's time for HTTP, tokenising and streaming, which is part of every TTFT."""
    return m.k.request_s + m.k.prompt_token_s * x.prefilled


def redone_share(m: Machine, x: Lengths, wanted: float, places: float) -> float:
    """Prompt work that is repeated because a full cache preempts growing requests."""
    full = m.ops.min(m.ops.max(m.ops.min(wanted, m.policy.max_seqs) - places, 0), 1)
    return full * (places > 1) * m.k.recompute_share * x.output / (x.prefilled + x.output)


def serve_closed(m: Machine, x: Lengths, users: float, requests: float, is_batch: float) -> Served:
    """`users` kept in flight until `requests` are done. A batch is one request a user."""
    ops, k = m.ops, m.k
    users = ops.min(users, requests)
    places = cache_places(m, x)
    max_running = ops.min(places, m.policy.max_seqs)
    n = ops.min(users, max_running)
    redone = redone_share(m, x, users, places)

    # Requests that start together end together, until replies of unequal length part them.
    most_bunched = ops.min(n, ops.max(k.bunch_steps * m.policy.token_budget / x.prompt, 1))
    in_step = 1 / (1 + (x.output / k.bunch_tokens) ** 2)
    steady = cycle(m, x, n, 1 + (most_bunched - 1) * in_step, False, redone)
    # A new request waits out the steps that are already scheduled, if anyone else is running.
    typical_step_s = ops.max(steady.time_s - steady.first_s, 0) / ops.max(decode_steps(m, x), 1)
    after_prompts = in_step * ops.max(1 - m.policy.token_budget / (n * x.prompt), 0)
    awaited_s = typical_step_s + after_prompts * ops.max(steady.prompt_step_s - typical_step_s, 0)
    lag_s = k.lag_steps * (n > 1) * awaited_s
    serves = 1 - is_batch * m.policy.whole_batch
    front_s = front_end_s(m, x) * serves
    # A user whose request is still on its way leaves a place empty, unless others are queued.
    period_s = ops.max(steady.time_s, (steady.time_s + front_s + lag_s) * n / users)
    ttft_s = period_s * users / n - steady.tpot_s * (x.output - 1)
    tpot_s, rate = steady.tpot_s, n / period_s

    if ops.any(requests < LONG_RUN):
        # The run starts with one burst of prompts, and ends with a batch that thins out.
        burst = cycle(m, x, n, n, 1 - serves, redone, steady.decode_step_s)
        waves = requests / n
        thin_s = step(m, 1, x.context).total_s
        last_wave_s = (ops.ceil(waves - TINY) - waves) * decode_steps(m, x) * thin_s
        tail_s = burst.tail_steps * (thin_s + (steady.decode_step_s - thin_s) * burst.riders / n)
        run_s = front_s + burst.time_s + (waves - 1) * period_s + last_wave_s + tail_s
        behind = (users - n) * (steady.first_s + steady.time_s * users / (2 * n))
        first_users_s = users * front_s + n * burst.first_s + behind
        ttft_s = (first_users_s + (requests - users) * ttft_s) / requests
        tpot_s = (burst.tpot_s + (waves - 1) * steady.tpot_s) / waves
        rate = requests / run_s
    return Served(ttft_s, tpot_s, rate * x.output, n, users - n, max_running, 0)
