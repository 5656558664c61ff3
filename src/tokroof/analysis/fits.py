"""Which built-in models run on one machine, in which format, at what context and how fast."""

import dataclasses
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from tokroof.analysis.estimate import REAL_TIME_TOK_S
from tokroof.core.display import Displayed
from tokroof.core.estimate import Estimate
from tokroof.core.predict import predict
from tokroof.core.server import start_server
from tokroof.core.serving import serve
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.device import Device
from tokroof.core.specs.load import MAX_TOKENS, Load
from tokroof.core.specs.model import Model
from tokroof.core.specs.setup import Setup
from tokroof.engines.registry import default_engine, find_engine
from tokroof.engines.resolve import DeviceLike, deploy, resolve
from tokroof.errors import InputError
from tokroof.inputs.engine_table import engine_name
from tokroof.inputs.formats import weight_format
from tokroof.inputs.models.catalog import builtin_models
from tokroof.inputs.options import to_args
from tokroof.units import GIB, check_count, check_range

DEFAULT_CONTEXT = 8192
_PROMPT, _REPLY = 512, 256  # the last turn of a conversation that fills the context
SYSTEM_BYTES = 24 * GIB  # for offloaded experts: what a machine with 32 GB can spare
_ALIKE = 1.15  # sizes within this ratio, in all and active, are near-identical to a chooser


@dataclass(frozen=True, kw_only=True)
class Fit:
    """One model for one user, in the widest format that fits and is fast enough."""

    model: str
    parameters: int
    active_parameters: int
    engine: str
    weights: str
    kv_dtype: str
    weight_bytes: float  # on the fullest GPU
    max_context: int  # the longest that fits in this format, within the model's limit
    user_tok_s: float  # with the asked context full
    user_tok_s_range: tuple[float, float]
    prompt_s: float  # to read a prompt that fills the context
    usable: bool  # at least the asked speed
    like: str | None  # a near-identical model that is listed before it
    estimate_args: tuple[str, ...]  # after the word `estimate`
    estimate: Estimate = dataclasses.field(repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Fits(Displayed):
    """The models that fit, largest first."""

    gpu: str
    gpu_name: str
    gpu_count: int
    memory_gb: float | None
    context_tokens: int
    usable_tok_s: float
    largest: str | None  # at a usable speed
    models: tuple[Fit, ...]
    offloaded: Fit | None  # a larger model that is usable with some experts in system memory
    too_large: tuple[str, ...]
    too_short: tuple[str, ...]  # their stated limit is under the asked context
    notes: tuple[str, ...]


def fits(
    gpu: DeviceLike = "auto",
    setup: Setup | None = None,
    *,
    context_tokens: int = DEFAULT_CONTEXT,
    usable_tok_s: float = REAL_TIME_TOK_S,
) -> Fits:
    """Try every built-in model on this GPU. Whatever `setup` sets is held fixed."""
    check_count("context", context_tokens, 4, MAX_TOKENS)
    check_range("speed", usable_tok_s, 0, 1e6)
    setup, models = setup or Setup(), builtin_models()
    loaded = deploy(models[0], gpu, Setup(memory=setup.memory, profile=setup.profile))
    device, profile = loaded.device, loaded.setup.profile
    setup = dataclasses.replace(setup, engine=_engine(device, setup), profile=profile)
    if engine_name(setup.engine or "") == "llamacpp":  # it reserves memory for every slot
        setup = dataclasses.replace(setup, max_seqs=setup.max_seqs or 1)
    reply = min(_REPLY, context_tokens // 4)
    prompt = min(_PROMPT, context_tokens // 2)
    load = Load(
        input_tokens=prompt, output_tokens=reply, context_tokens=context_tokens - prompt - reply
    )
    found: list[Fit] = []
    too_large, too_short, refusals = [], [], []
    # Of models of one size, the longer context and then the later name tend to be the newer.
    for model in sorted(models, key=_size_and_age, reverse=True):
        if (model.max_context or context_tokens) < context_tokens:
            too_short.append(model.name)
            continue
        try:
            e = _widest(model, device, setup, load, usable_tok_s)
        except InputError as error:
            refusals.append(error)
            continue
        if e:
            found.append(_fit(e, usable_tok_s, found))
        else:
            too_large.append(model)
    if refusals and not (found or too_large):
        raise refusals[0]
    notes = list(device.notes)
    if setup.profile and found:
        d = found[0].estimate.deployment
        applied = "is applied" if d.profile else "is for another GPU or engine, and isn't applied"
        notes.append(f"The profile {applied}.")
    if refusals:
        notes.append(f"{len(refusals)} models can't run this way. The first: {refusals[0]}")
    return Fits(
        gpu=device.slug,
        gpu_name=device.name,
        gpu_count=found[0].estimate.gpu_count if found else setup.gpu_count or 1,
        memory_gb=device.memory_gb,
        context_tokens=context_tokens,
        usable_tok_s=usable_tok_s,
        largest=next((fit.model for fit in found if fit.usable), None),
        models=tuple(found),
        offloaded=_offloaded(too_large, device, setup, load, usable_tok_s, found),
        too_large=tuple(model.name for model in too_large),
        too_short=tuple(too_short),
        notes=tuple(notes),
    )


def _size_and_age(model: Model) -> tuple[int, float, int, str]:
    bits = min(weight_format(model.weights).bits, 16)  # before its own quantised releases
    return model.parameters, bits, model.max_context or 0, model.name


def _engine(device: Device, setup: Setup) -> str:
    """llama.cpp on a machine of one's own, unless the format is a server's."""
    if setup.engine:
        return setup.engine
    weights = weight_format(setup.weights or "bf16")
    own = device.kind != "datacenter" and weights.family == "float"
    offloads = setup.cpu_layers or setup.cpu_experts
    return "llamacpp" if own or offloads else default_engine(device, weights)


def _formats(model: Model, setup: Setup) -> Iterator[Setup]:
    """Widest first. The cache goes to 8 bits after the weights do, and before they go lower."""
    engine = find_engine(setup.engine or "")
    bits = weight_format(model.weights).bits
    names = [
        None,
        *(name for name in engine.quantised_formats if 4 <= weight_format(name).bits < bits),
    ]
    if model.fixed_expert_format:
        names = [None]
    elif bits > 16:  # nobody runs 32 bits
        names[0] = "fp16"
    caches = [None, *engine.quantised_caches[:1]]
    for weights in [setup.weights] if setup.weights else names:
        wide = (
            len(names) > 1
            and not setup.weights
            and weight_format(weights or model.weights).bits >= 16
        )
        for cache in [setup.kv_dtype] if setup.kv_dtype or wide else caches:
            yield dataclasses.replace(setup, weights=weights, kv_dtype=cache)


def _widest(
    model: Model, device: Device, setup: Setup, load: Load, usable_tok_s: float
) -> Estimate | None:
    """The widest format that is fast enough, or else the fastest that fits."""
    slow, refusals, tried = [], [], list(_formats(model, setup))
    for each in tried:
        try:
            d = resolve(model, device, each)
        except InputError as error:
            refusals.append(error)
            continue
        if _starts(d, load):
            e = predict(d, load)
            if (e.user_tok_s or 0) >= usable_tok_s:
                return e
            slow.append(e)
    if len(refusals) == len(tried):
        raise refusals[0]
    return max(slow, key=lambda e: e.user_tok_s or 0, default=None)


def _offloaded(
    models: list[Model], device: Device, setup: Setup, load: Load, usable_tok_s: float,
    found: list[Fit],
) -> Fit | None:  # fmt: skip
    """The first of these models that is usable in 4 bits with the fewest experts on the CPU."""
    if engine_name(setup.engine or "") != "llamacpp" or device.shares_memory:
        return None
    least = next((fit.parameters for fit in found if fit.usable), 0)
    for model in models:
        layers = model.expert_layers
        if not layers or model.parameters <= least:
            continue
        weights = setup.weights or (None if model.fixed_expert_format else "Q4_K_M")

        def keeping(count: int, model: Model = model, weights: str | None = weights) -> Deployment:
            chosen = dataclasses.replace(setup, weights=weights, cpu_experts=count)
            return resolve(model, device, chosen)

        count = bisect_left(range(layers + 1), True, 1, key=lambda n: _starts(keeping(n), load))
        if count <= layers and keeping(count).stored.experts * count / layers <= SYSTEM_BYTES:
            e = predict(keeping(count), load)
            if (e.user_tok_s or 0) >= usable_tok_s:
                return _fit(e, usable_tok_s, [])
    return None


def _starts(d: Deployment, load: Load) -> bool:
    """Whether it fits without taking the margin that the engine leaves by default."""
    server = start_server(d, load)
    return server.fits and not server.is_fraction_raised


def _longest_context(d: Deployment, load: Load) -> int:
    """In steps of 1,024 tokens beyond the asked context."""
    low, high = 0, ((d.model.max_context or load.total_tokens) - load.total_tokens) // 1024
    while low < high:
        middle = (low + high + 1) // 2
        longer = dataclasses.replace(load, context_tokens=load.context_tokens + middle * 1024)
        low, high = (middle, high) if _starts(d, longer) else (low, middle - 1)
    return load.total_tokens + low * 1024


def _alike(a: Model, b: Model) -> bool:
    pairs = (a.parameters, b.parameters), (a.active_parameters, b.active_parameters)
    return all(max(pair) < _ALIKE * min(pair) for pair in pairs)


def _fit(e: Estimate, usable_tok_s: float, larger: list[Fit]) -> Fit:
    d, load = e.deployment, e.load
    usable = (e.user_tok_s or 0) >= usable_tok_s
    heads = (fit for fit in larger if not fit.like and fit.usable == usable)
    whole = Load(input_tokens=load.total_tokens - 1, output_tokens=1)
    return Fit(
        model=e.model,
        parameters=d.model.parameters,
        active_parameters=d.model.active_parameters,
        engine=e.engine,
        weights=e.weights,
        kv_dtype=e.kv_dtype,
        weight_bytes=e.memory.weight_bytes,
        max_context=_longest_context(d, load),
        user_tok_s=e.user_tok_s or 0,
        user_tok_s_range=e.ranges["user_tok_s"],
        prompt_s=serve(start_server(d, whole).replica, whole).ttft_s,
        usable=usable,
        like=next((f.model for f in heads if _alike(f.estimate.deployment.model, d.model)), None),
        estimate_args=(d.model.reference, "--gpu", d.device.reference, *to_args(load, d.setup)),
        estimate=e,
    )
