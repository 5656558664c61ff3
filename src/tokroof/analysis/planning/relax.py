"""Where nothing meets the target: the nearest miss, and the changes that give a plan."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from tokroof.analysis.planning.best_first import Choice, affordable, cheapest_first
from tokroof.analysis.planning.offers import find_offers
from tokroof.analysis.planning.problem import Problem
from tokroof.analysis.planning.request import Target
from tokroof.analysis.planning.result import Alternative
from tokroof.analysis.planning.sizing import Sizer
from tokroof.analysis.planning.summaries import to_alternative
from tokroof.errors import InputError
from tokroof.units import show_ms, show_usd

_SLACKS = (1.3, 2, 4, 16)  # times the latency of an idle replica


class NearestMiss(NamedTuple):
    """A choice, and the sizer whose target it does meet."""

    choice: Choice
    sizer: Sizer


class _Relaxation(NamedTuple):
    words: str
    args: tuple[str, ...]  # the flags to add
    changes: dict[str, object]  # to the fields of `PlanOptions`


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    unit = 10 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / unit - 1e-9) * unit:.2g}")


def _at_least(limit_s: float | None, needed_s: float) -> float | None:
    """A limit, raised to a round number where it is too tight."""
    return _rounded_up(needed_s) if limit_s and limit_s < needed_s else limit_s


def _looser(problem: Problem) -> NearestMiss | None:
    """The cheapest choice under the nearest target that can be met."""
    sizer, target, budget = problem.sizer, problem.sizer.target, problem.options.budget
    bounds = (variant for variant in problem.variants if affordable(variant.offer.bill(1), budget))
    idle = [
        sizer.idle_latency(deployment)
        for variant in bounds
        if (deployment := variant.deployment)
        and affordable(variant.offer.bill(sizer.least_replicas(deployment)), budget)
    ]
    if not idle:
        return None
    best = min(idle, key=lambda latency: target.excess(*latency))
    for slack in _SLACKS:
        wider = dataclasses.replace(
            target,
            ttft_s=_at_least(target.ttft_s, slack * best.ttft_ms / 1e3),
            tpot_s=_at_least(target.tpot_s, slack * best.tpot_ms / 1e3),
        )
        looser = dataclasses.replace(sizer, target=wider)
        if choice := next(cheapest_first(problem.variants, looser, budget), None):
            return NearestMiss(choice, looser)
    return None


def _relaxations(problem: Problem) -> Iterator[_Relaxation]:
    options, load = problem.options, problem.sizer.load
    if not (options.allow_4bit or options.formats or options.setup.weights):
        yield _Relaxation("allow 4-bit weights", ("--allow-4bit",), {"allow_4bit": True})
    if options.formats:
        yield _Relaxation("drop --formats", (), {"formats": ()})
    if options.setup.max_context != load.total_tokens and not problem.sizer.simulates:
        shortest = dataclasses.replace(options.setup, max_context=load.total_tokens)
        args = "--max-context", str(load.total_tokens)
        yield _Relaxation("refuse requests longer than the mean", args, {"setup": shortest})
    filters = {"--gpus": options.gpus, "--provider": options.providers, "--class": options.classes}
    if given := [name for name, values in filters.items() if values]:
        setup = dataclasses.replace(options.setup, price=None, memory=None)
        anything = {"gpus": (), "providers": (), "classes": (), "setup": setup}
        yield _Relaxation(f"drop {' and '.join(given)}", (), anything)
    if options.setup.gpu_count or options.setup.tp or options.setup.pp or options.setup.ep:
        setup = dataclasses.replace(options.setup, gpu_count=None, tp=None, pp=None, ep=None)
        yield _Relaxation("let the plan choose the layout", (), {"setup": setup})


def _describe_limits(old: Target, new: Target) -> tuple[str, tuple[str, ...]]:
    """The limits that were loosened, in words and as flags."""
    words, flags = [], []
    if new.ttft_s and new.ttft_s != old.ttft_s:
        words.append(f"{show_ms(new.ttft_s * 1e3)} to the first token")
        flags += ["--ttft", f"{new.ttft_s * 1e3:.10g}ms"]
    if new.tpot_s and new.tpot_s != old.tpot_s:
        words.append(f"{show_ms(new.tpot_s * 1e3)} a token")
        flags += ["--tpot", f"{new.tpot_s * 1e3:.10g}ms"]
    return "accept " + " and ".join(words), tuple(flags)


def relax(problem: Problem) -> tuple[NearestMiss | None, tuple[Alternative, ...]]:
    """The nearest miss with the target that it does meet, and each change that gives a plan."""
    nearest, found = None, []
    if problem.options.budget and (
        dearer := next(cheapest_first(problem.variants, problem.sizer), None)
    ):
        nearest = NearestMiss(dearer, problem.sizer)
        needed = _rounded_up(dearer.bill.purchase_usd or dearer.bill.usd_per_hour)
        args = "--budget", f"{needed:.12g}"
        found.append(to_alternative(f"spend up to {show_usd(needed)}", args, dearer))
    if (slower := _looser(problem)) and slower.sizer != problem.sizer:
        nearest = nearest or slower
        words, flags = _describe_limits(problem.sizer.target, slower.sizer.target)
        found.append(to_alternative(words, flags, slower.choice))
    for relaxation in _relaxations(problem):
        try:
            choice = problem.best_with(**relaxation.changes)
        except InputError:  # nothing is priced that way
            continue
        if choice:
            nearest = nearest or NearestMiss(choice, problem.sizer)
            found.append(to_alternative(relaxation.words, relaxation.args, choice))
    return nearest, tuple(found)


def why_not(problem: Problem, gpu: str) -> str:
    """Why a GPU has no option."""
    variants = [variant for variant in problem.variants if variant.offer.device.slug == gpu]
    sizer, target = problem.sizer, problem.sizer.target
    idle = [
        sizer.idle_latency(deployment) for variant in variants if (deployment := variant.deployment)
    ]
    if not idle:
        if variants and all(variant.refusal for variant in variants):
            return str(variants[0].refusal).rstrip(".")
        priced = any(offer.device.slug == gpu for offer in find_offers(problem.options))
        if not priced:
            return "no price is known that passes the filters"
        is_default_share = problem.options.setup.memory_fraction is None
        return "the model doesn't fit" + (
            " in the default memory share" if is_default_share else ""
        )
    best = min(idle, key=lambda latency: target.excess(*latency))
    if target.excess(*best) > 1:
        return (
            f"even when idle it takes {show_ms(best.ttft_ms)} to the first token and "
            f"{show_ms(best.tpot_ms)} a token"
        )
    within = "within the budget" if problem.options.budget else "of sensible size"
    return f"no fleet {within} meets the target"
