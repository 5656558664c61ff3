"""Reading data/engines.toml: the engines' names, and the rules of each version."""

import re
from typing import Any

from tokroof.core.specs.engine import Tier
from tokroof.errors import InputError, did_you_mean
from tokroof.inputs.files import shipped_toml

_MID_YEAR = 7
# These keys place a version. Every other key is a field of the engine.
_BOOKKEEPING = {"aliases", "current", "versions", "generations", "since", "date"}


def _engines() -> dict[str, dict[str, Any]]:
    return shipped_toml("engines.toml")


def engine_names() -> tuple[str, ...]:
    """The engines, by their canonical names."""
    return tuple(_engines())


def engine_name(text: str) -> str:
    """The canonical name for any spelling or alias."""
    key = re.sub(r"[\W_]+", "", text.lower())
    for name, facts in _engines().items():
        if key == name or key in facts.get("aliases", ()):
            return name
    raise InputError(
        f"No engine {text!r}.{did_you_mean(key, engine_names())} "
        f"Choose from {', '.join(engine_names())}.",
        field="engine",
    )


def _read_version(text: str, low: list[int], high: list[int]) -> list[int] | None:
    """A build number such as b7423, or a version of three parts. None if it is out of range."""
    pattern = (
        r"b?(\d{3,5})(?:-\w+)?$"
        if len(low) == 1
        else r"v?(\d{1,4})(?:\.(\d{1,4})(?:\.(\d{1,4}))?|$)"
    )
    match = re.match(pattern, text.strip().lower())
    number = [int(part or 0) for part in match.groups()] if match else []
    return number if low <= number[: len(low)] <= high else None


def read_month(date: str) -> str:
    """YYYY-MM. A bare year stands for its middle."""
    match = re.match(r"(\d{4})(?:[-/.](\d{1,2}))?", date.strip())
    if not match:
        raise InputError(f"The date {date!r} can't be read; write it as 2026-03.", field="date")
    return f"{match[1]}-{int(match[2] or _MID_YEAR):02d}"


def _rules_of_date(name: str, month: str) -> dict[str, Any]:
    rules = dict(_engines()[name])
    for generation in rules["generations"]:
        if generation["date"] <= month:
            rules |= generation
    return rules


def engine_fields(name: str, version: str | None, date: str | None) -> dict[str, Any]:
    """The rules of the generation that the version names, or else the date's, or else today's."""
    facts = _engines()[name]
    generations = facts["generations"]
    number = _read_version(version, *facts["versions"]) if version else None
    if number:
        reached = [each for each in generations if each["since"] <= number]
    else:
        reached = [each for each in generations if not date or each["date"] <= read_month(date)]
    rules = dict(facts)
    if base := facts.get("built_on"):  # what it doesn't restate is that engine's, of the same date
        rules = _rules_of_date(base, (reached or generations[:1])[-1]["date"]) | rules
    for generation in reached or generations[:1]:
        rules |= generation
    fields = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in rules.items()
        if key not in _BOOKKEEPING
    }
    if not (number or date):
        release = _read_version(facts["current"], *facts["versions"])
    else:
        release = number or rules["since"]
    return fields | {
        "release": tuple(release or ()),
        "name": name,
        "version": version or (f"of {date}" if date else facts["current"]),
        "known_version": bool(number or not version),
        "is_current": len(reached) == len(generations),
        "tiers": tuple(Tier(*tier) for tier in rules["tiers"]),
    }
