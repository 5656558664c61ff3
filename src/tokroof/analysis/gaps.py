"""Splitting the ratio of two speeds into causes, by swapping the predictor's inputs."""

import dataclasses
import itertools
import math
from collections.abc import Collection
from typing import Any

from tokroof.core.estimate import Estimate
from tokroof.core.replica import Replica
from tokroof.core.server import start_server
from tokroof.core.serving import serve
from tokroof.core.specs.marks import PER_GPU, Factor, marked_fields

BATCHING = "batching"  # the load
# Every input that has no `Factor`: launch and scheduling time, the engine's limits, the kernels'
# efficiency and the link between GPUs.
OVERHEADS = "overheads"
FACTORS = (
    Factor.BANDWIDTH.value,
    Factor.COMPUTE.value,
    Factor.CAPACITY.value,
    BATCHING,
    Factor.PRECISION.value,
    OVERHEADS,
)


def split_gap(slow: Estimate, fast: Estimate) -> dict[str, float]:
    """Each factor's effect when it is swapped in, averaged in log space over every order.

    That is its Shapley value, so the factors multiply to the whole ratio.
    """
    slow_replica, fast_replica = _as_one_gpu(slow), _as_one_gpu(fast)
    of_replica = [factor for factor in FACTORS if factor != BATCHING]
    log_speeds = {}
    for size in range(len(of_replica) + 1):
        for swapped in map(frozenset, itertools.combinations(of_replica, size)):
            replica = _blend(slow_replica, fast_replica, swapped)
            log_speeds[swapped] = math.log(serve(replica, slow.load).output_tok_s)
            log_speeds[swapped | {BATCHING}] = math.log(serve(replica, fast.load).output_tok_s)

    def log_effect(factor: str) -> float:
        return sum(
            (log_speeds[swapped | {factor}] - before)
            / (len(FACTORS) * math.comb(len(FACTORS) - 1, len(swapped)))
            for swapped, before in log_speeds.items()
            if factor not in swapped
        )

    return {factor: math.exp(log_effect(factor)) for factor in FACTORS}


def _blend(slow: Replica, fast: Replica, swapped: frozenset[str]) -> Replica:
    """The slower replica with the faster one's inputs for the `swapped` factors."""
    # Whatever has no mark comes from the base, so "overheads" decides which side that is.
    is_fast_base = OVERHEADS in swapped
    base, donor = (fast, slow) if is_fast_base else (slow, fast)
    factors = [factor for factor in Factor if (factor.value in swapped) != is_fast_base]
    blended: Replica = _take(base, donor, factors)
    return blended


def _take(base: Any, donor: Any, factors: Collection[Factor]) -> Any:
    """`base` with the donor's values in every field, at any depth, that has one of these marks."""
    changes = {
        name: getattr(donor, name) for factor in factors for name in marked_fields(base, factor)
    }
    for name, part in _parts(base).items():
        other = getattr(donor, name)
        if isinstance(part, tuple):
            changes[name] = tuple(_take(*pair, factors) for pair in zip(part, other, strict=True))
        elif other is not None:
            changes[name] = _take(part, other, factors)
    return dataclasses.replace(base, **changes) if changes else base


def _as_one_gpu(estimate: Estimate) -> Replica:
    """The replica with its tensor group's work and rates summed, which changes no time.

    More GPUs then count as more bandwidth, compute and memory.
    """
    replica = start_server(estimate.deployment, estimate.load).replica
    summed: Replica = _summed(replica, estimate.tp)
    return replica if estimate.deployment.host else summed


def _summed(value: Any, tp: int) -> Any:
    changes = {name: getattr(value, name) * tp for name in marked_fields(value, PER_GPU)}
    for name, part in _parts(value).items():
        is_list = isinstance(part, tuple)
        changes[name] = tuple(_summed(each, tp) for each in part) if is_list else _summed(part, tp)
    return dataclasses.replace(value, **changes) if changes else value


def _parts(value: Any) -> dict[str, Any]:
    """The fields that hold further inputs. A draft is a replica of its own, and stays whole."""
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {
        name: part
        for name, part in fields.items()
        if isinstance(part, tuple) or dataclasses.is_dataclass(part)
        if not isinstance(part, Replica)
    }
