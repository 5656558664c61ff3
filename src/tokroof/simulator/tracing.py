"""A speed formula as one flat function of its varying inputs, as a tracing JIT would make it.

The formulas use only operators and `xp` (see core/arithmetic.py), so they also run on terms, which
record what is done to them. Whatever depends on the replica alone is worked out meanwhile. What is
left is the same arithmetic in the same order, without the calls and objects around it.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

from tokroof.core.arithmetic import NUMBERS, Arithmetic


def _operator(template: str) -> Callable[..., Any]:
    return lambda *operands: Term(template, operands)


class Term:
    """A value that depends on the inputs: a Python expression with a slot for each operand."""

    __slots__ = ("operands", "template")

    def __init__(self, template: str, operands: tuple["Term | float", ...] = ()) -> None:
        self.template, self.operands = template, operands

    def __bool__(self) -> bool:
        raise TypeError("In a speed formula, `if` tests only structure; use xp.where for a value.")

    # Most models lack most kinds of layer, so many terms vanish.
    def __add__(self, other: "Term | float") -> "Term":
        return self if _is_constant(other, 0) else Term("{0} + {1}", (self, other))

    def __mul__(self, other: "Term | float") -> "Term | float":
        if _is_constant(other, 0):
            return 0.0
        return self if _is_constant(other, 1) else Term("{0} * {1}", (self, other))

    __radd__, __rmul__ = __add__, __mul__
    __sub__, __rsub__ = _operator("{0} - {1}"), _operator("{1} - {0}")
    __truediv__, __rtruediv__ = _operator("{0} / {1}"), _operator("{1} / {0}")
    __pow__, __rpow__ = _operator("{0} ** {1}"), _operator("{1} ** {0}")
    __lt__, __le__ = _operator("{0} < {1}"), _operator("{0} <= {1}")
    __gt__, __ge__ = _operator("{0} > {1}"), _operator("{0} >= {1}")
    __eq__, __ne__ = _operator("{0} == {1}"), _operator("{0} != {1}")
    __and__ = __rand__ = _operator("{0} and {1}")
    __or__ = __ror__ = _operator("{0} or {1}")
    __neg__, __abs__ = _operator("-{0}"), _operator("abs({0})")


def _is_constant(value: Term | float, constant: float) -> bool:
    return not isinstance(value, Term) and value == constant


def _function(on_numbers: Callable[..., float], template: str) -> Callable[..., Any]:
    def apply(*operands: Any) -> Term | float:
        return Term(template, operands) if Term in map(type, operands) else on_numbers(*operands)

    return apply


def _where(test: Any, yes: Any, no: Any) -> Any:
    if isinstance(test, Term):
        return Term("{1} if {0} else {2}", (test, yes, no))
    return yes if test else no


TERMS = Arithmetic(
    min=_function(NUMBERS.min, "{0} if {0} < {1} else {1}"),
    max=_function(NUMBERS.max, "{0} if {0} > {1} else {1}"),
    where=_where,
    floor=_function(math.floor, "floor({0})"),
    ceil=_function(math.ceil, "ceil({0})"),
    log=_function(math.log, "log({0})"),
    exp=_function(math.exp, "exp({0})"),
    any=lambda value: isinstance(value, Term) or bool(value),
)


def flatten(formula: Callable[..., float]) -> Callable[..., float]:
    """A quicker function with the same results. The formula must compute with `TERMS`."""
    parameters = list(inspect.signature(formula).parameters)
    variables: dict[str, str] = {}  # by expression, so that a repeated one is computed once
    names: dict[int, str] = {}  # by the term's identity

    def name(value: Term | float) -> str:
        if not isinstance(value, Term):
            return f"({float(value)!r})"
        if id(value) not in names:
            expression = value.template.format(*map(name, value.operands))
            names[id(value)] = variables.setdefault(expression, f"v{len(variables)}")
        return names[id(value)]

    result = name(formula(*(Term(f"{parameter} + 0.0") for parameter in parameters)))
    body = "".join(f" {variable} = {expression}\n" for expression, variable in variables.items())
    scope: dict[str, Any] = dict(vars(math))
    exec(f"def flat({', '.join(parameters)}):\n{body} return {result}", scope)
    flat: Callable[..., float] = scope["flat"]
    return flat
