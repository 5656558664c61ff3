"""How often the simulator's mean TPOT is inside the estimate's range, on seeded set-ups.

python scripts/score_agreement.py 1000
"""

import dataclasses
import math
import random
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from tokroof import InputError, Load, Setup, estimate, simulate

MODELS = (
    "llama-3.1-8b llama-3.2-1b qwen3-8b qwen3-32b qwen3-30b-a3b gpt-oss-20b gemma-3-12b "
    "deepseek-v2-lite qwen3.5-9b qwen3-0.6b"
)
SERVERS = ("vllm", "sglang", "trtllm")
ENGINES = (*SERVERS, "llamacpp", "mlx", "transformers")
GPUS = ("h100", "h200", "b200", "a100", "l4", "l40s", "4090")
MACS = ("m4-max", "m2-ultra")
LEAST_CACHED_REQUESTS = 10  # with varied lengths, a smaller cache refuses the long requests


class Outcome(NamedTuple):
    engine: str
    ratio: float  # of the estimate's TPOT to the simulator's
    is_inside: bool


def log_uniform(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def draw_estimate(rng):
    """An estimate that fits, for users in flight or for 10 to 90% of the rate that it sustains."""
    while True:
        engine = rng.choice(ENGINES)
        model, gpu = rng.choice(MODELS.split()), rng.choice(MACS if engine == "mlx" else GPUS)
        setup = Setup(
            engine=engine,
            gpu_count=rng.choice([1, 1, 2, 4]) if engine in SERVERS else 1,
            engine_date=rng.choice([None, None, None, "2024-10"]),
        )
        lengths = Load(
            input_tokens=log_uniform(rng, 32, 8000),
            output_tokens=log_uniform(rng, 16, 1500),
            lengths=rng.choice(["fixed", "uniform", "lognormal"]),
        )
        try:
            probe = estimate(model, gpu, dataclasses.replace(lengths, rate=1.0), setup)
        except InputError:
            continue
        least = 1 if lengths.lengths == "fixed" else LEAST_CACHED_REQUESTS
        if probe.fits and probe.kv_capacity_requests >= least:
            rate, users = rng.uniform(0.1, 0.9) * probe.max_rate, log_uniform(rng, 2, 256)
            load = dataclasses.replace(lengths, **rng.choice([{"rate": rate}, {"users": users}]))
            return estimate(model, gpu, load, setup)


def try_seed(seed):
    expected = draw_estimate(random.Random(seed))
    deployment = expected.deployment
    requests = int(min(max(1500, 30 * expected.running), 20_000))
    load = dataclasses.replace(expected.load, requests=requests)
    tpot_ms = simulate(deployment.model, deployment.device, load, deployment.setup).tpot_ms.mean
    low, high = expected.ranges["tpot_ms"]
    return Outcome(expected.engine, expected.tpot_ms / tpot_ms, low <= tpot_ms <= high)


def main(count):
    with ProcessPoolExecutor() as pool:
        outcomes = list(pool.map(try_seed, range(count), chunksize=10))
    for engine in (*ENGINES, "all"):
        own = [each for each in outcomes if engine in (each.engine, "all")]
        inside = statistics.fmean(each.is_inside for each in own)
        gap = statistics.median(abs(each.ratio - 1) for each in own)
        print(f"{engine:13} {len(own):5} set-ups, {inside:.1%} inside, median gap {gap:.1%}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
