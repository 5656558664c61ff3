"""What `--explain` adds: each step's terms, and where the time and the memory go."""

from tokroof.analysis.explain import PoolsWorking, StepWorking, Working
from tokroof.core.estimate import Estimate
from tokroof.report.document import Block, Grid, Text
from tokroof.units import plural, show_bytes, show_ms, show_number

_BUSIEST_RANK = (
    "A step's tokens are those of all ranks. The terms are the busiest rank's, for which the "
    "others wait. One prompt is all one rank's work, but for its experts."
)


def _step_blocks(phase: str, step: StepWorking, draft_tokens: int = 0) -> list[Block]:
    drafted = f", and {draft_tokens} drafted for each" if draft_tokens else ""
    title = f"{phase} step of {plural(round(step.tokens), 'token')}{drafted}: {show_ms(step.ms)}"
    rows = [[term.name, show_number(term.ms), term.bound, term.formula] for term in step.terms]
    gb_s, tflops = show_number(step.peak_bytes_s / 1e9), show_number(step.peak_flops / 1e12)
    return [
        Text(title, "heading"),
        Grid(["Term", "ms", "Bound by", "Working, for one GPU"], rows, "lrll"),
        Text(
            f"It reaches {step.bandwidth_share:.0%} of the peak {gb_s} GB/s and "
            f"{step.compute_share:.1%} of the peak {tflops} TFLOPS."
        ),
    ]


def working_blocks(estimate: Estimate, working: Working) -> list[Block]:
    """The working of one estimate."""
    memory, is_mixed = estimate.memory, estimate.deployment.device.is_mixed
    sizes = {
        "Total": memory.total_bytes,
        "- outside the engine's share": memory.unused_bytes,
        "- weights": memory.weight_bytes,
        "- the engine itself": memory.runtime_bytes,
        "= KV cache": memory.cache_bytes,
        "One request takes": memory.request_bytes,
    }
    tpot = {
        "A token's share of a decode step": working.decode_ms,
        "+ other users' prefills": working.others_prefill_ms,
        "= time per token": working.decode_ms + working.others_prefill_ms,
    }
    return [
        *_step_blocks("Prefill", working.prefill),
        *_step_blocks("Decode", working.decode, estimate.deployment.draft_tokens),
        Text("Reading and computing overlap: a term takes a little longer than the slower one."),
        *([Text(_BUSIEST_RANK)] if estimate.dp > 1 else []),
        *(_pool_blocks(estimate, working.pools) if working.pools else []),
        Text("Time per token", "heading"),
        Grid([], [[label, show_ms(ms)] for label, ms in tpot.items()]),
        Text(f"Memory of {'the mean' if is_mixed else 'one'} GPU", "heading"),
        Grid([], [[label, show_bytes(size)] for label, size in sizes.items()]),
    ]


def _pool_blocks(estimate: Estimate, working: PoolsWorking) -> list[Block]:
    """Where TTFT goes, and how each pool's rate follows from its steps."""
    way = {
        "The front end": working.front_end_ms,
        "+ waiting for a prefill worker": working.prefill_wait_ms,
        "+ the prefill": working.prefill_ms,
        f"+ handing over {show_bytes(working.transfer_bytes)} of cache a GPU": working.transfer_ms,
        "+ waiting for a decode worker": working.decode_wait_ms,
        "= time to first token": estimate.ttft_ms or 0,
    }
    pools = {
        "Prefill": (working.full_prefill, "token", estimate.prefill_workers),
        "Decode": (working.full_decode, "request", estimate.decode_workers),
    }
    rates = (estimate.prefill_pool_rate or 0, estimate.decode_pool_rate or 0)
    rows = [
        [
            name,
            f"{plural(round(step.tokens), unit)} in {show_ms(step.ms)}",
            step.bottleneck,
            f"{workers} x {show_number(rate / workers)} = {show_number(rate)}",
        ]
        for (name, (step, unit, workers)), rate in zip(pools.items(), rates, strict=True)
    ]
    return [
        Text("Time to first token", "heading"),
        Grid([], [[label, show_ms(ms)] for label, ms in way.items()]),
        Text("What each pool sustains", "heading"),
        Grid(["Pool", "A worker's full step", "Bound by", "Requests/s"], rows, "lllr"),
    ]
