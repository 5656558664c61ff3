"""Benchmark results made up from the predictor, for the tests of diagnose and calibrate."""

import runpy
from pathlib import Path
from types import SimpleNamespace

from tokroof.analysis.estimate import estimate
from tokroof.benchmark.measurements import Point, gather
from tokroof.core.specs.load import Load

SCRIPT = Path(__file__).parents[1] / "scripts" / "score_checks.py"
checks = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def point(model, gpu, users, setup=None, *, slower=1, lengths=(512, 256), **more):
    """A level of a server that is `slower` times slower than predicted."""
    load = {"input_tokens": lengths[0], "output_tokens": lengths[1], "users": users}
    load["requests"] = 8 * users
    e = estimate(model, gpu, Load(**load), setup)
    speeds = {"ttft_ms": e.ttft_ms * slower, "tpot_ms": e.tpot_ms * slower}
    return Point(**load | speeds | {"total_tok_s": e.total_tok_s / slower} | more)


def results(*points):
    return gather("made up", points, ())


def vllm_text(p, *, with_load=True):
    """A point as `vllm bench serve` prints it."""
    return f"""\
============ Serving Benchmark Result ============
Successful requests:                     {p.requests}
{f"Maximum request concurrency:             {p.users}" * with_load}
Total input tokens:                      {p.requests * p.input_tokens}
Total generated tokens:                  {p.requests * p.output_tokens}
Output token throughput (tok/s):         {p.total_tok_s:.2f}
Mean TTFT (ms):                          {p.ttft_ms:.2f}
Mean TPOT (ms):                          {p.tpot_ms:.2f}
==================================================
"""
