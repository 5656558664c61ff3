"""The cheapest deployments that meet a latency target."""

from __future__ import annotations

import dataclasses
import itertools
from typing import TYPE_CHECKING

from tokroof.analysis.estimate import REAL_TIME_TOK_S
from tokroof.analysis.planning.best_first import Choice, cheapest_first
from tokroof.analysis.planning.offers import named_devices
from tokroof.analysis.planning.problem import Problem, pose_problem
from tokroof.analysis.planning.relax import relax, why_not
from tokroof.analysis.planning.request import PlanOptions, Target
from tokroof.analysis.planning.result import Alternative, Plan
from tokroof.analysis.planning.summaries import list_candidates, to_alternative, to_option
from tokroof.core.remarks import remark
from tokroof.core.specs.load import Load
from tokroof.engines.base import Remarks
from tokroof.engines.resolve import ModelLike
from tokroof.inputs.files import StrPath
from tokroof.inputs.hardware.prices import stale_note
from tokroof.units import show_number

if TYPE_CHECKING:
    from tokroof.inputs.traces import Trace

SIMULATED_OPTIONS = 3  # each takes several runs of the simulator


def plan(
    model: ModelLike,
    traffic: Load | Trace | StrPath | None = None,
    target: Target | None = None,
    options: PlanOptions | None = None,
) -> Plan:
    """Search GPU type, layout, replicas, format, cache type and batch limits, and rank by cost.

    `traffic` is a rate or a number of users over all replicas, a trace, or a trace's file.
    """
    remarks = Remarks()
    traffic, target = traffic or Load(), target or Target()
    problem = pose_problem(model, traffic, target, options or PlanOptions(), remarks)
    notes, warnings = remarks.notes, remarks.warnings
    sizer, options = problem.sizer, problem.options
    most = SIMULATED_OPTIONS if sizer.simulates and not options.gpus else None
    chosen = list(itertools.islice(problem.choices(), most))
    if len(chosen) == most:
        notes.append(
            remark(
                "Only the {count} cheapest GPU types are simulated; name others with {gpus}.",
                count=most,
            )
        )
    if not chosen:
        problem.refuse_if_nothing_runs()
    nearest, changes = (None, ()) if chosen else relax(problem)
    found = tuple(to_option(choice, sizer, options) for choice in chosen)
    miss = nearest and to_option(nearest.choice, nearest.sizer, options)
    named = named_devices(options)
    notes += [note for device in named for note in device.notes]
    if first := found[0] if found else miss:
        warnings += first.estimate.warnings
    if found and not sizer.target.tpot_s and found[0].user_tok_s < REAL_TIME_TOK_S:
        warnings.append(
            remark(
                "The cheapest gives each user only {tok_s} tok/s. For people who read along, "
                "add a limit such as {tpot} 50ms.",
                tok_s=show_number(found[0].user_tok_s),
            )
        )
    if stale := stale_note(price for choice in chosen if (price := choice.bill.price)):
        warnings.append(stale)
    if options.buy and options.buy.watts is None:
        warnings += [
            remark("The {name}'s power isn't known or counted; set {watts}.", name=device.name)
            for choice in chosen
            if not (device := choice.deployment.device).tdp_w
        ]
    four_bit = _with_4bit(problem, chosen[0], notes) if chosen else None
    answered = {option.gpu for option in found}
    return Plan(
        model=problem.model.name,
        load=sizer.load,
        target=sizer.target,
        ownership=options.buy,
        options=found,
        with_4bit=four_bit,
        nearest_miss=miss,
        relax=changes,
        misses={
            device.name: why_not(problem, device.slug)
            for device in named
            if device.slug not in answered
        },
        candidates=list_candidates(problem, chosen),
        notes=tuple(notes),
        warnings=tuple(warnings),
    )


def _with_4bit(problem: Problem, best: Choice, notes: list[str]) -> Alternative | None:
    options, usd = problem.options, best.bill.usd_per_hour
    if options.allow_4bit or options.formats or options.setup.weights:
        return None
    wider = dataclasses.replace(problem, options=dataclasses.replace(options, allow_4bit=True))
    choice = next(cheapest_first(wider.variants, problem.sizer, options.budget, usd), None)
    if choice:
        return to_alternative("allow 4-bit weights", ("--allow-4bit",), choice)
    if best.deployment.weights.bits >= 8:
        notes.insert(0, remark("{allow_4bit} would save nothing."))
    return None
