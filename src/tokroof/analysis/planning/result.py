"""What a plan answers."""

from dataclasses import dataclass, field

from tokroof.analysis.planning.request import Ownership, Target
from tokroof.core.display import Displayed
from tokroof.core.estimate import Estimate
from tokroof.core.specs.load import Load


@dataclass(frozen=True, slots=True, kw_only=True)
class Simulated:
    """Latency in the simulator: at the target's percentile, or the mean where it has none."""

    ttft_ms: float
    tpot_ms: float
    requests: int


@dataclass(frozen=True, slots=True, kw_only=True)
class BreakEven:
    """An option against an API. Volumes are millions of output tokens a month."""

    api_usd_per_million_tokens: float  # with the input tokens that go with them
    volume: float  # above this, self-hosting is cheaper
    asked_volume: float  # at the asked load
    max_volume: float  # the most that the option serves within the target
    reachable: bool


@dataclass(frozen=True, kw_only=True)
class Option:
    """One way to serve the load. Costs are for all replicas, and latencies are means."""

    gpu: str
    gpu_name: str
    gpu_class: str
    memory_gb: float | None
    gpu_count: int  # in one replica
    replicas: int
    tp: int
    pp: int
    ep: int
    engine: str
    weights: str
    kv_dtype: str
    quality_changes: tuple[str, ...]  # what is narrower than in the checkpoint
    max_context: int
    usd_per_hour: float
    usd_per_month: float
    usd_per_million_tokens: float  # output tokens, at the asked load
    purchase_usd: float | None  # where it is bought
    provider: str | None  # these five: where the price is from a table
    instance: str | None
    price_date: str | None
    marketplace: bool
    spot: bool
    instances: int  # rented, or machines bought
    idle_gpus: int  # paid for with the instances, but unused
    ttft_ms: float
    tpot_ms: float
    user_tok_s: float
    total_tok_s: float  # of all replicas
    ranges: dict[str, tuple[float, float]]  # 80%, for one replica
    simulated: Simulated | None
    max_load: float  # the rate or the users, over all replicas, past which the target breaks
    headroom: float  # `max_load` over the asked load, less 1
    holds_at_worst: bool  # the target is still met at the slow end of the ranges
    tokens_per_joule: float | None
    break_even: BreakEven | None
    basis: str | None
    unchecked: tuple[str, ...]  # features in use that no measurement has checked
    launch_command: str | None  # for one replica; None where the engine has no server
    launch_notes: tuple[str, ...]
    estimate_args: tuple[str, ...]  # after the word `estimate`: these figures, for one replica
    estimate: Estimate = field(repr=False, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """A point for a chart of cost against mean latency, at the asked load."""

    gpu: str
    gpu_name: str
    gpu_class: str
    gpu_count: int
    replicas: int
    weights: str
    kv_dtype: str
    usd_per_hour: float
    ttft_ms: float
    tpot_ms: float
    meets: bool  # by its means, with the headroom
    frontier: bool  # no candidate is both cheaper and faster a token
    option: bool  # it is one of the plan's options


@dataclass(frozen=True, slots=True, kw_only=True)
class Alternative:
    """A change to the question, and the cheapest answer that the search found with it."""

    change: str
    args: tuple[str, ...]  # flags to add; empty where the change is to drop some
    gpu: str
    gpu_name: str
    gpu_count: int
    replicas: int
    weights: str
    usd_per_hour: float
    purchase_usd: float | None


@dataclass(frozen=True, kw_only=True)
class Plan(Displayed):
    """The cheapest option of each GPU type, cheapest first. With none, what to relax."""

    model: str
    load: Load
    target: Target  # with any default filled in
    ownership: Ownership | None
    options: tuple[Option, ...]
    with_4bit: Alternative | None  # what allowing 4-bit weights would cost, where that is less
    nearest_miss: Option | None
    relax: tuple[Alternative, ...]
    misses: dict[str, str]  # why each GPU that was asked for by name has no option
    candidates: tuple[Candidate, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
