"""A device that a user describes in TOML."""

import os
import re
from pathlib import Path
from typing import Any

from tokroof.core.specs.device import Device
from tokroof.errors import InputError, did_you_mean
from tokroof.inputs.files import StrPath, parse_toml, read_text
from tokroof.inputs.hardware.names import find_spec, specs, vendors_in
from tokroof.inputs.hardware.spec import MEMORY_RANGE_GB, Spec, build_device
from tokroof.inputs.tables import column_key
from tokroof.units import parse_gigabytes, parse_number

VERSION = 1
MAX_BYTES = 2**16
_MAX_TEXT = 200

_TFLOPS, _GB_S = (0.001, 1e5), (0.1, 1e5)
_OTHER_RATES = ("fp32_tflops", "fp16_tflops", "fp8_tflops", "fp4_tflops", "int8_tops")
_RANGES: dict[str, tuple[float, float]] = {
    "version": (1, 1e3),
    "memory_gb": MEMORY_RANGE_GB,
    "memory_mib": (256, 1e8),
    "gpu_share": (0.01, 1),
    "bandwidth_gb_s": _GB_S,
    "measured_gb_s": _GB_S,
    "link_gb_s": _GB_S,
    "tflops": _TFLOPS,
    "measured_tflops": _TFLOPS,
    **dict.fromkeys(_OTHER_RATES, _TFLOPS),
    "capability": (3, 99),
    "year": (1990, 2100),
    "cores": (1, 1e6),
    "tdp_w": (1, 1e5),
    "price_usd": (1, 1e8),
}
_CHOICES = {
    "vendor": ("NVIDIA", "AMD", "Apple", "Intel", "Google", "other"),
    "kind": ("datacenter", "workstation", "consumer", "unified", "cpu"),
}
_SWITCHES = ("bf16", "matrix_units")
_KEYS = ("name", "like", "architecture", "link", *_CHOICES, *_SWITCHES, *_RANGES)
_SPELLINGS = {column_key(key): key for key in _KEYS} | {
    "memory": "memory_gb",
    "vram": "memory_gb",
    "vramgb": "memory_gb",
    "bandwidth": "bandwidth_gb_s",
    "bf16tflops": "tflops",
    "computecapability": "capability",
    "class": "kind",
}
_REQUIRED = {
    "name": 'name = "My GPU"',
    "memory_gb": "memory_gb = 8",
    "bandwidth_gb_s": "bandwidth_gb_s = 384",
    "tflops": "tflops = 46  # dense 16-bit",
}
_MEASURED = {"bandwidth_gb_s": "measured_gb_s", "tflops": "measured_tflops"}
# The defaults for a file that names no architecture. Each is common, and has no FP8 or FP4.
_USUAL_ARCHITECTURE = {"NVIDIA": "Ampere", "AMD": "RDNA 3", "Intel": "Xe2", "Apple": "Apple M4"}
_PCIE_LANE_GB_S = {"3": 0.985, "4": 1.969, "5": 3.938, "6": 7.563}


def _number(key: str, value: object) -> float:
    low, high = _RANGES[key]
    number = value
    if isinstance(value, str):
        text = re.sub(r"(gb/s|tflops|tops|w)$", "", value.strip().lower())
        try:
            number = (parse_gigabytes if key == "memory_gb" else parse_number)(text, key)
        except InputError:
            number = None
    if isinstance(number, bool) or not isinstance(number, int | float) or not low <= number <= high:
        raise InputError(f"{key} is {value!r:.40}; give a number from {low:,g} to {high:,.0f}.")
    return round(number) if key in ("year", "cores") else number


def _value(key: str, value: object) -> object:
    if key in _RANGES:
        return _number(key, value)
    if key in _SWITCHES:
        if not isinstance(value, bool):
            raise InputError(f"{key} is {value!r:.40}; give true or false, without quotes.")
        return value
    if not isinstance(value, str) or not 0 < len(value.strip()) <= _MAX_TEXT:
        raise InputError(f"{key} is {value!r:.40}; give up to {_MAX_TEXT} characters in quotes.")
    if key not in _CHOICES:
        return value.strip()
    for choice in _CHOICES[key]:
        if column_key(choice) == column_key(value).replace("centre", "center"):
            return choice
    raise InputError(f"{key} is {value!r:.40}; give one of {', '.join(_CHOICES[key])}.")


def _checked(document: Spec) -> dict[str, Any]:
    if len(document) == 1 and isinstance(table := next(iter(document.values())), dict):
        document = table  # everything under one heading, such as [gpu]
    # Check the version first, or a later version's keys would be reported as unknown.
    if _number("version", document.get("version", VERSION)) != VERSION:
        raise InputError(f"this tokroof reads version {VERSION} only; upgrade tokroof.")
    given: dict[str, Any] = {}
    for spelling, value in document.items():
        key = _SPELLINGS.get(column_key(spelling))
        if key is None:
            hint = did_you_mean(spelling, _KEYS) or " The keys are in docs/hardware.md."
            raise InputError(f"there is no key {spelling[:40]!r}.{hint}")
        if key in given:
            raise InputError(f"{key} is given twice; remove one.")
        given[key] = _value(key, value)
    return given


def _scaled_rates(row: Spec, given: Spec) -> dict[str, float]:
    own = given.get("tflops") or given["measured_tflops"]
    scale = own / (row.get("tflops") or row["measured_tflops"])
    return {key: row[key] * scale for key in _OTHER_RATES if key in row}


def _inherited(given: Spec) -> tuple[dict[str, Any], list[str]]:
    """The figures of the catalog's device that `like` names."""
    if fixed := [key for key in ("vendor", "architecture", "capability") if key in given]:
        raise InputError(f"like already sets {fixed[0]}; remove one of the two.")
    row, named_gb, notes = find_spec(given["like"], given.get("memory_gb"))
    base = {key: value for key, value in row.items() if key in _KEYS or key == "mesh"}
    if size := given.get("memory_gb", named_gb or row.get("memory_gb")):
        base |= {"memory_gb": size, **row.get("variants", {}).get(f"{size:g}", {})}
    if size != row.get("memory_gb"):
        base.pop("memory_mib", None)
    elif "reserved_mib" in row:
        base["reserved_mib"] = row["reserved_mib"]
    if "matmul_share" in row:
        base["matmul_share"] = row["matmul_share"]
    if "tflops" in given:
        base |= _scaled_rates(base, given)
    for peak, measured in _MEASURED.items():
        if peak in given:
            base.pop(measured, None)
    if "link" in given:
        base.pop("link_gb_s", None)
    return base, [*notes, f"Figures not given or measured are the catalog's for {row['slug']}."]


def _relatives(vendor: str, given: Spec) -> list[Spec]:
    """The catalog's GPUs of the same generation."""
    rows = [row for row in specs().values() if row["vendor"] == vendor and row["kind"] != "cpu"]
    if "capability" in given:
        if vendor != "NVIDIA":
            raise InputError(f"capability is NVIDIA's numbering but the vendor is {vendor}.")
        known = {row["capability"] for row in rows}
        nearest = max(
            (capability for capability in known if capability <= given["capability"]),
            default=min(known),
        )
        rows = [row for row in rows if row["capability"] == nearest]
        if "architecture" not in given:
            return rows
    name = given.get("architecture") or _USUAL_ARCHITECTURE.get(vendor, "")
    found = [row for row in rows if _is_architecture(row, name)]
    if not found and vendor == "NVIDIA":
        choices = ", ".join(dict.fromkeys(row["architecture"] for row in rows))
        fix = (
            "correct it or the capability"
            if "capability" in given
            else "or give capability instead"
        )
        raise InputError(f"architecture is {name!r}, not {choices}; {fix}.")
    return found


def _is_architecture(row: Spec, name: str) -> bool:
    full = column_key(row["architecture"])
    return column_key(name) in (full, full.removeprefix("apple"), full.removesuffix("lovelace"))


def _vendor(given: Spec) -> str:
    architecture = given.get("architecture", "")
    told = [row["vendor"] for row in specs().values() if _is_architecture(row, architecture)]
    if "capability" in given:
        told.append("NVIDIA")
    told += sorted(vendors_in(given["name"]))
    unknown = "other" if architecture or given.get("kind") in ("cpu", "unified") else "NVIDIA"
    return str(given.get("vendor") or next(iter(told), unknown))


def _from_nearest_relative(given: Spec) -> tuple[dict[str, Any], list[str]]:
    """What the file leaves out, from the catalog's nearest device of the same generation."""
    vendor = _vendor(given)
    kind = given.get("kind", "unified" if vendor == "Apple" else "consumer")
    link = "none" if kind in ("unified", "cpu") else "pcie4x16"
    base: dict[str, Any] = {"vendor": vendor, "kind": kind, "link": link}
    base |= {"architecture": given.get("architecture", "unknown")}
    base |= {"bf16": kind != "cpu", "matrix_units": kind != "cpu"}
    notes = []
    if kind != "cpu" and (relatives := _relatives(vendor, given)):
        units = given.get("matrix_units", "gtx" not in given["name"].lower())
        row = max(
            relatives,
            key=lambda relative: (
                relative["matrix_units"] == units,
                relative["kind"] == kind,
                relative["tflops"],
            ),
        )
        base |= {key: row[key] for key in ("architecture", "capability", *_SWITCHES) if key in row}
        base |= _scaled_rates(row, given)
        notes.append(f"Its rates in other formats are scaled from those of {row['slug']}.")
    worth_saying = ["kind", "vendor", "architecture", "link"] if kind != "cpu" else []
    if "capability" in given:
        worth_saying = ["kind", "link"]
    elif "capability" in base:
        worth_saying.append("capability")
    if assumed := [f"{key} {base[key]}" for key in worth_saying if key not in given]:
        notes.insert(0, f"Assumed for {given['name']}: {', '.join(assumed)}.")
    return base, notes


def _link(spec: Spec, given: Spec) -> dict[str, Any]:
    link = spec["link"].lower()
    lanes = re.fullmatch(r"pcie(?:gen)?([3-6])0?x(1|2|4|8|16)", column_key(link))
    if lanes:
        rate = round(_PCIE_LANE_GB_S[lanes[1]] * int(lanes[2]), 1)
        return {"link": f"pcie{lanes[1]}x{lanes[2]}", "link_gb_s": spec.get("link_gb_s", rate)}
    if link != "none" and "link_gb_s" not in spec and "link" in given:
        raise InputError(f'link is {link!r}; add link_gb_s (one direction) or write "pcie4x16".')
    return {"link": link}


def missing_keys(given: Spec) -> list[str]:
    """Example lines for the required keys that these figures lack."""
    return [
        line
        for key, line in _REQUIRED.items()
        if key not in given and _MEASURED.get(key) not in given
    ]


def describe(document: Spec, reference: str, memory_gb: float | None = None) -> Device:
    """The device that a file's keys describe."""
    given = _checked(document)
    notes: list[str] = []
    if "like" in given:
        base, notes = _inherited(given)
    else:
        base = {}
        if "fp16_tflops" in given and not {"tflops", "measured_tflops"} & set(given):
            given["tflops"] = given["fp16_tflops"]
            notes.append("fp16_tflops is taken as tflops; on a GeForce, tflops is half of it.")
    if missing := missing_keys({**base, **given}):
        raise InputError(f"add a line such as {'; '.join(missing)}.")
    if not base:
        base, assumed = _from_nearest_relative(given)
        notes += assumed
        given.pop("architecture", None)  # the base has the catalog's spelling of it
    spec = base | given
    if "memory_mib" in spec and not 0.5 <= spec["memory_mib"] / 1024 / spec["memory_gb"] <= 1.1:
        raise InputError("memory_mib and memory_gb disagree; correct one or leave memory_mib out.")
    # The prefix keeps a catalog card's rental price from applying to a namesake.
    spec |= _link(spec, given) | {
        "slug": "own-" + re.sub(r"\W+", "-", spec["name"].lower()).strip("-")
    }
    return build_device(spec, reference, memory_gb, tuple(notes))


def read_device(path: StrPath, memory_gb: float | None = None) -> Device:
    """The device in a TOML file."""
    name = os.fspath(path)
    try:
        document = parse_toml(read_text(path, MAX_BYTES), name)
    except InputError as error:
        raise InputError(str(error), field="gpu") from error
    try:
        return describe(document, str(Path(name)), memory_gb)
    except InputError as error:
        raise InputError(f"{name}: {error}", field="gpu") from error


def to_toml(figures: Spec) -> str:
    """The text of a device file."""
    import tomli_w

    return tomli_w.dumps({"version": VERSION, **figures})
