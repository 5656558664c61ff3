"""From a plan's inputs to its question: names are loaded, and defaults taken and noted."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from tokroof.analysis.planning.judge import Judge
from tokroof.analysis.planning.question import Question
from tokroof.analysis.planning.request import PlanOptions, Target
from tokroof.core.specs.load import Load
from tokroof.core.specs.model import Model
from tokroof.core.specs.setup import Setup
from tokroof.engines.resolve import ModelLike, loaded
from tokroof.errors import InputError
from tokroof.inputs.files import StrPath
from tokroof.inputs.models.load import load_model
from tokroof.units import plural, show_ms

if TYPE_CHECKING:  # these import numpy, which a plan by means does without
    from tokroof.inputs.traces import Trace

DEFAULT_TTFT_S, DEFAULT_TPOT_S = 2.0, 0.05
_DEFAULT_PROMPT_TOK_S = 500  # a longer prompt is allowed its time at this speed
_FEW_TAIL = 10  # requests past a percentile
_LEAST_CONTEXT, _CONTEXT_STEP = 4096, 1024


def ask(
    model: ModelLike, traffic: Load | Trace | StrPath, target: Target, options: PlanOptions,
    notes: list[str], warnings: list[str],
) -> Question:  # fmt: skip
    """The question that the search answers."""
    shape, setup = load_model(model), loaded(options.setup)
    trace = None
    if isinstance(traffic, Load):
        load = _lasting(traffic, setup)
        roomy = max(_context(shape, 2 * load.total_tokens), load.total_tokens)
        context = setup.max_context or roomy
    else:
        trace, context = _stretch(traffic, shape, setup, target, notes, warnings)
        mean = trace.load()
        load = dataclasses.replace(
            mean,
            rate=float(f"{mean.rate:.4g}"),
            prefix_hit=round(mean.prefix_hit, 3),
            output_tokens=min(mean.output_tokens, context - mean.input_tokens),  # both are rounded
            requests=None,
        )
    notes += _sizing(load, context, recorded=bool(trace))
    if load.users and Judge(load, target).padded == load.users:  # too little for one more user
        target = dataclasses.replace(target, headroom=0)
    if not (target.ttft_s or target.tpot_s):
        ttft_s = max(DEFAULT_TTFT_S, round(load.input_tokens / _DEFAULT_PROMPT_TOK_S))
        target = dataclasses.replace(target, ttft_s=ttft_s, tpot_s=DEFAULT_TPOT_S)
        notes.append(
            f"No target was given, so the plan took {show_ms(ttft_s * 1e3)} to the first token and "
            f"{show_ms(DEFAULT_TPOT_S * 1e3)} a token; set --ttft and --tpot."
        )
    judge = Judge(load, target)
    if options.lengths and (trace or not target.percentile):
        raise InputError("--lengths is for --percentile without a trace; drop it.", field="lengths")
    if trace or target.percentile:
        from tokroof.analysis.planning.tails import TailJudge

        varies = context >= load.context_tokens + 1.5 * (load.input_tokens + load.output_tokens) + 1
        lengths = options.lengths or ("uniform" if varies else "fixed")
        judge = TailJudge(load, target, trace, lengths)
        if not trace:
            notes.append(
                f"The simulator drew {lengths} lengths and left out its warm-up; real tails may "
                "be longer (see --lengths and --trace)."
            )
    setup = dataclasses.replace(setup, max_context=context)
    return Question(shape, judge, dataclasses.replace(options, setup=setup))


def _sizing(load: Load, context: int, *, recorded: bool) -> list[str]:
    """What the load was taken to be, which moves the answer more than anything else."""
    usual = Load()
    notes = [f"The server takes requests of up to {context:,} tokens; --max-context changes that."]
    lengths = load.input_tokens, load.output_tokens
    if not recorded and lengths == (usual.input_tokens, usual.output_tokens):
        notes.append(
            "The cost depends on the lengths: give your own means as --input and --output."
        )
    if (load.users or 1) > 1:
        notes.append("Each user always has a request in flight; for people who pause, use --rate.")
    return notes


def _context(model: Model, tokens: int) -> int:
    """A round length that holds this many tokens, within the model's limit."""
    roomy = max(-(-tokens // _CONTEXT_STEP) * _CONTEXT_STEP, _LEAST_CONTEXT)
    return min(roomy, model.max_context or roomy)


def _lasting(load: Load, setup: Setup) -> Load:
    for name in ("batch", "requests"):
        if getattr(load, name):
            raise InputError(
                f"A plan is for lasting traffic; give --rate or --users, not --{name}.", field=name
            )
    setup.check_context(load)
    return load if load.rate else dataclasses.replace(load, users=load.users or 1)


def _stretch(
    traffic: Trace | StrPath, model: Model, setup: Setup, target: Target,
    notes: list[str], warnings: list[str],
) -> tuple[Trace, int]:  # fmt: skip
    """The part of a trace that the plan must carry, and the context length for all of it."""
    from tokroof.analysis.planning.tails import busiest_stretch
    from tokroof.inputs.traces import Trace, read_trace

    trace = traffic if isinstance(traffic, Trace) else read_trace(traffic)
    context = setup.max_context or _context(model, trace.longest_tokens)
    stretch, too_long = busiest_stretch(trace, context, target.percentile)
    notes += [f"The simulator replayed {stretch.describe()}.", *trace.notes]
    notes.append("Its bursts are only in the simulated latencies; the others take its mean rate.")
    if target.percentile and (tail := stretch.requests * (1 - target.percentile / 100)) < _FEW_TAIL:
        warnings.append(
            f"p{target.percentile:g} rests on the slowest {plural(max(round(tail), 1), 'request')} "
            "of this trace; record a longer one."
        )
    if stretch.requests < trace.requests - too_long:
        notes.append(
            f"That is the busiest stretch of {trace.describe()}. Every figure is for the stretch, "
            "so a token costs more in quieter hours."
        )
    warnings += trace.warnings
    if too_long:
        warnings.append(
            f"{too_long:,} of {plural(trace.requests, 'request')} are over {context:,} tokens, so "
            "the server would refuse them; they are in no figure."
        )
    return stretch, context
