"""The problem that the search solves: a plan's inputs, loaded and with every default filled in."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tokroof.analysis.packing import Offer
from tokroof.analysis.planning.best_first import Bound, Choice, Lead, cheapest_first
from tokroof.analysis.planning.offers import Cluster, clusters, find_offers, named_devices, spanning
from tokroof.analysis.planning.request import PlanOptions
from tokroof.analysis.planning.sizing import Sizer, predict_means
from tokroof.analysis.planning.traffic import Traffic
from tokroof.analysis.planning.variants import (
    Complexity,
    Rank,
    Variant,
    list_variants,
    tries_both_engines,
)
from tokroof.core.specs.deployment import NODE_GPUS
from tokroof.core.specs.device import Device
from tokroof.core.specs.model import Model

_SAME_COST = 1 + 1e-9
_CLUSTER_LINKS = ("nvlink", "infinity-fabric")
_RANK_COUNTS = (8, 16, 32, 64, 72)  # for DP attention: from one machine to an NVL72 rack


@dataclass(frozen=True)
class Problem:
    """A model, its traffic and target, and the choices."""

    model: Model
    traffic: Traffic
    sizer: Sizer
    options: PlanOptions  # with the context length set
    _variants: dict[Offer, list[Variant]] = field(default_factory=dict, init=False, repr=False)

    def variants_on(self, offer: Offer) -> list[Variant]:
        if offer not in self._variants:
            load, tokens = self.sizer.load, self.sizer.long_prompt_tokens
            self._variants[offer] = list_variants(
                self.model, offer, load, self.options, tokens, dp_attention=offer in self._dp_offers
            )
        return self._variants[offer]

    @functools.cached_property
    def _found(self) -> list[Offer]:
        return find_offers(self.options)

    @functools.cached_property
    def offers(self) -> list[Offer]:
        """Those for plain deployments, or for the layout that the user fixed."""
        offers, setup = list(self._found), self.options.setup
        if setup.price:  # it is one replica's price, so it is for the smallest that fits
            return [next((offer for offer in offers if self._fits_any([offer])), offers[0])]
        if setup.gpu_count or setup.tp or setup.pp or self._is_fixed_cluster or self.options.buy:
            return offers
        if not self.options.gpus:
            return offers if self._fits_any(offers) else offers + spanning(offers)
        for device in (each for each in named_devices(self.options) if not each.cards):
            if not self._fits_any(own := [offer for offer in offers if offer.device == device]):
                offers += spanning(own)
        return offers

    @property
    def _is_fixed_cluster(self) -> bool:
        return (self.options.setup.dp or 1) > 1 or bool(self.options.setup.prefill_workers)

    @functools.cached_property
    def _clusters(self) -> list[Cluster]:
        """Where DP attention and disaggregation are tried: on rented machines with fast links."""
        options, setup = self.options, self.options.setup
        is_fixed = setup.gpu_count or setup.tp or setup.pp or setup.ep or self._is_fixed_cluster
        if is_fixed or not options.clusters or options.buy or setup.price or setup.offloads:
            return []
        return [
            cluster for cluster in clusters(self._found) if _has_cluster_kernels(cluster.device)
        ]

    @functools.cached_property
    def _dp_offers(self) -> dict[Offer, Cluster]:
        """Those for DP attention, whose every GPU gets the same number of experts."""
        setup = self.options.setup
        spare = setup.redundant_experts or 0
        experts = [block.experts + spare for _, block in self.model.expert_blocks]
        if not experts or setup.dp:
            return {}
        counts = [count for count in _RANK_COUNTS if not any(each % count for each in experts)]
        return {cluster.offer(count): cluster for cluster in self._clusters for count in counts}

    def _disaggregated(self, cluster: Cluster, sizer: Sizer) -> Iterator[Bound]:
        from tokroof.analysis.planning.pools import system_bounds  # a small plan never gets here

        offers = (
            each for each in (*self._found, *self._dp_offers) if each.device == cluster.device
        )
        workers = [variant for offer in offers for variant in self.variants_on(offer)]
        yield from system_bounds(cluster, workers, sizer)

    def _search(
        self,
        sizer: Sizer,
        budget: float | None,
        under_usd: float = math.inf,
        *,
        up_to: Complexity = Complexity.DISAGGREGATED,
        gpu: str | None = None,
    ) -> Iterator[Choice]:
        """The cheapest choice of each GPU type, or of this one."""
        offers = [*self.offers, *(self._dp_offers if up_to >= Complexity.DP_ATTENTION else ())]
        has_pools = up_to is Complexity.DISAGGREGATED and self.options.setup.prefill_workers is None
        systems = (
            Lead(
                cluster.device.slug,
                Rank(Complexity.DISAGGREGATED),
                cluster.offer(NODE_GPUS + 1).bill(1),  # one machine's worth isn't split in two
                self._disaggregated(cluster, sizer),
            )
            for cluster in self._clusters
            if has_pools and gpu in (None, cluster.device.slug)
        )
        offers = [offer for offer in offers if gpu in (None, offer.device.slug)]
        return cheapest_first(offers, self.variants_on, sizer, budget, under_usd, systems)

    def _fits_any(self, offers: Iterable[Offer]) -> bool:
        largest_first = sorted(offers, key=lambda offer: -offer.gpu_count)
        variants = (variant for offer in largest_first for variant in self.variants_on(offer))
        return any(variant.deployment for variant in variants)

    @property
    def variants(self) -> list[Variant]:
        offers = *self.offers, *self._dp_offers
        return [variant for offer in offers for variant in self.variants_on(offer)]

    def cheapest(
        self, sizer: Sizer, *, under_usd: float = math.inf, any_budget: bool = False
    ) -> Choice | None:
        """The cheapest choice on any GPU, by this sizer."""
        budget = None if any_budget else self.options.budget
        return next(self._search(sizer, budget, under_usd), None)

    def choices(self, up_to: Complexity = Complexity.DISAGGREGATED) -> Iterator[Choice]:
        """The cheapest of each GPU type, cheapest first. Of equal costs, a safe one wins."""
        sizer, budget = self.sizer, self.options.budget
        for choice in self._search(sizer, budget, up_to=up_to):
            if not sizer.is_safe(choice.deployment, choice.replicas):
                slug, usd = choice.deployment.device.slug, choice.bill.usd_per_hour
                own = choice.variant.rank.complexity
                ties = self._search(sizer.safely, budget, usd * _SAME_COST, up_to=own, gpu=slug)
                safe = next(ties, None)
                if safe and not sizer.has_spare_replica(safe.deployment, safe.replicas):
                    choice = safe
            if tries_both_engines(choice.deployment.device, self.options):
                choice = self._on_better_engine(choice)
            yield choice

    def _on_better_engine(self, choice: Choice) -> Choice:
        """The same hardware on llama.cpp where that is faster or alone measured, else the server.

        The other engine must be as safe, and its weights must have as many whole bits.
        """
        sizer, own = self.sizer, choice.variant
        rivals = [
            variant
            for variant in self.variants_on(own.offer)
            if variant.engine.is_server != own.engine.is_server
            and variant.rank.whole_bits >= own.rank.whole_bits
            and variant.rank.has_quantised_cache <= own.rank.has_quantised_cache
        ]
        judge = sizer.safely if sizer.is_safe(choice.deployment, choice.replicas) else sizer
        most_usd, budget = choice.bill.usd_per_hour * _SAME_COST, self.options.budget
        rival = next(cheapest_first([own.offer], lambda _: rivals, judge, budget, most_usd), None)
        if not rival or sizer.has_spare_replica(rival.deployment, rival.replicas):
            return choice
        server, local = (choice, rival) if own.engine.is_server else (rival, choice)
        server_s, local_s = (
            predict_means(each.deployment, sizer.share(each.replicas)).e2e_s
            for each in (server, local)
        )
        is_alone_measured = _is_measured(local) and not _is_measured(server)
        return local if local_s < server_s or is_alone_measured else server

    def with_options(self, **changes: object) -> Problem:
        """The same traffic and target, with other choices."""
        options = dataclasses.replace(self.options, **changes)  # type: ignore[arg-type]
        sizer, context = self.sizer, options.setup.max_context
        if context and context != self.options.setup.max_context:
            sizer = self.traffic.sizer(sizer.target, context, sizer.routing)
        return Problem(self.model, self.traffic, sizer, options)

    def refuse_if_nothing_runs(self) -> None:
        """Report bad input if every variant refuses the options that the user fixed."""
        variants, setup = self.variants, self.options.setup
        if setup.batch_overlap or setup.redundant_experts is not None:  # these need DP attention
            variants.sort(key=lambda variant: variant.rank.complexity, reverse=True)
        refusals = [
            variant.refusal
            for variant in variants
            if variant.deployment is None and variant.refusal
        ]
        if refusals and len(refusals) == len(variants):
            # A draft that one GPU refuses is of no use on the others either, so that comes first.
            raise next((each for each in refusals if each.field == "draft"), refusals[0])


def _has_cluster_kernels(device: Device) -> bool:
    """The engines' all-to-all and cache transfer are for NVIDIA's and AMD's recent linked GPUs."""
    return device.kind == "datacenter" and device.bf16 and device.link in _CLUSTER_LINKS


def _is_measured(choice: Choice) -> bool:
    return choice.deployment.evidence.basis == "measured"
