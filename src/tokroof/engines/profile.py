"""A user's own calibration, and its file."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tokroof.engines.constants import definitions
from tokroof.errors import InputError, did_you_mean
from tokroof.files import StrPath, parse_toml, read_text, write_text

FORMAT, VERSION = "tokroof-profile", 1
METRICS = ("ttft_ms", "tpot_ms", "total_tok_s")
_LIMITS = {"scales": (1e-4, 1e4), "ranges": (1, 100)}


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    """Factors on the shipped coefficients, fitted to one server."""

    model: str
    gpu: str
    engine: str
    weights: str = ""
    gpu_count: int = 1
    points: int = 0  # measured load levels behind it
    scales: tuple[tuple[str, float], ...] = ()
    ranges: tuple[tuple[str, float], ...] = ()  # metric, and the factor either way of its 80% range
    path: str | None = dataclasses.field(default=None, repr=False, compare=False)

    def save(self, path: StrPath) -> None:
        """Write it as TOML."""
        import tomli_w

        facts = {key: value for key, value in dataclasses.asdict(self).items() if key != "path"}
        for table in _LIMITS:
            facts[table] = {key: float(f"{value:.6g}") for key, value in facts[table]}
        heading = "# scales multiply tokroof's coefficients; ranges are 80% factors either way.\n"
        write_text(path, heading + tomli_w.dumps({"format": FORMAT, "version": VERSION, **facts}))


def _lowered(table: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in table.items()}


def _factors(facts: dict[str, Any], table: str, path: StrPath) -> tuple[tuple[str, float], ...]:
    names = METRICS if table == "ranges" else tuple(definitions())
    low, high = _LIMITS[table]
    entries = facts.get(table, {})
    if not isinstance(entries, dict):
        raise InputError(f"{path}: {table} must be a [{table}] table of numbers.", field="profile")
    for key, value in _lowered(entries).items():
        if key not in names:
            fix = did_you_mean(key, names) or " Remove it."
            raise InputError(f"{path}: [{table}] has an unknown key {key!r}.{fix}", field="profile")
        if type(value) not in (int, float) or not low <= value <= high:
            raise InputError(
                f"{path}: {key} is {value!r:.40}; write a number from {low:g} to {high:g}, "
                "with a decimal point and no quotes.",
                field="profile",
            )
    return tuple(_lowered(entries).items())


def load_profile(path: StrPath) -> Profile:
    """Read what `Profile.save` wrote."""
    facts = _lowered(parse_toml(read_text(path), str(path)))
    if facts.pop("format", None) != FORMAT:
        raise InputError(f"{path} is no profile; make one with tokroof calibrate.", field="profile")
    if (version := facts.pop("version", None)) != VERSION:
        raise InputError(
            f"{path} has profile version {version!r:.20}, and this tokroof reads {VERSION}; upgrade it.",
            field="profile",
        )
    kinds = {
        "model": str,
        "gpu": str,
        "engine": str,
        "weights": str,
        "gpu_count": int,
        "points": int,
    }
    for key in {*facts, "model", "gpu", "engine"} - set(_LIMITS):
        if type(facts.get(key)) is not kinds.get(key):
            raise InputError(
                f"{path}: {key!r} is missing, unknown or of the wrong type; run tokroof calibrate again.",
                field="profile",
            )
    tables = {table: _factors(facts, table, path) for table in _LIMITS}
    return Profile(**(facts | tables), path=str(path))
