"""A profile's file, and what it does to an estimate."""

import contextlib
import dataclasses
import random

import pytest

from tokroof.analysis.estimate import estimate
from tokroof.core.specs.load import Load
from tokroof.core.specs.setup import Setup
from tokroof.errors import InputError
from tokroof.inputs.profiles import Profile, load_profile

TEXT = """\
format = "tokroof-profile"
version = 1
model = "llama-2-7b"
gpu = "l4"
engine = "vllm"

[scales]
bandwidth_share = 0.5

[ranges]
tpot_ms = 1.01

[smallest]
in_flight = 1

[largest]
in_flight = 4
total_tokens = 768
"""
PROFILE = Profile(
    model="llama-2-7b",
    gpu="l4",
    engine="vllm",
    scales=(("bandwidth_share", 0.5),),
    ranges=(("tpot_ms", 1.01),),
    smallest=(("in_flight", 1),),
    largest=(("in_flight", 4), ("total_tokens", 768)),
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "server.toml"


def _reach(e):
    return e.ranges["tpot_ms"][1] / e.tpot_ms


def test_a_saved_profile_reads_back(path):
    PROFILE.save(path)
    assert load_profile(path) == PROFILE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_edited_profile_may_differ_in_case_encoding_and_line_ends(path, encoding):
    edited = TEXT.replace("bandwidth_share", "Bandwidth-Share").replace('"l4"', '"L4"')
    path.write_bytes(edited.replace("vllm", "vLLM").replace("\n", "\r\n").encode(encoding))
    assert load_profile(path) == PROFILE


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("tokroof-profile", "other", "no profile"),
        ("version = 1", "version = 2", "upgrade"),
        ("version = 1", "version = true", "version"),
        ('gpu = "l4"\n', "", "gpu must be given"),
        ('"vllm"', '"vlm"', "Did you mean vllm"),
        ("bandwidth_share", "bandwith_share", "Did you mean bandwidth_share"),
        ("0.5", "0,5", "decimals with a point"),
        ("0.5", '"0.5"', "no quotes"),
        ("0.5", "nan", "must be a number"),
        ("0.5", "0.5\nBANDWIDTH_SHARE = 2", "twice"),
        ("1.01", "0.9", "from 1 to 100"),
        ("[ranges]", "[range]", "Did you mean ranges"),
    ],
)
def test_a_wrong_profile_is_refused_by_its_cause(cli, path, old, new, words):
    path.write_text(TEXT.replace(old, new))
    cli("estimate", "llama-2-7b", "--gpu", "l4", "--profile", path).refused(words, path.name)


def test_half_the_bandwidth_about_halves_one_users_speed():
    plain = estimate("llama-2-7b", "l4")
    slowed = estimate("llama-2-7b", "l4", setup=Setup(profile=PROFILE))
    assert slowed.tpot_ms / plain.tpot_ms == pytest.approx(2, rel=0.15)
    assert (slowed.basis, _reach(slowed)) == ("calibrated", pytest.approx(1.01))


@pytest.mark.parametrize("far", [Load(users=8), Load(input_tokens=2048)])
def test_far_from_the_measured_loads_a_range_is_not_narrowed_but_stays_widened(far):
    narrow = estimate("llama-2-7b", "l4", far, Setup(profile=PROFILE))
    assert _reach(narrow) > 1.04
    assert any("far from the profile's" in warning for warning in narrow.warnings)
    poor = dataclasses.replace(PROFILE, ranges=(("tpot_ms", 9),))
    assert _reach(estimate("llama-2-7b", "l4", far, Setup(profile=poor))) == pytest.approx(9)


def test_another_gpu_ignores_the_profile_and_says_so():
    other = estimate("llama-2-7b", "a10", setup=Setup(profile=PROFILE))
    assert other.tpot_ms == estimate("llama-2-7b", "a10").tpot_ms
    assert any("isn't applied" in warning for warning in other.warnings)


def test_a_damaged_profile_is_refused_or_gives_finite_speeds(path):
    rng, read = random.Random(0), 0
    values = ["0", "1e-4", "1e4", "inf", "-1", "[]", "{}", '""', "true", "2026-01-01", "9" * 400]
    for _ in range(600):
        lines = TEXT.splitlines()
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(lines))
            key = lines[at].strip("[]").split(" ")[0]
            lines[at] = rng.choice(
                [f"{key} = {rng.choice(values)}", rng.choice(lines), f"[[{key}]]"]
            )
        path.write_text("\n".join(lines))
        with contextlib.suppress(InputError):
            e = estimate("llama-2-7b", "l4", setup=Setup(profile=path))
            assert 0 < e.ranges["tpot_ms"][0] <= e.tpot_ms <= e.ranges["tpot_ms"][1] < 1e9
            read += 1
    assert 0 < read < 600
