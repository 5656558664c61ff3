"""The traffic that a deployment serves."""

from dataclasses import dataclass

from tokroof.errors import InputError
from tokroof.units import check_count, check_range, plural

MAX_TOKENS = 100_000_000
MAX_USERS = 1_000_000
MAX_REQUESTS = 10_000_000
ARRIVALS = ("poisson", "even")


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """Mean lengths, and at most one of `users`, `rate` and `batch`. With none, one user."""

    input_tokens: int = 512
    output_tokens: int = 256
    context_tokens: int = 0  # already in the cache when a request starts
    users: int | None = None  # kept in flight
    rate: float | None = None  # arrivals a second
    batch: int | None = None  # all sent at once
    requests: int | None = None  # in the whole run; None for a long one
    arrivals: str = "poisson"
    prefix_hit: float = 0.0  # share of each prompt that the prefix cache already holds

    def __post_init__(self) -> None:
        check_count("input", self.input_tokens, 1, MAX_TOKENS)
        check_count("output", self.output_tokens, 1, MAX_TOKENS)
        check_count("context", self.context_tokens, 0, MAX_TOKENS)
        check_count("users", self.users, 1, MAX_USERS)
        check_range("rate", self.rate, 1e-6, MAX_USERS)
        check_count("batch", self.batch, 1, MAX_USERS)
        check_count("requests", self.requests, 1, MAX_REQUESTS)
        check_range("prefix_hit", self.prefix_hit, 0, 1)
        given = [name for name in ("users", "rate", "batch") if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError(
                f"--{given[0]} and --{given[1]} are two kinds of load; give one.", field=given[1]
            )
        if self.batch and self.requests not in (None, self.batch):
            raise InputError(
                "--batch is already the number of requests; drop --requests, or use --users.",
                field="requests",
            )
        if self.arrivals not in ARRIVALS:
            raise InputError(
                f"--arrivals is {self.arrivals!r}; choose poisson or even.", field="arrivals"
            )

    @property
    def mode(self) -> str:
        """`closed` (users in flight), `open` (a rate) or `batch`."""
        return "open" if self.rate else "batch" if self.batch else "closed"

    @property
    def total_tokens(self) -> int:
        """The length of a request when it ends."""
        return self.context_tokens + self.input_tokens + self.output_tokens

    def describe(self) -> str:
        """The load in a few words."""
        if self.rate:
            who = f"{float(f'{self.rate:.4g}'):,.10g} requests/s"
        else:
            who = f"a batch of {self.batch:,}" if self.batch else plural(self.users or 1, "user")
        return f"{who}, {self.describe_lengths()}"

    def describe_lengths(self) -> str:
        """The lengths in a few words."""
        cached = f", {self.context_tokens:,} cached" if self.context_tokens else ""
        return f"{plural(self.input_tokens, 'token')} in, {self.output_tokens:,} out{cached}"
