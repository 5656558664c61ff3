"""The problem that the search solves: a plan's inputs, loaded and with every default filled in."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokroof.analysis.planning.best_first import Choice, cheapest_first
from tokroof.analysis.planning.offers import find_offers, spanning
from tokroof.analysis.planning.request import PlanOptions, Target
from tokroof.analysis.planning.sizing import Sizer
from tokroof.analysis.planning.variants import Variant, list_variants
from tokroof.core.remarks import remark
from tokroof.core.specs.load import Load
from tokroof.core.specs.model import Model
from tokroof.core.specs.setup import Setup
from tokroof.engines.base import Remarks
from tokroof.engines.resolve import ModelLike, loaded
from tokroof.errors import InputError
from tokroof.inputs.files import StrPath
from tokroof.inputs.models.load import load_model
from tokroof.units import plural, show_ms

if TYPE_CHECKING:  # these import numpy, which a plan by means does without
    from tokroof.inputs.traces import Trace

DEFAULT_TTFT_S, DEFAULT_TPOT_S = 2.0, 0.05
_DEFAULT_PROMPT_TOK_S = 500  # a longer prompt is allowed its time at this speed
_FEWEST_TAIL_REQUESTS = 10  # a percentile with fewer requests above it gets a warning
_LEAST_CONTEXT, _CONTEXT_STEP = 4096, 1024
_LONGEST_UNIFORM = 1.5  # the longest of the simulator's uniform lengths, over their mean


@dataclass(frozen=True)
class Problem:
    """A model, its traffic and target, and the choices."""

    model: Model
    sizer: Sizer
    options: PlanOptions  # with the context length set

    @functools.cached_property
    def variants(self) -> list[Variant]:
        offers, load, setup = find_offers(self.options), self.sizer.load, self.options.setup
        variants = list_variants(self.model, offers, load, self.options)
        is_fixed = setup.gpu_count or setup.tp or setup.pp or setup.price or self.options.buy
        if not is_fixed and not any(variant.deployment for variant in variants):
            variants += list_variants(self.model, spanning(offers), load, self.options)
        return variants

    def choices(self) -> Iterator[Choice]:
        """The cheapest of each GPU type, cheapest first."""
        return cheapest_first(self.variants, self.sizer, self.options.budget)

    def best_with(self, **changes: object) -> Choice | None:
        """The cheapest choice under other options."""
        options = dataclasses.replace(self.options, **changes)  # type: ignore[arg-type]
        return next(Problem(self.model, self.sizer, options).choices(), None)

    def refuse_if_nothing_runs(self) -> None:
        """Report bad input if every variant refuses the options that the user fixed."""
        refusals = [
            variant.refusal
            for variant in self.variants
            if variant.deployment is None and variant.refusal
        ]
        if refusals and len(refusals) == len(self.variants):
            raise refusals[0]


def pose_problem(
    model: ModelLike,
    traffic: Load | Trace | StrPath,
    target: Target,
    options: PlanOptions,
    remarks: Remarks,
) -> Problem:
    """Load the model and the traffic, and note each default that is taken."""
    model, setup = load_model(model), loaded(options.setup)
    trace = None
    if isinstance(traffic, Load):
        load = _continuous(traffic, setup)
        if options.lengths:
            load = dataclasses.replace(load, lengths=options.lengths, spread=None)
        roomy = max(_context(model, 2 * load.total_tokens), load.total_tokens)
        context = setup.max_context or roomy
    else:
        trace, context = _stretch(traffic, model, setup, target, remarks)
        mean = trace.load()
        load = dataclasses.replace(
            mean,
            rate=float(f"{mean.rate:.4g}"),
            prefix_hit=round(mean.prefix_hit, 3),
            output_tokens=min(mean.output_tokens, context - mean.input_tokens),  # both are rounded
            requests=None,
        )
    remarks.notes += _notes_on_load(load, context, recorded=bool(trace))
    target = _with_defaults(target, load, remarks)
    sizer = Sizer(load, target)
    if options.lengths and trace:
        raise InputError("A trace has its own lengths; drop --lengths.", field="lengths")
    if trace or target.percentile:
        from tokroof.analysis.planning.simulated_sizing import SimulatedSizer

        longest = load.context_tokens + _LONGEST_UNIFORM * (load.input_tokens + load.output_tokens)
        is_stated = options.lengths or load.length_spread
        lengths = "uniform" if context >= longest + 1 and not is_stated else load.lengths
        sizer = SimulatedSizer(load, target, trace, lengths)
        if not trace:
            remarks.notes.append(
                remark(
                    "The simulator drew {drawn} lengths and left out its warm-up; real tails may "
                    "be longer (see {lengths} and {trace}).",
                    drawn=lengths,
                )
            )
    setup = dataclasses.replace(setup, max_context=context)
    return Problem(model, sizer, dataclasses.replace(options, setup=setup))


def _with_defaults(target: Target, load: Load, remarks: Remarks) -> Target:
    # Headroom that is too little for one more user is none.
    if load.users and Sizer(load, target).with_headroom == load.users:
        target = dataclasses.replace(target, headroom=0)
    if target.ttft_s or target.tpot_s:
        return target
    ttft_s = max(DEFAULT_TTFT_S, round(load.input_tokens / _DEFAULT_PROMPT_TOK_S))
    remarks.notes.append(
        remark(
            "No target was given, so the plan took {first} to the first token and {each} a token; "
            "set {ttft} and {tpot}.",
            first=show_ms(ttft_s * 1e3),
            each=show_ms(DEFAULT_TPOT_S * 1e3),
        )
    )
    return dataclasses.replace(target, ttft_s=ttft_s, tpot_s=DEFAULT_TPOT_S)


def _notes_on_load(load: Load, context: int, *, recorded: bool) -> list[str]:
    """What the load was taken to be, which moves the answer more than anything else."""
    usual = Load()
    notes: list[str] = [
        remark(
            "The server takes requests of up to {tokens:,} tokens; {max_context} changes that.",
            tokens=context,
        )
    ]
    lengths = load.input_tokens, load.output_tokens
    if not recorded and lengths == (usual.input_tokens, usual.output_tokens):
        notes.append(
            remark("The cost depends on the lengths: give your own means as {input} and {output}.")
        )
    if (load.users or 1) > 1:
        notes.append(
            remark("Each user always has a request in flight; for people who pause, use {rate}.")
        )
    return notes


def _context(model: Model, tokens: int) -> int:
    """A round length that holds this many tokens, within the model's limit."""
    roomy = max(math.ceil(tokens / _CONTEXT_STEP) * _CONTEXT_STEP, _LEAST_CONTEXT)
    return min(roomy, model.max_context or roomy)


def _continuous(load: Load, setup: Setup) -> Load:
    for name in ("batch", "requests"):
        if getattr(load, name):
            raise InputError(
                f"A plan is for continuous traffic; give --rate or --users, not --{name}.",
                field=name,
            )
    setup.check_context(load)
    return load if load.rate else dataclasses.replace(load, users=load.users or 1)


def _stretch(
    traffic: Trace | StrPath,
    model: Model,
    setup: Setup,
    target: Target,
    remarks: Remarks,
) -> tuple[Trace, int]:
    """The part of a trace that the plan must carry, and the context length for all of it."""
    from tokroof.analysis.planning.simulated_sizing import busiest_stretch
    from tokroof.inputs.traces import Trace, read_trace

    trace = traffic if isinstance(traffic, Trace) else read_trace(traffic)
    context = setup.max_context or _context(model, trace.longest_tokens)
    stretch, too_long = busiest_stretch(trace, context, target.percentile)
    notes, warnings = remarks.notes, remarks.warnings
    notes += [f"The simulator replayed {stretch.describe()}.", *trace.notes]
    notes.append(
        "Only the simulated latencies include its bursts; other figures use its mean rate."
    )
    tail = stretch.requests * (1 - (target.percentile or 0) / 100)
    if target.percentile and tail < _FEWEST_TAIL_REQUESTS:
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
            "the server would refuse them; the figures leave them out."
        )
    return stretch, context
