"""A few factors on groups of coefficients, fitted to measurements and held toward 1."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokroof.core.server import start_server
from tokroof.core.serving import serve
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load
from tokroof.core.specs.profile import METRICS
from tokroof.inputs.constants import coefficients, definitions, fitted

Floats = NDArray[np.float64]
Question = tuple[Deployment, Load]


class Group(NamedTuple):
    """Coefficients that move together. A factor above 1 makes their work take longer."""

    spread: float  # of the prior, in natural log
    times: tuple[str, ...] = ()  # multiplied by the factor
    rates: tuple[str, ...] = ()  # divided by it


def _of_kind(*kinds: str) -> tuple[str, ...]:
    return tuple(name for name, definition in definitions().items() if definition.kind in kinds)


GROUPS = {
    "everything": Group(0.1, _of_kind("time"), _of_kind("efficiency", "rate")),
    "weight reading": Group(0.08, rates=("bandwidth_share", "core_bytes_s")),
    "matmuls": Group(0.2, ("shader_work",), ("matmul_share", "vector_share")),
    "small batches": Group(0.5, ("ramp_tokens", "expert_ramp_tokens"), ("vector_share",)),
    "overlap": Group(0.25, rates=("knee",)),
    "experts": Group(0.1, ("routing_exponent",)),
    "decode attention": Group(0.25, rates=("cache_bandwidth_share", "decode_attention_share")),
    "prompt attention": Group(0.3, rates=("prefill_attention_share",)),
    "interconnect": Group(0.3, ("link_latency_s",), ("link_share",)),
    "each step": Group(0.4, ("layer_s", "expert_layer_s", "mixer_layer_s", "step_s")),
    "kernel launches": Group(0.4, ("launch_s", "expert_launch_s")),
    "each sequence": Group(0.8, ("sequence_s", "host_sequence_s")),
    "users in step": Group(0.6, ("bunch_tokens", "bunch_steps")),
    "each request": Group(0.8, ("request_s", "prompt_token_s", "lag_steps")),
}
NOISE = np.array([0.15, 0.03, 0.03])  # what no factor explains of each of `METRICS`, in log
_TAIL = 3  # degrees of freedom of the Student's t in errors and priors
_DOUBT = 0.5  # how much of a server's overall gap widens each prior
_REACH = 4.5  # no factor passes e to this power
_STEP = 0.02  # for slopes; long enough to cross the corners of a scheduler's rules


def scales(logs: Floats) -> dict[str, float]:
    """What the groups' log factors multiply each coefficient by."""
    sums: dict[str, float] = {}
    for group, log in zip(GROUPS.values(), logs.tolist(), strict=True):
        for name in (*group.times, *group.rates):
            sums[name] = sums.get(name, 0) + (log if name in group.times else -log)
    return {name: float(np.exp(sums[name])) for name in definitions() if name in sums}


class Predictor:
    """The predictor over fixed questions, as a function of the groups' log factors."""

    def __init__(
        self, questions: Sequence[Question], constants: Mapping[str, float] | None = None
    ) -> None:
        self._constants = fitted()["constants"] if constants is None else constants
        self._asked = [(d.tags, start_server(d, load).replica, load) for d, load in questions]

    def __call__(self, logs: Floats) -> Floats:
        """The log of `METRICS`, a row for each question."""
        scaled = scales(logs).items()
        k = {
            tags: coefficients(tags, self._constants, scaled)
            for tags in {a[0] for a in self._asked}
        }
        served = [
            serve(dataclasses.replace(m, coefficients=k[tags]), load)
            for tags, m, load in self._asked
        ]
        return np.log([(1e3 * s.ttft_s, 1e3 * s.tpot_s, s.output_tok_s) for s in served])

    def slopes(self, logs: Floats) -> Floats:
        """How each question's metrics move with each group."""
        here = self(logs)
        moved = [self(logs + step) - here for step in _STEP * np.eye(len(logs))]
        return np.stack(moved, axis=-1) / _STEP


class Fitted(NamedTuple):
    """The groups' log factors, and their covariance."""

    logs: Floats
    covariance: Floats


def log_measured(points: Sequence[Mapping[str, float]]) -> Floats:
    """A row of `METRICS` for each point, with NaN for what wasn't measured."""
    return np.log([[point.get(metric, np.nan) for metric in METRICS] for point in points])


def log_gap(measured: Floats, predicted: Floats) -> float:
    """How much slower than predicted the server typically is. TTFT counts where it is alone."""
    slower = (measured - predicted) * [1, 1, -1]
    return float(np.nanmedian(slower if np.isnan(slower[:, 1:]).all() else slower[:, 1:]))


def _trust(deviations: Floats) -> Floats:
    return (_TAIL + 1) / (_TAIL + deviations**2)


def fit(predictor: Predictor, measured: Floats) -> Fitted:
    """The most probable factors. `measured` is from `log_measured`."""
    known = ~np.isnan(measured)
    noise = np.broadcast_to(NOISE, measured.shape)[known]
    logs = np.zeros(len(GROUPS))
    logs[0] = np.clip(log_gap(measured, predictor(logs)), -_REACH, _REACH)
    spreads = np.hypot([group.spread for group in GROUPS.values()], _DOUBT * logs[0])

    def loss(logs: Floats) -> tuple[float, Floats]:
        errors = (predictor(logs) - measured)[known] / noise
        return float(
            np.log1p(errors**2 / _TAIL).sum() + np.log1p((logs / spreads) ** 2 / _TAIL).sum()
        ), errors

    least, errors = loss(logs)
    for _ in range(30):
        slopes = predictor.slopes(logs)[known] / noise[:, None]
        trust, stiffness = _trust(errors), _trust(logs / spreads) / spreads**2
        covariance = np.linalg.inv(slopes.T * trust @ slopes + np.diag(stiffness))
        step = -covariance @ (slopes.T @ (trust * errors) + stiffness * logs)
        before = least
        for share in (1, 0.5, 0.2, 0.05):
            tried = np.clip(logs + share * step, -_REACH, _REACH)
            if (outcome := loss(tried))[0] < least:
                logs, (least, errors) = tried, outcome
                break
        if before - least < 1e-3:
            break
    return Fitted(logs, covariance)
