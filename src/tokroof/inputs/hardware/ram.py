"""A host's memory bandwidth, from its kind of RAM and its number of channels."""

import re
from typing import NamedTuple

from tokroof.core.host_memory import DESKTOP_RAM_CHANNELS
from tokroof.core.remarks import remark
from tokroof.core.specs.device import Device
from tokroof.core.specs.setup import MAX_RAM_CHANNELS
from tokroof.errors import InputError
from tokroof.units import check_count

DEFAULT_RAM_TYPE = "ddr4-3200"
_NEWER_RAM_TYPE, _NEWER_FROM_YEAR = "ddr5-5600", 2022  # when both CPU makers had moved to DDR5
# A channel is 64 bits wide. A DDR5 stick's two 32-bit halves count as one, as boards' manuals do.
_CHANNEL_BYTES = 8
# Millions of transfers a second: the slowest, a common one, and the fastest with overclocking.
_RATES_MT_S = {
    "ddr3": (800, 1600, 3200),
    "ddr4": (1600, 3200, 5400),
    "ddr5": (3600, 5600, 12800),
    "lpddr4": (1600, 3200, 4267),
    "lpddr4x": (1600, 4266, 4267),
    "lpddr5": (3200, 6400, 7500),
    "lpddr5x": (4800, 7500, 10700),
}
# "DDR5-6000", "ddr4 3200 MHz CL16", or a module's label such as "PC4-25600".
_TYPE = re.compile(
    r"(?P<family>(?:lp)?ddr|pc)[ -]?(?P<generation>[3-5])(?P<x>x?)l?"
    r"(?:[ _@-]*(?P<rate>\d{3,6}) ?(?:mhz|mt/?s)?)?(?:[ -]?cl? ?\d\d)?"
)


class Ram(NamedTuple):
    """System memory."""

    name: str  # such as "2 x DDR5-6000"
    bandwidth_bytes_s: float  # the theoretical peak, as a catalog CPU's is
    notes: tuple[str, ...]  # what was guessed, for the output to say


def usual_ram_type(gpu: Device) -> str:
    """The RAM of a machine that was built when this GPU was new."""
    year = max(card.year or 0 for card in gpu.kinds)
    return _NEWER_RAM_TYPE if year >= _NEWER_FROM_YEAR else DEFAULT_RAM_TYPE


def describe_ram(
    ram_type: str | None = None, ram_channels: int | None = None, usual: str = DEFAULT_RAM_TYPE
) -> Ram:
    """What `--ram-type` and `--ram-channels` describe. A note states each default taken."""
    check_count("ram_channels", ram_channels, 1, MAX_RAM_CHANNELS)
    kind, stated_mt_s = _kind_and_rate(usual if ram_type is None else ram_type)
    mt_s = stated_mt_s or _RATES_MT_S[kind][1]
    channels = ram_channels or DESKTOP_RAM_CHANNELS
    name = f"{channels} x {kind.upper()}-{mt_s}"
    bytes_s = channels * _CHANNEL_BYTES * mt_s * 1e6
    guessed = {"{ram_type}": not (ram_type and stated_mt_s), "{ram_channels}": not ram_channels}
    options = " and ".join(option for option, is_guess in guessed.items() if is_guess)
    guess = f"A guess: the RAM is {{name}} ({{gb_s:.0f}} GB/s); set {options}."
    return Ram(name, bytes_s, (remark(guess, name=name, gb_s=bytes_s / 1e9),) if options else ())


def _kind_and_rate(text: str) -> tuple[str, int | None]:
    found = _TYPE.fullmatch(text.strip().lower())
    kind = found["family"].replace("pc", "ddr") + found["generation"] + found["x"] if found else ""
    if not found or kind not in _RATES_MT_S:
        raise InputError(
            f"--ram-type is {text!r:.40}; write its kind and speed, as in ddr5-6000. "
            f"The kinds are {', '.join(_RATES_MT_S)}.",
            field="ram_type",
        )
    if not found["rate"]:
        return kind, None
    slowest, _, fastest = _RATES_MT_S[kind]
    mt_s = int(found["rate"])
    if found["family"] == "pc" and mt_s > fastest:  # such a label gives megabytes a second
        mt_s = round(mt_s / _CHANNEL_BYTES)
    if not slowest <= mt_s <= fastest:
        is_clock = slowest <= 2 * mt_s <= fastest
        fix = f"If that is its clock, write {kind}-{2 * mt_s}." if is_clock else "Check the label."
        raise InputError(
            f"--ram-type is {text!r:.40}, but {kind.upper()} runs at {slowest} to {fastest} MT/s. "
            + fix,
            field="ram_type",
        )
    return kind, mt_s
