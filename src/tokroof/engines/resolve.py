"""From a user's choices to a deployment with nothing left open."""

import dataclasses
import functools
from dataclasses import dataclass

from tokroof.core.specs.device import Device
from tokroof.core.specs.model import Model, WeightBytes
from tokroof.core.specs.setup import DRAFT_HEADS, Setup
from tokroof.engines import support
from tokroof.engines.layout import NODE_GPUS, Layout, choose_layout
from tokroof.engines.rules import Engine, find_engine
from tokroof.engines.tags import tags_for
from tokroof.errors import InputError, UnsupportedError
from tokroof.inputs.constants import Coefficients, shipped_coefficients
from tokroof.inputs.files import StrPath
from tokroof.inputs.formats import CacheFormat, WeightFormat, weight_bytes, weight_format
from tokroof.inputs.hardware.catalog import load_device
from tokroof.inputs.models.load import load_model
from tokroof.inputs.profiles import Profile, load_profile
from tokroof.units import GIB, show_bytes

ModelLike = Model | StrPath
DeviceLike = Device | StrPath

DEFAULT_DRAFT_TOKENS = 3
DEFAULT_ACCEPTANCE = 0.7
DEFAULT_HOST = "cpu-ryzen-3700x"
DEFAULT_CPU_MEMORY_GB = 64
_DEFAULTS = Setup()
_ODD_SIZE = 1.5  # a stated file size this many times off the format's is probably another format


@dataclass(frozen=True, slots=True, kw_only=True)
class Speculation:
    """A draft that proposes `tokens` a step, each accepted with this probability."""

    draft: "Deployment"
    tokens: int
    acceptance: float


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Deployment:
    """One replica. It compares by identity, so that later layers can cache on it cheaply."""

    model: Model
    device: Device
    setup: Setup
    engine: Engine
    backend: str
    layout: Layout
    weights: WeightFormat
    stored: WeightBytes
    cache: CacheFormat
    flash_attention: bool
    tags: frozenset[str]
    coefficients: Coefficients
    profile: Profile | None
    speculation: Speculation | None
    host: Device | None  # where offloaded layers run
    notes: tuple[str, ...]  # defaults taken
    warnings: tuple[str, ...]
    unchecked: tuple[str, ...]  # features in use that no measurement has checked


def loaded(setup: Setup) -> Setup:
    """The same set-up with its files and names read."""
    profile, draft, host = setup.profile, setup.draft, setup.host
    if profile is None and draft is None and host is None:
        return setup
    if profile is not None and not isinstance(profile, Profile):
        profile = load_profile(profile)
    if isinstance(draft, str) and draft.lower() != DRAFT_HEADS:
        draft = load_model(draft)
    return dataclasses.replace(setup, profile=profile, draft=draft, host=host and load_device(host))


def deploy(model: ModelLike, gpu: DeviceLike, setup: Setup | None = None) -> Deployment:
    """Read whatever is given by name or path, then `resolve`."""
    setup = loaded(setup or _DEFAULTS)
    device = load_device(gpu, setup.memory)
    if device.usable_bytes is None:
        device = load_device(gpu, DEFAULT_CPU_MEMORY_GB)
        guess = f"A guess: {DEFAULT_CPU_MEMORY_GB} GB of system memory; set --memory."
        device = dataclasses.replace(device, notes=(*device.notes, guess))
    return resolve(load_model(model), device, setup)


@functools.lru_cache(maxsize=8192)
def resolve(model: Model, device: Device, setup: Setup) -> Deployment:
    """Take the engine's defaults, say so, and refuse what wouldn't run."""
    notes, warnings = list(device.notes), list(model.warnings)
    engine = choose_engine(model, device, setup, setup.weights)
    _remark_on_engine(engine, model, setup, notes, warnings)
    support.check_device(engine, device, warnings)
    backend = support.choose_backend(engine, device, setup.backend)
    weights = support.choose_weights(engine, device, model, setup.weights, notes, warnings)
    cache = support.choose_cache(engine, device, model, weights, setup.kv_dtype, notes, warnings)
    layout = choose_layout(model, setup, splits_tensors=engine.server, notes=notes)
    flash = engine.flash_attention if setup.flash_attention is None else setup.flash_attention
    if engine.name == "llamacpp" and cache.element_bytes < 2:
        if setup.flash_attention is False:
            raise UnsupportedError(
                "llama.cpp's quantised cache needs flash attention; drop --no-flash-attention.",
                field="kv_dtype",
            )
        flash = True
    stored = _stored(model, engine, weights, setup.weights_gib, notes, warnings)
    tags = tags_for(engine, device, weights, backend, flash_attention=flash)
    profile = setup.profile if isinstance(setup.profile, Profile) else None
    if profile and (profile.gpu, profile.engine) != (device.slug, engine.name):
        warnings.append(
            f"The profile is for {profile.engine} on {profile.gpu}, so it isn't applied to "
            f"{engine.name} on {device.slug}."
        )
        profile = None
    speculation = _speculation(model, device, setup, engine, weights, layout, notes)
    host = _host(model, device, setup, engine, notes)
    return Deployment(
        model=model,
        device=device,
        setup=setup,
        engine=engine,
        backend=backend,
        layout=layout,
        weights=weights,
        stored=stored,
        cache=cache,
        flash_attention=flash,
        tags=tags,
        coefficients=shipped_coefficients(tags, profile.scales if profile else ()),
        profile=profile,
        speculation=speculation,
        host=host,
        notes=tuple(notes),
        warnings=tuple(warnings),
        unchecked=_unchecked(model, device, engine, layout, cache, bool(speculation), bool(host)),
    )


def choose_engine(model: Model, device: Device, setup: Setup, weights: str | None) -> Engine:
    """The engine that was asked for, or the usual one for these weights on this device."""
    local = setup.cpu_layers or setup.cpu_experts or (model.gguf and not weights)
    usual = (
        "llamacpp"
        if local
        else support.default_engine(device, weight_format(weights or model.weights))
    )
    version = None if _is_ollama(setup) else setup.engine_version  # its numbers are its own
    return find_engine(setup.engine or usual, version, setup.engine_date)


def _is_ollama(setup: Setup) -> bool:
    return (setup.engine or "").lower() == "ollama"


def _remark_on_engine(
    engine: Engine, model: Model, setup: Setup, notes: list[str], warnings: list[str]
) -> None:
    if _is_ollama(setup):
        notes.append("Ollama is modelled as llama.cpp, which it is built on.")
        if not (setup.weights or setup.weights_gib or model.gguf or model.fixed_expert_format):
            warnings.append(
                "Assumed the checkpoint's weights, but Ollama's are usually Q4_K_M: see "
                "`ollama show`, and set --weights."
            )
    if not engine.known_version and not setup.engine_date:
        warnings.append(
            f"{setup.engine_version!r} is no {engine.title} version that tokroof can place; "
            "used the current one's rules."
        )


def _stored(
    model: Model, engine: Engine, weights: WeightFormat, gib: float | None,
    notes: list[str], warnings: list[str],
) -> WeightBytes:  # fmt: skip
    gguf = engine.name == "llamacpp"
    usual = weight_bytes(model, weights, gguf=gguf)
    if gib is None:
        if weights.approximate and weights.name != model.weights:
            notes.append(f"The size of {weights.name} is a guess; give it with --weights-gib.")
        return usual
    if not 1 / _ODD_SIZE < gib * GIB / usual.total < _ODD_SIZE:
        warnings.append(
            f"--weights-gib is {gib:g}, but {weights.name} weights would take "
            f"{show_bytes(usual.total)}; check --weights."
        )
    return weight_bytes(model, weights, gguf=gguf, file_bytes=gib * GIB)


def _speculation(
    model: Model, device: Device, setup: Setup, engine: Engine, weights: WeightFormat,
    layout: Layout, notes: list[str],
) -> Speculation | None:  # fmt: skip
    if setup.draft is None:
        return None
    shared = Setup(
        engine=engine.name,
        engine_version=setup.engine_version,
        engine_date=setup.engine_date,
        backend=setup.backend,
        kv_dtype=setup.kv_dtype,
    )
    if isinstance(setup.draft, Model):
        if abs(setup.draft.vocab - model.vocab) > 0.01 * model.vocab:
            raise UnsupportedError(
                f"{setup.draft.name} has {setup.draft.vocab:,} tokens in its vocabulary and "
                f"{model.name} {model.vocab:,}; choose a draft of the same family.",
                field="draft",
            )
        quantised = weights.name if weights.family in ("gguf", "mlx") else None
        draft = resolve(setup.draft, device, dataclasses.replace(shared, weights=quantised))
    else:  # EAGLE and MTP heads: one more layer, then the model's own output projection
        layer = dataclasses.replace(max(model.groups, key=lambda group: group.count), count=1)
        heads = dataclasses.replace(
            model, groups=(layer,), lookup_parameters=0, tower_parameters=0, stored=None
        )
        draft = resolve(
            heads, device, dataclasses.replace(shared, weights=weights.name, tp=layout.tp)
        )
    if setup.acceptance is None:
        notes.append(
            f"A guess: {DEFAULT_ACCEPTANCE:.0%} of draft tokens accepted; set --acceptance."
        )
    return Speculation(
        draft=draft,
        tokens=int(setup.draft_tokens or DEFAULT_DRAFT_TOKENS),
        acceptance=DEFAULT_ACCEPTANCE if setup.acceptance is None else setup.acceptance,
    )


def _host(
    model: Model, device: Device, setup: Setup, engine: Engine, notes: list[str]
) -> Device | None:
    if not (setup.cpu_layers or setup.cpu_experts):
        return None
    field = "cpu_layers" if setup.cpu_layers else "cpu_experts"
    if engine.name != "llamacpp":
        raise UnsupportedError("Offloading is modelled for --engine llamacpp only.", field=field)
    if device.kind in ("unified", "cpu"):
        raise UnsupportedError(
            f"The {device.name} shares its memory with the CPU; drop the offloading.", field=field
        )
    if setup.cpu_layers > model.layers or setup.cpu_experts > model.expert_layers:
        raise InputError(
            f"{model.name} has {model.layers} layers, {model.expert_layers} of them with experts; "
            "offload no more than that.",
            field=field,
        )
    if isinstance(setup.host, Device):
        return setup.host
    host = load_device(DEFAULT_HOST)
    notes.append(f"A guess: the CPU is a {host.name}; set --host.")
    return host


def _unchecked(
    model: Model, device: Device, engine: Engine, layout: Layout, cache: CacheFormat,
    speculates: bool, offloads: bool,
) -> tuple[str, ...]:  # fmt: skip
    features = {
        "speculative decoding": speculates,
        "offloading to the CPU": offloads,
        "pipeline parallelism": layout.pp > 1,
        f"tensor parallelism in {engine.title}": layout.tp > 1 and not engine.server,
        "the network between machines": layout.tp > (NODE_GPUS if device.link_bytes_s else 1),
        f"a {cache.name} cache": cache.element_bytes < (1 if engine.server else 2),
        "sparse attention": any(attention.attended for _, attention in model.attention),
    }
    return tuple(feature for feature, used in features.items() if used)
