"""A request's state while a replica serves it."""

from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Sequence:
    """One request, from its arrival to its last token.

    Nothing here changes while it decodes. Its length then follows from the scheduler's
    `decode_clock`, which counts the replica's decode steps.
    """

    request_id: int
    num_cached_tokens: int  # the prefix that never needs computing
    num_tokens: int  # its length when it last joined the queue or began to decode
    num_final_tokens: int  # its length when it finishes
    num_computed_tokens: int = 0  # how far a chunked prefill has got
    ready_step: int = 0  # the first of its replica's steps that may admit it
    first_token_s: float | None = None

    # These are readings of the decode clock.
    decodes_from: int = 0
    finishes_at: int = 0
    fills_window_at: int | None = None  # None unless its sliding-window layers are still growing

    def length_at(self, decode_clock: int, accept_length: float) -> float:
        """Its length while it decodes, gaining `accept_length` tokens a step."""
        return self.num_tokens + (decode_clock - self.decodes_from) * accept_length
