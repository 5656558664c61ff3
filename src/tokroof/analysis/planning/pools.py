"""The cheapest disaggregated system on one GPU type: each pool's layout, and how many workers.

The pools hardly depend on each other, since prefill decides TTFT and decode decides TPOT. So each
is sized beside an ample pool of the other kind, and then the two are fitted together.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokroof.analysis.planning.best_first import Bound, Choice
from tokroof.analysis.planning.offers import Cluster
from tokroof.analysis.planning.request import Target
from tokroof.analysis.planning.sizing import Sizer, predict_means
from tokroof.analysis.planning.variants import Complexity, Variant
from tokroof.core.specs.deployment import NODE_GPUS, Deployment
from tokroof.core.specs.device import MAX_GPUS

_AMPLE = MAX_GPUS  # the most workers that a pool can have
_MOST_GPUS = 512  # behind one router; a larger fleet is several such systems
# A system that misses in the simulator is sized again for this many times the load, this often.
_LOAD_STEP, _MOST_STEPS = 1.15, 8


class _Pool(NamedTuple):
    worker: Variant  # as it would run alone
    workers: int

    @property
    def gpus(self) -> int:
        return self.worker.offer.gpu_count * self.workers


def system_bounds(cluster: Cluster, variants: Sequence[Variant], sizer: Sizer) -> Iterator[Bound]:
    """Rising bounds on the cost of a system whose workers are of these variants."""
    if sizer.rejects_too_many:
        return
    means, formats = sizer.screen, defaultdict(list)
    for variant in sorted(variants, key=lambda variant: variant.rank[1:]):
        if not variant.usual and variant.engine.is_server and "pp" not in variant.changes:
            formats[variant.changes["weights"], variant.changes.get("kv_dtype")].append(variant)
    replicas, missed_gpus = 1, 0
    if formats and means.load.rate:
        each = (
            one.roofline.most_rate / one.offer.gpu_count
            for same in formats.values()
            for one in same
        )
        yield Bound(cluster.offer(max(math.ceil(means.with_headroom / max(each)), 1)).bill(1))
        search = _Search(cluster, sizer, means, replicas=1)
        least = (search.least_gpus(same) for same in formats.values())
        if not (gpus := min(filter(None, least), default=0)):
            return
        yield Bound(cluster.offer(gpus).bill(1))
        replicas = math.ceil(gpus / _MOST_GPUS)
    for step in range(_MOST_STEPS):
        heavier = Sizer(means.resized(means.asked * _LOAD_STEP**step), means.target)
        search = _Search(cluster, sizer, heavier, replicas)
        system = search.cheapest(list(formats.values()))
        if system and system.offer.gpu_count > _MOST_GPUS and not step:
            replicas = math.ceil(replicas * system.offer.gpu_count / _MOST_GPUS)
            search = dataclasses.replace(search, replicas=replicas)
            system = search.cheapest(list(formats.values()))
        if not (system and system.deployment):
            return
        if system.offer.gpu_count > missed_gpus:
            yield Bound(bill := system.offer.bill(replicas))
            if sizer.suffices(system, system.deployment, replicas):
                yield Bound(bill, Choice(system, system.deployment, replicas))
                return
            missed_gpus = system.offer.gpu_count


@dataclass(frozen=True)
class _Search:
    """Sizes systems by their mean latencies, where `replicas` of them share the load."""

    cluster: Cluster
    asked: Sizer  # it knows the longest prompt that the target counts
    means: Sizer
    replicas: int

    def cheapest(self, formats: Sequence[Sequence[Variant]]) -> Variant | None:
        """The system on the fewest machines. Of equals, that of the earlier format wins."""
        best: tuple[_Pool, _Pool] | None = None
        most_gpus = _AMPLE * NODE_GPUS
        # The narrowest format is the likeliest winner, and its size then cuts the others short.
        for variants in reversed(formats):
            if pools := self._pools(variants, most_gpus):
                best, most_gpus = pools, self._rented_gpus(*pools)
        return best and self._filled(*best)

    def least_gpus(self, workers: Sequence[Variant]) -> int:
        """The fewest with which these keep up, whatever the latency. Zero if none runs."""
        return sum(min((pool.gpus for pool in role), default=0) for role in self._least(workers))

    def _rented_gpus(self, prefill: _Pool, decode: _Pool) -> int:
        return self.cluster.whole_machines(max(prefill.gpus + decode.gpus, NODE_GPUS + 1))

    def _pools(self, workers: Sequence[Variant], most_gpus: int) -> tuple[_Pool, _Pool] | None:
        least_prefill, least_decode = self._least(workers)
        if not least_decode:
            return None
        # Without a rate, ample decode workers make users come back sooner than they will. So that
        # prefill pool is too large, and every kind of worker is tried again beside the real one.
        has_rate = bool(self.means.load.rate)
        beside_decode = most_gpus - min(pool.gpus for pool in least_decode)
        prefill_gpus = beside_decode if has_rate else _AMPLE * NODE_GPUS
        prefill = _smallest(least_prefill, prefill_gpus, self._prefills_in_time)
        if not prefill:
            return None
        ample = _Pool(prefill.worker, _AMPLE)
        quick = (p for p in least_prefill if self._is_quick_alone(self._with_ample_decode(p)))
        kinds = [prefill] if has_rate else list(quick)
        decode_gpus = most_gpus - min(pool.gpus for pool in kinds)
        decode = _smallest(least_decode, decode_gpus, lambda d: self._meets(ample, d))
        if not decode:
            return None
        # The two pools' queues share one limit, so another decode worker may save prefill workers.
        best = None
        for each in (decode, decode._replace(workers=decode.workers + 1)):
            spare_gpus = most_gpus - each.gpus - bool(best)
            if found := _smallest(kinds, spare_gpus, lambda p, d=each: self._meets(p, d)):  # type: ignore[misc]
                best, most_gpus = (found, each), found.gpus + each.gpus
        return best

    def _least(self, workers: Sequence[Variant]) -> tuple[list[_Pool], list[_Pool]]:
        """The smallest prefill pool of each kind that keeps up with the load, and decode pool."""
        prefill, decode = [], []
        for worker in (each for each in workers if each.deployment):
            if pair := self._system(_Pool(worker, 1), _Pool(worker, 1)).deployment:
                num_prefill, num_decode = self._least_workers(pair)
                prefill.append(_Pool(worker, num_prefill))
                decode.append(_Pool(worker, num_decode))
        return prefill, decode

    def _least_workers(self, deployment: Deployment) -> tuple[int, int]:
        """How many times over the load needs each worker of a system that has one of each."""
        load, amount = self.means.load, self.means.with_headroom / self.replicas
        if not load.rate:
            return 1, math.ceil(amount / self.means.capacity(deployment)) if load.users else 1
        # Histories that the cache has lost would lower the rates, so the load is a light one.
        pools = predict_means(deployment, self.means.resized(0)).pools
        assert pools
        return math.ceil(amount / pools.prefill_rate), math.ceil(amount / pools.decode_rate)

    @property
    def _prefill_target(self) -> Target:
        """The limit on TTFT alone."""
        target = self.means.target
        return dataclasses.replace(
            target, ttft_s=target.ttft_s or target.e2e_s, tpot_s=None, e2e_s=None
        )

    def _with_ample_decode(self, prefill: _Pool) -> Variant:
        return self._system(prefill, _Pool(prefill.worker, _AMPLE))

    def _is_quick_alone(self, system: Variant) -> bool:
        """Whether it runs, and an idle worker reads the longest prompt that counts in time."""
        if not (system.deployment and self.asked.simulates):
            return bool(system.deployment)
        return self._prefill_target.excess(*self.asked.idle_latency(system.deployment)) <= 1

    def _prefills_in_time(self, prefill: _Pool) -> bool:
        """Whether this pool meets the limit on TTFT, however slow its like is at decoding."""
        system = self._with_ample_decode(prefill)
        sizer = Sizer(self.means.load, self._prefill_target)
        return bool(
            system.deployment
            and self._is_quick_alone(system)
            and sizer.meets(system, system.deployment, self.replicas)
        )

    def _meets(self, prefill: _Pool, decode: _Pool) -> bool:
        system = self._system(prefill, decode)
        return bool(
            system.deployment and self.means.meets(system, system.deployment, self.replicas)
        )

    def _filled(self, prefill: _Pool, decode: _Pool) -> Variant:
        """The system with more workers on its machines' idle GPUs, in the slower pool first."""
        gpus = self._rented_gpus(prefill, decode)
        while True:
            system = self._system(prefill, decode)
            grown = [
                (prefill._replace(workers=prefill.workers + 1), decode),
                (prefill, decode._replace(workers=decode.workers + 1)),
            ]
            if system.deployment and self._is_decode_bound(system.deployment):
                grown.reverse()
            within = (pools for pools in grown if pools[0].gpus + pools[1].gpus <= gpus)
            if not (larger := next((pools for pools in within if self._meets(*pools)), None)):
                return system
            prefill, decode = larger

    def _is_decode_bound(self, deployment: Deployment) -> bool:
        pools = predict_means(deployment, self.means.share(self.replicas)).pools
        return bool(pools and pools.limit == "decode")

    def _system(self, prefill: _Pool, decode: _Pool) -> Variant:
        assert prefill.worker.deployment
        layout, worker = prefill.worker.deployment.layout, decode.worker
        changes = worker.changes | {
            "prefill_workers": prefill.workers,
            "prefill_tp": layout.tp,
            "prefill_dp": layout.dp if layout.dp > 1 else None,
            "prefill_ep": layout.ep if layout.ep > 1 else None,
            "decode_workers": min(decode.workers, _AMPLE),
        }
        system = dataclasses.replace(
            worker,
            offer=self.cluster.offer(max(prefill.gpus + decode.gpus, 1)),
            changes=changes,
            rank=worker.rank._replace(complexity=Complexity.DISAGGREGATED),
            siblings=[],
        )
        system.siblings.append(system)
        return system


def _smallest(
    least: Sequence[_Pool], most_gpus: int, suffices: Callable[[_Pool], bool]
) -> _Pool | None:
    """Of these pools, each grown until it suffices, the one with the fewest GPUs.

    Of equals, the one with the smaller workers wins, since it is easier to run and to resize.
    """
    best = None
    for worker, low in sorted(least, key=lambda pool: (pool.gpus, pool.worker.offer.gpu_count)):
        size = worker.offer.gpu_count
        is_smaller = not best or size < best.worker.offer.gpu_count
        high, stride = min((most_gpus - (not is_smaller)) // size, _AMPLE), 1
        if low > high or not suffices(_Pool(worker, high)):
            continue
        while low < high:  # the answer is usually near the low end
            middle = min(low + stride - 1, (low + high) // 2)
            low, high = (low, middle) if suffices(_Pool(worker, middle)) else (middle + 1, high)
            stride *= 2
        best = _Pool(worker, high)
        most_gpus = best.gpus
    return best
