"""What a benchmark sends, and the bounds on it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tokroof.errors import InputError
from tokroof.units import check_count, check_range

ENDPOINTS = {"chat": "/chat/completions", "completions": "/completions"}
MAX_LEVELS = 64
MAX_STREAMS = 4096
MAX_REQUESTS = 200_000  # in a whole run
MAX_LENGTH = 2**21
MAX_TOKENS_IN_FLIGHT = 2**27  # prompts are held in memory, at about 5 bytes a token
MAX_SECONDS = 24 * 3600

_MIN_DEFAULT_REQUESTS = 8
_DEFAULT_REQUESTS_PER_USER = 4
_DEFAULT_ARRIVAL_WINDOW_S = 30


class LevelLoad(NamedTuple):
    """The load of one level: either users or a rate."""

    users: int | None
    rate: float | None
    requests: int


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    """One level is run for each of `users` or of `rate`. With neither, one user."""

    model: str | None = None  # None asks the server
    users: tuple[int, ...] = ()  # requests kept in flight
    rate: tuple[float, ...] = ()  # Poisson arrivals a second
    requests: int | None = None  # in each level
    input_tokens: int = 512
    output_tokens: int = 256
    endpoint: str | None = None  # None takes the one in the URL, or else chat
    warmup: int = 1  # requests sent first and not measured
    time_limit_s: float = 300  # a level sends nothing new after this
    timeout_s: float = 300  # for a whole request
    ttft_limit_s: float | None = None  # for goodput
    tpot_limit_s: float | None = None

    def __post_init__(self) -> None:
        if self.users and self.rate:
            raise InputError("--users and --rate are two kinds of load; give one.", field="rate")
        if self.endpoint not in (None, *ENDPOINTS):
            raise InputError(
                f"--endpoint is {self.endpoint!r:.40}; choose chat or completions.",
                field="endpoint",
            )
        for name, levels in (("users", self.users), ("rate", self.rate)):
            if not isinstance(levels, tuple | list) or len(levels) > MAX_LEVELS:
                raise InputError(f"--{name} is a list of at most {MAX_LEVELS} levels.", field=name)
        check_count("input", self.input_tokens, 1, MAX_LENGTH)
        check_count("output", self.output_tokens, 1, MAX_LENGTH)
        for users in self.users:
            check_count("users", users, 1, self.max_streams)
        for rate in self.rate:
            check_range("rate", rate, 0.001, 10_000)
        check_count("requests", self.requests, 1, MAX_REQUESTS)
        check_count("warmup", self.warmup, 0, MAX_STREAMS)
        check_range("time_limit", self.time_limit_s, 0.001, MAX_SECONDS)
        check_range("timeout", self.timeout_s, 0.001, MAX_SECONDS)
        check_range("ttft", self.ttft_limit_s, 0, MAX_SECONDS)
        check_range("tpot", self.tpot_limit_s, 0, MAX_SECONDS)
        if (total := sum(level.requests for level in self.levels)) > MAX_REQUESTS:
            raise InputError(
                f"These levels come to {total:,} requests, over the limit of {MAX_REQUESTS:,}; "
                "give a smaller --requests.",
                field="requests",
            )

    @property
    def max_streams(self) -> int:
        """The most requests that may be in flight."""
        return min(MAX_STREAMS, MAX_TOKENS_IN_FLIGHT // self.input_tokens)

    @property
    def levels(self) -> list[LevelLoad]:
        """The load of each level, in the order in which they run."""
        if self.rate:
            return [self._level(users=None, rate=rate) for rate in self.rate]
        return [self._level(users=users, rate=None) for users in self.users or [1]]

    def _level(self, *, users: int | None, rate: float | None) -> LevelLoad:
        if rate:
            usual = math.ceil(_DEFAULT_ARRIVAL_WINDOW_S * rate)
        else:
            usual = _DEFAULT_REQUESTS_PER_USER * (users or 1)
        return LevelLoad(users, rate, self.requests or max(_MIN_DEFAULT_REQUESTS, usual))
