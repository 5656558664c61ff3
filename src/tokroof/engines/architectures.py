"""Whether a release of an engine has code for a model, by data/architectures.json."""

import functools
import json
from typing import Any

from tokroof.core.specs.model import Model
from tokroof.engines.base import EngineRules, Remarks
from tokroof.inputs.files import DATA

_OTHER_ENGINES = {"sglang": "--engine sglang", "llamacpp": "--engine llamacpp"}


@functools.cache
def _tables() -> dict[str, dict[str, Any]]:
    return dict(json.loads((DATA / "architectures.json").read_bytes())["engines"])


@functools.cache
def _numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, release.split(".")))


def _is_current_in(engine_name: str, architecture: str | None) -> bool:
    table = _tables()[engine_name]
    return table["releases"][-1] in table["spans"].get(architecture, ())


def was_unmerged(engine_name: str, architecture: str | None, month: str) -> bool:
    """Whether a release of a later month still lacked it, so that only a patch could run it."""
    table = _tables().get(engine_name)
    if not table or architecture not in table["spans"]:
        return False
    earlier = table["releases"][: table["releases"].index(table["spans"][architecture][0])]
    return any(table["months"][release] > month for release in earlier)


def check_architecture(engine: EngineRules, model: Model, remarks: Remarks) -> None:
    """Refuse what the engine has dropped or had yet to add, and warn of what it may lack."""
    table = _tables().get(engine.name)
    if table is None:  # all that we can tell is whether any engine has heard of it
        if model.architecture and not any(_is_current_in(e, model.architecture) for e in _tables()):
            _warn(f"tokroof doesn't know whether {engine.title} has", model.architecture, remarks)
        return
    name = getattr(model, table["names"])
    if name is None:
        if not model.gguf and engine.is_server:
            remarks.doubt(f"The config names no architecture, so {engine.title} may not load it.")
        elif model.gguf:
            _warn(f"tokroof doesn't know whether {engine.title} has", model.model_type, remarks)
        return
    if name not in table["spans"]:
        _warn(f"{engine.title} {_latest(table)} doesn't list", name, remarks)
    elif len(table["releases"]) > 1:
        _check_release(engine, model, table, remarks)


def _latest(table: dict[str, Any]) -> str:
    latest: str = table["releases"][-1]
    return latest if "." in latest else f"at commit {latest}"


def _warn(opening: str, name: str | None, remarks: Remarks) -> None:
    remarks.doubt(f"{opening} the architecture {name!r:.80}, so it may not start.")


def _check_release(
    engine: EngineRules, model: Model, table: dict[str, Any], remarks: Remarks
) -> None:
    """Not every release was read, so one between two that differ gets the benefit of the doubt."""
    name, releases = model.architecture, table["releases"]
    first, last = table["spans"][name]
    before, after = releases.index(first) - 1, releases.index(last) + 1
    if after < len(releases) and engine.release >= _numbers(releases[after]):
        if name not in table["dropped"]:
            _warn(f"{engine.title} {releases[after]} and later don't list", name, remarks)
            return
        others = [flag for each, flag in _OTHER_ENGINES.items() if _is_current_in(each, name)]
        what = f"run {model.name}: it dropped {name} after {last}"
        fix = f"Use {' or '.join([f'--engine-version {last}', *others])}"
        engine.refuse(what, fix=fix, option="engine_version", remarks=remarks)
    # A build that isn't a release is often made for the very model that the releases lack.
    elif before >= 0 and engine.is_release and engine.release <= _numbers(releases[before]):
        what = f"run {model.name} in {engine.version}, which came before {name} was added"
        fix = f"Use --engine-version {first} or later"
        engine.refuse(what, fix=fix, option="engine_version", remarks=remarks)
