"""The predictor's own formulas, run over every measurement at once."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokroof.core.arithmetic import Arithmetic
from tokroof.core.replica import Replica
from tokroof.core.server import start_server
from tokroof.core.serving import Traffic, serve_traffic
from tokroof.core.specs.coefficients import Coefficients
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load
from tokroof.inputs.constants import all_constants, applicable, definitions

Floats = NDArray[np.float64]
Question = tuple[Deployment, Load]

_NUMPY: dict[str, Any] = {
    "min": np.minimum,
    "max": np.maximum,
    "where": np.where,
    "floor": np.floor,
    "ceil": np.ceil,
    "any": np.any,
}
_ARRAYS = Arithmetic(**_NUMPY)
_NUDGE = 1e-4
_JUMP = 30  # a move this many times the nudge is a jump, such as one more wave, and not a slope


def structure(value: object) -> Hashable:
    """What must be the same for values to stack: their parts, and which of those are absent."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Arithmetic):
        return tuple(structure(getattr(value, field.name)) for field in dataclasses.fields(value))
    if isinstance(value, tuple):
        return tuple(map(structure, value))
    return value is not None


def stack(values: Sequence[Any]) -> Any:
    """One value that has an array in place of each number, from many of one `structure`."""
    first = values[0]
    if first is None:
        return None
    if isinstance(first, int | float):
        return np.array(values, dtype=float)
    if isinstance(first, Arithmetic):
        return _ARRAYS
    if dataclasses.is_dataclass(first):
        kind: Any = type(first)
        names = [field.name for field in dataclasses.fields(first)]
        return kind(**{name: stack([getattr(value, name) for value in values]) for name in names})
    if isinstance(first, tuple):
        parts = [stack(column) for column in zip(*values, strict=True)]
        return first._make(parts) if hasattr(first, "_make") else tuple(parts)
    raise TypeError(f"The fit can't stack a {type(first).__name__}; make the field a number.")


class Questions:
    """Deployments and loads, predicted as a function of the log of each constant."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self._count = len(questions)
        inputs = [(start_server(*each).replica, Traffic.of(each[1])) for each in questions]
        rows_by_structure = defaultdict(list)
        for row, each in enumerate(inputs):
            rows_by_structure[structure(each)].append(row)
        self._groups = [
            (
                rows,
                _Group([questions[row][0] for row in rows], *stack([inputs[row] for row in rows])),
            )
            for rows in rows_by_structure.values()
        ]

    def predict(self, logs: Floats) -> Floats:
        """The log of TTFT, TPOT and throughput, a row for each question."""
        predicted = np.empty((self._count, 3))
        for rows, group in self._groups:
            predicted[rows] = group.predict(logs)
        return predicted

    def slopes(self, logs: Floats, is_free: NDArray[np.bool_]) -> Floats:
        """How `predict` moves with each constant that is free."""
        slopes = np.empty((self._count, 3, len(logs)))
        for rows, group in self._groups:
            slopes[rows] = group.slopes(logs, is_free)
        return slopes


class _Usage:
    """Which constants each coefficient is the product of, in each row."""

    def __init__(self, row_tags: Sequence[frozenset[str]]) -> None:
        constants = all_constants()
        self.columns: dict[str, list[int]] = {}
        self.uses: dict[str, Floats] = {}
        for name in definitions():
            columns = [i for i, constant in enumerate(constants) if constant.coefficient == name]
            by_tags = {
                tags: [constants[i] in applicable(tags).get(name, ()) for i in columns]
                for tags in set(row_tags)
            }
            self.columns[name] = columns
            self.uses[name] = np.array([by_tags[tags] for tags in row_tags], dtype=float)

    def products(self, logs: Floats) -> dict[str, Floats]:
        """Each coefficient before its bounds apply."""
        return {name: np.exp(uses @ logs[self.columns[name]]) for name, uses in self.uses.items()}

    def values(self, logs: Floats) -> dict[str, Any]:
        """Each coefficient, as `inputs.constants.coefficients` gives it."""
        return {
            name: np.clip(product, definitions()[name].low, definitions()[name].high)
            * self.uses[name].any(axis=1)
            for name, product in self.products(logs).items()
        }


class _Group:
    """Questions of one structure."""

    def __init__(self, deployments: Sequence[Deployment], replica: Replica, traffic: Traffic):
        self._replica, self._traffic = replica, traffic
        # The model's own usage, and then its draft's if it has one.
        self._usages = [_Usage([deployment.tags for deployment in deployments])]
        if drafts := [each.speculation.draft.tags for each in deployments if each.speculation]:
            self._usages.append(_Usage(drafts))

    def predict(self, logs: Floats) -> Floats:
        return self._serve([usage.values(logs) for usage in self._usages])

    def slopes(self, logs: Floats, is_free: NDArray[np.bool_]) -> Floats:
        """One pass for each coefficient gives the slopes of all of its constants."""
        values = [usage.values(logs) for usage in self._usages]
        here = self._serve(values)
        slopes = np.zeros((*here.shape, len(logs)))
        for index, usage in enumerate(self._usages):
            for name, product in usage.products(logs).items():
                columns, uses = usage.columns[name], usage.uses[name]
                if not (uses * is_free[columns]).any():
                    continue
                nudged = list(values)
                nudged[index] = values[index] | {name: values[index][name] * np.exp(_NUDGE)}
                move = self._serve(nudged) - here
                slope = np.where(abs(move) < _JUMP * _NUDGE, move / _NUDGE, 0)
                slope *= np.isclose(values[index][name], product, atol=0)[:, None]  # in its bounds
                slopes[:, :, columns] += slope[:, :, None] * uses[:, None, :]
        return slopes

    def _serve(self, values: Sequence[dict[str, Any]]) -> Floats:
        draft = self._replica.draft
        replica = dataclasses.replace(
            self._replica,
            coefficients=Coefficients(**values[0]),
            draft=draft and dataclasses.replace(draft, coefficients=Coefficients(**values[1])),
        )
        served = serve_traffic(replica, self._traffic)
        figures: Floats = np.stack(
            [served.ttft_s * 1e3, served.tpot_s * 1e3, served.output_tok_s], axis=1
        )
        return np.log(figures)
