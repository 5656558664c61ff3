"""Starting a deployment as its engine would: the limits, the memory budget and the replica."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

from tokroof.core.host_memory import HostMemory, host_memory
from tokroof.core.kv_cache import KVLayout, cache_needs, kv_layout
from tokroof.core.memory import Memory
from tokroof.core.memory_share import Budget, divide_memory
from tokroof.core.remarks import remark
from tokroof.core.replica import Limits, Overlap, Pools, Replica, StageWork
from tokroof.core.specs.cache import CacheNeeds
from tokroof.core.specs.deployment import Deployment, Stage
from tokroof.core.specs.engine import LARGEST_MEMORY_FRACTION, Engine, Graphs
from tokroof.core.specs.formats import CacheFormat
from tokroof.core.specs.load import Load
from tokroof.core.specs.model import Model, WeightBytes
from tokroof.core.work import count_work
from tokroof.units import plural, show_bytes

__all__ = ["LARGEST_MEMORY_FRACTION", "Server", "start_server"]

# Our cache's size is an estimate, so a batch limit that we choose uses this much of its blocks.
_SAFE_SHARE_OF_STATES = 0.75
# Where ranks would share the default token budget, we choose at least this much for each.
_LEAST_RANK_BUDGET = 1024


class Server(NamedTuple):
    """A deployment as it would start for one load.

    The limits and `capacity_requests` are one attention rank's, as most engines' flags are.
    """

    replica: Replica
    memory: Memory
    max_context: int
    token_budget: int
    max_seqs: int
    asked_seqs: int  # the stated or default limit, which recurrent states may have lowered
    memory_fraction: float
    default_memory_fraction: float  # the engine's own
    is_fraction_raised: bool  # the usual share was too small, and this one fits
    capacity_requests: float  # how many requests of the longest length the cache holds
    budget: Budget
    host: HostMemory | None
    prefill: "Server | None" = None  # a prefill worker; the rest is then a decode worker's

    @property
    def fits(self) -> bool:
        return self.memory.short_bytes == 0

    @property
    def is_near_state_limit(self) -> bool:
        """Whether a somewhat smaller cache would have too few states for the batch limit."""
        states = self.budget.states
        most = max(_SAFE_SHARE_OF_STATES * states.max_seqs, 1)
        return states.is_strict and self.replica.limits.max_seqs / self.replica.dp > most


def start_server(deployment: Deployment, load: Load) -> Server:
    """Start the deployment, with the engine's defaults for this load."""
    deployment = deployment.holding(load.total_tokens)
    engine, setup = deployment.engine, deployment.settled or deployment.setup
    setup.check_context(load)
    # Only these three facts of a load matter here, so most loads share one cached server.
    max_context = setup.max_context or load.total_tokens
    unchunked_prompt = 0 if engine.chunked_prefill else load.longest_prefill_tokens
    batch_size = load.batch if engine.in_process_batch and not engine.is_server else None
    start = _start_pools if deployment.disaggregation else _start
    return start(deployment, max_context, unchunked_prompt, batch_size)


@functools.lru_cache(maxsize=4096)
def _start_pools(
    deployment: Deployment, max_context: int, unchunked_prompt: int, batch_size: int | None
) -> Server:
    """A decode worker, with the prefill pool beside it. It fits only if both kinds do."""
    system = deployment.disaggregation
    assert system
    decode = _start(deployment, max_context, 0, batch_size)
    prefill = _start(system.prefill, max_context, unchunked_prompt, batch_size)
    worker, memory = prefill.replica, decode.memory
    pools = Pools(
        prefill_workers=system.prefill_workers,
        decode_workers=system.decode_workers,
        link_bytes_s=system.link_bytes_s,
        stages=worker.stages,
        pp=worker.pp,
        dp=worker.dp,
        limits=worker.limits,
        overlap=worker.overlap,
        kv_layout=worker.kv_layout,
        kv_cache_bytes=worker.kv_cache_bytes,
    )
    if decode.fits and not prefill.fits:
        shortfall = remark(
            "A prefill worker is {short} short on each GPU, where its weights take {weights}. "
            "Give it more GPUs with {prefill_tp} or {prefill_dp}.",
            short=show_bytes(prefill.memory.short_bytes),
            weights=show_bytes(prefill.memory.weight_bytes),
        )
        memory = dataclasses.replace(prefill.memory, shortfall=shortfall)
    replica = dataclasses.replace(decode.replica, pools=pools)
    return decode._replace(replica=replica, memory=memory, prefill=prefill)


@functools.lru_cache(maxsize=8192)
def _start(
    deployment: Deployment, max_context: int, unchunked_prompt: int, batch_size: int | None
) -> Server:
    setup, engine = deployment.settled or deployment.setup, deployment.engine
    tier = engine.tier(deployment.device)
    is_long_context = max_context > engine.chunked_prefill_above
    least_budget = engine.least_token_budget(deployment.model, text_only=setup.text_only)
    dp = deployment.layout.dp  # the set-up's limits are sums over the ranks
    default_budget = max(tier.token_budget, least_budget)
    if engine.splits_budget and dp > 1:
        default_budget = max(default_budget // dp, _LEAST_RANK_BUDGET)
    stated_budget = setup.token_budget and max(setup.token_budget // dp, 1)
    if engine.chunked_prefill or is_long_context:
        token_budget = stated_budget or default_budget
    elif stated_budget:
        token_budget = max(stated_budget, unchunked_prompt)
    else:
        token_budget = engine.unchunked_budget(default_budget, unchunked_prompt, max_context)

    needs = cache_needs(deployment, max_context=max_context, token_budget=token_budget)
    stated_seqs = setup.max_seqs and max(setup.max_seqs // dp, 1)
    default_seqs = engine.default_max_seqs(deployment.model, deployment.device, dp)
    asked_seqs = stated_seqs or batch_size or default_seqs
    budget = divide_memory(deployment, needs, asked_seqs, unchunked_prompt)
    max_seqs = asked_seqs
    if not budget.states.is_strict:
        max_seqs = max(int(min(budget.states.max_seqs, asked_seqs)), 1)
    elif not setup.max_seqs and asked_seqs > _SAFE_SHARE_OF_STATES * budget.states.max_seqs:
        max_seqs, budget = _lowered(deployment, needs, asked_seqs) or (asked_seqs, budget)

    plan, host = budget.plan, host_memory(deployment, max_context)
    capacity_requests, kv_cache_bytes = plan.requests(budget.cache_bytes), budget.cache_bytes
    if host and host.requests < capacity_requests:
        capacity_requests, kv_cache_bytes = host.requests, host.requests * plan.request_bytes
    speculation = deployment.speculation
    draft = speculation and _start(speculation.draft, max_context, unchunked_prompt, batch_size)
    replica = _replica(
        deployment,
        draft=draft.replica if draft else None,
        token_budget=token_budget,
        max_seqs=max_seqs,
        is_long_context=is_long_context,
        kv_layout=kv_layout(deployment, plan),
        kv_cache_bytes=kv_cache_bytes,
    )
    return Server(
        replica=replica,
        memory=_memory(deployment, budget, host, min(max_seqs, token_budget)),
        max_context=max_context,
        token_budget=token_budget,
        max_seqs=max_seqs,
        asked_seqs=asked_seqs,
        memory_fraction=budget.fraction,
        default_memory_fraction=budget.default_fraction,
        is_fraction_raised=budget.is_raised,
        capacity_requests=capacity_requests,
        budget=budget,
        host=host,
    )


def _lowered(deployment: Deployment, needs: CacheNeeds, default: int) -> tuple[int, Budget] | None:
    """The highest batch limit that keeps clear of the number of states, if any does.

    A lower limit also leaves more memory for them, so it is found by bisection.
    """
    alone = divide_memory(deployment, needs, 1, 0)
    if alone.states.max_seqs < 1:
        return None
    best, high = (1, alone), min(default, int(alone.states.max_seqs) + 1)
    while high - best[0] > 1:
        middle = (best[0] + high) // 2
        tried = divide_memory(deployment, needs, middle, 0)
        is_safe = middle <= _SAFE_SHARE_OF_STATES * tried.states.max_seqs
        is_as_usual = tried.fraction <= tried.usual_fraction or alone.is_raised
        if is_safe and tried.holds_a_request and (is_as_usual or deployment.setup.memory_fraction):
            best = (middle, tried)
        else:
            high = middle
    return best


def _memory(
    deployment: Deployment, budget: Budget, host: HostMemory | None, max_seqs: int
) -> Memory:
    """The parts of the fullest GPU's memory, and the first thing that is short."""
    used, plan, states = budget.used, budget.plan, budget.states
    short_bytes = max(budget.needed_bytes - budget.cache_bytes, 0)
    shortfall = None
    if short_bytes and budget.needed_bytes > plan.least_cache_bytes:
        shortfall = remark(
            "It is {short} short. The stated cache ({kv_capacity}) takes {needed}, beside "
            "{weights} of weights.",
            short=show_bytes(short_bytes),
            needed=show_bytes(budget.needed_bytes),
            weights=show_bytes(used.weight_bytes),
        )
    if not short_bytes and states.max_seqs < (max_seqs if states.is_strict else 1):
        if states.is_strict:
            short_bytes = (max_seqs - states.max_seqs) * plan.seq_bytes
        else:
            short_bytes = (1 / states.max_seqs - 1) * (budget.cache_bytes + states.own_bytes)
        shortfall = remark(
            "{title} needs room for a recurrent state for each of {requests} ({max_seqs}), and "
            "has room for {room:,}. It is {short} short.",
            title=deployment.engine.title,
            requests=plural(max_seqs if states.is_strict else 1, "request"),
            room=int(states.max_seqs),
            short=show_bytes(short_bytes),
        )
    if not short_bytes and host and host.short_bytes:
        short_bytes = host.short_bytes
        shortfall = remark(
            "It is {short} short of system memory. The CPU's part takes {needed}, and the "
            "operating system leaves {usable} ({ram}).",
            short=show_bytes(short_bytes),
            needed=show_bytes(host.needed_bytes),
            usable=show_bytes(host.usable_bytes),
        )
    return Memory(
        total_bytes=used.total_bytes,
        weight_bytes=used.weight_bytes,
        runtime_bytes=used.activation_bytes + used.resident_bytes + states.own_bytes,
        unused_bytes=used.free_bytes - budget.cache_bytes - states.own_bytes,
        cache_bytes=budget.cache_bytes,
        request_bytes=plan.request_bytes,
        short_bytes=short_bytes,
        shortfall=shortfall,
    )


@functools.lru_cache(maxsize=8192)
def _replica(
    deployment: Deployment,
    *,
    draft: Replica | None,
    token_budget: int,
    max_seqs: int,
    is_long_context: bool,
    kv_layout: KVLayout,
    kv_cache_bytes: float,
) -> Replica:
    engine, layout, speculation = deployment.engine, deployment.layout, deployment.speculation
    draft_tokens = deployment.draft_tokens
    graphs = Graphs(0, 0)
    if not deployment.setup.eager:
        graphs = engine.graphs(
            deployment.device,
            tp=layout.tp,
            pp=layout.pp,
            max_seqs=max_seqs,
            draft_tokens=draft_tokens,
        )
    if not engine.has_prefill_graphs(deployment.model, deployment.device):
        graphs = graphs._replace(prefill_tokens=0)
    # A server's pipeline has a step in flight on every stage.
    steps_in_flight = layout.pp if deployment.coefficients.pipeline_overlap else 1
    decodes_use_budget = engine.mixed_batch or layout.dp == 1
    limits = Limits(
        token_budget=token_budget * steps_in_flight * layout.dp,
        max_seqs=(min(max_seqs, token_budget) if decodes_use_budget else max_seqs) * layout.dp,
        # While one rank prefills, the others decode in the same step, unless there is a draft.
        mixed_batch=engine.mixed_batch or is_long_context or (layout.dp > 1 and not speculation),
        decodes_use_budget=decodes_use_budget,
        ranks_in_turn=engine.ranks_in_turn,
        chunked_prefill=engine.chunked_prefill or is_long_context,
        in_process_batch=engine.in_process_batch,
        max_graph_seqs=graphs.decode_seqs,
        max_graph_tokens=graphs.prefill_tokens,
        max_vector_tokens=engine.max_vector_tokens,
    )
    if draft and speculation and speculation.block:  # its one pass carries a request's whole block
        draft = dataclasses.replace(
            draft, block=speculation.block, num_draft_tokens=draft_tokens - 1
        )
    has_overlap = deployment.setup.batch_overlap
    return Replica(
        stages=_stage_work(
            deployment.model, deployment.stored, deployment.cache, engine, deployment.stages
        ),
        pp=layout.pp,
        limits=limits,
        kv_layout=kv_layout,
        kv_cache_bytes=kv_cache_bytes,
        coefficients=deployment.coefficients,
        draft=draft,
        num_draft_tokens=draft_tokens,
        accept_length=speculation.accept_length if speculation else 1,
        dp=layout.dp,
        overlap=Overlap(least_tokens=engine.overlap_tokens) if has_overlap else None,
    )


@functools.lru_cache(maxsize=4096)
def _stage_work(
    model: Model, stored: WeightBytes, cache: CacheFormat, engine: Engine, stages: tuple[Stage, ...]
) -> tuple[StageWork, ...]:
    """Neighbouring stages that are alike are timed as one."""
    by_kind = itertools.groupby(stages, lambda each: (each.peaks, each.tp, each.ep, each.offload))
    runs = [list(run) for _, run in by_kind]
    return tuple(
        StageWork(
            work=count_work(model, stored, cache, engine, run, is_last=run is runs[-1]),
            peaks=run[0].peaks,
            offload=run[0].offload,
            fabric=run[0].fabric,
        )
        for run in runs
    )
