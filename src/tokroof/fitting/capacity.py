"""Fitting the memory constants to the KV capacities that vLLM and SGLang logged."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from tokroof.core.server import Server, start_server
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load
from tokroof.core.specs.model import Model
from tokroof.core.specs.setup import DRAFT_HEAD_KINDS, MTP, Setup
from tokroof.engines.architectures import was_unmerged
from tokroof.engines.registry import USUAL_SERVER
from tokroof.engines.resolve import deploy_measured
from tokroof.fitting.arrays import Floats
from tokroof.fitting.question import count
from tokroof.fitting.speed import with_constants
from tokroof.fitting.table import ModelFolder
from tokroof.inputs.constants import all_constants
from tokroof.inputs.engine_table import read_month
from tokroof.inputs.files import StrPath, read_text
from tokroof.inputs.tables import Row, Table
from tokroof.units import GIB

_MEMORY = {
    "sampler_bytes",
    "activation_copies",
    "runtime_bytes",
    "collective_bytes",
    "size_allowance",
}
_NOISE_BYTES = 0.1 * GIB
_ANY_LOAD = Load(input_tokens=1, output_tokens=1)
_PATCHED = re.compile(r"patched build|local patches|third-party image|build of a fork")
# A flag in a row's notes: `max_num_seqs=32`, or `max_num_seqs (256, the default)` in a refusal.
_FLAG = re.compile(r"(\w+)(?:=| \((?=\d+, the default))([\w.:]+)")
_OWN_DRAFTS = {"nextn": MTP} | {kind: kind for kind in DRAFT_HEAD_KINDS}


@dataclass(frozen=True)
class Capacity:
    """One start-up log. A figure that it doesn't give is 0."""

    deployment: Deployment
    logged_bytes: float
    logged_requests: float = 0  # of the longest length
    starts: bool = True
    is_patched: bool = False  # the build isn't a released one, so no constant is fitted to it

    @property
    def version(self) -> tuple[int, ...]:
        """The engine's major and minor version, or nothing where the log doesn't say."""
        match = re.match(r"(\d+)\.(\d+)", self.deployment.setup.engine_version or "")
        return tuple(map(int, match.groups())) if match else ()

    def server(self, values: Mapping[str, float]) -> Server:
        """How it starts with these constants."""
        return start_server(with_constants(self.deployment, values), _ANY_LOAD)

    def predicted_bytes(self, values: Mapping[str, float]) -> float:
        """The cache that these constants give."""
        return self.server(values).memory.cache_bytes


def read_logs(paths: StrPath | Iterable[StrPath], configs: StrPath | None) -> list[Capacity]:
    """Every row of some kv-capacity tables."""
    models = ModelFolder(configs)
    return [
        _capacity(row, models.find(row))
        for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)
        for row in Table(read_text(path), str(path), [("gpu",), ("kv_tokens",), ("kv_gib",)])
    ]


def read_capacities(paths: StrPath | Iterable[StrPath], configs: StrPath | None) -> list[Capacity]:
    """The rows that constants can be fitted to: released builds that logged a cache's size."""
    return [log for log in read_logs(paths, configs) if log.logged_bytes and not log.is_patched]


def _capacity(row: Row, model: Model) -> Capacity:
    deployment = deploy_measured(model, row.text("gpu"), _setup(row, model))
    server = start_server(deployment, _ANY_LOAD)
    if server.budget.states.is_strict:  # it ran with the default limit, which we might lower
        setup = dataclasses.replace(deployment.setup, max_seqs=server.asked_seqs)
        deployment = deploy_measured(model, deployment.device, setup)
    tokens, size = count(row, "kv_tokens") or 0, (row.number("kv_gib") or 0) * GIB
    # With windows or a state, vLLM's count of tokens changed its meaning between versions.
    has_windows = any(layer.window for _, layer in model.attention)
    if tokens and not (has_windows or model.state_elements):
        size = tokens * server.replica.kv_layout.full_token_bytes
    return Capacity(
        deployment,
        logged_bytes=size,
        logged_requests=row.number("max_concurrency") or tokens / server.max_context,
        starts=row.text("starts") != "0",
        is_patched=_is_patched(row, deployment),
    )


def _is_patched(row: Row, deployment: Deployment) -> bool:
    """Whether its notes say so, or it ran a model for which its engine had no code yet."""
    if _PATCHED.search(row.text("notes")):
        return True
    date, architecture = row.text("date"), deployment.model.architecture
    return bool(date) and was_unmerged(deployment.engine.name, architecture, read_month(date))


def _setup(row: Row, model: Model) -> Setup:
    """The columns, and the flags in `notes` that we have options for. No logged size is used."""
    notes = row.text("notes")
    flags = dict(_FLAG.findall(notes))
    numbers = {name: int(value) for name, value in flags.items() if value.isdigit()}
    method, _, draft_tokens = flags.get("speculative", "").partition(":")
    # A draft that we don't know is taken as one more layer, which is too little for some.
    draft = _OWN_DRAFTS.get(method, MTP) if method else None
    return Setup(
        engine=row.text("engine") or USUAL_SERVER,
        engine_version=row.text("engine_version") or None,
        engine_date=row.text("date") or None,
        weights=row.text("weights") or None,
        kv_dtype=row.text("kv_dtype") or None,
        # An MLA cache is whole on each GPU under either kind of parallelism.
        tp=(count(row, "tp") or 1) * numbers.get("dp", 1),
        pp=count(row, "pp"),
        ep=numbers.get("ep"),
        memory_fraction=row.number("gpu_memory_utilization"),
        max_context=count(row, "max_model_len") or model.max_context,
        max_seqs=numbers.get("max_num_seqs"),
        token_budget=numbers.get("max_num_batched_tokens"),
        text_only="images off" in notes,
        eager=bool(re.search(r"\beager\b", notes)),
        draft=draft,
        draft_tokens=int(draft_tokens) if draft else None,
    )


def fit_memory(capacities: Sequence[Capacity]) -> dict[str, float]:
    """The memory constants that best give these capacities."""
    free = [c for c in all_constants() if c.coefficient in _MEMORY and c.spread]
    priors, spreads = np.log([c.prior for c in free]), np.array([c.spread for c in free])
    used = [[c.name for c in free if c.when <= log.deployment.tags] for log in capacities]

    def values(pulls: Floats) -> dict[str, float]:
        logs = priors + pulls * spreads
        return {c.name: float(np.exp(log)) for c, log in zip(free, logs, strict=True)}

    def misses(pulls: Floats) -> Floats:
        tried = values(pulls)
        gaps = [
            _gap(log, tuple((name, tried[name]) for name in names))
            for log, names in zip(capacities, used, strict=True)
        ]
        # Cauchy's loss on the gaps alone: a log may hide a flag that the table doesn't state.
        return np.concatenate([np.sign(gaps) * np.sqrt(np.log1p(np.square(gaps))), pulls])

    solved = least_squares(misses, np.zeros(len(free)), ftol=1e-4, max_nfev=20)
    return values(solved.x)


@functools.lru_cache(maxsize=4096)
def _gap(log: Capacity, values: tuple[tuple[str, float], ...]) -> float:
    """Most constants don't apply to a given log, so most of a fit's trials are repeats."""
    return (log.predicted_bytes(dict(values)) - log.logged_bytes) / _NOISE_BYTES


def held_out_servers(logs: Sequence[Capacity], fitted: Sequence[Capacity]) -> list[Server]:
    """How each of `logs` starts, under a fit to those of `fitted` that are of other models."""
    fits = {
        name: fit_memory([other for other in fitted if _model(other) != name])
        for name in set(map(_model, logs))
    }
    return [log.server(fits[_model(log)]) for log in logs]


def held_out_bytes(capacities: Sequence[Capacity]) -> list[float]:
    """Each capacity, predicted by a fit that saw no log of its model."""
    return [server.memory.cache_bytes for server in held_out_servers(capacities, capacities)]


def _model(log: Capacity) -> str:
    return log.deployment.model.name
