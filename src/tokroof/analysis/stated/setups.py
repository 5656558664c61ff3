"""The set-up that results state. A user's flag overrides it, and the conflict is named."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from tokroof.analysis.stated.subject import is_other_model, weights_in_name
from tokroof.analysis.stated.told import Told
from tokroof.benchmark.measurements import Measurements, Stated
from tokroof.core.remarks import remark
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.device import Device
from tokroof.core.specs.model import Model
from tokroof.core.specs.setup import HEADS, Setup
from tokroof.engines.drafts import DEFAULT_DRAFT_TOKENS
from tokroof.engines.registry import find_engine
from tokroof.engines.resolve import deploy
from tokroof.errors import InputError
from tokroof.inputs.formats import cache_format, weight_format
from tokroof.inputs.options import to_args
from tokroof.units import flag, plural

_DEFAULTS = {item.name: item.default for item in dataclasses.fields(Setup)}
_SETTINGS = [item.name for item in dataclasses.fields(Stated) if item.name in _DEFAULTS]
_OFFLOADING = ("cpu_layers", "cpu_experts", "n_cpu_moe", "offload")
_LAYOUT = ("gpu_count", "tp", "pp", "ep", "dp")
# Where a flag conflicts with one of these, what the file says of the others no longer holds.
_DEPENDENTS = {
    "engine": ("engine_version", "engine_date"),
    "weights": ("weights_gib",),
    **dict.fromkeys(_LAYOUT, _LAYOUT),
}
# A flag that replaces what the file says of another option.
_ALTERNATIVES = {
    "engine_version": ("engine_date",),
    "engine_date": ("engine_version",),
    "acceptance": ("accept_length",),
    "offload": _OFFLOADING,
    "cpu_layers": ("offload",),
    "cpu_experts": ("offload", "n_cpu_moe"),
    "n_cpu_moe": ("offload", "cpu_experts"),
}
_SPELLINGS: dict[str, Callable[[Any], object]] = {
    "engine": lambda name: find_engine(name).name,
    "engine_version": lambda version: version.lstrip("vb").partition("-")[0],
    "weights": lambda name: weight_format(name).name.replace("bf16", "fp16"),
    "kv_dtype": lambda name: cache_format(name).name.replace("bf16", "fp16"),
}
_MEASURED = ("weights_gib", "accept_length")  # these vary a little from file to file
_SAME_FIGURE = 0.05


def _differs(name: str, stated: Any, asked: Any) -> bool:
    if name == "engine_date" or (name == "draft" and HEADS in (stated, asked)):
        return False  # an engine is older than its run, and `heads` is any kind
    if name in _MEASURED:
        return not math.isclose(stated, asked, rel_tol=_SAME_FIGURE)
    stated, asked = str(stated).lower(), str(asked).lower()
    with contextlib.suppress(InputError):
        spell = _SPELLINGS.get(name, str)
        return spell(stated) != spell(asked)
    return bool(stated != asked)


def _typed(flags: Setup) -> dict[str, Any]:
    values = {name: getattr(flags, name) for name in _DEFAULTS}
    return {name: value for name, value in values.items() if value != _DEFAULTS[name]}


class _Disagreement(NamedTuple):
    """How far a set-up in a file is from what the user asked for. The first field counts most."""

    is_other_model: bool
    differing_settings: int
    lacks_model_name: bool


def one_setup(file: Measurements, model: Model, flags: Setup, told: Told) -> Measurements:
    """Of a file's set-ups, the first that agrees best with the model and the flags."""
    typed = _typed(flags)

    def disagreement(part: Measurements) -> _Disagreement:
        stated = {name: getattr(part, name) for name in _SETTINGS if name in typed}
        return _Disagreement(
            is_other_model=is_other_model(part, model),
            differing_settings=sum(
                value is not None and _differs(name, value, typed[name])
                for name, value in stated.items()
            ),
            lacks_model_name=model.name.lower() not in (part.model or "").lower(),
        )

    parts = file.split() or (file,)
    part = min(parts, key=disagreement)
    if len(parts) > 1:
        own = (
            f"{item.name} {getattr(part, item.name)}"
            for item in dataclasses.fields(Stated)
            if getattr(part, item.name) != getattr(file, item.name)
            if item.name not in ("parameters", "weights_gib", "unmodelled")
        )
        told.warnings.append(
            f"The results mix {len(parts)} set-ups; used the {plural(len(part.points), 'point')} "
            f"of one ({', '.join(own) or 'the first'}). Choose by flags, or split the file."
        )
    return part


def _offloading(file: Stated, model: Model, told: Told) -> dict[str, Any]:
    """`gpu_layers` counts the output layer too. Fitting a model replaces the other flags."""
    if file.offload:
        return {"n_cpu_moe": None}
    moved: int | None = 0
    if file.tensor_overrides and file.engine:
        moved = find_engine(file.engine).overridden_experts(file.tensor_overrides, model)
    if moved is None:
        told.unmodelled.append(f"-ot {file.tensor_overrides}")
    on_cpu = model.layers + 1 - file.gpu_layers if file.gpu_layers else 0
    return {
        "cpu_layers": max(on_cpu, 0) or None,
        "cpu_experts": moved or None,
        "n_cpu_moe": file.n_cpu_moe if model.expert_layers else None,
    }


def _said(file: Measurements, model: Model, device: Device, told: Told) -> dict[str, Any]:
    """What a file says of the server, as fields of a `Setup`."""
    said = {name: getattr(file, name) for name in _SETTINGS}
    said["weights"] = file.weights or weights_in_name(file, model)
    if device.kind in ("unified", "cpu"):
        said |= dict.fromkeys(_OFFLOADING)
    else:
        said |= _offloading(file, model, told)
    told.unmodelled += file.unmodelled or ()
    return {name: value for name, value in said.items() if value is not None}


def _from_runs(files: Sequence[Measurements], known: dict[str, Any], told: Told) -> dict[str, Any]:
    """The options that show only in the runs: their date, and what speculation yielded."""
    points = [point for file in files for point in file.points]
    said: dict[str, Any] = {}
    dates = [point.date for point in points if point.date]
    if dates and "engine_version" not in known:
        said["engine_date"] = max(dates)[: len("YYYY-MM")]
    if lengths := [point.accept_length for point in points if point.accept_length]:
        length = round(fmean(lengths), 2)
        if "draft" not in known:
            said["draft"] = HEADS
            told.notes.append(
                remark("A guess: the run speculated with heads of the model's own; set {draft}.")
            )
        if "draft_tokens" not in known and length > DEFAULT_DRAFT_TOKENS + 1:
            said["draft_tokens"] = math.ceil(length)
        said["accept_length"] = length
    return said


def _agreed(saids: Sequence[dict[str, Any]], typed: dict[str, Any], told: Told) -> dict[str, Any]:
    """What the files say of the options that the user left out. The files must agree."""
    settled = {*typed, *(other for name in typed for other in _ALTERNATIVES.get(name, ()))}
    for said in saids:
        for name in (name for name in said if name in typed):
            if _differs(name, said[name], typed[name]):
                template = "The results have {stated!s:.40} for {" + name + "}, but {asked!s:.40} "
                asked = getattr(typed[name], "name", typed[name])
                told.conflicts.append(
                    remark(template + "was given, and is used.", stated=said[name], asked=asked)
                )
                settled.update(_DEPENDENTS.get(name, ()))
    agreed: dict[str, Any] = {}
    for said in saids:
        for name in (name for name in said if name not in settled):
            first = agreed.setdefault(name, said[name])
            if name not in _MEASURED and _differs(name, first, said[name]):
                raise InputError(
                    f"The result files differ in {name} ({first} and {said[name]}); give the "
                    f"results of one server, or set {flag(name)}.",
                    field="results",
                )
    return agreed


def _accepted(
    model: Model, device: Device, flags: Setup, said: dict[str, Any], told: Told
) -> dict[str, Any]:
    """All of the options, or where the engine refuses that, each that it takes."""
    with contextlib.suppress(InputError):
        deploy(model, device, dataclasses.replace(flags, **said))
        return said
    used: dict[str, Any] = {}
    for name, value in said.items():
        try:
            deploy(model, device, dataclasses.replace(flags, **used, **{name: value}))
        except InputError as error:
            template = (
                "The results have {value!s:.40} for {" + name + "}, which is ignored: {error}"
            )
            told.conflicts.append(remark(template, value=value, error=str(error)))
        else:
            used[name] = value
    return used


def deploy_stated(
    model: Model, device: Device, flags: Setup, files: Sequence[Measurements], told: Told
) -> Deployment:
    """The user's options, with whatever else the files say that the engine accepts."""
    totals = {file.gpu_count * file.replicas for file in files if file.gpu_count and file.replicas}
    if flags.gpu_count in totals:  # it counts the GPUs of all the replicas
        flags = dataclasses.replace(flags, gpu_count=None)
    typed = _typed(flags)
    saids = [_said(file, model, device, told) for file in files]
    known = {name: value for said in (*saids, typed) for name, value in said.items()}
    said = _agreed([*saids, _from_runs(files, known, told)], typed, told)
    is_laid_out = flags.tp or flags.pp or flags.dp
    if is_laid_out:
        said.pop("gpu_count", None)
    if "weights_gib" in said:
        said["weights_gib"] = float(f"{said['weights_gib']:.4g}")
    setup = dataclasses.replace(flags, **(used := _accepted(model, device, flags, said, told)))
    if used:
        told.notes.append(f"From the results: {' '.join(to_args(setup, since=flags))}.")
    deployment = deploy(model, device, setup)
    counts = {file.gpu_count for file in files} - {None, deployment.layout.gpus}
    if counts and is_laid_out and not flags.gpu_count:
        told.conflicts.append(
            f"The results ran on {plural(counts.pop() or 0, 'GPU')}, but are judged on "
            f"{deployment.layout.gpus}."
        )
    return deployment
