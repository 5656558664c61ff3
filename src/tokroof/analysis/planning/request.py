"""What a plan is asked for: the target, and what it may choose from."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Literal

from tokroof.core.frozen import frozen
from tokroof.core.specs.setup import Setup
from tokroof.engines.resolve import DeviceLike
from tokroof.errors import InputError
from tokroof.inputs.files import StrPath
from tokroof.simulator.routing import check_routing
from tokroof.units import HOURS_PER_MONTH, check_count, check_range

_REJECTED_WITH_MEANS = 0.01
GPU_CLASSES = ("consumer", "workstation", "datacenter", "unified")


@frozen(slots=True, kw_only=True)
class Target:
    """Limits on mean latency, or at `percentile`. With no limit, the plan takes its own."""

    ttft_s: float | None = None
    tpot_s: float | None = None
    e2e_s: float | None = None  # the whole reply
    percentile: float | None = None
    headroom: float = 0.25  # the limits must also hold at this share more load
    safe: bool = False  # they must also hold at the slow end of the 80% ranges

    def __post_init__(self) -> None:
        check_range("ttft", self.ttft_s, 1e-6, 1e6)
        check_range("tpot", self.tpot_s, 1e-6, 1e6)
        check_range("e2e", self.e2e_s, 1e-6, 1e6)
        check_range("percentile", self.percentile, 50, 99.9)
        check_range("headroom", self.headroom, 0, 10)

    @property
    def allowed_misses(self) -> float:
        """The share of requests that may be rejected or slow. A mean can't count rejections."""
        return 1 - self.percentile / 100 if self.percentile else _REJECTED_WITH_MEANS

    def excess(self, ttft_ms: float, tpot_ms: float, e2e_ms: float = 0) -> float:
        """The largest ratio of a latency to its limit. A ratio of 1 or less meets the target."""
        ttft_ratio = ttft_ms / (self.ttft_s * 1e3) if self.ttft_s else 0
        tpot_ratio = tpot_ms / (self.tpot_s * 1e3) if self.tpot_s else 0
        e2e_ratio = e2e_ms / (self.e2e_s * 1e3) if self.e2e_s else 0
        return max(ttft_ratio, tpot_ratio, e2e_ratio)


@frozen(slots=True, kw_only=True)
class Ownership:
    """What it costs to own hardware. Every default is a guess."""

    years: float = 3  # until it is worth nothing
    utilisation: float = 1.0  # the share of that time in which it serves the load; rent counts all
    usd_per_kwh: float = 0.15
    watts: float | None = None  # of one GPU in use; None for its rated power
    host_usd: float = 0  # the machine around one replica's cards; a Mac needs none
    purchase_usd: Mapping[str, float] = field(default_factory=dict)  # by GPU, over the catalog's

    def __post_init__(self) -> None:
        check_range("years", self.years, 0.01, 100)
        check_range("utilisation", self.utilisation, 0.001, 1)
        check_range("electricity", self.usd_per_kwh, 0, 100)
        check_range("watts", self.watts, 0, 1e5)
        check_range("host_price", self.host_usd, 0, 1e7)
        for usd in self.purchase_usd.values():
            check_range("purchase_price", usd, 1, 1e7)

    def usd_per_hour(self, purchase_usd: float, watts: float) -> float:
        """An hour of use: its share of the purchase, and its electricity."""
        hours = self.years * 12 * HOURS_PER_MONTH * self.utilisation
        return purchase_usd / hours + watts / 1e3 * self.usd_per_kwh


@frozen(slots=True, kw_only=True)
class ApiPrice:
    """What a hosted API charges, in dollars a million tokens."""

    output: float
    input: float = 0
    cached: float | None = None  # input that its prefix cache holds; None for the input price
    name: str | None = None  # the provider and its model, where the price was looked up

    def __post_init__(self) -> None:
        check_range("api_price", self.output, 1e-6, 1e6)
        check_range("api_input_price", self.input, 0, 1e6)
        check_range("api_cached_price", self.cached, 0, 1e6)


@frozen(slots=True, kw_only=True)
class Scaling:
    """How a rented fleet follows its traffic from hour to hour."""

    startup_s: float = 600  # a guess: an instance is paid for this long before it serves
    min_replicas: int = 1

    def __post_init__(self) -> None:
        check_range("startup", self.startup_s, 0, 3600)
        check_count("min_replicas", self.min_replicas, 0, 100_000)


@frozen(slots=True, kw_only=True)
class PlanOptions:
    """What the search may choose from. An empty list allows everything."""

    gpus: Sequence[DeviceLike] = ()
    providers: Sequence[str] = ()
    classes: Sequence[str] = ()  # of `GPU_CLASSES`
    formats: Sequence[str] = ()  # of the weights; with only 16-bit ones, the cache stays 16-bit
    allow_4bit: bool = False
    spot: bool = False
    marketplace: bool = True  # third parties' machines may be rented
    clusters: bool = True  # DP attention and disaggregation are tried, where no layout is fixed
    budget: float | None = None  # dollars an hour; with `buy`, dollars to spend
    monthly_advice: bool = False  # advice on the budget is in dollars a month
    buy: Ownership | None = None  # own the hardware instead of renting it
    # "auto" looks the price up in genai-prices. For a trace or an hourly curve, None does too.
    api: ApiPrice | Literal["auto"] | None = None
    hourly: StrPath | None = None  # a table of `hour` and `requests`, for the load's lengths
    scaling: Scaling | None = None  # for a trace or an hourly curve
    routing: str | None = None  # by default "prefix" for conversations, and else "least-loaded"
    lengths: str | None = None  # for a percentile: fixed, uniform or lognormal, about the means
    setup: Setup = field(default_factory=Setup)  # whatever it sets is held fixed

    def __post_init__(self) -> None:
        if self.routing is not None:
            check_routing(self.routing)
        check_range("budget", self.budget, 1e-3, 1e12)
        for name in ("gpus", "providers", "classes", "formats"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
        if unknown := [name for name in self.classes if name not in GPU_CLASSES]:
            raise InputError(
                f"No GPU class {unknown[0]!r:.40}; choose from {', '.join(GPU_CLASSES)}.",
                field="class",
            )
        if self.formats and self.setup.weights:
            raise InputError("--weights already fixes the format; drop --formats.", field="formats")
        if not self.clusters and ((self.setup.dp or 1) > 1 or self.setup.prefill_workers):
            raise InputError(
                "--no-clusters rules out --dp and --prefill-workers; drop one.", field="no_clusters"
            )
        if self.setup.weights_gib and self.formats:
            raise InputError(
                "--weights-gib is the size of one format; give --weights, not --formats.",
                field="formats",
            )
        for name in ("price", "memory"):
            if getattr(self.setup, name) and len(self.gpus) != 1:
                raise InputError(f"--{name} is for one GPU; name it with --gpus.", field=name)
        rented = {
            "provider": self.providers,
            "spot": self.spot,
            "no-marketplace": not self.marketplace,
            "startup or --min-replicas": self.scaling,
            "price": self.setup.price,
            "prices": self.setup.prices,
        }
        for name, given in rented.items():
            if given and self.buy:
                raise InputError(f"--{name} is for renting; drop it or --buy.", field=name)
