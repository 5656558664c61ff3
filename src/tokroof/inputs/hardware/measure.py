"""Time the two operations that set a model's speed: streaming weights, and multiplying them."""

import time
from collections.abc import Callable
from typing import Any

from tokroof.errors import InputError, TokroofError
from tokroof.units import GIB

_ROW = 4096
_STREAMED_BYTES = GIB  # past any processor's cache
_CPU_SIDE, _GPU_SIDE = 1536, 4096


def _best_s(work: Callable[[], object], budget_s: float) -> float:
    """The best of several runs: other programs can only slow one down."""
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget_s:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def _rates(
    fill: Callable[[int, int], Any],
    wait: Callable[[], object],
    *,
    item_bytes: int,
    side: int,
    repeats: int,
    memory_bytes: float,
    budget_s: float,
) -> dict[str, float]:
    def product_s(left: Any, right: Any) -> float:
        def work() -> None:
            for _ in range(repeats):  # queued together, so that waiting costs little
                left @ right
            wait()

        return _best_s(work, budget_s / 2) / repeats

    # One token times a weight matrix reads each weight once, as a decode step does.
    rows = int(min(_STREAMED_BYTES, memory_bytes / 8)) // (_ROW * item_bytes)
    stream_s = product_s(fill(1, _ROW), fill(rows, _ROW).T)
    matmul_s = product_s(fill(side, side), fill(side, side))
    return {
        "measured_gb_s": float(f"{rows * _ROW * item_bytes / stream_s / 1e9:.3g}"),
        "measured_tflops": max(float(f"{2 * side**3 / matmul_s / 1e12:.3g}"), 0.001),
    }


def measure_cpu(memory_bytes: float, budget_s: float) -> dict[str, float]:
    """Achieved rates in FP32, in which CPUs compute 16-bit models."""
    import numpy as np

    return _rates(
        lambda rows, columns: np.full((rows, columns), 0.01, np.float32),
        lambda: None,
        item_bytes=4,
        side=_CPU_SIDE,
        repeats=1,
        memory_bytes=memory_bytes,
        budget_s=budget_s,
    )


def measure_tensors(
    torch: Any, device: str, memory_bytes: float, budget_s: float, side: int = _GPU_SIDE
) -> dict[str, float]:
    """Achieved FP16 rates on a torch device. The data is random: constants draw less power."""
    backend = getattr(torch, device.partition(":")[0])
    return _rates(
        lambda rows, columns: torch.randn(rows, columns, dtype=torch.float16, device=device),
        lambda: backend.synchronize() if device == "mps" else backend.synchronize(device),
        item_bytes=2,
        side=side,
        repeats=10,
        memory_bytes=memory_bytes,
        budget_s=budget_s,
    )


def measure_gpu(name: str, memory_bytes: float, budget_s: float) -> dict[str, float]:
    """Achieved rates on the GPU with the most memory."""
    try:
        import torch
    except ImportError as error:
        raise InputError(f"Timing {name} needs torch; run pip install 'tokroof[gpu]'.") from error
    if torch.cuda.is_available():  # ROCm builds answer to this name too
        sizes = [
            torch.cuda.get_device_properties(index).total_memory
            for index in range(torch.cuda.device_count())
        ]
        device = f"cuda:{sizes.index(max(sizes))}"
    elif torch.backends.mps.is_available():
        device = "mps"
    else:
        raise InputError(f"This torch can't use {name}; install a build of torch for that GPU.")
    try:
        return measure_tensors(torch, device, memory_bytes, budget_s)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0][:120]
        raise TokroofError(f"Timing {name} failed ({cause}); stop its other programs.") from error
