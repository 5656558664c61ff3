"""A plan's inputs, loaded and with their defaults taken."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from tokroof.deployment.setup import DRAFT_HEADS, Setup
from tokroof.engines.profile import Profile, load_profile
from tokroof.errors import InputError, UnsupportedError
from tokroof.hardware.catalog import load_device
from tokroof.models.load import load_model
from tokroof.models.shape import Model
from tokroof.plan.cheapest import Choice, cheapest_first
from tokroof.plan.judge import Judge
from tokroof.plan.offers import find_offers, spanning
from tokroof.plan.request import PlanOptions
from tokroof.plan.variants import Variant, list_variants
from tokroof.workload import Load

_LEAST_CONTEXT = 4096


@dataclass(frozen=True)
class Question:
    """A model, its traffic and target, and the choices."""

    model: Model
    judge: Judge
    options: PlanOptions  # with the context length set

    @functools.cached_property
    def variants(self) -> list[Variant]:
        offers, load, setup = find_offers(self.options), self.judge.load, self.options.setup
        variants = list_variants(self.model, offers, load, self.options)
        free = not (setup.gpu_count or setup.tp or setup.pp or setup.price or self.options.buy)
        if free and not any(variant.deployment for variant in variants):
            variants += list_variants(self.model, spanning(offers), load, self.options)
        return variants

    def choices(self) -> Iterator[Choice]:
        """The cheapest of each GPU type, cheapest first."""
        return cheapest_first(self.variants, self.judge, self.options.budget)

    def best_with(self, **changes: object) -> Choice | None:
        """The cheapest choice under other options."""
        options = dataclasses.replace(self.options, **changes)  # type: ignore[arg-type]
        return next(Question(self.model, self.judge, options).choices(), None)

    def refuse_if_nothing_runs(self) -> None:
        """Where the fixed flags are wrong on every GPU, that is bad input and not a miss."""
        refusals = [v.refusal for v in self.variants if v.deployment is None and v.refusal]
        wrong = [error for error in refusals if not isinstance(error, UnsupportedError)]
        if refusals and len(refusals) == len(self.variants):
            raise (wrong or refusals)[0]


def loaded(setup: Setup) -> Setup:
    """The same set-up with its files and names read, once for the whole search."""
    profile, draft, host = setup.profile, setup.draft, setup.host
    if profile is not None and not isinstance(profile, Profile):
        profile = load_profile(profile)
    if isinstance(draft, str) and draft.lower() != DRAFT_HEADS:
        draft = load_model(draft)
    return dataclasses.replace(setup, profile=profile, draft=draft, host=host and load_device(host))


def usual_context(model: Model, load: Load) -> int:
    """Twice the mean request, since real ones vary, within the model's limit."""
    roomy = max(-(-2 * load.total_tokens // 1024) * 1024, _LEAST_CONTEXT)
    return max(min(roomy, model.max_context or roomy), load.total_tokens)


def check_load(load: Load, setup: Setup) -> None:
    """A plan is for lasting traffic that fits the context."""
    for name in ("batch", "requests"):
        if getattr(load, name):
            raise InputError(
                f"A plan is for lasting traffic; give --rate or --users, not --{name}.", field=name
            )
    if setup.max_context and setup.max_context < load.total_tokens:
        raise InputError(
            f"A request of {load.total_tokens:,} tokens is longer than --max-context "
            f"{setup.max_context:,}; raise it, or shorten the request.",
            field="max_context",
        )
