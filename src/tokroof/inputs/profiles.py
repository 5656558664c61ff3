"""The file that holds a user's own calibration."""

import dataclasses
from collections.abc import Collection
from typing import Any

from tokroof.core.specs.profile import METRICS, SIZES, Figures, ProfileSpec
from tokroof.errors import InputError, did_you_mean
from tokroof.inputs.constants import definitions
from tokroof.inputs.engine_table import engine_name
from tokroof.inputs.files import StrPath, parse_toml, read_text, write_text
from tokroof.units import MIB

FORMAT, VERSION = "tokroof-profile", 1
LIMITS = {"scales": (1e-4, 1e4), "ranges": (1, 100), "smallest": (0, 1e12), "largest": (0, 1e12)}


_FACTS = {
    "model": str,
    "gpu": str,
    "engine": str,
    "weights": str,
    "draft": str,
    "gpu_count": int,
    "points": int,
}
_HEADING = """\
# From tokroof calibrate, for --profile. [scales] multiply tokroof's coefficients. [ranges] are the
# factors either way of an 80% range, for loads from about [smallest] to [largest].
"""


class Profile(ProfileSpec):
    """Factors on the shipped coefficients, fitted to one server."""

    __slots__ = ()

    def save(self, path: StrPath) -> None:
        """Write it as TOML."""
        import tomli_w

        facts = {key: getattr(self, key) for key in _FACTS}
        tables = {table: dict(getattr(self, table)) for table in LIMITS}
        document = {"format": FORMAT, "version": VERSION, **facts, **tables}
        write_text(path, _HEADING + tomli_w.dumps(document))


def _known(table: dict[str, Any], names: Collection[str], where: str) -> dict[str, Any]:
    """The table with its keys as we spell them."""
    found = {}
    for typed, value in table.items():
        key = typed.strip().lower().replace("-", "_")
        if key in found:
            raise InputError(f"{where} has {key} twice; remove one.")
        if key not in names:
            fix = did_you_mean(key, names) or " Remove it, or run tokroof calibrate again."
            raise InputError(f"{where} has an unknown key {typed!r:.40}.{fix}")
        found[key] = value
    return found


def _figures(table: str, entries: object) -> Figures:
    if not isinstance(entries, dict):
        raise InputError(f"{table} must be a [{table}] table of numbers.")
    names = {"scales": definitions(), "ranges": METRICS}.get(table, SIZES)
    low, high = LIMITS[table]
    figures = _known(entries, names, f"[{table}]")
    for key, value in figures.items():
        if type(value) not in (int, float) or not low <= value <= high:
            raise InputError(
                f"[{table}] {key} must be a number from {low:g} to {high:g}, with a decimal point "
                "and no quotes."
            )
    return tuple(figures.items())


def _parse(document: dict[str, Any]) -> Profile:
    header = {key.lower(): value for key, value in document.items()}
    if not isinstance(kind := header.get("format"), str) or kind.strip().lower() != FORMAT:
        raise InputError("it is no profile; make one with tokroof calibrate.")
    if type(version := header.get("version")) not in (int, float) or version != VERSION:
        raise InputError(
            f"version must be {VERSION}, with no quotes; for a later one, upgrade tokroof."
        )
    given = _known(document, ("format", "version", *_FACTS, *LIMITS), "it")
    for key, expected in _FACTS.items():
        wrong = type(given.get(key)) is not expected
        if wrong and (key in given or key in ("model", "gpu", "engine")):
            form = "text in quotes" if expected is str else "a whole number"
            raise InputError(f"{key} must be given, as {form}.")
    facts = {k: v.strip() if isinstance(v, str) else v for k, v in given.items() if k in _FACTS}
    facts |= {"gpu": facts["gpu"].lower(), "engine": engine_name(given["engine"][:100])}
    tables = {table: _figures(table, given.get(table, {})) for table in LIMITS}
    values: dict[str, Any] = facts | tables
    return Profile(**values)


def load_profile(path: StrPath) -> Profile:
    """Read what `Profile.save` wrote, or an edit of it."""
    document = parse_toml(read_text(path, MIB), str(path))
    try:
        return dataclasses.replace(_parse(document), path=str(path))
    except InputError as error:
        raise InputError(f"{path}: {error}", field="profile") from None
