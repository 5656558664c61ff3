"""The operations of a stage that keeps some of its weights in system memory."""

from tokroof.core.arithmetic import soft_max
from tokroof.core.ops import ATTENTION, DENSE, EXPERTS, Batch, Limit, OpTime
from tokroof.core.replica import Gpu
from tokroof.core.specs.deployment import Offload

# No measurement has been fitted to these three, so they are guesses.
_CPU_BANDWIDTH_SHARE = 0.7
_CPU_MATMUL_SHARE = 0.5
_COPY_SHARE = 0.4  # of PCIe's peak, from pageable memory

_COPY_FROM_TOKENS = 32  # from this size, llama.cpp copies the weights to the GPU for each step


def split_with_cpu(gpu: Gpu, offload: Offload, batch: Batch, ops: list[OpTime]) -> list[OpTime]:
    """The GPU's part of these operations, and one more for the offloaded part.

    In a small step the CPU computes with its own weights. In a large one the GPU does all the
    arithmetic, and waits for those weights to cross PCIe.
    """
    xp = gpu.xp
    shares = {
        DENSE: offload.layer_share,
        ATTENTION: offload.layer_share,
        EXPERTS: offload.expert_share,
    }
    size = sum(shares.get(op.name, 0) * op.bytes for op in ops)
    flops = sum(shares[op.name] * op.flops for op in ops if op.name in (DENSE, EXPERTS))
    read_s = size / (offload.bandwidth_bytes_s * _CPU_BANDWIDTH_SHARE)
    compute_s = flops / (offload.flops * _CPU_MATMUL_SHARE)
    cpu_s = soft_max(read_s, compute_s, gpu.coefficients.knee)
    copy_s = size / (offload.link_bytes_s * _COPY_SHARE)

    on_cpu = batch.num_tokens < _COPY_FROM_TOKENS
    on_gpu = [op.scaled(xp.where(on_cpu, 1 - shares.get(op.name, 0), 1)) for op in ops]
    seconds = xp.where(on_cpu, cpu_s, copy_s)
    return [*on_gpu, OpTime("CPU layers", size, flops, seconds, limit=Limit.OFFLOAD)]
