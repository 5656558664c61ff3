"""The cheapest deployments that meet a latency target."""

import dataclasses

from tokroof.deployment.resolve import ModelLike
from tokroof.hardware.prices import stale_note
from tokroof.models.load import load_model
from tokroof.plan.candidates import list_candidates
from tokroof.plan.cheapest import Choice
from tokroof.plan.figures import alternative, describe
from tokroof.plan.judge import Judge
from tokroof.plan.offers import named_devices
from tokroof.plan.question import Question, check_load, loaded, usual_context
from tokroof.plan.relax import relax, why_not
from tokroof.plan.request import PlanOptions, Target
from tokroof.plan.result import Alternative, Plan
from tokroof.units import show_ms
from tokroof.workload import Load

DEFAULT_TTFT_S, DEFAULT_TPOT_S = 2.0, 0.05
_DEFAULT_PROMPT_TOK_S = 1000  # a longer prompt is allowed its time at this speed


def plan(
    model: ModelLike,
    traffic: Load | None = None,
    target: Target | None = None,
    options: PlanOptions | None = None,
) -> Plan:
    """Search GPU type, layout, replicas, format, cache type and batch limits, and rank by cost."""
    notes: list[str] = []
    question = _ask(model, traffic or Load(), target or Target(), options or PlanOptions(), notes)
    judge, options = question.judge, question.options
    chosen = list(question.choices())
    nearest, changes = None, ()
    if not chosen:
        question.refuse_if_nothing_runs()
        nearest, changes = relax(question)
    found = tuple(describe(choice, judge, options) for choice in chosen)
    miss = nearest and describe(*nearest, options)
    named = named_devices(options)
    answered = {option.gpu for option in found}
    warnings = list((found[0] if found else miss).estimate.warnings) if found or miss else []
    if stale := stale_note(price for choice in chosen if (price := choice.bill.price)):
        warnings.append(stale)
    return Plan(
        model=question.model.name,
        load=judge.load,
        target=judge.target,
        ownership=options.buy,
        options=found,
        with_4bit=_with_4bit(question, chosen[0]) if chosen else None,
        nearest_miss=miss,
        relax=changes,
        misses={d.name: why_not(question, d.slug) for d in named if d.slug not in answered},
        candidates=list_candidates(question, chosen),
        notes=tuple(notes),
        warnings=tuple(warnings),
    )


def _ask(
    model: ModelLike, load: Load, target: Target, options: PlanOptions, notes: list[str]
) -> Question:
    shape, setup = load_model(model), loaded(options.setup)
    check_load(load, setup)
    if not load.rate:
        load = dataclasses.replace(load, users=load.users or 1)
    if not (target.ttft_s or target.tpot_s):
        ttft_s = max(DEFAULT_TTFT_S, round(load.input_tokens / _DEFAULT_PROMPT_TOK_S))
        target = dataclasses.replace(target, ttft_s=ttft_s, tpot_s=DEFAULT_TPOT_S)
        notes.append(
            f"No target was given, so the plan took {show_ms(ttft_s * 1e3)} to the first token and "
            f"{show_ms(DEFAULT_TPOT_S * 1e3)} a token; set --ttft and --tpot."
        )
    if not setup.max_context:
        setup = dataclasses.replace(setup, max_context=usual_context(shape, load))
        notes.append(
            f"The server takes requests of up to {setup.max_context:,} tokens; set --max-context."
        )
    return Question(shape, Judge(load, target), dataclasses.replace(options, setup=setup))


def _with_4bit(question: Question, best: Choice) -> Alternative | None:
    options = question.options
    if options.allow_4bit or options.formats or options.setup.weights:
        return None
    choice = question.best_with(allow_4bit=True)
    if choice and choice.bill.usd_per_hour < best.bill.usd_per_hour:
        return alternative("allow 4-bit weights", ("--allow-4bit",), choice)
    return None
