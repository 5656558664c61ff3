"""Set-ups side by side, and the factors that make up the gaps between them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from tokroof.analysis.estimate import REAL_TIME_TOK_S, check_users, estimate, with_users
from tokroof.analysis.gaps import split_gap
from tokroof.core.display import Displayed
from tokroof.core.estimate import Estimate
from tokroof.core.predict import predict
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import MAX_USERS, Load
from tokroof.core.specs.setup import Setup
from tokroof.engines.resolve import DeviceLike, ModelLike
from tokroof.errors import InputError
from tokroof.units import check_range, plural

MAX_SIDES = 32
DEFAULT_USERS = (1, 8, 64)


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
        factors=split_gap(slow, fast),
    )
