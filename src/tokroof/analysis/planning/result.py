"""What a plan answers."""

from dataclasses import field

from tokroof.analysis.explain import Working
from tokroof.analysis.planning.request import ApiPrice, Ownership, Scaling, Target
from tokroof.core.display import Displayed
from tokroof.core.estimate import Estimate
from tokroof.core.frozen import frozen
from tokroof.core.specs.load import Load


@frozen(slots=True, kw_only=True)
class Simulated:
    """Latency in the simulator: at the target's percentile, or the mean where it has none."""

    ttft_ms: float
    tpot_ms: float
    e2e_ms: float
    requests: int
    rejected: int  # of those, for being longer than the context
    replicas: int  # played; under a steady load, a part of a large fleet plays its share
    longest_ttft_ms: float
    overloaded: bool
    prefix_hit_rate: float | None


@frozen(slots=True, kw_only=True)
class BreakEven:
    """An option against an API. Volumes are millions of output tokens a month."""

    api_usd_per_million_tokens: float  # with the input tokens that go with them
    volume: float  # above this, the fixed fleet is cheaper
    autoscaled_volume: float | None  # about the same for a fleet that scales, if it ever is
    asked_volume: float  # at the asked load
    max_volume: float  # the most that the option serves within the target
    reachable: bool


@frozen(kw_only=True)
class Option:
    """One way to serve the load. Costs are for all replicas, and latencies are means."""

    gpu: str
    gpu_name: str
    gpu_class: str
    memory_gb: float | None
    gpu_count: int  # in one replica, or in one decode worker
    replicas: int  # a disaggregated system, with all its workers, is one
    total_gpus: int  # of all replicas
    tp: int
    pp: int
    ep: int
    dp: int
    prefill_workers: int  # these two: in one replica, and 0 unless it is disaggregated
    decode_workers: int
    engine: str
    weights: str
    kv_dtype: str
    quality_changes: tuple[str, ...]  # what is narrower than in the checkpoint
    max_context: int
    usd_per_hour: float
    usd_per_month: float  # of a fixed fleet
    hours_per_month: float  # 730, unless bought hardware is in use for less
    autoscaled_usd_per_month: float | None  # these two: rented, for a trace or an hourly curve
    replicas_by_hour: tuple[int, ...]
    api_usd_per_month: float | None  # for the same tokens
    rented_usd_per_month: float | None  # where it is bought: the same GPUs, for the same hours
    cheapest_way: str  # fixed, autoscaled or api
    usd_per_million_tokens: float  # output tokens, at the asked load
    usd_per_million_all_tokens: float  # prompts too
    purchase_usd: float | None  # where it is bought
    purchase_basis: str | None  # new or used and when, the launch price, or the user's own
    provider: str | None  # these five: where the price is from a table
    instance: str | None
    price_date: str | None
    marketplace: bool
    spot: bool
    instances: int  # rented, or machines bought
    idle_gpus: int  # paid for with the instances, but unused
    ttft_ms: float
    tpot_ms: float
    e2e_ms: float
    user_tok_s: float
    total_tok_s: float  # of all replicas
    ranges: dict[str, tuple[float, float]]  # 80%, for one replica
    simulated: Simulated | None
    max_load: float  # the highest rate, users or people found to meet the target, in all
    headroom: float  # `max_load` over the asked load, less 1
    holds_at_worst: bool  # the target is still met at the slow end of the ranges
    tokens_per_joule: float | None
    break_even: BreakEven | None
    basis: str | None
    unchecked: tuple[str, ...]  # features in use that no measurement has checked
    launch_command: str | None  # for one replica; None where the engine has no server
    launch_notes: tuple[str, ...]
    estimate_args: tuple[str, ...]  # after the word `estimate`: these figures, for one replica
    simulate_args: tuple[str, ...]  # the same for `simulate` and all replicas; add any --trace
    working: Working | None  # where it was asked for
    estimate: Estimate = field(repr=False, compare=False)


@frozen(slots=True, kw_only=True)
class Candidate:
    """A point for a chart of cost against mean latency, at the asked load."""

    gpu: str
    gpu_name: str
    gpu_class: str
    gpu_count: int  # in one replica, with all its workers
    replicas: int
    weights: str
    kv_dtype: str
    usd_per_hour: float
    ttft_ms: float
    tpot_ms: float
    meets: bool  # by its means, with the headroom, and the search didn't rule it out
    affordable: bool  # within any budget
    frontier: bool  # no candidate is both cheaper and faster a token
    option: bool  # it is one of the plan's options


@frozen(slots=True, kw_only=True)
class Alternative:
    """A change to the question, and the cheapest answer that the search found with it."""

    change: str
    args: tuple[str, ...]  # flags to add; empty where the change is to drop some
    gpu: str
    gpu_name: str
    gpu_count: int  # these five: as in an option
    replicas: int
    total_gpus: int
    dp: int
    prefill_workers: int
    weights: str
    usd_per_hour: float
    purchase_usd: float | None
    provider: str | None
    marketplace: bool


@frozen(kw_only=True)
class Plan(Displayed):
    """The cheapest option of each GPU type, cheapest first. With none, what to relax."""

    model: str
    load: Load  # a trace's means, or an hourly curve's busiest hour
    traffic: str = ""  # in words
    is_recorded: bool = False  # it is a trace, whose bursts only the simulated latencies include
    target: Target  # with any default filled in
    routing: str = "least-loaded"  # between replicas
    budget: float | None = None  # dollars an hour, or to spend where it is bought
    ownership: Ownership | None
    scaling: Scaling | None = None  # where options have an autoscaled cost
    api: ApiPrice | None = None
    options: tuple[Option, ...]
    is_cut_short: bool = False  # dearer GPU types weren't searched, though a plan can show them
    plain: Option | None = None  # the cheapest with no DP attention or pools, if the first has any
    safest: Alternative | None = None  # the cheapest that holds at the slow end, if not the first
    dependable: Alternative | None = None  # the cheapest from no marketplace, unless the first is
    with_4bit: Alternative | None  # what allowing 4-bit weights would cost, where that is less
    nearest_miss: Option | None
    relax: tuple[Alternative, ...]
    misses: dict[str, str]  # why each GPU that was asked for by name has no option
    candidates: tuple[Candidate, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
