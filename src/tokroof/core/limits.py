"""What limits a step, and the roofline that no software can pass."""

import dataclasses

from tokroof.core.replica import Machine
from tokroof.core.step import Step
from tokroof.inputs.constants import Coefficients

# Every share at its peak, every overhead gone, reading and arithmetic overlapped.
_PERFECT = dataclasses.replace(
    Coefficients(**{field.name: 0.0 for field in dataclasses.fields(Coefficients)}),
    bandwidth_share=1,
    core_bytes_s=1e18,
    matmul_share=1,
    vector_share=1,
    knee=16,
    expert_bandwidth_share=1,
    expert_matmul_share=1,
    cache_bandwidth_share=1,
    decode_attention_share=1,
    padded_group=1,
    prefill_attention_share=1,
    link_share=1,
    pipeline_overlap=1,
    bunch_tokens=1,
    reserve_share=0.5,
)


def perfect(machine: Machine) -> Machine:
    """The same hardware and limits under software that wastes nothing."""
    k = dataclasses.replace(_PERFECT, routing_exponent=machine.k.routing_exponent)
    return dataclasses.replace(machine, k=k, draft=machine.draft and perfect(machine.draft))


def least_token_s(m: Machine, context_tokens: float) -> float:
    """The time to read one token's weights and cache at the datasheet's bandwidth."""
    w = m.work
    cache = w.full_cache_bytes * context_tokens + w.window_cache_bytes * min(
        context_tokens, w.window
    )
    read = w.dense_bytes + w.chosen * w.expert_bytes + w.head_bytes + cache
    return read / m.peaks.bandwidth / m.yield_tokens


def time_by_limit(s: Step) -> dict[str, float]:
    """A step's seconds by what bounds them. Each term counts under its slower side."""
    read_s, math_s = s.activations_s, 0.0
    for time_s, term_read_s, term_math_s in s.overlapped:
        if term_read_s >= term_math_s:
            read_s += time_s
        else:
            math_s += time_s
    return {
        "memory bandwidth": read_s,
        "compute": math_s,
        "interconnect": s.link_s,
        "overhead": s.overhead_s,
        "CPU offload": s.cpu_s,
        "draft model": s.draft_s,
    }


def bottleneck(s: Step) -> str:
    """The limit under which most of a step's time goes."""
    times = time_by_limit(s)
    return max(times, key=times.__getitem__)
