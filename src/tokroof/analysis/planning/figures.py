"""A choice of the search with all its figures, from the same predictor as `estimate`."""

import dataclasses
import math

from tokroof.analysis.estimate import priced
from tokroof.analysis.planning.cheapest import Choice
from tokroof.analysis.planning.judge import Judge
from tokroof.analysis.planning.request import ApiPrice, PlanOptions
from tokroof.analysis.planning.result import Alternative, BreakEven, Option
from tokroof.core.estimate import Estimate
from tokroof.core.specs.deployment import Deployment
from tokroof.engines.launch import launch
from tokroof.engines.resolve import resolve
from tokroof.errors import UnsupportedError
from tokroof.inputs.formats import weight_format
from tokroof.inputs.options import to_args
from tokroof.units import HOURS_PER_MONTH


def describe(choice: Choice, judge: Judge, options: PlanOptions) -> Option:
    """One option of a plan."""
    d, replicas, bill = choice.deployment, choice.replicas, choice.bill
    e = priced(d, judge.share(replicas))
    if not math.isclose(e.usd_per_hour or 0, bill.usd_per_hour / replicas):
        own = dataclasses.replace(d.setup, price=float(f"{bill.usd_per_hour / replicas:.10g}"))
        e = priced(resolve(d.model, d.device, own), e.load)
    try:
        started = launch(e)
    except UnsupportedError:
        started = None
    ttft_ms, tpot_ms, total = e.ttft_ms or 0, e.tpot_ms or 0, (e.total_tok_s or 0) * replicas
    max_load, price = judge.max_load(d, replicas), bill.price
    tail, api = judge.simulated(d, replicas), options.api
    hours = HOURS_PER_MONTH * (options.buy.utilisation if options.buy else 1)
    most_tok_s = replicas * _tok_s(judge, d, max_load / replicas)
    return Option(
        gpu=e.gpu,
        gpu_name=d.device.name,
        gpu_class=d.device.kind,
        memory_gb=d.device.memory_gb,
        gpu_count=e.gpu_count,
        replicas=replicas,
        tp=e.tp,
        pp=e.pp,
        ep=e.ep,
        engine=e.engine,
        weights=e.weights,
        kv_dtype=e.kv_dtype,
        quality_changes=_quality_changes(d),
        max_context=e.max_context,
        usd_per_hour=bill.usd_per_hour,
        usd_per_month=bill.usd_per_hour * hours,
        usd_per_million_tokens=e.usd_per_million_tokens or 0,
        purchase_usd=bill.purchase_usd,
        provider=price.provider if price else None,
        instance=price.instance if price else None,
        price_date=price.as_of if price else None,
        marketplace=bool(price and price.marketplace),
        spot=bool(price and price.kind == "spot"),
        instances=bill.instances,
        idle_gpus=price.gpu_count * bill.instances - e.gpu_count * replicas if price else 0,
        ttft_ms=ttft_ms,
        tpot_ms=tpot_ms,
        user_tok_s=e.user_tok_s or 0,
        total_tok_s=total,
        ranges=e.ranges,
        simulated=tail,
        max_load=max_load,
        headroom=max_load / judge.asked - 1,
        holds_at_worst=judge.holds_at_worst(
            e, *((tail.ttft_ms, tail.tpot_ms) if tail else (ttft_ms, tpot_ms))
        ),
        tokens_per_joule=e.tokens_per_joule,
        break_even=_break_even(api, e, bill.usd_per_hour, hours, total, most_tok_s)
        if api
        else None,
        basis=e.basis,
        unchecked=d.unchecked,
        launch_command=started.command if started else None,
        launch_notes=started.notes if started else (),
        estimate_args=(
            *(d.model.reference, "--gpu", d.device.reference),
            *to_args(e.load, e.deployment.setup),
        ),
        estimate=e,
    )


def _tok_s(judge: Judge, d: Deployment, amount: float) -> float:
    served = judge.served(d, amount)
    return served.output_tok_s if served else 0


def _quality_changes(d: Deployment) -> tuple[str, ...]:
    changes = {
        f"{d.weights.name} weights": d.weights.bits < 16
        and d.weights.name != weight_format(d.model.weights).name,
        f"{d.cache.name} cache": d.cache.element_bytes < 2 and d.cache.name != d.model.kv_dtype,
    }
    return tuple(change for change, made in changes.items() if made)


def _break_even(
    api: ApiPrice, e: Estimate, usd_per_hour: float, hours: float, tok_s: float, most_tok_s: float
) -> BreakEven:
    api_usd = api.output + api.input * e.input_tokens / e.output_tokens
    volume, millions = usd_per_hour * hours / api_usd, hours * 3600 / 1e6
    return BreakEven(
        api_usd_per_million_tokens=api_usd,
        volume=volume,
        asked_volume=tok_s * millions,
        max_volume=most_tok_s * millions,
        reachable=volume <= most_tok_s * millions,
    )


def alternative(change: str, args: tuple[str, ...], choice: Choice) -> Alternative:
    """A choice in brief, as the answer to a changed question."""
    d, bill = choice.deployment, choice.bill
    return Alternative(
        change=change,
        args=args,
        gpu=d.device.slug,
        gpu_name=d.device.name,
        gpu_count=d.layout.gpus,
        replicas=choice.replicas,
        weights=d.weights.name,
        usd_per_hour=bill.usd_per_hour,
        purchase_usd=bill.purchase_usd,
    )
