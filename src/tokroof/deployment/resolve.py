"""From a user's choices to a deployment with nothing left open."""

import dataclasses
import functools
from dataclasses import dataclass

from tokroof.deployment.layout import NODE_GPUS, Layout, choose_layout
from tokroof.deployment.setup import DRAFT_HEADS, Setup
from tokroof.deployment.tags import tags_for
from tokroof.engines import support
from tokroof.engines.constants import Coefficients, shipped_coefficients
from tokroof.engines.profile import Profile, load_profile
from tokroof.engines.rules import Engine, find_engine
from tokroof.errors import InputError, UnsupportedError
from tokroof.files import StrPath
from tokroof.formats import CacheFormat, WeightFormat, weight_bytes, weight_format
from tokroof.hardware.catalog import load_device
from tokroof.hardware.device import Device
from tokroof.models.load import load_model
from tokroof.models.shape import Model, WeightBytes
from tokroof.units import GIB

ModelLike = Model | StrPath
DeviceLike = Device | StrPath

DEFAULT_DRAFT_TOKENS = 3
DEFAULT_ACCEPTANCE = 0.7
DEFAULT_HOST = "cpu-ryzen-3700x"
DEFAULT_CPU_MEMORY_GB = 64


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


def deploy(model: ModelLike, gpu: DeviceLike, setup: Setup | None = None) -> Deployment:
    """Read whatever is given by name or path, then `resolve`."""
    setup = setup or _DEFAULTS
    loaded: dict[str, object] = {}
    if setup.profile is not None and not isinstance(setup.profile, Profile):
        loaded["profile"] = load_profile(setup.profile)
    if isinstance(setup.draft, str) and setup.draft.lower() != DRAFT_HEADS:
        loaded["draft"] = load_model(setup.draft)
    if isinstance(setup.host, str):
        loaded["host"] = load_device(setup.host)
    if loaded:
        setup = dataclasses.replace(setup, **loaded)  # type: ignore[arg-type]
    device = load_device(gpu, setup.memory)
    if device.usable_bytes is None:
        device = load_device(gpu, DEFAULT_CPU_MEMORY_GB)
        guess = f"A guess: {DEFAULT_CPU_MEMORY_GB} GB of system memory; set --memory."
        device = dataclasses.replace(device, notes=(*device.notes, guess))
    return resolve(load_model(model), device, setup)


_DEFAULTS = Setup()


@functools.lru_cache(maxsize=8192)
def resolve(model: Model, device: Device, setup: Setup) -> Deployment:
    """Take the engine's defaults, say so, and refuse what wouldn't run."""
    notes, warnings = list(device.notes), list(model.warnings)
    usual = support.default_engine(device, weight_format(setup.weights or model.weights))
    if setup.cpu_layers or setup.cpu_experts or (model.gguf and not setup.weights):
        usual = "llamacpp"
    engine = _engine(setup.engine or usual, setup, notes, warnings)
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
    if weights.approximate and setup.weights_gib is None and weights.name != model.weights:
        notes.append(f"The size of {weights.name} is a guess; give the file's with --weights-gib.")
    file_bytes = setup.weights_gib * GIB if setup.weights_gib else None
    tags = tags_for(engine, device, weights, cache, backend, flash_attention=flash)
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
        stored=weight_bytes(model, weights, gguf=engine.name == "llamacpp", file_bytes=file_bytes),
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


def _engine(name: str, setup: Setup, notes: list[str], warnings: list[str]) -> Engine:
    if name.lower() == "ollama":  # its version numbers are its own, not llama.cpp's
        notes.append("Ollama is modelled as the current llama.cpp, which it is built on.")
        return find_engine(name, None, setup.engine_date)
    engine = find_engine(name, setup.engine_version, setup.engine_date)
    if not engine.known_version and not setup.engine_date:
        warnings.append(
            f"{setup.engine_version!r} is no {engine.title} version that tokroof can place; "
            "used the current one's rules."
        )
    return engine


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
        tokens=setup.draft_tokens or DEFAULT_DRAFT_TOKENS,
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
    expert_layers = sum(count for count, _ in model.expert_blocks)
    if setup.cpu_layers > model.layers or setup.cpu_experts > expert_layers:
        raise InputError(
            f"{model.name} has {model.layers} layers, {expert_layers} of them with experts; "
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
