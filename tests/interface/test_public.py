"""What users' programs and files rely on. Run this file to record additions in public.txt."""

import dataclasses
import inspect
import pkgutil
import shutil
import subprocess
import sys
import tomllib
import typing
from pathlib import Path

import click
import pytest

import tokroof
from tokroof.cli.app import COMMANDS, app

HERE = Path(__file__).parents[1]
STORED = HERE / "stored"


def _keys(hint, seen):
    """The public fields of every dataclass that a type holds."""
    for part in typing.get_args(hint):
        yield from _keys(part, seen)
    if dataclasses.is_dataclass(hint) and hint not in seen:
        seen.add(hint)
        fields = [field for field in dataclasses.fields(hint) if field.repr]
        name = "Profile" if issubclass(tokroof.Profile, hint) else hint.__name__  # not its base's
        yield from (f"{name}.{field.name}" for field in fields)
        for field in fields:
            yield from _keys(field.type, seen)


def interface():
    seen = set()
    for name in tokroof.__all__:
        value = getattr(tokroof, name)
        yield f"tokroof.{name}"
        yield from _keys(value, seen)
        if inspect.isfunction(value):
            signature = inspect.signature(value)
            for place, (key, parameter) in enumerate(signature.parameters.items()):
                yield f"{name}().{key}" + f"@{place}" * (parameter.kind != parameter.KEYWORD_ONLY)
            if not name.startswith("load_"):  # models and devices are only for passing on
                yield from _keys(signature.return_annotation, seen)
    for name in COMMANDS:
        for parameter in app.get_command(click.Context(app), name).params:
            yield from (f"{name}:.{flag}" for flag in parameter.opts if flag.startswith("--"))


def recorded():
    lines = (HERE / "public.txt").read_text(encoding="utf-8").splitlines()
    return {f"{owner}.{item}" for owner, *items in map(str.split, lines) for item in items}


def test_the_public_interface_is_the_recorded_one():
    assert recorded() - set(interface()) == set(), "these were public, and must keep working"
    assert set(interface()) - recorded() == set(), "new: run this file to record them"


def test_no_submodule_hides_an_exported_name():
    assert {module.name for module in pkgutil.iter_modules(tokroof.__path__)}.isdisjoint(
        tokroof.__all__
    )


def test_an_estimate_imports_no_heavy_library():
    code = (
        "import sys; from tokroof.cli.app import run; run('estimate qwen3-8b --gpu l4'.split());"
        "heavy = {'numpy', 'scipy', 'aiohttp', 'plotly', 'huggingface_hub'};"
        "sys.exit(str(heavy & set(sys.modules)))"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.strip()
        == "set()"
    )


def test_a_version_1_profile_opens_whole():
    setup = tokroof.Setup(profile=STORED / "profile-1.toml")
    plain, slowed = (tokroof.estimate("llama-3.1-8b", "h100", setup=s) for s in (None, setup))
    assert slowed.basis == "calibrated"
    assert slowed.tpot_ms > 1.1 * plain.tpot_ms

    stored = tomllib.loads((STORED / "profile-1.toml").read_text(encoding="utf-8"))
    profile = slowed.deployment.profile
    for table in ("scales", "ranges", "smallest", "largest"):
        assert dict(getattr(profile, table)) == stored[table]
    assert len(stored["scales"]) == 27
    quantised = dataclasses.replace(setup, weights="awq")  # so that every coefficient is in use
    pair = [
        tokroof.estimate("llama-3.1-8b", "h100", setup=each).deployment.coefficients
        for each in (dataclasses.replace(quantised, profile=None), quantised)
    ]
    for name, scale in stored["scales"].items():
        before, after = (getattr(coefficients, name) for coefficients in pair)
        assert before > 0, name
        assert after == pytest.approx(before * scale), name


def test_a_version_1_device_opens_whole():
    device = tokroof.load_device(STORED / "device-1.toml")
    assert (device.kind, device.memory_gb) == ("cpu", 23.5)
    assert tokroof.estimate("llama-3.2-1b", device).fits


def test_a_version_1_benchmark_result_opens_whole():
    points = tokroof.read_results(STORED / "bench-1.json").points
    assert [(p.users, p.requests, p.output_tokens) for p in points] == [(1, 2, 4), (2, 2, 4)]


def test_a_version_1_price_cache_opens_whole(tmp_path, monkeypatch):
    shutil.copy(STORED / "prices-1.json", tmp_path / "prices.json")
    monkeypatch.setenv("TOKROOF_HOME", str(tmp_path))
    assert tokroof.estimate("llama-3.1-8b", "h100").price.usd_per_hour == 1.25


if __name__ == "__main__":
    owners = {}
    for entry in sorted(recorded() | set(interface())):
        owner, item = entry.split(".", 1)
        owners.setdefault(owner, []).append(item)
    text = "".join(f"{owner} {' '.join(items)}\n" for owner, items in owners.items())
    (HERE / "public.txt").write_text(text, encoding="utf-8")
