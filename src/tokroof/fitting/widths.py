"""Fitting the 80% ranges to the errors on sources that a fit never saw."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from tokroof.core.uncertainty import TRAITS
from tokroof.fitting.arrays import Floats

COVERAGE = 0.8
_SOFTNESS = 0.1  # of the quantile loss's corner, in log width
_STIFFNESS = 0.03  # the pull of each trait toward no effect, against a mean loss
_SOURCE_POWER = 0.25  # a source of n rows weighs n to this power, so that no large one rules
# Thinner evidence always widens a range, and so does whatever few teams have measured.
_LEAST = {"relatives": 1.1, "extrapolated": 1.3} | dict.fromkeys(
    ("experts", "new-layers", "varied", "speculative", "dp-attention", "disaggregated"),
    1.1,
)
# The RAM sets the pace of an offloaded decode. A prompt waits for PCIe or for the cores instead.
# One machine has measured a server's RAM, so its range is near the prior of `socket_bytes_s`.
_LEAST_IN_DECODE = _LEAST | {"offload": 1.1, "guessed-ram": 1.2, "server-ram": 2}


class Miss(NamedTuple):
    """One measurement against its prediction."""

    source: str
    regime: tuple[str, ...]
    log_ratio: float


def fit_widths(misses: Sequence[Miss], metric: str) -> dict[str, float]:
    """The weights of `uncertainty.spread`, by quantile regression of each error's log size."""
    design = np.array([[1, *(trait in miss.regime for trait in TRAITS)] for miss in misses], float)
    sizes = np.log(np.abs([miss.log_ratio for miss in misses]) + 1e-3)
    _, which, counts = np.unique(
        [m.source for m in misses], return_inverse=True, return_counts=True
    )
    weights = counts[which] ** (_SOURCE_POWER - 1) / np.sum(counts**_SOURCE_POWER)
    stiffness = np.array([0, *[_STIFFNESS] * len(TRAITS)])

    def loss(logs: Floats) -> tuple[float, Floats]:
        over = sizes - design @ logs
        pinball = (COVERAGE - 1) * over + _SOFTNESS * np.logaddexp(0, over / _SOFTNESS)
        slope = COVERAGE - 1 + expit(over / _SOFTNESS)
        return float(weights @ pinball + stiffness @ logs**2), 2 * stiffness * logs - design.T @ (
            weights * slope
        )

    least = _LEAST if metric == "ttft_ms" else _LEAST_IN_DECODE
    bounds = [(np.log(least.get(name, 1e-3)), 3.0) for name in ("all", *TRAITS)]
    solved = minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds, method="L-BFGS-B")
    return {name: float(np.exp(log)) for name, log in zip(("all", *TRAITS), solved.x, strict=True)}
