"""Units, as people type and read them. Inside the package: seconds, bytes and FLOPs."""

import math
import re

from tokroof.errors import InputError

MIB = 2**20
GIB = 2**30
HOURS_PER_MONTH = 730

_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?)\s*([a-zµ%/]*)")


def flag(field: str) -> str:
    """The command-line spelling of an option's field name."""
    return "--" + field.replace("_", "-")


def check_range(field: str, value: float | None, low: float, high: float) -> None:
    """Refuse a value outside [low, high], NaN included. None means "not given" and passes."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise InputError(
            f"{flag(field)} is {value!r:.40}; give a number from {low:,.10g} to {high:,.10g}.",
            field=field,
        )


def check_count(field: str, value: int | None, low: int, high: int) -> None:
    """`check_range` for whole numbers."""
    check_range(field, value, low, high)
    if value is not None and value != int(value):
        raise InputError(f"{flag(field)} is {value}; give a whole number.", field=field)


def _parse(text: str, field: str, scales: dict[str, float], example: str) -> float:
    match = _QUANTITY.fullmatch(text.strip().lower().replace("_", ""))
    if match and match[2] in scales and math.isfinite(value := float(match[1]) * scales[match[2]]):
        return value
    raise InputError(f"{flag(field)} can't read {text[:40]!r}; write it as {example}.", field=field)


def _whole(value: float, text: str, field: str) -> int:
    if not math.isclose(value, round(value)):
        raise InputError(f"{flag(field)} is {text}; give a whole number.", field=field)
    return round(value)


def parse_tokens(text: str, field: str) -> int:
    """A length. `32k` is 32,768, as in model cards and in vLLM's `32K`."""
    return _whole(_parse(text, field, {"": 1, "k": 2**10, "m": 2**20}, "512 or 32k"), text, field)


def parse_count(text: str, field: str) -> int:
    """A number of things. `10k` is 10,000."""
    return _whole(_parse(text, field, {"": 1, "k": 1e3, "m": 1e6}, "64 or 10k"), text, field)


def parse_counts(text: str, field: str) -> tuple[int, ...]:
    """A list such as `1,8,64`."""
    return tuple(parse_count(part, field) for part in text.strip(", ").split(","))


def parse_number(text: str, field: str) -> float:
    """A plain number, with `$` allowed before it and `k`, `m` or `%` after it."""
    scales = {"": 1, "k": 1e3, "m": 1e6, "%": 0.01}
    return _parse(text.strip().removeprefix("$"), field, scales, "2.5, with a point")


def parse_seconds(text: str, field: str) -> float:
    """A duration. The unit is required: a bare 40 could be either of two."""
    scales = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}
    return _parse(text, field, scales, "500ms or 0.5s, with the unit")


def parse_gigabytes(text: str, field: str) -> float:
    """A memory size as it is named on the box."""
    scales: dict[str, float] = {"": 1, "g": 1, "gb": 1, "gib": 1, "tb": 1024}
    return _parse(text, field, scales, "24 or 24GB")


def show_number(value: float) -> str:
    """Three significant digits, without an exponent."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    digits = 2 - math.floor(math.log10(abs(value)))
    text = f"{round(value, digits):,.{max(digits, 0)}f}"
    return text.rstrip("0").rstrip(".") if digits > 2 else text


def show_ms(ms: float) -> str:
    """A duration in the unit that suits it."""
    if ms < 999.5:
        return f"{show_number(ms)} ms"
    return f"{show_number(ms / 1e3)} s" if ms < 600e3 else f"{show_number(ms / 60e3)} min"


def show_bytes(size: float) -> str:
    """A size in binary units, as nvidia-smi and the engines' logs give it."""
    for name, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", 2**10)):
        if abs(size) >= scale:
            return f"{show_number(size / scale)} {name}"
    return f"{size:.0f} B"


def show_usd(usd: float) -> str:
    """Dollars, with cents until they stop mattering."""
    if 0 < usd < 0.1:
        return f"${usd:.3f}" if usd >= 0.001 else "<$0.001"
    return f"${usd:,.2f}" if usd < 100 else f"${usd:,.0f}"


def plural(count: float, noun: str) -> str:
    """`1 user`, `8 users`."""
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"
