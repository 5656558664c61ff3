"""The predictor's formulas over every measurement at once."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokroof.core.closed_loop import LONG_RUN, Lengths, serve_closed
from tokroof.core.open_loop import serve_open
from tokroof.core.replica import Machine, Ops
from tokroof.core.server import assemble
from tokroof.core.specs.load import Load
from tokroof.engines.resolve import Deployment
from tokroof.inputs.constants import Coefficients, all_constants, applicable, definitions

Floats = NDArray[np.float64]
Question = tuple[Deployment, Load]

_NUMPY: tuple[Any, ...] = (np.minimum, np.maximum, np.where, np.floor, np.ceil, np.any)
_ARRAYS = Ops(*_NUMPY)
_NUDGE = 1e-4


def _column(values: Sequence[Any]) -> Any:
    return np.array(values, dtype=float)


def _stacked(parts: Sequence[Any]) -> Any:
    """One dataclass of arrays from many of numbers."""
    names = [field.name for field in dataclasses.fields(parts[0])]
    return type(parts[0])(**{name: _column([getattr(p, name) for p in parts]) for name in names})


class Questions:
    """Deployments and loads of one kind: all with an arrival rate, or none."""

    def __init__(self, questions: Sequence[Question]) -> None:
        machines = [assemble(*question).machine for question in questions]
        loads = [load for _, load in questions]
        self._machine = Machine(
            work=_stacked([m.work for m in machines]),
            peaks=_stacked([m.peaks for m in machines]),
            policy=_stacked([m.policy for m in machines]),
            k=machines[0].k,
            ops=_ARRAYS,
        )
        self._lengths = Lengths(*_column([Lengths.of(load) for load in loads]).T.copy())
        self._serve = serve_open if loads[0].rate else serve_closed
        self._load = (
            _column([load.rate or load.batch or load.users for load in loads]),
            _column([load.batch or load.requests or LONG_RUN for load in loads]),
            _column([x.arrivals == "poisson" if x.rate else bool(x.batch) for x in loads]),
        )
        # For each coefficient, which constants it is the product of, in each row.
        constants = all_constants()
        self._uses: dict[str, tuple[list[int], Floats]] = {}
        for name in definitions():
            own = [i for i, constant in enumerate(constants) if constant.coefficient == name]
            by_tags = {
                tags: [constants[i] in applicable(tags).get(name, ()) for i in own]
                for tags in {deployment.tags for deployment, _ in questions}
            }
            self._uses[name] = own, _column([by_tags[d.tags] for d, _ in questions])

    def _coefficients(self, logs: Floats) -> tuple[dict[str, Any], dict[str, Any]]:
        """Each coefficient's values, and where they are free of its bounds."""
        values, free = {}, {}
        for name, (own, uses) in self._uses.items():
            product = np.exp(uses @ logs[own])
            values[name] = np.clip(product, *definitions()[name]["bounds"]) * uses.any(axis=1)
            free[name] = np.isclose(values[name], product, atol=0)
        return values, free

    def _logs(self, values: dict[str, Any]) -> Floats:
        machine = dataclasses.replace(self._machine, k=Coefficients(**values))
        served = self._serve(machine, self._lengths, *self._load)
        figures: Floats = np.stack(
            [served.ttft_s * 1e3, served.tpot_s * 1e3, served.output_tok_s], 1
        )
        return np.log(figures)

    def predict(self, logs: Floats) -> Floats:
        """Log TTFT, TPOT and throughput of each row, given the log of each constant."""
        return self._logs(self._coefficients(logs)[0])

    def slopes(self, logs: Floats, fitted: NDArray[np.bool_]) -> Floats:
        """How `predict` moves with each constant: from one pass for each coefficient."""
        values, free = self._coefficients(logs)
        here = self._logs(values)
        slopes = np.zeros((*here.shape, len(logs)))
        for name, (own, uses) in self._uses.items():
            if (uses * fitted[own]).any():
                moved = self._logs(values | {name: values[name] * np.exp(_NUDGE)})
                # A row that the nudge takes over a step, such as one more wave, says nothing.
                slope = np.where(abs(moved - here) < 30 * _NUDGE, (moved - here) / _NUDGE, 0)
                slopes[:, :, own] = (slope * free[name][:, None])[:, :, None] * uses[:, None, :]
        return slopes
