"""From a user's choices to a deployment with nothing left open."""

import dataclasses
import functools

from tokroof.core.host_memory import has_server_ram
from tokroof.core.remarks import Kind, Remark, remark
from tokroof.core.specs.deployment import NODE_GPUS, Deployment, Layout, Speculation
from tokroof.core.specs.device import Device
from tokroof.core.specs.formats import CacheFormat, WeightFormat
from tokroof.core.specs.load import Load
from tokroof.core.specs.model import Model, WeightBytes
from tokroof.core.specs.profile import ProfileSpec
from tokroof.core.specs.setup import DRAFT_HEAD_KINDS, Setup
from tokroof.engines import refusals, support
from tokroof.engines.architectures import check_architecture
from tokroof.engines.base import EngineRules, Remarks
from tokroof.engines.cards import unpack_cards
from tokroof.engines.drafts import accept_lengths, choose_draft
from tokroof.engines.evidence import evidence_keys, layout_kinds, shipped_evidence
from tokroof.engines.fabric import with_fabric
from tokroof.engines.host import check_offload, choose_host, with_ram, within_model
from tokroof.engines.layout import choose_layout, with_spare_experts
from tokroof.engines.names import unpack_name
from tokroof.engines.placement import fastest_placement
from tokroof.engines.pools import check_is_cluster_engine, disaggregate
from tokroof.engines.registry import choose_engine
from tokroof.engines.stages import choose_peaks, count_offload, split_into_stages
from tokroof.engines.tags import tags_for
from tokroof.errors import InputError
from tokroof.inputs.constants import shipped_coefficients
from tokroof.inputs.files import StrPath
from tokroof.inputs.formats import is_for_experts, weight_bytes
from tokroof.inputs.hardware.catalog import load_device, load_host
from tokroof.inputs.models.load import load_model
from tokroof.inputs.profiles import load_profile
from tokroof.units import GIB, show_bytes

ModelLike = Model | StrPath
DeviceLike = Device | StrPath

DEFAULT_CPU_MEMORY_GB = 64
_DEFAULTS = Setup()
_PLACED_CONTEXT = 4096
_ODD_SIZE = 1.5  # a stated file size this many times off the format's is probably another format


def deploy(
    model: ModelLike, gpu: DeviceLike, setup: Setup | None = None, load: Load | None = None
) -> Deployment:
    """Read whatever is given by name or path, then `resolve`. `load` is for `--offload auto`."""
    model, device, setup = _read(model, gpu, setup or _DEFAULTS)
    return resolve_for(model, device, setup, load) if load else resolve(model, device, setup)


def resolve_for(model: Model, device: Device, setup: Setup, load: Load) -> Deployment:
    """`resolve`, where `--offload auto` places the weights to suit this load."""
    return _placed(model, device, setup, load) if setup.offload else resolve(model, device, setup)


@functools.lru_cache(maxsize=1024)
def _placed(model: Model, device: Device, setup: Setup, load: Load) -> Deployment:
    setup = unpack_name(model, setup)
    engine = choose_engine(model, device, setup, setup.weights)
    if engine.loads_by_itself:
        return engine.load(model, setup, lambda each: _build(model, device, each, engine, False))
    check_offload(device, setup, engine)
    setup = dataclasses.replace(setup, engine=setup.engine or engine.name)
    return fastest_placement(functools.partial(resolve, model, device), setup, load)


def _usual_load(setup: Setup) -> Load:
    """One user, who fills the stated context or else the least that llama.cpp's `--fit` leaves."""
    tokens = setup.max_context or _PLACED_CONTEXT
    prompt, reply = min(tokens // 2, 512), min(tokens // 2, 256)
    return Load(input_tokens=prompt, output_tokens=reply, context_tokens=tokens - prompt - reply)


def deploy_measured(model: ModelLike, gpu: DeviceLike, setup: Setup) -> Deployment:
    """`deploy` for what has been run, perhaps with a patch: a release's refusals are warnings."""
    return resolve(*_read(model, gpu, setup), has_run=True)


def _read(model: ModelLike, gpu: DeviceLike, setup: Setup) -> tuple[Model, Device, Setup]:
    setup = loaded(setup)
    device = load_device(gpu, setup.memory)
    if device.usable_bytes is None:
        device = load_device(gpu, DEFAULT_CPU_MEMORY_GB)
        guess = remark("A guess: {gb} GB of system memory; set {memory}.", gb=DEFAULT_CPU_MEMORY_GB)
        device = dataclasses.replace(device, notes=(*device.notes, guess))
    return load_model(model), device, setup


def loaded(setup: Setup) -> Setup:
    """The same set-up with its files and names read."""
    profile, draft, host = setup.profile, setup.draft, setup.host
    if profile is None and draft is None and host is None:
        return setup
    if profile is not None and not isinstance(profile, ProfileSpec):
        profile = load_profile(profile)
    if isinstance(draft, str) and draft.lower() not in DRAFT_HEAD_KINDS:
        draft = _load_draft(draft)
    return dataclasses.replace(setup, profile=profile, draft=draft, host=host and load_host(host))


def _load_draft(name: str) -> Model:
    try:
        return load_model(name)
    except InputError as error:
        kinds = ", ".join(DRAFT_HEAD_KINDS)
        raise type(error)(f"{error} A draft may also be one of {kinds}.", field="draft") from None


@functools.lru_cache(maxsize=8192)
def resolve(model: Model, device: Device, setup: Setup, *, has_run: bool = False) -> Deployment:
    """Take the engine's defaults, say so, and refuse what wouldn't run."""
    if setup.offload:
        return _placed(model, device, setup, _usual_load(setup))
    setup = unpack_name(model, setup)
    engine = choose_engine(model, device, setup, setup.weights)
    return engine.load(model, setup, lambda each: _build(model, device, each, engine, has_run))


def _build(
    model: Model, device: Device, setup: Setup, engine: EngineRules, has_run: bool
) -> Deployment:
    device, setup = unpack_cards(device, within_model(model, setup), engine)
    remarks = Remarks(list(device.notes), list(model.warnings), has_run)
    device = with_ram(device, setup, remarks)
    engine.remark_on_setup(model, setup, remarks)
    if not engine.known_version and not setup.engine_date:
        remarks.warnings.append(
            f"tokroof doesn't know {engine.title} version {setup.engine_version!r}, "
            "so it uses the current version's rules."
        )
    support.check_device(engine, device, remarks)
    check_is_cluster_engine(engine, device, setup)
    backend = support.choose_backend(engine, device, setup.backend)
    weights = support.choose_weights(engine, device, model, setup.weights, remarks)
    cache = support.choose_cache(engine, device, model, weights, setup.kv_dtype, remarks)
    layout = _layout_that_starts(model, device, setup, engine, weights, cache, remarks)
    flash_attention = engine.uses_flash_attention(setup.flash_attention, cache)
    stored = _stored_bytes(model, engine, weights, setup.weights_gib, remarks)
    profile = _matching_profile(setup, engine, device, remarks)
    speculation = _speculation(model, device, setup, engine, weights, cache, layout, remarks)
    check_architecture(engine, model, remarks)
    host = choose_host(device, setup, engine, remarks)
    resolve_worker = functools.partial(resolve, model, device, has_run=has_run)
    disaggregation = disaggregate(setup, engine, device, layout, resolve_worker, remarks)

    peaks = tuple(
        choose_peaks(engine, card, model, weights, backend, layout.tp)
        for card in device.cards or (device,)
    )
    offload = count_offload(model, device, setup, host) if host else None
    tags = tags_for(engine, model, device, weights, cache, backend, flash_attention=flash_attention)
    unchecked = _unchecked(model, device, setup, engine, layout, cache, host)
    stages = with_fabric(
        split_into_stages(model, device, layout, peaks, offload, overlaps_chunks=engine.offloads),
        layout,
    )
    keys = evidence_keys(
        engine.kernels,
        backend,
        device,
        model,
        weights,
        tags,
        is_speculative=bool(speculation),
        is_offloaded=bool(host),
        layouts=layout_kinds(stages[0], is_disaggregated=bool(disaggregation)),
    )
    return Deployment(
        model=model,
        setup=setup,
        engine=engine,
        backend=backend,
        device=device,
        layout=layout,
        stages=stages,
        weights=weights,
        stored=stored,
        cache=cache,
        flash_attention=flash_attention,
        speculation=speculation,
        host=host,
        tags=tags,
        coefficients=shipped_coefficients(tags, profile.scales if profile else ()),
        profile=profile,
        evidence=shipped_evidence(
            engine.kernels, keys, device, gpu_count=layout.gpus, is_checked=not unchecked
        ),
        notes=tuple(remarks.notes),
        warnings=tuple(remarks.warnings),
        unchecked=unchecked,
        disaggregation=disaggregation,
    )


def doubted_options(deployment: Deployment) -> set[object]:
    """The options with whose values it may not start."""
    warnings = (each for each in deployment.warnings if isinstance(each, Remark))
    return {each.values["option"] for each in warnings if each.kind is Kind.MAY_NOT_START} - {None}


def _layout_that_starts(
    model: Model,
    device: Device,
    setup: Setup,
    engine: EngineRules,
    weights: WeightFormat,
    cache: CacheFormat,
    remarks: Remarks,
) -> Layout:
    """The layout is the last choice, so the engine's refusals are applied with it."""
    facts = refusals.device_facts(device).union(
        refusals.model_facts(model),
        refusals.weight_facts(model, device, weights),
        refusals.cache_facts(cache),
        refusals.setup_facts(model, setup),
    )

    def objections(layout: Layout) -> tuple[refusals.Refusal, ...]:
        return refusals.matching(engine, facts | refusals.layout_facts(model, layout), layout.tp)

    if remarks.has_run:
        setup = with_spare_experts(model, setup, remarks.warnings)
    layout = choose_layout(
        model, setup, splits_tensors=engine.is_server, objections=objections, notes=remarks.notes
    )
    if rows := objections(layout):
        names = {"model": model.name, "gpu": device.name, "weights": weights.name}
        sizes = {"tp": layout.tp, "block": refusals.scale_block(model)}
        refusals.report(engine, rows, {**names, **sizes, "cache": cache.name}, remarks)
    return layout


def _stored_bytes(
    model: Model, engine: EngineRules, weights: WeightFormat, gib: float | None, remarks: Remarks
) -> WeightBytes:
    is_gguf = engine.own_family == "gguf"
    usual = engine.stored_bytes(model, weights)
    if gib is None:
        is_guess = weights.approximate or is_for_experts(model, weights)
        if is_guess and weights.name != model.weights:
            remarks.notes.append(
                remark(
                    "The size of {name} is a guess; give it with {weights_gib}.", name=weights.name
                )
            )
        return usual
    if not 1 / _ODD_SIZE < gib * GIB / usual.total < _ODD_SIZE:
        remarks.warnings.append(
            remark(
                "{weights_gib} is {gib:g}, but {name} weights would take {size}; check {weights}.",
                gib=gib,
                name=weights.name,
                size=show_bytes(usual.total),
            )
        )
    return weight_bytes(model, weights, gguf=is_gguf, file_bytes=gib * GIB)


def _matching_profile(
    setup: Setup, engine: EngineRules, device: Device, remarks: Remarks
) -> ProfileSpec | None:
    profile = setup.profile
    if not isinstance(profile, ProfileSpec):
        return None
    if profile.gpu == device.slug and profile.engine in (engine.name, engine.kernels):
        return profile
    remarks.warnings.append(
        f"The profile is for {profile.engine} on {profile.gpu}, so it isn't applied to "
        f"{engine.name} on {device.slug}."
    )
    return None


def _speculation(
    model: Model,
    device: Device,
    setup: Setup,
    engine: EngineRules,
    weights: WeightFormat,
    cache: CacheFormat,
    layout: Layout,
    remarks: Remarks,
) -> Speculation | None:
    if setup.draft is None:
        return None
    draft = choose_draft(model, setup.draft, engine, weights, layout, remarks)
    is_heads = draft.method is not None
    draft_setup = Setup(
        engine=engine.name,
        engine_version=setup.engine_version,
        engine_date=setup.engine_date,
        backend=setup.backend,
        kv_dtype=cache.name if is_heads else setup.kv_dtype,
        eager=setup.eager,
        weights=draft.weights,
        tp=draft.layout.tp,
        dp=draft.layout.dp,
        ep=draft.layout.ep,
        redundant_experts=draft.layout.redundant_experts,
        token_budget=setup.token_budget if draft.layout.dp > 1 else None,
    )
    tokens = int(setup.draft_tokens or draft.usual_tokens)
    if draft.block and tokens > draft.usual_tokens and setup.accept_length is None:
        remarks.warnings.append(
            remark(
                "This draft was trained on blocks of {count} tokens, so it may gain less from a "
                "longer {draft_tokens} than this says.",
                count=draft.usual_tokens,
            )
        )
    if setup.token_budget and setup.token_budget <= tokens:
        remarks.warnings.append(
            remark(
                "{token_budget} leaves no room for a step's {count} tokens a request, so the "
                "draft won't help as much as this says.",
                count=tokens + 1,
            )
        )
    length, *other_lengths = accept_lengths(model, setup, draft.method, tokens, remarks)
    return Speculation(
        method=draft.method,
        # Heads are laid out as the model is, and that has been checked.
        draft=resolve(draft.model, device, draft_setup, has_run=remarks.has_run or is_heads),
        tokens=tokens,
        accept_length=length,
        other_lengths=tuple(other_lengths),
        block=draft.block,
        repository=draft.repository,
        is_bundled=draft.is_bundled,
    )


def _unchecked(
    model: Model,
    device: Device,
    setup: Setup,
    engine: EngineRules,
    layout: Layout,
    cache: CacheFormat,
    host: Device | None,
) -> tuple[str, ...]:
    is_sparse = any(attention.attended for _, attention in model.attention)
    is_networked = layout.stage_gpus > (NODE_GPUS if device.link_bytes_s else 1)
    features = {
        # Measurements cover only a server's draft heads.
        "speculative decoding": isinstance(setup.draft, Model)
        or (setup.draft and not engine.is_server),
        "offloading to more than two channels of RAM": host
        and has_server_ram(host, setup.ram_channels),
        "offloading beside several GPUs": setup.offloads and layout.gpus > 1,
        f"AMD's {device.architecture}": device.architecture in ("GCN 4", "GCN 5", "RDNA 1"),
        "cards of different designs": len({card.architecture for card in device.kinds}) > 1,
        "pipeline parallelism": layout.pp > 1 and not engine.offloads,
        f"tensor parallelism in {engine.title}": layout.tp > 1 and not engine.is_server,
        "the network between machines": is_networked and device.link != "nvlink",
        "batch overlap": setup.batch_overlap,
        "balancing the experts' load": layout.redundant_experts is not None,
        f"a {cache.name} cache": cache.element_bytes < (1 if engine.is_server else 2),
        f"sparse attention in {engine.title}": is_sparse and not engine.is_server,
    }
    return tuple(feature for feature, used in features.items() if used)
