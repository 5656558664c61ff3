"""Fitting the speed constants: a robust loss on log ratios, held toward the priors."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import lsq_linear

from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load
from tokroof.engines.evidence import evidence_keys
from tokroof.fitting.arrays import Floats, Questions
from tokroof.fitting.table import METRICS, Measurement
from tokroof.inputs.constants import all_constants, coefficients

NOISE = np.array([0.16, 0.09, 0.09])  # of one TTFT, TPOT and throughput, in natural log
TAIL = 1.5  # degrees of freedom of the Student's t loss
EVIDENCE = 900  # what all the rows weigh against the priors, in independent measurements
GROUP_POWER, SOURCE_POWER = 0.85, 0.55  # a group or source of n rows weighs n to this power
TYPICAL_WEIGHT = 1.5  # for recent engines with default limits, which is what users run
ROUNDS, INNER_ROUNDS, LONGEST_STEP = 12, 8, 0.7
_OLD = {"vllm-v0", "trt-compiled", "llamacpp-2023"}


@dataclass(frozen=True)
class Sample:
    """A measurement that the predictor can answer."""

    measurement: Measurement
    deployment: Deployment
    load: Load

    @property
    def source(self) -> str:
        return self.measurement.source

    @property
    def is_old(self) -> bool:
        return bool(self.deployment.tags & _OLD)

    @property
    def evidence_keys(self) -> tuple[str, str]:
        deployment = self.deployment
        return evidence_keys(deployment.engine.name, deployment.backend, deployment.device)

    @property
    def group(self) -> tuple[str, str, str]:
        return self.source, self.deployment.model.name, self.deployment.device.slug


def with_constants(deployment: Deployment, values: Mapping[str, float]) -> Deployment:
    """The deployment under other constants than the shipped ones."""
    speculation = deployment.speculation
    if speculation:
        speculation = dataclasses.replace(
            speculation, draft=with_constants(speculation.draft, values)
        )
    own = coefficients(deployment.tags, values)
    return dataclasses.replace(deployment, coefficients=own, speculation=speculation)


def row_weights(samples: Sequence[Sample]) -> Floats:
    """Rows of one group, and groups of one source, share their errors, so each counts for less."""
    groups = Counter(sample.group for sample in samples)
    weights = np.array([groups[sample.group] ** (GROUP_POWER - 1) for sample in samples])
    sources = np.array([sample.source for sample in samples])
    for source in set(sources):
        weights[sources == source] *= weights[sources == source].sum() ** (SOURCE_POWER - 1)
    for i, sample in enumerate(samples):
        if not (sample.is_old or sample.deployment.setup.eager or sample.deployment.setup.max_seqs):
            weights[i] *= TYPICAL_WEIGHT
    return np.asarray(weights / weights.mean())


class SpeedFit:
    """The least-squares problem over these samples."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._questions = Questions([(sample.deployment, sample.load) for sample in samples])
        cells = [
            [sample.measurement.measured.get(metric, np.nan) for metric in METRICS]
            for sample in samples
        ]
        self.measured = np.log(np.array(cells))
        self.known = ~np.isnan(self.measured)
        self.rows, self.metrics = np.nonzero(self.known)
        weights = row_weights(samples)[self.rows]
        self.weights = weights * min(EVIDENCE, len(weights)) / weights.sum()
        constants = all_constants()
        self.priors = np.log([constant.prior for constant in constants])
        self.spreads = np.array([constant.spread for constant in constants])
        self.bounds = np.log([(constant.low, constant.high) for constant in constants]).T
        self.free = self.spreads > 0

    def errors(self, logs: Floats) -> Floats:
        """Log of predicted over measured, for each measured cell."""
        errors: Floats = (self._questions.predict(logs) - self.measured)[self.known]
        return errors

    def slopes(self, logs: Floats) -> Floats:
        """How `errors` moves with each free constant."""
        slopes = self._questions.slopes(logs, self.free)
        return np.ascontiguousarray(slopes[self.known][:, self.free])

    def _loss(self, logs: Floats, errors: Floats, weights: Floats) -> float:
        misfit = (TAIL + 1) * np.log1p((errors / NOISE[self.metrics]) ** 2 / TAIL)
        pull = (logs - self.priors)[self.free] / self.spreads[self.free]
        return float(weights @ misfit + pull @ pull)

    def advance(self, logs: Floats, errors: Floats, slopes: Floats, weights: Floats) -> Floats:
        """The best move if errors were linear in the constants, by reweighted least squares."""
        free, noise = self.free, NOISE[self.metrics]
        stiffness = self.spreads[free] ** -2.0
        low, high = np.clip(self.bounds[:, free] - logs[free], -LONGEST_STEP, LONGEST_STEP)
        move = np.zeros(free.sum())
        for _ in range(INNER_ROUNDS):
            trust = weights * (TAIL + 1) / (TAIL * noise**2 + (errors + slopes @ move) ** 2)
            scaled = slopes * np.sqrt(trust)[:, None]
            root = np.linalg.cholesky(scaled.T @ scaled + np.diag(stiffness))
            gradient = slopes.T @ (trust * errors) + stiffness * (logs - self.priors)[free]
            move = lsq_linear(root.T, -np.linalg.solve(root, gradient), (low, high), "bvls").x
        step = np.zeros_like(logs)
        step[free] = move
        return step

    def solve(self, used: NDArray[np.bool_]) -> Floats:
        """The log of each constant, from the priors and the `used` rows alone."""
        weights = self.weights * used[self.rows]
        logs = self.priors.copy()
        errors = self.errors(logs)
        loss = self._loss(logs, errors, weights)
        for _ in range(ROUNDS):
            step, before = self.advance(logs, errors, self.slopes(logs), weights), loss
            for share in (1, 0.5, 0.2):
                tried = self.errors(logs + share * step)
                if (less := self._loss(logs + share * step, tried, weights)) < loss:
                    logs, errors, loss = logs + share * step, tried, less
                    break
            if before - loss < 1e-3 * loss:
                break
        return logs
