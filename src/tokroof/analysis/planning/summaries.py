"""From the search's choices to what a plan shows: its options, alternatives and chart points."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from tokroof.analysis.estimate import priced
from tokroof.analysis.planning.best_first import Choice
from tokroof.analysis.planning.problem import Problem
from tokroof.analysis.planning.request import ApiPrice, PlanOptions
from tokroof.analysis.planning.result import Alternative, BreakEven, Candidate, Option
from tokroof.analysis.planning.sizing import Sizer
from tokroof.core.batching import Served
from tokroof.core.estimate import Estimate
from tokroof.core.specs.deployment import Deployment
from tokroof.engines.launch import launch
from tokroof.engines.resolve import resolve
from tokroof.errors import UnsupportedError
from tokroof.inputs.formats import weight_format
from tokroof.inputs.options import to_args
from tokroof.units import HOURS_PER_MONTH

_MOST_COST_RATIO = 10  # a chart leaves out points that cost this many times the cheapest option
_SECONDS_PER_HOUR = 3600


def to_option(choice: Choice, sizer: Sizer, options: PlanOptions) -> Option:
    """A choice with all its figures, from the same predictor as `estimate`."""
    deployment, replicas, bill = choice.deployment, choice.replicas, choice.bill
    estimate = priced(deployment, sizer.share(replicas))
    if not math.isclose(estimate.usd_per_hour or 0, bill.usd_per_hour / replicas):
        own = dataclasses.replace(
            deployment.setup, price=float(f"{bill.usd_per_hour / replicas:.10g}")
        )
        estimate = priced(resolve(deployment.model, deployment.device, own), estimate.load)
    try:
        started = launch(estimate)
    except UnsupportedError:
        started = None
    ttft_ms, tpot_ms = estimate.ttft_ms or 0, estimate.tpot_ms or 0
    total_tok_s = (estimate.total_tok_s or 0) * replicas
    max_load, price = sizer.max_load(deployment, replicas), bill.price
    tail = sizer.simulated(deployment, replicas)
    limited_ms = (tail.ttft_ms, tail.tpot_ms) if tail else (ttft_ms, tpot_ms)
    hours = HOURS_PER_MONTH * (options.buy.utilisation if options.buy else 1)
    break_even = None
    if options.api:
        break_even = _break_even(
            options.api,
            estimate,
            usd_per_hour=bill.usd_per_hour,
            hours=hours,
            tok_s=total_tok_s,
            most_tok_s=replicas * _tok_s(sizer, deployment, max_load / replicas),
        )
    return Option(
        gpu=estimate.gpu,
        gpu_name=deployment.device.name,
        gpu_class=deployment.device.kind,
        memory_gb=deployment.device.memory_gb,
        gpu_count=estimate.gpu_count,
        replicas=replicas,
        tp=estimate.tp,
        pp=estimate.pp,
        ep=estimate.ep,
        engine=estimate.engine,
        weights=estimate.weights,
        kv_dtype=estimate.kv_dtype,
        quality_changes=_quality_changes(deployment),
        max_context=estimate.max_context,
        usd_per_hour=bill.usd_per_hour,
        usd_per_month=bill.usd_per_hour * hours,
        usd_per_million_tokens=estimate.usd_per_million_tokens or 0,
        purchase_usd=bill.purchase_usd,
        provider=price.provider if price else None,
        instance=price.instance if price else None,
        price_date=price.as_of if price else None,
        marketplace=bool(price and price.marketplace),
        spot=bool(price and price.kind == "spot"),
        instances=bill.instances,
        idle_gpus=price.gpu_count * bill.instances - estimate.gpu_count * replicas if price else 0,
        ttft_ms=ttft_ms,
        tpot_ms=tpot_ms,
        user_tok_s=estimate.user_tok_s or 0,
        total_tok_s=total_tok_s,
        ranges=estimate.ranges,
        simulated=tail,
        max_load=max_load,
        headroom=max_load / sizer.asked - 1,
        holds_at_worst=sizer.holds_at_worst(estimate, *limited_ms),
        tokens_per_joule=estimate.tokens_per_joule,
        break_even=break_even,
        basis=estimate.basis,
        unchecked=deployment.unchecked,
        launch_command=started.command if started else None,
        launch_notes=started.notes if started else (),
        estimate_args=(
            *(deployment.model.reference, "--gpu", deployment.device.reference),
            *to_args(estimate.load, estimate.deployment.setup),
        ),
        estimate=estimate,
    )


def _tok_s(sizer: Sizer, deployment: Deployment, amount: float) -> float:
    served = sizer.served(deployment, amount)
    return served.output_tok_s if served else 0


def _quality_changes(deployment: Deployment) -> tuple[str, ...]:
    changes, weights, cache = [], deployment.weights, deployment.cache
    if weights.bits < 16 and weights.name != weight_format(deployment.model.weights).name:
        changes.append(f"{weights.name} weights")
    if cache.element_bytes < 2 and cache.name != deployment.model.kv_dtype:
        changes.append(f"{cache.name} cache")
    return tuple(changes)


def _break_even(
    api: ApiPrice,
    estimate: Estimate,
    *,
    usd_per_hour: float,
    hours: float,
    tok_s: float,
    most_tok_s: float,
) -> BreakEven:
    api_usd = api.output + api.input * estimate.input_tokens / estimate.output_tokens
    volume = usd_per_hour * hours / api_usd
    millions = hours * _SECONDS_PER_HOUR / 1e6  # of tokens a month, for each token a second
    return BreakEven(
        api_usd_per_million_tokens=api_usd,
        volume=volume,
        asked_volume=tok_s * millions,
        max_volume=most_tok_s * millions,
        reachable=volume <= most_tok_s * millions,
    )


def to_alternative(change: str, args: tuple[str, ...], choice: Choice) -> Alternative:
    """A choice in brief, as the answer to a changed request."""
    deployment, bill = choice.deployment, choice.bill
    return Alternative(
        change=change,
        args=args,
        gpu=deployment.device.slug,
        gpu_name=deployment.device.name,
        gpu_count=deployment.layout.gpus,
        replicas=choice.replicas,
        weights=deployment.weights.name,
        usd_per_hour=bill.usd_per_hour,
        purchase_usd=bill.purchase_usd,
    )


class _Point(NamedTuple):
    usd_per_hour: float
    served: Served
    choice: Choice


def _charted(problem: Problem, chosen: Sequence[Choice], most_usd: float) -> list[Choice]:
    """Each option at its size, half and double, and each layout and format at its smallest."""
    sizer, choices = problem.sizer, []
    for choice in chosen:
        doubled = min(2 * choice.replicas, sizer.load.users or 2 * choice.replicas)
        counts = choice.replicas, math.ceil(choice.replicas / 2), doubled
        choices += [choice._replace(replicas=count) for count in counts]
    shapes = set()
    for variant in problem.variants:
        shape = variant.offer.device.slug, variant.offer.gpu_count, variant.changes["weights"]
        if (
            shape not in shapes
            and variant.offer.bill(1).usd_per_hour <= most_usd
            and variant.deployment
        ):
            shapes.add(shape)
            choices.append(
                Choice(variant, variant.deployment, sizer.least_replicas(variant.deployment))
            )
    return list(dict.fromkeys(choices))


def list_candidates(problem: Problem, chosen: Sequence[Choice]) -> tuple[Candidate, ...]:
    """The points of a chart of cost against latency, cheapest first."""
    sizer = problem.sizer
    most_usd = _MOST_COST_RATIO * chosen[0].bill.usd_per_hour if chosen else math.inf
    points = [
        _Point(choice.bill.usd_per_hour, served, choice)
        for choice in _charted(problem, chosen, most_usd)
        if (choice in chosen or choice.bill.usd_per_hour <= most_usd)
        and (served := sizer.served(choice.deployment, sizer.asked / choice.replicas))
    ]
    points.sort(key=lambda point: (point.usd_per_hour, point.served.tpot_s))
    candidates, fastest_s = [], math.inf
    for usd, served, choice in points:
        deployment = choice.deployment
        candidates.append(
            Candidate(
                gpu=deployment.device.slug,
                gpu_name=deployment.device.name,
                gpu_class=deployment.device.kind,
                gpu_count=deployment.layout.gpus,
                replicas=choice.replicas,
                weights=deployment.weights.name,
                kv_dtype=deployment.cache.name,
                usd_per_hour=usd,
                ttft_ms=served.ttft_s * 1e3,
                tpot_ms=served.tpot_s * 1e3,
                meets=choice in chosen
                or Sizer.meets(sizer, choice.variant, deployment, choice.replicas),
                frontier=served.tpot_s < fastest_s,
                option=choice in chosen,
            )
        )
        fastest_s = min(fastest_s, served.tpot_s)
    return tuple(candidates)
