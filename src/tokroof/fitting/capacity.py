"""Fitting the memory constants to the KV capacities that vLLM logged."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from tokroof.core.server import start_server
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load
from tokroof.core.specs.setup import Setup
from tokroof.engines.registry import USUAL_SERVER
from tokroof.engines.resolve import deploy
from tokroof.fitting.arrays import Floats
from tokroof.fitting.question import count
from tokroof.fitting.speed import with_constants
from tokroof.fitting.table import ModelFolder
from tokroof.inputs.constants import all_constants
from tokroof.inputs.files import StrPath, read_text
from tokroof.inputs.tables import Table
from tokroof.units import GIB

_MEMORY = {"sampler_bytes", "activation_copies", "runtime_bytes", "collective_bytes"}
_NOISE_BYTES = 0.1 * GIB
_ANY_LOAD = Load(input_tokens=1, output_tokens=1)


@dataclass(frozen=True)
class Capacity:
    """One logged cache size."""

    deployment: Deployment
    logged_bytes: float

    @property
    def version(self) -> tuple[int, ...]:
        """vLLM's major and minor version, or nothing where the log doesn't say."""
        match = re.match(r"(\d+)\.(\d+)", self.deployment.setup.engine_version or "")
        return tuple(map(int, match.groups())) if match else ()

    def predicted_bytes(self, values: Mapping[str, float]) -> float:
        """The cache that these constants give."""
        return start_server(with_constants(self.deployment, values), _ANY_LOAD).memory.cache_bytes


def read_capacities(path: StrPath, configs: StrPath | None) -> list[Capacity]:
    """The rows of a kv-capacity table."""
    models, found = ModelFolder(configs), []
    for row in Table(read_text(path), str(path), [("gpu",), ("kv_tokens",), ("kv_gib",)]):
        model = models.find(row)
        setup = Setup(
            engine=USUAL_SERVER,
            engine_version=row.text("engine_version") or None,
            engine_date=row.text("date") or None,
            weights=row.text("weights") or None,
            kv_dtype=row.text("kv_dtype") or None,
            tp=count(row, "tp"),
            pp=count(row, "pp"),
            memory_fraction=row.number("gpu_memory_utilization"),
            max_context=count(row, "max_model_len") or model.max_context,
        )
        deployment = deploy(model, row.text("gpu"), setup)
        layout = start_server(deployment, _ANY_LOAD).replica.kv_layout
        tokens, gib = count(row, "kv_tokens") or 0, row.number("kv_gib") or 0
        # With windows or a state, the logged token count changed its meaning between versions.
        by_size = layout.window_token_bytes or layout.state_bytes or not tokens
        if size := gib * GIB if by_size else tokens * layout.full_token_bytes:
            found.append(Capacity(deployment, size))
    return found


def fit_memory(capacities: Sequence[Capacity]) -> dict[str, float]:
    """The memory constants that best give these capacities."""
    free = [c for c in all_constants() if c.coefficient in _MEMORY and c.spread]
    priors, spreads = np.log([c.prior for c in free]), np.array([c.spread for c in free])

    def values(pulls: Floats) -> dict[str, float]:
        logs = priors + pulls * spreads
        return {c.name: float(np.exp(log)) for c, log in zip(free, logs, strict=True)}

    def misses(pulls: Floats) -> Floats:
        tried = values(pulls)
        gaps = [(c.predicted_bytes(tried) - c.logged_bytes) / _NOISE_BYTES for c in capacities]
        # Cauchy's loss on the gaps alone: a log may hide a flag that the table doesn't state.
        return np.concatenate([np.sign(gaps) * np.sqrt(np.log1p(np.square(gaps))), pulls])

    solved = least_squares(misses, np.zeros(len(free)), ftol=1e-4, max_nfev=20)
    return values(solved.x)


def held_out_bytes(capacities: Sequence[Capacity]) -> list[float]:
    """Each capacity, predicted by a fit that saw no log of its model."""
    names = [capacity.deployment.model.name for capacity in capacities]
    fits = {
        name: fit_memory([c for c, other in zip(capacities, names, strict=True) if other != name])
        for name in set(names)
    }
    return [c.predicted_bytes(fits[name]) for c, name in zip(capacities, names, strict=True)]
