"""From benchmark results and a user's flags to one deployment and its measured loads."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokroof.benchmark.measurements import Measurements, Point, Stated
from tokroof.benchmark.record import LEAST_PREFIX_HIT, ServerLoad
from tokroof.benchmark.results import read_results
from tokroof.core.estimate import Estimate
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.device import Device
from tokroof.core.specs.load import Load
from tokroof.core.specs.model import Model
from tokroof.core.specs.profile import METRICS
from tokroof.core.specs.setup import Setup
from tokroof.engines.resolve import DeviceLike, ModelLike, deploy
from tokroof.errors import InputError
from tokroof.inputs.files import StrPath
from tokroof.inputs.hardware.catalog import find_device, load_device
from tokroof.inputs.models.load import load_model
from tokroof.inputs.options import parse_load, to_args
from tokroof.units import flag, plural, show_number

Results = Measurements | StrPath

MAX_POINTS = 200
LENGTHS = ("input_tokens", "output_tokens", "context_tokens")
_KINDS = ("users", "rate", "batch")
_SETTINGS = (
    "engine", "weights", "weights_gib", "engine_version", "gpu_count", "kv_dtype", "backend",
    "flash_attention", "token_budget", "max_seqs",
)  # fmt: skip
_SAME_LENGTH = 1.25  # mean lengths vary a little between the levels of one run
_SAME_MODEL = 1.5  # a GGUF may count a tied embedding twice


@dataclass(frozen=True)
class Observation:
    """One load, and those of `METRICS` that were measured under it."""

    load: Load
    measured: dict[str, float]
    server: ServerLoad = field(default_factory=ServerLoad)


@dataclass(frozen=True)
class Observed:
    """What was run and how it went."""

    deployment: Deployment
    points: tuple[Observation, ...]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class AtLoad:
    """The fields that say which load a result's point is for."""

    input_tokens: int
    output_tokens: int
    context_tokens: int
    users: int | None
    rate: float | None
    batch: int | None
    load: Load = field(repr=False)


def load_fields(e: Estimate) -> dict[str, Any]:
    """The fields of `AtLoad` for an estimate."""
    return {item.name: getattr(e, item.name) for item in dataclasses.fields(AtLoad)}


def half_range(e: Estimate, metric: str) -> float:
    """The log of the 80% range's factor, from its slow end, which no roofline cuts."""
    low, high = e.ranges[metric]
    return abs(log_slower(metric, high if metric.endswith("_ms") else low, getattr(e, metric)))


def log_slower(metric: str, measured: float, expected: float) -> float:
    """How much slower than expected, in natural log."""
    return math.log(measured / expected if metric.endswith("_ms") else expected / measured)


def observe(
    model: ModelLike, gpu: DeviceLike, results: Sequence[Results], load: Load, setup: Setup
) -> Observed:
    """Options that differ from their defaults override the files; the files fill in the rest."""
    model, device = load_model(model), load_device(gpu, setup.memory)
    notes: list[str] = []
    warnings: list[str] = []
    files = [each if isinstance(each, Measurements) else read_results(each) for each in results]
    chosen = [_one_setup(file, model, setup, warnings) for file in files]
    points = [point for file in chosen for point in file.points]
    if not 0 < len(points) <= MAX_POINTS:
        raise InputError(
            f"The results have {plural(len(points), 'point')}; give from 1 to {MAX_POINTS}.",
            field="results",
        )
    for file in chosen:
        warnings += file.warnings
        _check_subject(file, model, device, warnings)
    deployment = _deploy(model, device, setup, chosen, notes, warnings)
    if failed := sum(point.failed or 0 for point in points):
        warnings.append(f"{plural(failed, 'request')} failed; the speeds are those of the rest.")
    observations = tuple(map(_observation, _overridden(points, load)))
    return Observed(deployment, observations, tuple(notes), tuple(warnings))


def _is_other_model(file: Stated, model: Model) -> bool:
    return (
        not 1 / _SAME_MODEL < (file.parameters or model.parameters) / model.parameters < _SAME_MODEL
    )


def _one_setup(file: Measurements, model: Model, setup: Setup, warnings: list[str]) -> Measurements:
    """Of a file's set-ups, the first that agrees best with the model and the flags."""

    def disagreement(part: Measurements) -> tuple[bool, int, bool]:
        pairs = ((getattr(part, name), getattr(setup, name)) for name in _SETTINGS)
        differing = sum(
            None not in pair and len({str(v).lower() for v in pair}) > 1 for pair in pairs
        )
        unnamed = model.name.lower() not in (part.model or "").lower()
        return _is_other_model(part, model), differing, unnamed

    parts = file.split() or (file,)
    part = min(parts, key=disagreement)
    if len(parts) > 1:
        own = (
            f"{item.name} {getattr(part, item.name)}"
            for item in dataclasses.fields(Stated)
            if getattr(part, item.name) != getattr(file, item.name)
            if item.name not in ("parameters", "weights_gib")
        )
        warnings.append(
            f"The results mix {len(parts)} set-ups; used the {plural(len(part.points), 'point')} "
            f"of one ({', '.join(own) or 'the first'}). Choose by flags, or split the file."
        )
    return part


def _check_subject(file: Measurements, model: Model, device: Device, warnings: list[str]) -> None:
    if _is_other_model(file, model):
        raise InputError(
            f"The results are for {show_number((file.parameters or 0) / 1e9)}B parameters, and "
            f"{model.name} has {show_number(model.parameters / 1e9)}B; name the model that ran.",
            field="model",
        )
    if file.backend == "cpu" and device.kind != "cpu":
        raise InputError(
            f"These results ran on the CPU alone, not on the {device.name}. Measure with a GPU "
            "build and -ngl 99, or give the CPU as --gpu.",
            field="gpu",
        )
    try:
        named = find_device(file.gpu) if file.gpu else device
    except InputError:  # not in the catalog, so there is nothing to hold against the flag
        return
    if named.slug != device.slug and not named.notes:
        warnings.append(f"The results name the {named.name}, but --gpu is the {device.name}.")


def _said(file: Measurements, model: Model, device: Device) -> dict[str, Any]:
    """What a file says of the server, as fields of a `Setup`."""
    said = {name: getattr(file, name) for name in _SETTINGS}
    if device.kind not in ("unified", "cpu"):
        flags = dict(pair.partition("=")[::2] for pair in (file.flags or "").split())
        experts = flags.get("n_cpu_moe", "")
        said["cpu_layers"] = max(model.layers - (file.gpu_layers or model.layers), 0) or None
        said["cpu_experts"] = (
            min(int(experts[:9]) if experts.isdecimal() else 0, model.expert_layers) or None
        )
    return {name: value for name, value in said.items() if value is not None}


def _deploy(
    model: Model, device: Device, flags: Setup, files: Sequence[Measurements],
    notes: list[str], warnings: list[str],
) -> Deployment:  # fmt: skip
    typed = {
        item.name for item in dataclasses.fields(flags) if getattr(flags, item.name) != item.default
    }
    if flags.tp or flags.pp:
        typed.add("gpu_count")
    if flags.weights and any(
        (file.weights or "").lower() not in ("", flags.weights.lower()) for file in files
    ):
        typed.add("weights_gib")  # the size is that of the format that was overridden
    said: dict[str, Any] = {}
    for file in files:
        for name, value in _said(file, model, device).items():
            if (
                name not in typed
                and said.setdefault(name, value) != value
                and name != "weights_gib"
            ):
                raise InputError(
                    f"The result files differ in {name} ({said[name]} and {value}); give the "
                    f"results of one server, or set {flag(name)}.",
                    field="results",
                )
    used: dict[str, Any] = {}
    for name, value in said.items():
        try:
            deploy(model, device, dataclasses.replace(flags, **used, **{name: value}))
        except InputError as error:
            warnings.append(f"Ignored the results' {flag(name)} {value!s:.40}: {error}")
        else:
            used[name] = float(f"{value:.4g}") if name == "weights_gib" else value
    if used:
        notes.append(f"From the results: {' '.join(to_args(Setup(**used)))}.")
    return deploy(model, device, dataclasses.replace(flags, **used))


def override(points: Sequence[Point], name: str, value: float) -> list[Point]:
    """The points with one length replaced. That makes sense only where they share it."""
    seen = [getattr(point, name) for point in points]
    if max(seen) > _SAME_LENGTH * min(seen):
        short = name.removesuffix("_tokens")
        raise InputError(
            f"The results have {short} lengths from {min(seen):,.0f} to {max(seen):,.0f}, so one "
            f"--{short} can't stand for them; drop it.",
            field=short,
        )
    changes: dict[str, Any] = {name: value}
    return [dataclasses.replace(point, **changes) for point in points]


def _overridden(points: list[Point], load: Load) -> list[Point]:
    typed = {
        item.name: value
        for item in dataclasses.fields(load)
        if (value := getattr(load, item.name)) != item.default
    }
    for name in LENGTHS:
        if name in typed:
            points = override(points, name, typed.pop(name))
    kind = next((name for name in _KINDS if name in typed), None)
    asked = {name: typed.pop(name, None) for name in _KINDS}
    loads = [(point.users, point.rate, point.batch) for point in points]
    unstated = [not any(each) for each in loads]
    if kind is None and any(unstated):
        raise InputError(
            "The results don't say what load was offered; give --users N, --rate R or --batch N.",
            field="users",
        )
    if kind and (sum(unstated) > 1 or (not any(unstated) and len(set(loads)) > 1)):
        raise InputError(
            f"The results hold {len(points)} runs, so one {flag(kind)} can't stand for them; "
            + ("give one run at a time." if any(unstated) else "drop it."),
            field=kind,
        )
    return [
        dataclasses.replace(point, **typed, **(asked if kind and blank == any(unstated) else {}))
        for point, blank in zip(points, unstated, strict=True)
    ]


def _observation(point: Point) -> Observation:
    hit = point.prefix_hit or 0
    try:
        load = Load(
            input_tokens=max(round(point.input_tokens), 1),
            output_tokens=max(round(point.output_tokens), 1),
            context_tokens=round(point.context_tokens),
            users=point.users,
            rate=point.rate,
            batch=point.batch,
            requests=None
            if point.batch
            else max((point.requests or 0) - (point.failed or 0), 0) or None,
            arrivals="even" if point.arrivals == "even" else "poisson",
            prefix_hit=hit if hit >= LEAST_PREFIX_HIT else 0,
        )
    except InputError as error:
        raise InputError(
            f"The results hold a load out of range: {error}", field="results"
        ) from None
    measured = {name: value for name in METRICS if (value := getattr(point, name))}
    if not measured or not all(1e-6 < value < 1e12 for value in measured.values()):
        raise InputError(
            f"The results have no believable speed for {load.describe()}; measure it again.",
            field="results",
        )
    return Observation(load, measured, point)


def with_typed_lengths(results: Measurements, typed: Mapping[str, object]) -> Measurements:
    """Typed lengths in place of the file's. A `Load` can't tell a typed 512 from its default."""
    load, points = parse_load(typed), list(results.points)
    for name in LENGTHS:
        if typed.get(name.removesuffix("_tokens")) is not None:
            points = override(points, name, getattr(load, name))
    return dataclasses.replace(results, points=tuple(points))
