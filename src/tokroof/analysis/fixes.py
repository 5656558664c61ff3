"""The smallest changes that make a deployment fit, each tried on the predictor."""

import dataclasses
from collections.abc import Iterable, Iterator

from tokroof.core.predict import Estimate, Fix, predict
from tokroof.core.specs.setup import Setup
from tokroof.engines.layout import NODE_GPUS
from tokroof.engines.resolve import Deployment, deploy, resolve
from tokroof.errors import InputError
from tokroof.inputs.formats import weight_format
from tokroof.inputs.options import to_args
from tokroof.units import GIB, plural

_SHORTEST_CONTEXT = 256
_NO_CHANGE = Setup()
_SETUP_FIELDS = [field.name for field in dataclasses.fields(Setup)]


def _first_fit(result: Estimate, changes: Iterable[tuple[str, Setup]]) -> Fix | None:
    d = result.deployment
    for words, change in changes:
        given = {k: v for k in _SETUP_FIELDS if (v := getattr(change, k)) != getattr(_NO_CHANGE, k)}
        if "gpu_count" in given:
            given = dict.fromkeys(("tp", "pp", "ep")) | given
        if "weights" in given:
            given["weights_gib"] = None
        try:
            device = deploy(d.model, d.device, change).device if change.memory else d.device
            tried = predict(
                resolve(d.model, device, dataclasses.replace(d.setup, **given)), result.load
            )
        except InputError:
            continue
        if tried.user_tok_s:
            return Fix(words, tuple(to_args(change)), tried.user_tok_s, tried.kv_capacity_tokens)
    return None


def find_fixes(result: Estimate) -> tuple[Fix, ...]:
    """The smallest change of each kind that fits, and narrower weights with a second change."""
    d = result.deployment
    formats = [
        name for name in ("bf16", *d.engine.narrower) if weight_format(name).bits < d.weights.bits
    ]
    caches = d.engine.small_caches
    doublings = (count for count in (2, 4, NODE_GPUS, 16, 32, 64) if count > d.layout.gpus)
    counts = list(doublings) if d.device.link != "none" else []
    sizes = [gb for gb in d.device.memory_options_gb if gb > (d.device.memory_gb or 0)]
    if d.device.kind == "cpu":
        sizes = [
            2**power for power in range(4, 13) if 2**power * GIB > (d.device.usable_bytes or 0)
        ]
    raised = bool(d.setup.memory_fraction)
    fixes = [
        _first_fit(result, [("a larger memory share", Setup(memory_fraction=0.98))] * raised),
        *_narrower(result, formats, caches, counts),
        _first_fit(result, ((f"{name} cache", Setup(kv_dtype=name)) for name in caches)),
        _shorter_context(result),
        _first_fit(result, ((_gpus(n), Setup(gpu_count=n)) for n in counts)),
        _first_fit(result, ((f"the {gb:g} GB version", Setup(memory=gb)) for gb in sizes)),
        _first_fit(result, _offloads(d)),
    ]
    return tuple(fix for fix in fixes if fix)


def _gpus(count: int) -> str:
    machines = f" in {count // NODE_GPUS} machines" if count > NODE_GPUS else ""
    return f"{count} GPUs{machines}"


def _narrower(
    result: Estimate, formats: list[str], caches: tuple[str, ...], counts: list[int]
) -> list[Fix | None]:
    """The widest format that fits, and with a second change any wider one that does."""
    alone = _first_fit(result, ((f"{w} weights", Setup(weights=w)) for w in formats))
    wider = formats[: formats.index(alone.args[1])] if alone else formats
    pairs = (
        (f"{w} weights, {c} cache", Setup(weights=w, kv_dtype=c))
        for c in (caches[:1] if alone else caches)
        for w in wider
    )
    fixes = [alone, _first_fit(result, pairs)]
    if any(fixes):
        return fixes
    for w in formats:  # each only where it saves GPUs
        spread = ((f"{w} weights on {_gpus(n)}", Setup(weights=w, gpu_count=n)) for n in counts)
        if fix := _first_fit(result, spread):
            fixes.append(fix)
            counts = [n for n in counts if n < int(fix.args[1])]
    return fixes


def _offloads(d: Deployment) -> Iterator[tuple[str, Setup]]:
    if d.engine.name != "llamacpp" or d.device.kind in ("unified", "cpu"):
        return
    for count in range(1, d.model.expert_layers + 1):
        yield f"experts of {plural(count, 'layer')} on the CPU", Setup(cpu_experts=count)
    for count in range(1, d.model.layers):
        yield f"{plural(count, 'layer')} on the CPU", Setup(cpu_layers=count)


def _shorter_context(result: Estimate) -> Fix | None:
    """The longest context that fits, in steps of 256 tokens."""
    d, load = result.deployment, result.load
    best = None
    low, high = 1, (result.max_context - 1) // _SHORTEST_CONTEXT
    while low <= high:
        middle = (low + high) // 2
        tokens = middle * _SHORTEST_CONTEXT
        args = ["--max-context", str(tokens)]
        shorter = load
        if tokens < load.total_tokens:
            output = min(load.output_tokens, tokens // 2)
            prompt = min(load.input_tokens, tokens - output)
            cached = min(load.context_tokens, tokens - output - prompt)
            shorter = dataclasses.replace(
                load, input_tokens=prompt, output_tokens=output, context_tokens=cached
            )
            for name, value, was in (
                ("--input", prompt, load.input_tokens),
                ("--output", output, load.output_tokens),
                ("--context", cached, load.context_tokens),
            ):
                args += [name, str(value)] * (value != was)
        tried = predict(
            resolve(d.model, d.device, dataclasses.replace(d.setup, max_context=tokens)), shorter
        )
        if tried.user_tok_s:
            words = f"a context of {tokens:,} tokens"
            best, low = (
                Fix(words, tuple(args), tried.user_tok_s, tried.kv_capacity_tokens),
                middle + 1,
            )
        else:
            high = middle - 1
    return best
