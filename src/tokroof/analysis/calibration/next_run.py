"""The further benchmark that would teach a calibration most."""

import shlex

import numpy as np

from tokroof.analysis.calibration.factors import NOISE, Fitted, Predictor
from tokroof.core.predict import predict
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load

_USERS = (1, 4, 16, 64, 256)
_LENGTHS = ((128, 32), (128, 128), (512, 256), (128, 1024), (2048, 128), (8192, 256))
_LONGEST_RUN_S = 300  # `bench` ends a level after this


def _candidates(calibrated: Deployment) -> list[Load]:
    """Runs that the server would take with no queue, and finish in time; failing any, the least."""
    loads = [
        Load(input_tokens=prompt, output_tokens=reply, users=users, requests=max(8, 4 * users))
        for prompt, reply in _LENGTHS
        for users in _USERS
    ]
    longest = calibrated.setup.max_context or calibrated.model.max_context or np.inf
    tried = [predict(calibrated, load) for load in loads if load.total_tokens <= longest]
    quick = [
        e.load
        for e in tried
        if e.total_tok_s and not e.queued
        if (e.load.requests or 0) * e.output_tokens / e.total_tok_s < _LONGEST_RUN_S
    ]
    return quick or [e.load for e in tried[:1]]


def next_run(calibrated: Deployment, fitted: Fitted) -> str | None:
    """The `bench` command that leaves the least doubt over all the candidate loads."""
    if not (loads := _candidates(calibrated)):
        return None
    slopes = Predictor([(calibrated, load) for load in loads]).slopes(fitted.logs) / NOISE[:, None]
    precision, every = np.linalg.inv(fitted.covariance), np.concatenate(slopes)
    doubt = [np.trace(np.linalg.solve(precision + own.T @ own, every.T @ every)) for own in slopes]
    best = loads[int(np.argmin(doubt))]
    flags = "--users", best.users, "--input", best.input_tokens, "--output", best.output_tokens
    return shlex.join(["tokroof", "bench", "URL", *map(str, flags), "--out", "more.json"])
