"""The search itself: always work on whatever could still be cheapest."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokroof.analysis.planning.judge import Judge
from tokroof.analysis.planning.offers import Bill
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


def cheapest_first(
    variants: Sequence[Variant],
    judge: Judge,
    budget: float | None = None,
    under_usd: float = math.inf,
) -> Iterator[Choice]:
    """The cheapest choice of each GPU type that meets the target, cheapest first.

    A heap holds a lower bound on each variant's cost. Only the lowest is refined, so a variant that
    can't win is never predicted. Of equal costs, the earlier variant wins.
    """
    firsts = {offer: offer.bill(1) for offer in {variant.offer for variant in variants}}
    heap = [(firsts[v.offer].usd_per_hour, index, 1, False) for index, v in enumerate(variants)]
    heapq.heapify(heap)
    ladders: dict[int, Iterator[tuple[int, bool]]] = {}
    answered = set()
    while heap and heap[0][0] < under_usd:
        _, index, replicas, final = heapq.heappop(heap)
        variant = variants[index]
        offer = variant.offer
        if offer.device.slug in answered or not affordable(offer.bill(replicas), budget):
            continue
        if (d := variant.deployment) is None:
            continue
        if final:
            answered.add(offer.device.slug)
            yield Choice(variant, d, replicas)
            continue
        if index not in ladders:
            ladders[index] = judge.ladder(variant, d)
        if rung := next(ladders[index], None):
            heapq.heappush(heap, (offer.bill(rung[0]).usd_per_hour, index, *rung))


def affordable(bill: Bill, budget: float | None) -> bool:
    """A budget limits the purchase where there is one, and otherwise the hour."""
    return budget is None or (bill.purchase_usd or bill.usd_per_hour) <= budget
