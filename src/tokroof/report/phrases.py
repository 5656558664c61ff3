"""The words for an estimate's set-up, figures and costs, which every report shares."""

import dataclasses

from tokroof.core.estimate import Estimate
from tokroof.core.memory import Memory
from tokroof.core.remarks import remark
from tokroof.core.specs.price import Price
from tokroof.core.uncertainty import BASES
from tokroof.engines.placement import describe_offload
from tokroof.report.pools import layout_words
from tokroof.units import plural, show_bytes, show_ms, show_number, show_usd


def hardware(estimate: Estimate) -> str:
    """`2 x H100 SXM`."""
    return estimate.deployment.device.counted(estimate.total_gpus)


def software(estimate: Estimate) -> str:
    """The engine, formats and layout."""
    words = layout_words(estimate.deployment.layout)
    if estimate.prefill_workers:
        decoders = plural(estimate.decode_workers, "decode worker")
        words = [f"{estimate.prefill_workers} prefill and {decoders}"]
    if estimate.deployment.setup.batch_overlap:
        words.append("batch overlap")
    layout = "".join(f", {each}" for each in words)
    engine = f"{estimate.deployment.engine.title} {estimate.engine_version}"
    draft = ""
    if estimate.deployment.speculation:
        draft = f", drafting with {estimate.deployment.draft_name}"
    if offloaded := describe_offload(estimate.deployment):
        layout += f", {offloaded}"
    return f"{engine}, {estimate.weights} weights, {estimate.kv_dtype} cache{layout}{draft}"


def has_narrow_cache(estimate: Estimate) -> bool:
    """Whether its KV cache has fewer than 16 bits an element."""
    return estimate.deployment.cache.element_bytes < 2


def basis_words(basis: str | None) -> str:
    """What a prediction is based on, to follow the words "based on"."""
    return BASES[basis or "extrapolated"]


def figure(estimate: Estimate, metric: str) -> str:
    """A metric with its unit."""
    value: float | None = getattr(estimate, metric)
    if value is None:
        return "-"
    return show_ms(value) if metric.endswith("_ms") else f"{show_number(value)} tok/s"


def span(estimate: Estimate, metric: str) -> str:
    """A metric's 80% range."""
    show = show_ms if metric.endswith("_ms") else show_number
    return " to ".join(map(show, estimate.ranges[metric])) if metric in estimate.ranges else "-"


def price_source(price: Price | None) -> str:
    """Whose price it is, and when."""
    if price is None:
        return "your price"
    market = ", marketplace" if price.marketplace else ""
    if price.offers == 1:
        market = ", a single marketplace offer"
    return f"{price.provider} {price.instance}{market}, {price.as_of}"


def cost(estimate: Estimate) -> str:
    """Dollars a million output tokens."""
    return _dollars(estimate.usd_per_million_tokens)


def all_tokens_cost(estimate: Estimate) -> str:
    """Dollars a million tokens, prompts included."""
    return _dollars(estimate.usd_per_million_all_tokens)


def _dollars(usd: float | None) -> str:
    return "-" if usd is None else show_usd(usd)


def cost_fact(
    usd_per_million: float | None,
    usd_per_hour: float | None,
    price: Price | None,
    *,
    all_tokens: float | None = None,
) -> str:
    """The cost of a million output tokens and of `all_tokens`, and the price that it comes from."""
    if usd_per_hour is None:
        return remark("no rental price is known; give one with {price}")
    costs = f"{_dollars(usd_per_million)} for a million output tokens"
    if all_tokens is not None:
        costs += f", or {show_usd(all_tokens)} a million over all tokens, prompts included"
    hourly = f"{show_usd(usd_per_hour)} an hour ({price_source(price)})"
    return f"{costs}, at {hourly}"


def shortfall(estimate: Estimate) -> str:
    """By how much it doesn't fit."""
    memory = estimate.memory
    if memory.shortfall:
        return memory.shortfall
    each, whose = " on each GPU" if estimate.gpu_count > 1 else "", "GPU's"
    if estimate.deployment.device.is_mixed:
        each, whose, memory = "", "cards'", _pooled(memory, estimate.gpu_count)
    allowed_bytes = memory.total_bytes - memory.unused_bytes
    return (
        f"It is {show_bytes(memory.short_bytes)} short{each}. It needs "
        f"{show_bytes(memory.weight_bytes)} for weights, {show_bytes(memory.runtime_bytes)} for "
        f"the engine and {show_bytes(memory.request_bytes)} for one request of "
        f"{estimate.max_context:,} tokens. The engine may use {show_bytes(allowed_bytes)} of the "
        f"{whose} {show_bytes(memory.total_bytes)}."
    )


def _pooled(memory: Memory, count: int) -> Memory:
    """The totals of mixed cards, whose `Memory` is the mean of them."""
    names = [field.name for field in dataclasses.fields(memory) if field.name.endswith("_bytes")]
    return dataclasses.replace(memory, **{name: count * getattr(memory, name) for name in names})


def limits_note(
    *, max_context: int, max_seqs: int, token_budget: int, memory_fraction: float
) -> str:
    """The engine's limits, as given or by default."""
    return (
        f"Engine limits: {max_context:,} tokens of context, {plural(max_seqs, 'request')} at once, "
        f"{token_budget:,} tokens a step, and {memory_fraction:.0%} of the memory."
    )


def estimate_limits(estimate: Estimate) -> str:
    """`limits_note`, and whose limits they are in a cluster."""
    whose = " They are one decode worker's." if estimate.prefill_workers else ""
    if estimate.dp > 1:
        whose += f" The requests and tokens are summed over {estimate.dp} ranks."
    note = limits_note(
        max_context=estimate.max_context,
        max_seqs=estimate.max_seqs,
        token_budget=estimate.token_budget,
        memory_fraction=estimate.memory_fraction,
    )
    return note + whose
