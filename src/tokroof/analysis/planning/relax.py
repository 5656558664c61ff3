"""Where nothing meets the target: the nearest miss, and what to relax. Each is tried for real."""

import dataclasses
import math
from collections.abc import Iterator

from tokroof.analysis.planning.cheapest import Choice, affordable, cheapest_first
from tokroof.analysis.planning.figures import alternative
from tokroof.analysis.planning.judge import Judge
from tokroof.analysis.planning.offers import find_offers
from tokroof.analysis.planning.question import Question
from tokroof.analysis.planning.result import Alternative
from tokroof.errors import InputError
from tokroof.units import show_ms, show_usd

_SLACKS = (1.3, 2, 4, 16)  # times the latency of an idle replica


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    unit = 10 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / unit - 1e-9) * unit:.2g}")


def _looser(question: Question) -> tuple[Choice, Judge] | None:
    """The cheapest choice under the nearest target that can be met."""
    judge, target, budget = question.judge, question.judge.target, question.options.budget
    bounds = (v for v in question.variants if affordable(v.offer.bill(1), budget))
    idle = [
        judge.floor(d)
        for v in bounds
        if (d := v.deployment) and affordable(v.offer.bill(judge.least_replicas(d)), budget)
    ]
    if not idle:
        return None
    best = min(idle, key=lambda floor: target.excess(*floor))
    for slack in _SLACKS:
        ttft_s, tpot_s = (
            limit and (limit if limit >= slack * ms / 1e3 else _rounded_up(slack * ms / 1e3))
            for limit, ms in zip((target.ttft_s, target.tpot_s), best, strict=True)
        )
        wider = dataclasses.replace(target, ttft_s=ttft_s, tpot_s=tpot_s)
        looser = dataclasses.replace(judge, target=wider)
        if choice := next(cheapest_first(question.variants, looser, budget), None):
            return choice, looser
    return None


def _changes(question: Question) -> Iterator[tuple[str, tuple[str, ...], dict[str, object]]]:
    o, load = question.options, question.judge.load
    if not (o.allow_4bit or o.formats or o.setup.weights):
        yield "allow 4-bit weights", ("--allow-4bit",), {"allow_4bit": True}
    if o.formats:
        yield "drop --formats", (), {"formats": ()}
    if o.setup.max_context != load.total_tokens and not question.judge.simulates:
        shortest = dataclasses.replace(o.setup, max_context=load.total_tokens)
        args = "--max-context", str(load.total_tokens)
        yield "refuse requests longer than the mean", args, {"setup": shortest}
    filters = {"--gpus": o.gpus, "--provider": o.providers, "--class": o.classes}
    if given := [name for name, values in filters.items() if values]:
        setup = dataclasses.replace(o.setup, price=None, memory=None)
        anything = {"gpus": (), "providers": (), "classes": (), "setup": setup}
        yield f"drop {' and '.join(given)}", (), anything
    if o.setup.gpu_count or o.setup.tp or o.setup.pp or o.setup.ep:
        setup = dataclasses.replace(o.setup, gpu_count=None, tp=None, pp=None, ep=None)
        yield "let the plan choose the layout", (), {"setup": setup}


def relax(question: Question) -> tuple[tuple[Choice, Judge] | None, tuple[Alternative, ...]]:
    """The nearest miss with the target that it does meet, and each change that gives a plan."""
    nearest, found = None, []
    if question.options.budget and (
        dearer := next(cheapest_first(question.variants, question.judge), None)
    ):
        nearest = dearer, question.judge
        needed = _rounded_up(dearer.bill.purchase_usd or dearer.bill.usd_per_hour)
        args = "--budget", f"{needed:.12g}"
        found.append(alternative(f"spend up to {show_usd(needed)}", args, dearer))
    if (slower := _looser(question)) and slower[1] != question.judge:
        nearest = nearest or slower
        was, now = question.judge.target, slower[1].target
        limits = [
            (name, words, new * 1e3)
            for name, words, old, new in (
                ("--ttft", "to the first token", was.ttft_s, now.ttft_s),
                ("--tpot", "a token", was.tpot_s, now.tpot_s),
            )
            if new and new != old
        ]
        change = "accept " + " and ".join(f"{show_ms(ms)} {words}" for _, words, ms in limits)
        flags = tuple(word for name, _, ms in limits for word in (name, f"{ms:.10g}ms"))
        found.append(alternative(change, flags, slower[0]))
    for change, flags, options in _changes(question):
        try:
            choice = question.best_with(**options)
        except InputError:  # nothing is priced that way
            continue
        if choice:
            nearest = nearest or (choice, question.judge)
            found.append(alternative(change, flags, choice))
    return nearest, tuple(found)


def why_not(question: Question, gpu: str) -> str:
    """Why a GPU has no option."""
    variants = [variant for variant in question.variants if variant.offer.device.slug == gpu]
    judge, target = question.judge, question.judge.target
    idle = [judge.floor(d) for variant in variants if (d := variant.deployment)]
    if not idle:
        if variants and all(variant.refusal for variant in variants):
            return str(variants[0].refusal).rstrip(".")
        priced = any(offer.device.slug == gpu for offer in find_offers(question.options))
        return "the model doesn't fit" if priced else "no price is known that passes the filters"
    best = min(idle, key=lambda floor: target.excess(*floor))
    if target.excess(*best) > 1:
        return (
            f"even when idle it takes {show_ms(best[0])} to the first token and "
            f"{show_ms(best[1])} a token"
        )
    within = "within the budget" if question.options.budget else "of sensible size"
    return f"no fleet {within} meets the target"
