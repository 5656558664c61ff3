"""The working behind an estimate: each operation of a step, with its numbers."""

from tokroof.core.batching import Served, decode_step, front_end_s, tpot_parts
from tokroof.core.estimate import Estimate
from tokroof.core.frozen import frozen
from tokroof.core.memory import Memory
from tokroof.core.ops import Limit, OpTime
from tokroof.core.predict import lone_prefill
from tokroof.core.replica import Replica
from tokroof.core.server import Server, start_server
from tokroof.core.serving import serve
from tokroof.core.step import Step, bottleneck
from tokroof.errors import InputError
from tokroof.units import show_ms, show_number


@frozen(slots=True, kw_only=True)
class Term:
    """One part of a step's time."""

    name: str
    ms: float
    bound: str
    formula: str


@frozen(slots=True, kw_only=True)
class StepWorking:
    """One step on one GPU. The terms add up to `ms`."""

    tokens: float
    ms: float
    bottleneck: str
    terms: tuple[Term, ...]
    bytes: float  # weights and cache read
    flops: float
    peak_bytes_s: float
    peak_flops: float  # in the weight format's arithmetic
    bandwidth_share: float  # of the peak, over the whole step
    compute_share: float


@frozen(slots=True, kw_only=True)
class PoolsWorking:
    """A request's way through a disaggregated system. The times add up to the estimate's TTFT."""

    front_end_ms: float
    prefill_wait_ms: float
    prefill_ms: float
    transfer_ms: float
    transfer_bytes: float  # that one GPU sends
    decode_wait_ms: float
    full_prefill: StepWorking  # a busy prefill worker's step, which sets that pool's rate
    full_decode: StepWorking  # and likewise a full decode worker's
    prefill_memory: Memory  # of one GPU of a prefill worker


@frozen(slots=True, kw_only=True)
class Working:
    """A step of one prompt alone, and a decode step of the running batch.

    `decode_ms` and `others_prefill_ms` add up to the estimate's TPOT.
    """

    prefill: StepWorking
    decode: StepWorking
    decode_ms: float = 0  # a token's share of the decode step
    others_prefill_ms: float = 0  # what other users' prompts add to each token
    pools: PoolsWorking | None = None


def explain(result: Estimate) -> Working:
    """Show the working of an estimate that fits."""
    if result.running is None:
        raise InputError(f"{result.model} doesn't fit, so it has no steps; try one of its fixes.")
    server = start_server(result.deployment, result.load)
    replica = server.replica
    served = serve(replica, result.load)
    chunk, prefill = lone_prefill(replica, served.lengths)
    decode_s, others_prefill_s = tpot_parts(replica, served)
    return Working(
        prefill=_step_working(replica.prefill_worker, prefill, chunk),
        decode=_step_working(replica, served.decode, max(served.batch_size, 1)),
        decode_ms=decode_s * 1e3,
        others_prefill_ms=others_prefill_s * 1e3,
        pools=_pools_working(server, served),
    )


def _pools_working(server: Server, served: Served) -> PoolsWorking | None:
    replica, pools = server.replica, served.pools
    if not (pools and replica.pools and server.prefill):
        return None
    way_s = pools.prefill_wait_s + pools.prefill_s + pools.transfer_s + pools.decode_wait_s
    front_s = front_end_s(replica, served.lengths)
    # For people, the latency is settled by Little's law, and the rest of it is a queue.
    rest_s = served.ttft_s - front_s - way_s
    at_prefill_s = rest_s if pools.limit == "prefill" else 0
    prefill_wait_s = max(pools.prefill_wait_s + at_prefill_s, 0)
    decode_wait_s = served.ttft_s - front_s - prefill_wait_s - pools.prefill_s - pools.transfer_s
    slots = served.max_running / replica.pools.decode_workers
    return PoolsWorking(
        front_end_ms=front_s * 1e3,
        prefill_wait_ms=prefill_wait_s * 1e3,
        prefill_ms=pools.prefill_s * 1e3,
        transfer_ms=pools.transfer_s * 1e3,
        transfer_bytes=pools.transfer_bytes,
        decode_wait_ms=decode_wait_s * 1e3,
        full_prefill=_step_working(replica.prefill_worker, served.prefill, pools.full_chunk),
        full_decode=_step_working(replica, decode_step(replica, served.lengths, slots), slots),
        prefill_memory=server.prefill.memory,
    )


def _step_working(replica: Replica, step: Step, tokens: float) -> StepWorking:
    # The operations that both read and compute come first, and then the rest by their limit.
    order = [None, *Limit]
    ops = sorted((op for op in step.ops if op.seconds > 0), key=lambda op: order.index(op.limit))
    read_bytes = sum(op.bytes for op in ops if op.limit is None)
    flops = sum(op.flops for op in ops if op.limit is None)
    peaks = replica.stages[0].peaks
    peak_flops = peaks.half_flops * max(peaks.dense_speedup, peaks.expert_speedup)
    return StepWorking(
        tokens=tokens,
        ms=step.seconds * 1e3,
        bottleneck=bottleneck(step.seconds_by_limit()),
        terms=tuple(
            Term(name=op.name, ms=op.seconds * 1e3, bound=str(op.bound), formula=_formula(op))
            for op in ops
        ),
        bytes=read_bytes,
        flops=flops,
        peak_bytes_s=peaks.bandwidth_bytes_s,
        peak_flops=peak_flops,
        bandwidth_share=read_bytes / step.seconds / peaks.bandwidth_bytes_s,
        compute_share=flops / step.seconds / peak_flops,
    )


def _formula(op: OpTime) -> str:
    """How an operation's time follows from its size."""
    match op.limit:
        case None:
            sides = []
            if op.bytes and op.read_s:
                sides.append(f"read {_transfer(op.bytes, op.read_s)} = {show_ms(op.read_s * 1e3)}")
            if op.flops and op.compute_s:
                sides.append(
                    f"{_arithmetic(op.flops, op.compute_s)} = {show_ms(op.compute_s * 1e3)}"
                )
            return "; ".join(sides)
        case Limit.COMPUTE:
            return _arithmetic(op.flops, op.seconds)
        case Limit.BANDWIDTH | Limit.OFFLOAD:
            return f"move {_transfer(op.bytes, op.seconds)}"
        case Limit.INTERCONNECT:
            payload_kb = show_number(op.bytes / op.repeats / 1e3)
            each_us = show_number(op.seconds / op.repeats * 1e6)
            return f"{op.repeats:.0f} exchanges of {payload_kb} kB x {each_us} us"
        case Limit.OVERHEAD:
            layer_us = show_number(op.compute_s / op.repeats * 1e6)
            host_ms = max(op.seconds - op.compute_s, 0) * 1e3
            return f"{op.repeats:g} layers x {layer_us} us + {show_ms(host_ms)} on the host"
        case Limit.DRAFT if op.repeats == 1:
            return "one pass of the draft"
        case Limit.DRAFT:
            return f"up to {op.repeats:g} passes of the draft"


def _transfer(size: float, seconds: float) -> str:
    return f"{show_number(size / 1e9)} GB / {show_number(size / seconds / 1e9)} GB/s"


def _arithmetic(flops: float, seconds: float) -> str:
    return (
        f"compute {show_number(flops / 1e9)} GFLOP / {show_number(flops / seconds / 1e12)} TFLOPS"
    )
