"""From a deployment and a load to a `Machine` with its memory budget."""

import functools
from typing import NamedTuple

from tokroof.core import memory
from tokroof.core.memory import Memory
from tokroof.core.replica import Machine, Offload, Peaks, Policy, Work
from tokroof.core.specs.load import Load
from tokroof.core.work import choose_peaks, count_offload, count_work
from tokroof.engines.resolve import Deployment


class Server(NamedTuple):
    """A deployment as it would start for one load."""

    machine: Machine
    memory: Memory
    max_context: int
    token_budget: int
    max_seqs: int
    memory_fraction: float
    raised_from: float | None  # the default share, where that was too small and this one fits

    @property
    def fits(self) -> bool:
        return self.memory.short_bytes == 0

    @property
    def capacity_requests(self) -> float:
        """How many requests of the longest length the cache holds."""
        return max(self.memory.cache_bytes, 0) / self.memory.request_bytes


class _Parts(NamedTuple):
    work: Work
    peaks: Peaks
    offload: Offload | None
    weight_bytes: float
    cache_rates: tuple[float, float, float, float]


@functools.lru_cache(maxsize=8192)
def _parts(d: Deployment) -> _Parts:
    weights, rates = memory.resident_weight_bytes(d), memory.cache_rates(d)
    return _Parts(count_work(d), choose_peaks(d), count_offload(d), weights, rates)


def assemble(deployment: Deployment, load: Load) -> Server:
    """Start the deployment with the engine's defaults for this load."""
    max_context = deployment.setup.max_context or load.total_tokens
    deployment.setup.check_context(load)
    unsplit = 0 if deployment.engine.chunks else load.input_tokens
    slots = load.batch if deployment.engine.whole_batch else None
    return _assemble(deployment, max_context, unsplit, slots)


@functools.lru_cache(maxsize=8192)
def _assemble(d: Deployment, max_context: int, unsplit_tokens: int, slots: int | None) -> Server:
    setup, engine, parts, k = d.setup, d.engine, _parts(d), d.coefficients
    tier = engine.tier(d.device)
    max_seqs = setup.max_seqs or (slots if slots and not engine.server else tier.max_seqs)
    chunks = engine.chunks or max_context > engine.chunks_above
    token_budget = setup.token_budget or tier.token_budget
    if not chunks:  # the budget must hold a whole prompt, and old vLLM sizes it for the longest
        longest = engine.name == "vllm" and not setup.token_budget
        token_budget = max(token_budget, max_context if longest else unsplit_tokens)
    step_tokens = token_budget if engine.server else min(token_budget, max_context * max_seqs)
    if engine.name == "transformers":  # it reserves nothing: a step takes what its prompts need
        step_tokens = unsplit_tokens
    activations, resident = memory.runtime_bytes(d, k, step_tokens, max_seqs, max_context)

    full, windowed, window, state = parts.cache_rates
    request_bytes = full * max_context + windowed * min(max_context, window) + state
    share = setup.memory_fraction or memory.default_share(d, token_budget, activations)
    cache = memory.cache_bytes(d, share, parts.weight_bytes, activations, resident)
    raised_from = None
    if cache < request_bytes and not setup.memory_fraction and share < memory.LARGEST_SHARE:
        larger = memory.cache_bytes(
            d, memory.LARGEST_SHARE, parts.weight_bytes, activations, resident
        )
        raised_from = share if larger >= request_bytes else None
        share, cache = memory.LARGEST_SHARE, larger

    graphs = not setup.eager
    policy = Policy(
        token_budget=token_budget * (d.layout.pp if k.pipeline_overlap else 1),
        max_seqs=min(max_seqs, token_budget),
        mixes=engine.mixes or chunks > engine.chunks,
        chunks=chunks,
        whole_batch=engine.whole_batch,
        graph_sequences=tier.largest_graph(d.layout.tp) * graphs,
        graph_tokens=engine.prefill_graph_tokens * graphs,
        vector_tokens=engine.vector_tokens,
        block_tokens=engine.block_tokens,
        cache_bytes=cache,
        full_token_bytes=full,
        window_token_bytes=windowed,
        window=window,
        state_bytes=state,
    )
    speculation = d.speculation
    draft_tokens = speculation.tokens if speculation else 0
    machine = Machine(
        work=parts.work,
        peaks=parts.peaks,
        policy=policy,
        k=k,
        offload=parts.offload,
        draft=_assemble(speculation.draft, max_context, unsplit_tokens, slots).machine
        if speculation
        else None,
        draft_tokens=draft_tokens,
        yield_tokens=sum(speculation.acceptance**i for i in range(draft_tokens + 1))
        if speculation
        else 1,
    )
    total = d.device.usable_bytes or 0
    budget = Memory(
        total_bytes=total,
        weight_bytes=parts.weight_bytes,
        runtime_bytes=activations + resident,
        unused_bytes=total - parts.weight_bytes - activations - resident - cache,
        cache_bytes=cache,
        request_bytes=request_bytes,
    )
    return Server(machine, budget, max_context, token_budget, max_seqs, share, raised_from)
