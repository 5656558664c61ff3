"""Benchmark results in one form, whichever tool made them. None means "the file doesn't say"."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from tokroof.benchmark.record import ServerLoad


@dataclass(frozen=True, kw_only=True)
class Stated:
    """What a file says of the server, in the file's own words."""

    model: str | None = None  # a served name, a file's name or a label; not always a hub id
    parameters: float | None = None
    engine: str | None = None
    engine_version: str | None = None
    gpu: str | None = None
    gpu_count: int | None = None
    weights: str | None = None
    weights_gib: float | None = None
    kv_dtype: str | None = None
    backend: str | None = None
    flash_attention: bool | None = None
    token_budget: int | None = None
    max_seqs: int | None = None
    gpu_layers: int | None = None  # llama.cpp's -ngl
    flags: str | None = None  # llama-bench's other settings, as `name=value` pairs


@dataclass(frozen=True, kw_only=True)
class Point(ServerLoad):
    """One load and its speeds: means over the requests that succeeded, as vLLM defines them."""

    input_tokens: float
    output_tokens: float
    context_tokens: float = 0
    users: int | None = None  # at most one of these three is set
    rate: float | None = None
    batch: int | None = None
    arrivals: str | None = None  # with a rate: poisson or even
    requests: int | None = None  # failed ones included
    failed: int | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    total_tok_s: float | None = None
    prefix_hit: float | None = None
    setup: Stated = Stated()


@dataclass(frozen=True, kw_only=True)
class Measurements(Stated):
    """A file's points. A setting on which they differ is None here: see each point's `setup`."""

    tool: str
    points: tuple[Point, ...]
    warnings: tuple[str, ...]

    def split(self) -> tuple["Measurements", ...]:
        """One for each set-up, in the file's order. Take one before comparing with a prediction."""
        groups: dict[Stated, list[Point]] = {}
        for point in self.points:
            groups.setdefault(point.setup, []).append(point)
        warnings = [warning for warning in self.warnings if not warning.startswith(_MIXED)]
        return tuple(gather(self.tool, points, warnings) for points in groups.values())


_MIXED = "These results mix"


def gather(tool: str, points: Sequence[Point], warnings: Sequence[str]) -> Measurements:
    """Points with the settings that they share, and a warning if they don't share all."""
    setups = {point.setup for point in points}
    values = {item.name: {getattr(setup, item.name) for setup in setups} for item in fields(Stated)}
    if differing := [name for name, seen in values.items() if len(seen) > 1]:
        warnings = [*warnings, f"{_MIXED} {len(setups)} set-ups, by {', '.join(differing)}."]
    shared = {name: seen.pop() for name, seen in values.items() if len(seen) == 1}
    return Measurements(
        **shared, tool=tool, points=tuple(points), warnings=tuple(dict.fromkeys(warnings))
    )
