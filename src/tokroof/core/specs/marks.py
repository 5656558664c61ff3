"""Marks for the predictor's inputs, written on a field as `Annotated[float, Factor.BANDWIDTH]`."""

import dataclasses
from enum import Enum
from typing import Any


class Factor(Enum):
    """The cause that `compare` credits when this input differs between two sides."""

    BANDWIDTH = "bandwidth"
    COMPUTE = "FP16 compute"
    CAPACITY = "memory capacity"
    PRECISION = "precision"


class Scope(Enum):
    """How a figure relates to the GPUs of a tensor-parallel group."""

    PER_GPU = "per GPU"  # the whole group has TP times as much


PER_GPU = Scope.PER_GPU


def marked_fields(value: Any, mark: Factor | Scope) -> tuple[str, ...]:
    """The names of a dataclass's fields that carry this mark."""
    fields = dataclasses.fields(value)
    return tuple(field.name for field in fields if mark in getattr(field.type, "__metadata__", ()))
