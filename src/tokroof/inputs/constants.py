"""The fitted constants, and how a deployment's tags turn them into coefficients."""

import functools
import json
import math
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tokroof.inputs.files import DATA

FITTED_FILE = DATA / "fitted.json"
FITTED_VERSION = 1
_FACTOR_SPREADS = 4  # a factor stays within this many spreads of its prior


@dataclass(frozen=True, slots=True, kw_only=True)
class Coefficients:
    """What the formulas need beyond datasheets. data/constants.toml defines each."""

    bandwidth_share: float
    core_bytes_s: float
    matmul_share: float
    power_exponent: float
    shader_work: float
    ramp_tokens: float
    lone_padding: float
    vector_share: float
    unpack_bytes: float
    knee: float
    expert_bandwidth_share: float
    expert_matmul_share: float
    expert_ramp_tokens: float
    narrow_columns: float
    routing_exponent: float
    expert_imbalance: float
    cache_bandwidth_share: float
    cache_streams: float
    decode_attention_share: float
    padded_group: float
    prefill_attention_share: float
    score_bytes: float
    state_passes: float
    scan_flops: float
    activation_passes: float
    link_share: float
    link_latency_s: float
    link_exponent: float
    pipeline_overlap: float
    layer_s: float
    expert_layer_s: float
    mixer_layer_s: float
    step_s: float
    sequence_s: float
    launch_s: float
    expert_launch_s: float
    expert_loop_s: float
    piecewise_share: float
    host_sequence_s: float
    request_s: float
    prompt_token_s: float
    lag_steps: float
    bunch_tokens: float
    bunch_steps: float
    reserve_share: float
    recompute_share: float
    ramp_share: float
    sampler_bytes: float
    activation_copies: float
    runtime_bytes: float
    collective_bytes: float
    graph_bytes: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Constant:
    """One fitted number: a coefficient's base value, or a factor on it, wherever `when` holds."""

    name: str
    coefficient: str
    when: frozenset[str]
    is_base: bool
    prior: float
    spread: float  # of the prior, in natural log; 0 for a constant that isn't fitted
    low: float
    high: float


@functools.cache
def definitions() -> dict[str, dict[str, Any]]:
    """Each coefficient's unit, meaning, bounds and constants."""
    return tomllib.loads((DATA / "constants.toml").read_text(encoding="utf-8"))


@functools.cache
def all_constants() -> tuple[Constant, ...]:
    """Every constant, in the order of its file."""
    found = []
    for coefficient, facts in definitions().items():
        for kind in ("base", "factor"):
            for when, (prior, spread) in facts.get(kind, {}).items():
                reach = math.exp(_FACTOR_SPREADS * spread)
                low, high = facts["bounds"] if kind == "base" else (prior / reach, prior * reach)
                found.append(
                    Constant(
                        name=f"{coefficient} {'=' if kind == 'base' else 'x'} {when}",
                        coefficient=coefficient,
                        when=frozenset(when.split()) - {"all"},
                        is_base=kind == "base",
                        prior=prior,
                        spread=spread,
                        low=low,
                        high=high,
                    )
                )
    return tuple(found)


@functools.lru_cache(maxsize=4096)
def applicable(tags: frozenset[str]) -> dict[str, list[Constant]]:
    """For each coefficient, its last matching base and every matching factor. No base means 0."""
    chosen: dict[str, list[Constant]] = {}
    for constant in all_constants():
        if constant.when <= tags:
            if constant.is_base:
                chosen[constant.coefficient] = [constant]
            elif constant.coefficient in chosen:
                chosen[constant.coefficient].append(constant)
    return chosen


def coefficients(
    tags: frozenset[str], values: Mapping[str, float], scales: Iterable[tuple[str, float]] = ()
) -> Coefficients:
    """The products of the constants that apply, within their bounds, times a profile's `scales`.

    A profile may make a server as slow as it likes, but no faster than the bounds allow.
    """
    products = dict.fromkeys(definitions(), 0.0)
    scale = dict(scales)
    for name, constants in applicable(tags).items():
        facts = definitions()[name]
        low, high = facts["bounds"]
        product = math.prod(values.get(constant.name, constant.prior) for constant in constants)
        product = min(max(product, low), high) * scale.get(name, 1.0)
        product = product if "peak" in facts["unit"] else max(product, low)
        products[name] = product if "seconds" in facts["unit"] else min(product, high)
    return Coefficients(**products)


@functools.cache
def fitted() -> dict[str, Any]:
    """What `tokroof refit` wrote: constants, range widths, and what has been measured."""
    data: dict[str, Any] = json.loads(FITTED_FILE.read_text(encoding="utf-8"))
    return data


@functools.lru_cache(maxsize=4096)
def shipped_coefficients(
    tags: frozenset[str], scales: tuple[tuple[str, float], ...] = ()
) -> Coefficients:
    """`coefficients` with the shipped values."""
    return coefficients(tags, fitted()["constants"], scales)
