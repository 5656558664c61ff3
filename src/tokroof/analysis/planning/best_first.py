"""A best-first search for the cheapest replicas: it refines whichever variant could still win."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokroof.analysis.planning.offers import Bill
from tokroof.analysis.planning.sizing import ReplicaBound, Sizer
from tokroof.analysis.planning.variants import Variant
from tokroof.core.specs.deployment import Deployment


class Choice(NamedTuple):
    """Replicas of one variant."""

    variant: Variant
    deployment: Deployment
    replicas: int

    @property
    def bill(self) -> Bill:
        return self.variant.offer.bill(self.replicas)


class _Entry(NamedTuple):
    """A lower bound on one variant's cost. Entries sort by cost, and then by position."""

    usd_per_hour: float
    position: int  # in the list of variants
    replicas: int
    is_exact: bool


def cheapest_first(
    variants: Sequence[Variant],
    sizer: Sizer,
    budget: float | None = None,
    under_usd: float = math.inf,
) -> Iterator[Choice]:
    """The cheapest choice of each GPU type that meets the target, cheapest first.

    A heap holds a lower bound on each variant's cost. Only the lowest is refined, so a variant that
    can't win is never predicted. Of equal costs, the earlier variant wins.
    """
    offers = {variant.offer for variant in variants}
    one_replica_usd = {offer: offer.bill(1).usd_per_hour for offer in offers}
    heap = [
        _Entry(one_replica_usd[variant.offer], position, replicas=1, is_exact=False)
        for position, variant in enumerate(variants)
    ]
    heapq.heapify(heap)
    bounds: dict[int, Iterator[ReplicaBound]] = {}
    answered = set()
    while heap and heap[0].usd_per_hour < under_usd:
        entry = heapq.heappop(heap)
        variant = variants[entry.position]
        offer = variant.offer
        if offer.device.slug in answered or not affordable(offer.bill(entry.replicas), budget):
            continue
        if (deployment := variant.deployment) is None:
            continue
        if entry.is_exact:
            answered.add(offer.device.slug)
            yield Choice(variant, deployment, entry.replicas)
            continue
        if entry.position not in bounds:
            bounds[entry.position] = sizer.replica_bounds(variant, deployment)
        if bound := next(bounds[entry.position], None):
            usd = offer.bill(bound.replicas).usd_per_hour
            heapq.heappush(heap, _Entry(usd, entry.position, bound.replicas, bound.is_exact))


def affordable(bill: Bill, budget: float | None) -> bool:
    """A budget limits the price of bought hardware, or the hourly cost of rented hardware."""
    return budget is None or (bill.purchase_usd or bill.usd_per_hour) <= budget
