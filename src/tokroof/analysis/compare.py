"""Set-ups side by side, and the factors that make up the gaps between them."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tokroof.analysis.estimate import REAL_TIME_TOK_S, check_users, estimate, with_users
from tokroof.core.display import Displayed
from tokroof.core.open_loop import serve
from tokroof.core.predict import Estimate, predict
from tokroof.core.replica import Machine
from tokroof.core.server import assemble
from tokroof.core.specs.load import MAX_USERS, Load
from tokroof.core.specs.setup import Setup
from tokroof.engines.resolve import Deployment, DeviceLike, ModelLike
from tokroof.errors import InputError
from tokroof.units import check_range, plural

MAX_SIDES = 32
DEFAULT_USERS = (1, 8, 64)

# The predictor's inputs that each factor stands for. Whatever is left is "overheads": launch and
# scheduling time, the engine's policy and kernels' efficiency, and the link between GPUs.
_INPUTS = {
    "bandwidth": {"bandwidth", "cores", "core_bytes_s"},
    "FP16 compute": {"half_flops", "shader_flops", "sustained", "lone_padding"},
    "memory capacity": {"cache_bytes"},
    "precision": {
        "dense_bytes", "expert_bytes", "head_bytes", "full_cache_bytes", "window_cache_bytes",
        "full_token_bytes", "window_token_bytes", "dense_speedup", "expert_speedup",
        "head_speedup", "shader_work", "unpack_bytes",
    },
}  # fmt: skip
FACTORS = ("bandwidth", "FP16 compute", "memory capacity", "batching", "precision", "overheads")


@dataclass(frozen=True, kw_only=True)
class Side:
    """One GPU and set-up."""

    label: str
    fits: bool
    real_time_users: int  # the most who each get real-time speed with nobody queueing
    points: tuple[Estimate, ...]  # one for each number of users


@dataclass(frozen=True, kw_only=True)
class Gap:
    """A ratio of total speeds, faster over slower. The factors multiply to it."""

    title: str
    slower: str
    faster: str
    slower_users: int
    faster_users: int
    slower_tok_s: float
    faster_tok_s: float
    ratio: float
    factors: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Comparison(Displayed):
    """The sides, and each one's gaps to the slowest."""

    model: str
    real_time_tok_s: float
    sides: tuple[Side, ...]
    gaps: tuple[Gap, ...]


def compare(
    model: ModelLike,
    gpus: Sequence[DeviceLike],
    load: Load | None = None,
    setup: Setup | Sequence[Setup] | None = None,
    *,
    users: Sequence[int] = DEFAULT_USERS,
    real_time_tok_s: float = REAL_TIME_TOK_S,
) -> Comparison:
    """Compare GPUs under one set-up, set-ups on one GPU, or GPUs and set-ups in pairs."""
    load = load or Load()
    check_range("real_time", real_time_tok_s, 1e-3, 1e6)
    counts = check_users(users, load)
    setups = [setup or Setup()] if setup is None or isinstance(setup, Setup) else list(setup)
    devices = list(gpus) if isinstance(gpus, Sequence) and not isinstance(gpus, str) else [gpus]
    size = max(len(devices), len(setups))
    if not 2 <= size <= MAX_SIDES or {len(devices), len(setups)} - {1, size}:
        raise InputError(
            f"Give 2 to {MAX_SIDES} GPUs, or a list such as --weights fp16,awq or --engine "
            "vllm,llamacpp; with several of both, give one value for each GPU.",
            field="gpus",
        )
    pairs = zip(devices * (size // len(devices)), setups * (size // len(setups)), strict=True)
    columns = [
        tuple(estimate(model, gpu, with_users(load, count), each) for count in counts)
        for gpu, each in pairs
    ]
    sides = tuple(
        Side(
            label=label,
            fits=points[0].fits,
            real_time_users=_real_time_users(points[0].deployment, load, real_time_tok_s),
            points=points,
        )
        for label, points in zip(_labels([points[0] for points in columns]), columns, strict=True)
    )
    return Comparison(
        model=columns[0][0].model,
        real_time_tok_s=real_time_tok_s,
        sides=sides,
        gaps=_gaps(sides, load),
    )


def _labels(firsts: list[Estimate]) -> list[str]:
    """Each side named by what sets it apart."""
    names = [e.deployment.device.name.removeprefix("GeForce ") for e in firsts]
    features = [
        [
            f"{e.gpu_count} x {name}" if e.gpu_count > 1 else name
            for e, name in zip(firsts, names, strict=True)
        ],
        [e.deployment.engine.title for e in firsts],
        [e.weights for e in firsts],
        [f"{e.kv_dtype} cache" for e in firsts],
        [f"{e.deployment.device.memory_gb:g} GB" for e in firsts],
        [f"({number})" for number in range(1, len(firsts) + 1)],
    ]
    labels = features[0] if len(set(features[0])) > 1 else [""] * len(firsts)
    for feature in features[1:]:
        longer = [f"{label} {word}".strip() for label, word in zip(labels, feature, strict=True)]
        if len(set(longer)) > len(set(labels)):
            labels = longer
    return labels


def _real_time_users(deployment: Deployment, load: Load, least_tok_s: float) -> int:
    endless = dataclasses.replace(load, requests=None)
    low, high = 0, MAX_USERS
    while low < high:
        middle = min((low + high + 1) // 2, 2 * low + 1)
        tried = predict(deployment, with_users(endless, middle))
        if (tried.user_tok_s or 0) >= least_tok_s and not tried.queued:
            low = middle
        else:
            high = middle - 1
    return low


def _gaps(sides: Sequence[Side], load: Load) -> tuple[Gap, ...]:
    alone = [
        (side, predict(side.points[0].deployment, with_users(load, 1)))
        for side in sides
        if side.fits
    ]
    alone.sort(key=lambda pair: pair[1].total_tok_s or 0)
    gaps = []
    for side, single in alone[1:]:
        slowest, slow_single = alone[0]
        slow, fast = (slowest.label, slow_single), (side.label, single)
        gaps.append(_gap("Like for like, 1 user", slow, fast))
        if (most := side.points[-1].users or 1) > 1:
            slow_busy, fast_busy = (
                (slowest.label, slowest.points[-1]),
                (side.label, side.points[-1]),
            )
            gaps.append(_gap(f"Like for like, {plural(most, 'user')}", slow_busy, fast_busy))
            gaps.append(_gap(f"Headline, 1 user against {most:,}", slow, fast_busy))
    return tuple(gaps)


def _gap(kind: str, *ends: tuple[str, Estimate]) -> Gap:
    (slower, slow), (faster, fast) = sorted(ends, key=lambda end: end[1].total_tok_s or 0)
    slow_tok_s, fast_tok_s = slow.total_tok_s or 1, fast.total_tok_s or 1
    return Gap(
        title=f"{kind}: {faster} over {slower}",
        slower=slower,
        faster=faster,
        slower_users=slow.users or 1,
        faster_users=fast.users or 1,
        slower_tok_s=slow_tok_s,
        faster_tok_s=fast_tok_s,
        ratio=fast_tok_s / slow_tok_s,
        factors=_split(slow, fast),
    )


def _blend(slow: Machine, fast: Machine, swapped: frozenset[str]) -> Machine:
    """The slower machine with the faster one's inputs for these factors."""
    base, other = (fast, slow) if "overheads" in swapped else (slow, fast)
    taken = {
        name
        for factor, names in _INPUTS.items()
        if (factor in swapped) != ("overheads" in swapped)
        for name in names
    }
    parts = {}
    for part in ("work", "peaks", "policy", "k"):
        source = getattr(other, part)
        values = {name: getattr(source, name) for name in taken if hasattr(source, name)}
        parts[part] = (
            dataclasses.replace(getattr(base, part), **values) if values else getattr(base, part)
        )
    return dataclasses.replace(base, **parts)


def _split(slow: Estimate, fast: Estimate) -> dict[str, float]:
    """Each factor's effect when swapped in, averaged in log space over every order (Shapley)."""
    slow_machine, fast_machine = _per_replica(slow), _per_replica(fast)
    log_speed = {}
    others = [factor for factor in FACTORS if factor != "batching"]
    for size in range(len(others) + 1):
        for swapped in map(frozenset, itertools.combinations(others, size)):
            machine = _blend(slow_machine, fast_machine, swapped)
            log_speed[swapped] = math.log(serve(machine, slow.load).output_tok_s)
            log_speed[swapped | {"batching"}] = math.log(serve(machine, fast.load).output_tok_s)
    count = len(FACTORS)
    return {
        factor: math.exp(
            sum(
                (log_speed[swapped | {factor}] - before)
                / (count * math.comb(count - 1, len(swapped)))
                for swapped, before in log_speed.items()
                if factor not in swapped
            )
        )
        for factor in FACTORS
    }


def _per_replica(e: Estimate) -> Machine:
    """The same machine with its tensor group's work and rates summed, so that more GPUs count as
    more bandwidth, compute and memory. Every time stays as it was."""
    m = assemble(e.deployment, e.load).machine
    if e.tp == 1 or m.offload:
        return m
    sharded = {
        "work": (
            "dense_bytes", "dense_flops", "expert_bytes", "expert_flops", "head_bytes",
            "head_flops", "full_cache_bytes", "window_cache_bytes", "full_pair_flops",
            "window_pair_flops", "state_bytes", "activation_bytes", "kv_heads",
        ),
        "peaks": ("bandwidth", "half_flops", "shader_flops", "cores"),
        "policy": ("cache_bytes", "full_token_bytes", "window_token_bytes", "state_bytes"),
    }  # fmt: skip
    parts = {
        part: dataclasses.replace(
            getattr(m, part), **{name: getattr(getattr(m, part), name) * e.tp for name in names}
        )
        for part, names in sharded.items()
    }
    return dataclasses.replace(m, **parts)
