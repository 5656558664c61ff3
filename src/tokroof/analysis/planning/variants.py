"""The ways to run a model on an offer: layouts, formats and batch limits, simplest first."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokroof.analysis.planning.offers import Offer
from tokroof.analysis.planning.request import PlanOptions
from tokroof.core.batching import Lengths, max_seqs_in_kv_cache
from tokroof.core.server import start_server
from tokroof.core.specs.deployment import NODE_GPUS, Deployment
from tokroof.core.specs.device import Device
from tokroof.core.specs.load import Load
from tokroof.core.specs.model import Model
from tokroof.core.specs.setup import Setup
from tokroof.engines.base import EngineRules
from tokroof.engines.layout import tp_obstacle
from tokroof.engines.registry import choose_engine
from tokroof.engines.resolve import resolve
from tokroof.errors import InputError
from tokroof.inputs.formats import weight_bytes, weight_format

_SERVER_LIMITS = ((8192, 1024), (2048, 256), (1024, 64))  # token budget, most requests
_SLOTS = (16, 64)  # for the engines whose default batch is small
_SPARE_SHARE = 0.01  # of a GPU's memory, so that a small error doesn't stop the server starting
_LARGE_SHARE = 0.2

Changes = dict[str, Any]


@dataclass(eq=False, repr=False)
class Variant:
    """One replica that the search may try. It is resolved only when it is needed."""

    model: Model
    offer: Offer
    fixed: Setup
    changes: Changes
    load: Load
    wary: bool  # an unchecked layout of the search's own, which must hold at the slow end too
    siblings: list["Variant"]  # all those on this offer
    usual: "Variant | None"  # the same with the engine's default limits, where this has others
    refusal: InputError | None = None

    @functools.cached_property
    def deployment(self) -> Deployment | None:
        """None where it wouldn't start, or can't do better than with the default limits."""
        if self.usual and (usual := self.usual.deployment) and not self._may_beat(usual):
            return None
        setup = dataclasses.replace(self.fixed, **self.changes)
        try:
            d = resolve(self.model, self.offer.device, setup)
        except InputError as error:
            self.refusal = error
            return None
        server = start_server(d, self.load)
        memory = server.memory
        spare = 0 if setup.memory_fraction else _SPARE_SHARE * memory.total_bytes
        starts = (
            memory.cache_bytes >= memory.request_bytes + spare and not server.is_fraction_raised
        )
        return d if starts else None

    def _may_beat(self, usual: Deployment) -> bool:
        """Under a rate, limits matter only where they bind or take much of the cache's memory."""
        load, server = self.load, start_server(usual, self.load)
        budget = self.changes["token_budget"] or server.token_budget
        if not load.rate or load.input_tokens > min(budget, server.token_budget):
            return True
        if (self.changes["max_seqs"] or 0) > server.max_seqs:
            return max_seqs_in_kv_cache(server.replica, Lengths.of(load)) > server.max_seqs
        return server.memory.runtime_bytes > _LARGE_SHARE * server.memory.cache_bytes


def list_variants(
    model: Model, offers: list[Offer], load: Load, options: PlanOptions
) -> list[Variant]:
    """In the order of preference among equal costs: the widest formats, then the fewest GPUs."""
    ranked, setup = [], options.setup
    for offer in offers:
        siblings: list[Variant] = []
        for bits, engine, formats in _formats(model, offer, options):
            for wary, layout in _layouts(model, offer, engine, setup):
                rank = -bits, "kv_dtype" in formats, wary, offer.gpu_count, offer.device.memory_gb
                usual = None
                for limits in _limits(offer.device, engine, load, setup):
                    changes = formats | layout | limits
                    variant = Variant(model, offer, setup, changes, load, wary, siblings, usual)
                    siblings.append(variant)
                    ranked.append((rank, variant))
                    usual = usual or variant
    ranked.sort(key=lambda pair: pair[0])
    return [variant for _, variant in ranked]


def _weights(model: Model, device: Device, options: PlanOptions) -> list[str | None]:
    """None is the checkpoint's own format."""
    setup = options.setup
    if setup.weights or setup.weights_gib:
        return [setup.weights]
    if options.formats:
        return list(dict.fromkeys(weight_format(name).name for name in options.formats))
    engine = choose_engine(model, device, setup, None)
    narrower = [engine.usual_format(8)]
    if options.allow_4bit:
        narrower.append(
            "nvfp4" if engine.is_server and device.fp4_flops else engine.usual_format(4)
        )
    if options.buy and engine.is_server and not setup.engine and device.kind != "datacenter":
        narrower += ["Q8_0", "Q4_K_M"][: len(narrower)]  # what people run on their own cards
    bits = weight_format(model.weights).bits
    return [None, *(name for name in narrower if weight_format(name).bits < bits - 1)]


def _formats(
    model: Model, offer: Offer, options: PlanOptions
) -> Iterator[tuple[float, EngineRules, Changes]]:
    setup, device = options.setup, offer.device
    names = _weights(model, device, options)
    asked = options.formats or setup.weights
    wide_only = asked and all(weight_format(name or "").bits >= 16 for name in names)
    for name in names:
        weights = weight_format(name or model.weights)
        # A quick bound, which spares resolving what can't fit. Engines narrow FP32 to 16 bits.
        size = weight_bytes(model, weights)
        least = (size.dense + size.experts) * (0.5 if weights.bits > 16 else 0.9)
        elsewhere = setup.cpu_layers or setup.cpu_experts or setup.weights_gib
        if least > offer.gpu_count * (device.usable_bytes or 0) and not elsewhere:
            continue
        engine = choose_engine(model, device, setup, name)
        if engine.is_server and not setup.engine and _is_exotic(offer):
            continue
        yield weights.bits, engine, {"weights": name}
        if engine.quantised_caches and not setup.kv_dtype and not wide_only:
            yield weights.bits, engine, {"weights": name, "kv_dtype": engine.quantised_caches[0]}


def _is_exotic(offer: Offer) -> bool:
    """Desktop cards on which the server engines are a port that few people run."""
    device = offer.device
    several = device.vendor != "NVIDIA" and offer.gpu_count > 1
    return device.kind != "datacenter" and (several or device.vendor == "Intel")


def _layouts(
    model: Model, offer: Offer, engine: EngineRules, setup: Setup
) -> Iterator[tuple[bool, Changes]]:
    count = offer.gpu_count
    usual: Changes = {"gpu_count": count if count > 1 else None}
    yield False, usual
    if count == 1 or not engine.is_server or setup.tp or setup.pp or setup.ep:
        return
    if tp_obstacle(model, count) or count > NODE_GPUS:
        return
    if model.expert_blocks:
        yield False, usual | {"tp": count, "ep": count}
    if offer.device.link.startswith("pcie"):  # all-reduces are slow there, so stages may pay
        yield True, usual | {"pp": 2}


def _limits(device: Device, engine: EngineRules, load: Load, setup: Setup) -> list[Changes]:
    tier = engine.tier(device)
    if engine.is_server:
        pairs = [(tier.token_budget, tier.max_seqs), *_SERVER_LIMITS]
    else:
        slots = [n for n in _SLOTS if n > tier.max_seqs and load.users != 1]
        pairs = [(tier.token_budget, n) for n in (tier.max_seqs, *slots)]
    # An engine that can't split a prompt must have room for the longest in one step.
    least = 0 if engine.chunked_prefill or not engine.is_server else setup.max_context or 0
    chosen = {(setup.token_budget or max(b, least), setup.max_seqs or n): None for b, n in pairs}
    return [
        {
            "token_budget": setup.token_budget if budget == tier.token_budget else budget,
            "max_seqs": setup.max_seqs if seqs == tier.max_seqs else seqs,
        }
        for budget, seqs in chosen
    ]
