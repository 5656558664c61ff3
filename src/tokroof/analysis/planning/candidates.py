"""The points of a chart of cost against latency."""

import math
from collections.abc import Sequence

from tokroof.analysis.planning.cheapest import Choice
from tokroof.analysis.planning.judge import Judge
from tokroof.analysis.planning.question import Question
from tokroof.analysis.planning.result import Candidate

_DEARER = 10  # times the cheapest option: a point past that says nothing about the choice


def list_candidates(question: Question, chosen: Sequence[Choice]) -> tuple[Candidate, ...]:
    """The chosen, at half and twice their size too, and each layout and format at its smallest."""
    judge = question.judge
    most_usd = _DEARER * chosen[0].bill.usd_per_hour if chosen else math.inf
    tried = {
        c._replace(replicas=n): None
        for c in chosen
        for n in (c.replicas, -(-c.replicas // 2), min(2 * c.replicas, judge.load.users or 10**9))
    }
    shapes = set()
    for v in question.variants:
        shape = v.offer.device.slug, v.offer.gpu_count, v.changes["weights"]
        if shape not in shapes and v.offer.bill(1).usd_per_hour <= most_usd and v.deployment:
            shapes.add(shape)
            tried[Choice(v, v.deployment, judge.least_replicas(v.deployment))] = None
    points = [
        (c.bill.usd_per_hour, served, c)
        for c in tried
        if (c in chosen or c.bill.usd_per_hour <= most_usd)
        and (served := judge.served(c.deployment, judge.asked / c.replicas))
    ]
    candidates, fastest_s = [], math.inf
    for usd, served, c in sorted(points, key=lambda point: (point[0], point[1].tpot_s)):
        d = c.deployment
        candidates.append(
            Candidate(
                gpu=d.device.slug,
                gpu_name=d.device.name,
                gpu_class=d.device.kind,
                gpu_count=d.layout.gpus,
                replicas=c.replicas,
                weights=d.weights.name,
                kv_dtype=d.cache.name,
                usd_per_hour=usd,
                ttft_ms=served.ttft_s * 1e3,
                tpot_ms=served.tpot_s * 1e3,
                meets=c in chosen or Judge.meets(judge, c.variant, d, c.replicas),
                frontier=served.tpot_s < fastest_s,
                option=c in chosen,
            )
        )
        fastest_s = min(fastest_s, served.tpot_s)
    return tuple(candidates)
