"""The requests and the cache of one replica, or of one of its attention ranks.

Nothing here knows how long a step takes. Every decoding sequence gains the same number of tokens
in a step, so one clock and a few sums stand for them all.
"""

import math
import random
from collections import deque
from heapq import heappop, heappush

from tokroof.core.replica import Limits, Replica
from tokroof.simulator.kv_cache import KVCache
from tokroof.simulator.prefix_cache import PrefixCache
from tokroof.simulator.sequence import Sequence

# A step's prompt tokens, the prompts that they belong to, and the sum of their positions.
Prompts = tuple[int, int, float]

ROUNDING_STEPS = 1e-9  # keeps a rounding error from counting as one more step


def draft_luck(replica: Replica) -> random.Random | None:
    """A draft makes replies of one length end in different steps, which parts users in lockstep."""
    return random.Random(0) if replica.accept_length > 1 else None


class Rank:
    """It admits, preempts and ends sequences, within its own `limits`."""

    def __init__(
        self,
        replica: Replica,
        limits: Limits,
        reserve_fraction: float,
        luck: random.Random | None = None,
    ) -> None:
        """With `luck`, some requests have more of their drafts accepted than others."""
        self.luck, self.draft_spread = luck, replica.coefficients.draft_spread
        self.limits, self.token_budget = limits, int(limits.token_budget)
        self.accept_length = float(replica.accept_length)
        # What a decode takes of the token budget. Where batches aren't mixed, it takes none.
        self.tokens_per_decode = 1 + int(replica.num_draft_tokens) if limits.mixed_batch else 0
        self.kv_cache = KVCache(replica, reserve_fraction)
        self.prefix_cache = PrefixCache(replica.kv_layout)

        # A running sequence is in one of `chunked`, `prefilled` and `decoding`.
        self.waiting: deque[Sequence] = deque()
        self.received: deque[Sequence] = deque()  # they wait too, and need no prefill
        self.chunked: Sequence | None = None  # its prefill goes on after this run
        self.prefilled: list[Sequence] = []  # their prefills are done by the end of this run
        self.decoding: dict[int, Sequence] = {}  # by request id, in order of admission
        self.num_running = 0
        self.num_context_tokens = 0.0  # the sum of the decoding sequences' lengths

        # Heaps of (decode clock, request id). A preempted sequence leaves stale entries in them.
        self.finishes: list[tuple[int, int]] = []
        self.window_fills: list[tuple[int, int]] = []

        self.num_past_steps = 0  # before this run
        self.decode_clock = 0  # those of them that had decodes

        self.num_hit_tokens = 0  # at first admissions, as vLLM counts them
        self.num_preemptions = 0
        self.num_recomputed_tokens = 0

    def take_prompts(self) -> Prompts:
        """Fill the next step's token budget with prompts, as far as there is room for them."""
        limits, waiting = self.limits, self.waiting
        token_budget = self._prefill_budget()
        num_tokens = num_prompts = 0
        position_sum = 0.0
        while (room := token_budget - num_tokens) > 0:
            if self.chunked:
                sequence = self.chunked
            # Without chunked prefill, only a step's first prompt may exceed the budget.
            elif waiting and self._admit(
                waiting[0], room if num_tokens and not limits.chunked_prefill else math.inf
            ):
                sequence = waiting.popleft()
            else:
                break
            start = sequence.num_computed_tokens
            chunk = sequence.num_tokens - start
            if limits.chunked_prefill and chunk > room:
                chunk = room
                sequence.num_computed_tokens = start + chunk
                self.chunked = sequence
            else:
                self.chunked = None
                self.prefilled.append(sequence)
            num_tokens += chunk
            num_prompts += 1
            position_sum += chunk * (start + chunk / 2)
        return num_tokens, num_prompts, position_sum

    def take_received(self) -> bool:
        """Admit the sequences that another worker prefilled. False if there is room for none."""
        received = self.received
        while received and not self.waiting and self._admit(received[0], math.inf):
            self.prefilled.append(received.popleft())
        return bool(self.prefilled)

    def make_room(self) -> None:
        """Preempt sequences until the cache holds the next step."""
        kv_cache = self.kv_cache
        while kv_cache.used_bytes > kv_cache.capacity_bytes and self._must_preempt():
            self._preempt()

    def start_decoding(self, now_s: float, finished: list[Sequence]) -> None:
        """Give each prefilled sequence the token that comes with its prompt's last step."""
        clock, accept_length = self.decode_clock, self.accept_length
        for sequence in self.prefilled:
            if sequence.first_token_s == math.inf:
                sequence.first_token_s = now_s
            tokens_left = sequence.num_final_tokens - sequence.num_tokens - 1
            if not tokens_left:
                self._release(sequence, sequence.num_tokens, sequence.num_tokens)
                finished.append(sequence)
                continue
            sequence.num_tokens += 1
            sequence.decodes_from = clock
            num_steps = tokens_left / accept_length
            if self.luck:
                num_steps *= self.luck.lognormvariate(0, self.draft_spread)
            sequence.finishes_at = clock + math.ceil(num_steps - ROUNDING_STEPS)
            heappush(self.finishes, (sequence.finishes_at, sequence.request_id))
            self.decoding[sequence.request_id] = sequence
            self.num_context_tokens += sequence.num_tokens
            if window_room := self.kv_cache.start_growing(sequence):
                sequence.fills_window_at = clock + math.ceil(window_room / accept_length)
                heappush(self.window_fills, (sequence.fills_window_at, sequence.request_id))
        self.prefilled.clear()

    def decode(self, num_steps: int, finished: list[Sequence]) -> None:
        """Give the decoding sequences the tokens of some steps."""
        finishes, window_fills = self.finishes, self.window_fills
        clock = self.decode_clock = self.decode_clock + num_steps
        self.num_context_tokens += num_steps * len(self.decoding) * self.accept_length
        self.kv_cache.grow(num_steps)
        while window_fills and window_fills[0][0] <= clock:
            due_at, request_id = heappop(window_fills)
            sequence = self.decoding.get(request_id)
            if sequence and sequence.fills_window_at == due_at:
                sequence.fills_window_at = None
                self.kv_cache.fill_window(sequence.length_at(clock, self.accept_length))
        while finishes and finishes[0][0] <= clock:
            due_at, request_id = heappop(finishes)
            sequence = self.decoding.get(request_id)
            if sequence and sequence.finishes_at == due_at:
                length = self._stop_decoding(sequence)
                self._release(sequence, length, sequence.num_final_tokens - 1)
                finished.append(sequence)

    def steps_until_batch_changes(self) -> int:
        """Decode steps until a sequence finishes or fills its window, or the cache overflows."""
        change_at, _ = self.finishes[0]
        if self.window_fills:
            fill_at, _ = self.window_fills[0]
            change_at = min(change_at, fill_at)
        num_steps = change_at - self.decode_clock
        # A lone sequence is never preempted.
        return self.kv_cache.limit_steps(num_steps) if self.num_running > 1 else num_steps

    def _prefill_budget(self) -> int:
        """The tokens that the next step has for prompts, after its decodes and their drafts."""
        return self.token_budget - len(self.decoding) * self.tokens_per_decode

    def _admit(self, sequence: Sequence, max_prefill_tokens: float) -> bool:
        """Let a sequence run if it is ready and there is room. An idle replica takes any."""
        idle, kv_cache, prefix_cache = not self.num_running, self.kv_cache, self.prefix_cache
        if self.num_running + 1 > self.limits.max_seqs:
            return False
        if sequence.ready_step > self.num_past_steps and not idle:
            return False
        num_hit_tokens = num_shared_tokens = 0
        if uses_prefix_cache := sequence.path or prefix_cache.is_in_use:
            self._evict(unwritten_bytes=0)
            num_hit_tokens, num_shared_tokens = prefix_cache.find(sequence)
        start = sequence.num_cached_tokens + num_hit_tokens
        if sequence.num_tokens - start > max_prefill_tokens:
            return False
        if not kv_cache.allocate(sequence, num_shared_tokens, force=idle):
            return False

        if uses_prefix_cache:
            prefix_cache.hold(sequence)
        if sequence.was_preempted:
            self.num_recomputed_tokens += max(sequence.num_computed_tokens - start, 0)
        else:
            self.num_hit_tokens += num_hit_tokens
        sequence.num_computed_tokens = start
        self.num_running += 1
        return True

    def _must_preempt(self) -> bool:
        """Whether an overbooked cache has no room for the next step.

        A prompt books its whole length when it is admitted, but takes its blocks a chunk at a time.
        So its prefill goes on while the next chunk fits, and a reply that ends may yet save it.
        """
        if not self.decoding or self.num_running == 1:
            return False
        if not (sequence := self.chunked):
            return True
        chunk_end = sequence.num_computed_tokens + max(self._prefill_budget(), 0)
        return not self.kv_cache.fits_up_to(sequence, min(chunk_end, sequence.num_tokens))

    def _preempt(self) -> None:
        """The last sequence admitted gives up its cache, and goes to the head of the queue."""
        if sequence := self.chunked:
            self._release(
                sequence, sequence.num_tokens, sequence.num_computed_tokens, is_preempted=True
            )
            self.chunked = None
        else:
            sequence = next(reversed(self.decoding.values()))
            length = self._stop_decoding(sequence)
            sequence.num_tokens = min(int(length), sequence.num_final_tokens - 1)
            sequence.num_computed_tokens = sequence.num_tokens - 1
            self._release(sequence, length, sequence.num_computed_tokens, is_preempted=True)
        sequence.was_preempted = True
        self.waiting.appendleft(sequence)
        self.num_preemptions += 1

    def _stop_decoding(self, sequence: Sequence) -> float:
        """Take a sequence out of the batch, and return its length."""
        del self.decoding[sequence.request_id]
        self.kv_cache.stop_growing(sequence)
        sequence.fills_window_at = None
        length = sequence.length_at(self.decode_clock, self.accept_length)
        self.num_context_tokens -= length
        return length

    def _release(
        self,
        sequence: Sequence,
        length: float,
        num_computed_tokens: int,
        *,
        is_preempted: bool = False,
    ) -> None:
        """Free a running sequence's place and its cache, which it had booked up to `length`."""
        prefix_cache, num_shared_tokens = self.prefix_cache, 0
        if prefix_cache.is_in_use or (is_preempted and prefix_cache.layout.reuses_prefix):
            self._evict(self._unwritten_bytes())
            num_shared_tokens = prefix_cache.release(
                sequence, num_computed_tokens, is_preempted=is_preempted
            )
        self.num_running -= 1
        if self.num_running:
            self.kv_cache.free(sequence, length, num_shared_tokens)
        else:
            self.kv_cache.clear()
            self.num_context_tokens = 0.0

    def _unwritten_bytes(self) -> float:
        """The cache that is booked for the next decode step, and for a prompt's later chunks."""
        if sequence := self.chunked:
            later_bytes = self.kv_cache.unwritten_bytes(sequence, sequence.num_computed_tokens)
            return self.kv_cache.growth_bytes + later_bytes
        return self.kv_cache.growth_bytes

    def _evict(self, unwritten_bytes: float) -> None:
        """Drop the idle blocks that running sequences have written over."""
        free_bytes = self.kv_cache.capacity_bytes - self.kv_cache.used_bytes + unwritten_bytes
        self.prefix_cache.evict(free_bytes, free_slots=self.limits.max_seqs - self.num_running)
