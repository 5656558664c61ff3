"""A user's own calibration. inputs/profiles.py reads and writes its file."""

from dataclasses import field

from tokroof.core.frozen import frozen
from tokroof.core.specs.load import Load

METRICS = ("ttft_ms", "tpot_ms", "total_tok_s")
SIZES = ("in_flight", "input_tokens", "total_tokens")

Figures = tuple[tuple[str, float], ...]

_NEAR = 1.5  # a profile's ranges hold up to this factor beyond the measured loads


def load_sizes(load: Load, in_flight: float) -> dict[str, float]:
    """The `SIZES` by which a load is near to another or far from it."""
    return dict(zip(SIZES, (max(in_flight, 1), load.input_tokens, load.total_tokens), strict=True))


@frozen(slots=True, kw_only=True)
class ProfileSpec:
    """Factors on the shipped coefficients, fitted to one server."""

    model: str
    gpu: str
    engine: str
    weights: str = ""
    draft: str = ""  # as `Deployment.draft_name` gives it
    gpu_count: int = 1
    points: int = 0  # measured load levels behind it
    scales: Figures = ()
    ranges: Figures = ()  # metric, and the factor either way of its 80% range
    smallest: Figures = ()  # the `SIZES` of the measured loads
    largest: Figures = ()
    path: str | None = field(default=None, repr=False, compare=False)

    def covers(self, load: Load, in_flight: float) -> bool:
        """Whether a load is near enough to the measured ones for `ranges` to hold."""
        sizes = load_sizes(load, in_flight)
        large_enough = all(sizes[name] * _NEAR >= least for name, least in self.smallest)
        return large_enough and all(sizes[name] <= most * _NEAR for name, most in self.largest)
