"""Frozen dataclasses that are quick to define, for the modules that an estimate or a plan imports.

`dataclass` compiles each method of each class at import, which would be a quarter of an estimate's
time. Classes can share their comparison, hash and repr instead.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(
    *, slots: bool = False, kw_only: bool = False, eq: bool = True
) -> Callable[[type[T]], type[T]]:
    """The same as `dataclass(frozen=True)` with these arguments."""

    def decorate(plain: type[T]) -> type[T]:
        define = dataclass(frozen=True, slots=slots, kw_only=kw_only, eq=False, repr=False)
        made: Any = define(plain)
        made.__repr__ = _repr
        if eq:
            _compare_by_fields(made)
        return made  # type: ignore[no-any-return]

    return decorate


def _repr(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _compare_by_fields(made: Any) -> None:
    values = attrgetter(*(each.name for each in fields(made) if each.compare))

    def equals(self: object, other: object) -> Any:
        return values(self) == values(other) if type(other) is type(self) else NotImplemented

    made.__eq__ = equals
    if "__hash__" not in vars(made):
        made.__hash__ = lambda self: hash(values(self))
