"""What the drivers and the system say that this machine has."""

import ctypes
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tokroof.errors import InputError
from tokroof.inputs.hardware.names import name_key
from tokroof.inputs.tables import Table, column_key
from tokroof.units import GIB, MIB

_TIMEOUT_S = 15
# Below this, an AMD device is a processor's display adapter, and models run on the CPU.
_LEAST_GPU_BYTES = 2 * GIB


@dataclass(frozen=True)
class Found:
    """One GPU, or the CPU."""

    name: str
    vendor: str
    memory_bytes: float
    shared: bool = False  # its memory is the system's
    capability: float | None = None
    gpu_share: float | None = None  # a limit that the user has set


def _output(*command: str) -> str | None:
    """What a program prints. None if it is absent, fails or hangs."""
    program = shutil.which(command[0])
    if program is None:
        return None
    try:
        ran = subprocess.run(
            [program, *command[1:]], capture_output=True, timeout=_TIMEOUT_S, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return ran.stdout.decode(errors="replace").replace("\r", "").strip()


def _first_number(text: str | None) -> float | None:
    found = re.search(r"\d{1,15}(\.\d{1,3})?", text or "")
    return float(found[0]) if found else None


def _file(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def system_memory_bytes() -> float:
    """The machine's memory, or a container's limit where that is less."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its length, then the total
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return float(status[1])
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
    return min(total, *(_first_number(_file(path)) or total for path in limits))


def cpu() -> Found:
    """The processor, with the system's memory."""
    listed = re.search(r"^model name\s*:(.+)", _file("/proc/cpuinfo"), re.M)
    name = listed[1] if listed else _output("sysctl", "-n", "machdep.cpu.brand_string")
    name = " ".join((name or platform.processor() or platform.machine() or "CPU").split())
    vendor = next(
        (brand for brand in ("AMD", "Intel", "Apple") if brand.lower() in name.lower()), "other"
    )
    return Found(name, vendor, system_memory_bytes(), shared=True)


def _visible(found: list[Found], variable: str) -> list[Found]:
    """The GPUs that an engine started from this shell would see."""
    chosen = os.environ.get(variable)
    if chosen is None:
        return found
    entries = [entry.strip() for entry in chosen.split(",") if entry.strip()]
    if any(not entry.lstrip("-").isdecimal() for entry in entries):  # UUIDs give only a count
        return found[: len(entries)]
    return [gpu for index, gpu in enumerate(found) if str(index) in entries]


def _nvidia() -> list[Found] | None:
    query = "--query-gpu=index,name,driver_version,memory.total"
    text = _output("nvidia-smi", f"{query},compute_cap", "--format=csv")
    text = text or _output("nvidia-smi", query, "--format=csv")  # old drivers lack compute_cap
    memory = ("memory.total [MiB]", "memory.total")
    try:
        table = Table(text or "", "nvidia-smi", [["name"], memory])
        rows = list(table)
    except InputError:
        return None
    found = []
    for row in rows:
        mib = _first_number(row.text(table.find(memory) or ""))  # GB10 and Jetson state none
        size = mib * MIB if mib else system_memory_bytes()
        capability = _first_number(row.text("compute_cap"))
        found.append(Found(row.text("name") or "NVIDIA GPU", "NVIDIA", size, not mib, capability))
    return _visible(found, "CUDA_VISIBLE_DEVICES")


def _amd() -> list[Found] | None:
    text = _output("rocm-smi", "--showproductname", "--showmeminfo", "vram", "--json") or ""
    try:  # warnings can come before the JSON
        cards = json.JSONDecoder().raw_decode(text[text.index("{") :])[0]
        facts = [
            {column_key(key): str(value) for key, value in card.items()}
            for label, card in cards.items()
            if label.startswith("card")
        ]
    except (ValueError, AttributeError):
        return None
    found = []
    for card in facts:
        name = card.get("cardseries") or "AMD GPU"
        size = _first_number(card.get("vramtotalmemoryb")) or 0
        if card.get("gfxversion") == "gfx1151":  # Strix Halo: the processor's name has the GPU's
            named = name if name_key(name) else cpu().name.rpartition("w/")[2].strip()
            found.append(Found(named, "AMD", size + system_memory_bytes(), shared=True))
        elif size > _LEAST_GPU_BYTES:
            found.append(Found(name, "AMD", size))
    return _visible(found, "HIP_VISIBLE_DEVICES")


def _apple() -> list[Found]:
    chip = _output("sysctl", "-n", "machdep.cpu.brand_string") or ""
    if not chip.startswith("Apple"):
        return []
    size = _first_number(_output("sysctl", "-n", "hw.memsize")) or system_memory_bytes()
    registry = _output("ioreg", "-r", "-c", "AGXAccelerator", "-d", "1") or ""
    cores = re.search(r'"gpu-core-count" = (\d+)', registry)
    limit_mib = _first_number(_output("sysctl", "-n", "iogpu.wired_limit_mb"))
    share = min(limit_mib * MIB / size, 1) if limit_mib else None
    name = f"{chip} ({cores[1]}-core GPU)" if cores else chip
    return [Found(name, "Apple", size, shared=True, gpu_share=share)]


def gpus() -> tuple[list[Found], list[str]]:
    """This machine's GPUs, and a warning for each vendor's tool that is there but fails."""
    warnings: list[str] = []
    for tool, ask in (("nvidia-smi", _nvidia), ("rocm-smi", _amd)):
        if shutil.which(tool):
            found = ask()
            if found:
                return found, warnings
            cause = "gave no answer; check the driver" if found is None else "shows no usable GPU"
            warnings.append(f"{tool} is installed but {cause}.")
    return _apple(), warnings
