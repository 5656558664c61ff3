"""One question to the search, with everything loaded and no default left open."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from tokroof.analysis.planning.cheapest import Choice, cheapest_first
from tokroof.analysis.planning.judge import Judge
from tokroof.analysis.planning.offers import find_offers, spanning
from tokroof.analysis.planning.request import PlanOptions
from tokroof.analysis.planning.variants import Variant, list_variants
from tokroof.core.specs.model import Model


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
        if refusals and len(refusals) == len(self.variants):
            raise refusals[0]
