"""One instance for rent."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Price:
    """A listed price, without disk or traffic. It doesn't say that the instance is in stock."""

    provider: str
    instance: str
    gpu: str  # a slug of the catalog
    gpu_count: int
    usd_per_hour: float  # the whole instance
    kind: str  # on-demand or spot
    region: str
    as_of: str  # an ISO date
    marketplace: bool = False  # third parties' machines, whose price and quality vary
    source: str = ""
