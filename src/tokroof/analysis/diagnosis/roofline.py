"""What the hardware allows at best."""

import dataclasses

from tokroof.core.closed_loop import Lengths
from tokroof.core.limits import least_token_s, perfect
from tokroof.core.open_loop import serve
from tokroof.core.predict import predict
from tokroof.core.server import assemble
from tokroof.core.specs.load import MAX_USERS, Load
from tokroof.engines.resolve import Deployment

_MARGIN = 1.1  # for boost clocks, on-chip caches and the clocks of a short run


def limit_tok_s(d: Deployment, load: Load, speed: str) -> float:
    """`user_tok_s` or `total_tok_s` under software that wastes nothing, all on the GPU."""
    served = serve(dataclasses.replace(perfect(assemble(d, load).machine), offload=None), load)
    return served.output_tok_s if speed == "total_tok_s" else 1 / served.tpot_s


def is_impossible(d: Deployment, load: Load, measured: dict[str, float]) -> bool:
    """Whether no scheduler, setting or routing of experts could give these speeds.

    Only speculation, which yields several tokens a read, or a prefix cache could.
    """
    server = assemble(d, load)
    m = perfect(server.machine)
    if m.draft:  # the acceptance is a guess, so grant every drafted token
        m = dataclasses.replace(m, yield_tokens=m.draft_tokens + 1)
    if measured.get("tpot_ms", 1e99) * _MARGIN < 1e3 * least_token_s(m, Lengths.of(load).context):
        return True
    free_bytes = server.memory.total_bytes - server.memory.weight_bytes
    users = min(
        load.users or load.batch or (MAX_USERS if load.rate else 1), load.requests or MAX_USERS
    )
    policy = dataclasses.replace(
        m.policy, max_seqs=users, token_budget=max(m.policy.token_budget, 4 * users),
        cache_bytes=free_bytes, mixes=True, chunks=True,
    )  # fmt: skip
    # Every token picks the same experts, and GeForce cards may accumulate in 16 bits.
    m = dataclasses.replace(
        m,
        policy=policy,
        offload=None,
        k=dataclasses.replace(m.k, routing_exponent=0),
        peaks=dataclasses.replace(
            m.peaks, half_flops=max(m.peaks.half_flops, d.device.fp16_flops or 0)
        ),
    )
    steady = dataclasses.replace(load, users=users, rate=None, batch=None, requests=None)
    return measured.get("total_tok_s", 0) > _MARGIN * serve(m, steady).output_tok_s


def plausible_users(d: Deployment, load: Load, total_tok_s: float) -> int | None:
    """The number of users at which this would be an ordinary total, if there is one."""
    lengths = dataclasses.replace(load, rate=None, batch=None, requests=None)
    within = None
    for users in sorted({round(2 ** (step / 8)) for step in range(8, 8 * 14)}):
        expected = predict(d, dataclasses.replace(lengths, users=users))
        if not expected.total_tok_s:
            break
        if expected.total_tok_s >= total_tok_s:
            return users
        if within is None and expected.ranges["total_tok_s"][1] >= total_tok_s:
            within = users
        if (expected.queued or 0) >= 1:
            break
    return within
