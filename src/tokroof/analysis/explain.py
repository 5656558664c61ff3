"""The working behind an estimate: each term of a step, with its numbers."""

from dataclasses import dataclass

from tokroof.core.closed_loop import Lengths, chunk_tokens
from tokroof.core.limits import bottleneck
from tokroof.core.open_loop import serve
from tokroof.core.predict import Estimate, typical_steps
from tokroof.core.replica import Machine
from tokroof.core.server import assemble
from tokroof.core.step import COPY_FROM_TOKENS, Step, kernels_s, streaming_bytes_s
from tokroof.errors import InputError
from tokroof.units import show_ms, show_number


@dataclass(frozen=True, slots=True, kw_only=True)
class Term:
    """One part of a step's time."""

    name: str
    ms: float
    bound: str
    formula: str


@dataclass(frozen=True, slots=True, kw_only=True)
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


@dataclass(frozen=True, slots=True, kw_only=True)
class Working:
    """A step of one prompt alone, and a decode step of the running batch."""

    prefill: StepWorking
    decode: StepWorking


def explain(result: Estimate) -> Working:
    """Show the working of an estimate that fits."""
    if not result.fits:
        raise InputError(f"{result.model} doesn't fit, so it has no steps; try one of its fixes.")
    m, x = assemble(result.deployment, result.load).machine, Lengths.of(result.load)
    served = serve(m, result.load)
    prefill, decode = typical_steps(m, x, served)
    return Working(
        prefill=_working(m, prefill, chunk_tokens(m, x, 1, x.prompt)),
        decode=_working(m, decode, max(served.running, 1)),
    )


def _overlapped(name: str, times: tuple[float, ...], size: float, flops: float) -> Term:
    time_s, read_s, math_s = times
    sides = [
        f"{verb} {show_number(amount / 1e9)} G{unit} / {show_number(amount / seconds / scale)} "
        f"{rate} = {show_ms(seconds * 1e3)}"
        for verb, amount, seconds, unit, scale, rate in (
            ("read", size, read_s, "B", 1e9, "GB/s"),
            ("compute", flops, math_s, "FLOP", 1e12, "TFLOPS"),
        )
        if amount and seconds
    ]
    bound = "memory bandwidth" if read_s >= math_s else "compute"
    return Term(name=name, ms=time_s * 1e3, bound=bound, formula="; ".join(sides))


def _working(m: Machine, s: Step, tokens: float) -> StepWorking:
    w = m.work
    sizes = {
        "dense matmuls": (w.dense_bytes, s.tokens * w.dense_flops),
        "experts": (s.experts_hit * w.expert_bytes, s.tokens * w.chosen * w.expert_flops),
        "output head": (min(s.rows, 1) * w.head_bytes, s.rows * w.head_flops),
        "attention": (s.cache_bytes, s.attention_flops),
    }
    if m.offload and s.tokens < COPY_FROM_TOKENS:  # only the GPU's part
        left = {"experts": 1 - m.offload.experts, "output head": 1.0}
        kept = {name: left.get(name, 1 - m.offload.layers) for name in sizes}
        sizes = {name: (a * kept[name], b * kept[name]) for name, (a, b) in sizes.items()}
    terms = [
        _overlapped(name, times, *amounts)
        for (name, amounts), times in zip(sizes.items(), s.overlapped, strict=True)
    ]
    layers = w.blocks / 2
    layer_us = kernels_s(m) / layers * 1e6
    host_ms = max(s.overhead_s * 1e3 - layers * layer_us / 1e3, 0)
    bandwidth = streaming_bytes_s(m)
    moved = (
        f"{show_number(s.activations_s * bandwidth / 1e9)} GB / {show_number(bandwidth / 1e9)} GB/s"
    )
    exchanges = w.blocks * (w.tp > 1) + w.pp - 1
    payload = f"{show_number(s.tokens * w.hidden_bytes / 1e3)} kB"
    exchange_us = show_number(s.link_s * 1e6 / max(exchanges, 1))
    link = f"{exchanges:.0f} exchanges of {payload} x {exchange_us} us"
    overheads = f"{layers:g} layers x {show_number(layer_us)} us + {show_ms(host_ms)} on the host"
    terms += [
        Term(name=name, ms=seconds * 1e3, bound=bound, formula=formula)
        for name, seconds, bound, formula in (
            ("activations", s.activations_s, "memory bandwidth", f"move {moved}"),
            ("collectives", s.link_s, "interconnect", link),
            ("overheads", s.overhead_s, "overhead", overheads),
            ("CPU layers", s.cpu_s, "CPU offload", "offloaded weights / the CPU's or PCIe's rate"),
            ("draft", s.draft_s, "draft model", f"up to {m.draft_tokens} steps of the draft"),
        )
    ]
    read = sum(size for size, _ in sizes.values())
    flops = sum(count for _, count in sizes.values())
    peak_flops = m.peaks.half_flops * max(m.peaks.dense_speedup, m.peaks.expert_speedup)
    return StepWorking(
        tokens=tokens,
        ms=s.total_s * 1e3,
        bottleneck=bottleneck(s),
        terms=tuple(term for term in terms if term.ms > 0),
        bytes=read,
        flops=flops,
        peak_bytes_s=m.peaks.bandwidth,
        peak_flops=peak_flops,
        bandwidth_share=read / s.total_s / m.peaks.bandwidth,
        compute_share=flops / s.total_s / peak_flops,
    )
