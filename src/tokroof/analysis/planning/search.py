"""The cheapest deployments that meet a latency target."""

from __future__ import annotations

import dataclasses
import itertools
from typing import TYPE_CHECKING

from tokroof.analysis.estimate import REAL_TIME_TOK_S
from tokroof.analysis.planning.ask import ask
from tokroof.analysis.planning.candidates import list_candidates
from tokroof.analysis.planning.cheapest import Choice, cheapest_first
from tokroof.analysis.planning.figures import alternative, describe
from tokroof.analysis.planning.offers import named_devices
from tokroof.analysis.planning.question import Question
from tokroof.analysis.planning.relax import relax, why_not
from tokroof.analysis.planning.request import PlanOptions, Target
from tokroof.analysis.planning.result import Alternative, Plan
from tokroof.core.specs.load import Load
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
    notes: list[str] = []
    warnings: list[str] = []
    traffic, target = traffic or Load(), target or Target()
    question = ask(model, traffic, target, options or PlanOptions(), notes, warnings)
    judge, options = question.judge, question.options
    most = SIMULATED_OPTIONS if judge.simulates and not options.gpus else None
    chosen = list(itertools.islice(question.choices(), most))
    if len(chosen) == most:
        notes.append(f"Only the {most} cheapest GPU types are simulated; name others with --gpus.")
    if not chosen:
        question.refuse_if_nothing_runs()
    nearest, changes = (None, ()) if chosen else relax(question)
    found = tuple(describe(choice, judge, options) for choice in chosen)
    miss = nearest and describe(*nearest, options)
    named = named_devices(options)
    notes += [note for device in named for note in device.notes]
    if first := found[0] if found else miss:
        warnings += first.estimate.warnings
    if found and not judge.target.tpot_s and found[0].user_tok_s < REAL_TIME_TOK_S:
        warnings.append(
            f"The cheapest gives each user only {show_number(found[0].user_tok_s)} tok/s. For "
            "people who read along, add a limit such as --tpot 50ms."
        )
    if stale := stale_note(price for choice in chosen if (price := choice.bill.price)):
        warnings.append(stale)
    if options.buy and options.buy.watts is None:
        unknown = [c.deployment.device.name for c in chosen if not c.deployment.device.tdp_w]
        warnings += [f"The {name}'s power isn't known or counted; set --watts." for name in unknown]
    four_bit = _with_4bit(question, chosen[0], notes) if chosen else None
    answered = {option.gpu for option in found}
    return Plan(
        model=question.model.name,
        load=judge.load,
        target=judge.target,
        ownership=options.buy,
        options=found,
        with_4bit=four_bit,
        nearest_miss=miss,
        relax=changes,
        misses={d.name: why_not(question, d.slug) for d in named if d.slug not in answered},
        candidates=list_candidates(question, chosen),
        notes=tuple(notes),
        warnings=tuple(warnings),
    )


def _with_4bit(question: Question, best: Choice, notes: list[str]) -> Alternative | None:
    options, usd = question.options, best.bill.usd_per_hour
    if options.allow_4bit or options.formats or options.setup.weights:
        return None
    wider = dataclasses.replace(question, options=dataclasses.replace(options, allow_4bit=True))
    choice = next(cheapest_first(wider.variants, question.judge, options.budget, usd), None)
    if choice:
        return alternative("allow 4-bit weights", ("--allow-4bit",), choice)
    if best.deployment.weights.bits >= 8:
        notes.insert(0, "--allow-4bit would save nothing.")
    return None
