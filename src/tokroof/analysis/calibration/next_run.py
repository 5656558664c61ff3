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
_LEAST_REQUESTS, _REQUESTS_A_USER = 8, 4


def _candidates(calibrated: Deployment) -> list[Load]:
    """The runs that would finish in time with no queue. If there are none, the smallest run."""
    loads = [
        Load(
            input_tokens=prompt,
            output_tokens=reply,
            users=users,
            requests=max(_LEAST_REQUESTS, _REQUESTS_A_USER * users),
        )
        for prompt, reply in _LENGTHS
        for users in _USERS
    ]
    longest = calibrated.setup.max_context or calibrated.model.max_context or np.inf
    tried = [predict(calibrated, load) for load in loads if load.total_tokens <= longest]
    quick = [
        estimate.load
        for estimate in tried
        if estimate.total_tok_s and not estimate.queued
        if (estimate.load.requests or 0) * estimate.output_tokens / estimate.total_tok_s
        < _LONGEST_RUN_S
    ]
    return quick or [estimate.load for estimate in tried[:1]]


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
