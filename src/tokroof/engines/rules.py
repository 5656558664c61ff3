"""An engine's defaults and scheduling rules, for one version."""

import functools
import math
import re
import tomllib
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokroof.core.specs.device import Device
from tokroof.errors import InputError, did_you_mean
from tokroof.inputs.files import DATA
from tokroof.inputs.formats import weight_format
from tokroof.units import GIB


class Tier(NamedTuple):
    """Defaults for GPUs with at least `from_gib` of memory."""

    from_gib: int
    token_budget: int
    max_seqs: int
    graph_sequences: int
    wide_graph_sequences: int = 0

    def largest_graph(self, tp: int) -> int:
        """The most sequences in a decode step that has a CUDA graph."""
        return max(self.graph_sequences, self.wide_graph_sequences * (tp >= 4))


@dataclass(frozen=True, slots=True, kw_only=True)
class Engine:
    """One generation of one engine. data/engines.toml explains the fields."""

    name: str
    title: str
    version: str
    known_version: bool  # False for a version that we can't place, such as a fork's
    is_current: bool
    server: bool  # built for many users, with tensor parallelism and a paged cache
    whole_batch: bool  # a batch is benchmarked in process, with all its prompts first
    narrower: tuple[str, ...]
    small_caches: tuple[str, ...]
    tags: tuple[str, ...]
    mixes: bool
    chunks: bool
    memory: str
    block_tokens: int
    window_cache: bool  # window layers store only their window
    tiers: tuple[Tier, ...]
    least_capability: float = 0  # of an NVIDIA GPU
    chunks_above: float = math.inf  # a longer context turns chunking and mixing on
    memory_fraction: float = 1.0
    margin_mib: int = 0  # left free by default
    prefill_graph_tokens: int = 0
    flash_attention: bool = True
    vector_tokens: int = 0  # steps up to this size may use matrix-vector kernels

    def usual_format(self, bits: int) -> str:
        """The usual weights of this many whole bits: 8 or 4."""
        return next(name for name in self.narrower if int(weight_format(name).bits) <= bits)

    def tier(self, device: Device) -> Tier:
        """The defaults on this device."""
        gib = (device.usable_bytes or 0) / GIB
        if self.name == "vllm" and device.capability in (8.0, 12.1):
            gib = 0  # vLLM keeps the small defaults on the A100 and the GB10
        return next(tier for tier in reversed(self.tiers) if gib >= tier.from_gib)


@functools.cache
def _engines() -> dict[str, dict[str, Any]]:
    return tomllib.loads((DATA / "engines.toml").read_text(encoding="utf-8"))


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
        f"Choose from {', '.join(engine_names())} or ollama.",
        field="engine",
    )


def _read_version(text: str, low: list[int], high: list[int]) -> list[int] | None:
    pattern = r"b?(\d{3,5})(?:-\w+)?$" if len(low) == 1 else r"v?(\d{1,4})(?:\.(\d{1,4})|$)"
    match = re.match(pattern, text.strip().lower())
    number = [int(part or 0) for part in match.groups()] if match else []
    return number if low <= number <= high else None


def _month(date: str) -> str:
    """YYYY-MM. A bare year stands for its middle."""
    match = re.match(r"(\d{4})(?:[-/.](\d{1,2}))?", date.strip())
    if not match:
        raise InputError(f"The date {date!r} can't be read; write it as 2026-03.", field="date")
    return f"{match[1]}-{int(match[2] or 7):02d}"


@functools.lru_cache(maxsize=256)
def find_engine(name: str, version: str | None = None, date: str | None = None) -> Engine:
    """The generation that the version names; failing that, the date's; failing that, today's."""
    name = engine_name(name)
    facts = _engines()[name]
    generations = facts["generations"]
    number = _read_version(version, *facts["versions"]) if version else None
    if number:
        reached = [g for g in generations if g["since"] <= number]
    else:
        reached = [g for g in generations if not date or g["date"] <= _month(date)]
    rules: dict[str, Any] = {}
    for generation in reached or generations[:1]:
        rules |= generation
    del rules["since"], rules["date"]
    rules["tags"] = tuple(rules["tags"])
    rules["tiers"] = tuple(Tier(*tier) for tier in rules["tiers"])
    return Engine(
        name=name,
        title=facts["title"],
        version=version or (f"of {date}" if date else facts["current"]),
        known_version=bool(number or not version),
        is_current=len(reached) == len(generations),
        server=facts.get("server", False),
        whole_batch=facts.get("whole_batch", False),
        narrower=tuple(facts["narrower"]),
        small_caches=tuple(facts.get("small_caches", ())),
        **rules,
    )
