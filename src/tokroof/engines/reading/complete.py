"""From what a server's files say, and the user's own options, to a model, a GPU and a `Setup`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokroof.core.remarks import remark
from tokroof.core.server import start_server
from tokroof.core.specs.device import THIS_MACHINE, Device
from tokroof.core.specs.load import Load
from tokroof.core.specs.model import Model
from tokroof.core.specs.setup import AUTO, DRAFT_HEAD_KINDS, DSPARK, SETUP_OPTIONS, Setup
from tokroof.engines.llamacpp.overrides import cpu_experts
from tokroof.engines.reading.config import Placement, ServerConfig
from tokroof.engines.reading.names import find_model, format_in
from tokroof.engines.resolve import DeviceLike, ModelLike, deploy
from tokroof.errors import InputError
from tokroof.inputs.engine_table import engine_name
from tokroof.inputs.formats import weight_format
from tokroof.inputs.hardware.catalog import find_device, load_device
from tokroof.inputs.models.catalog import builtin_or_none
from tokroof.inputs.models.dspark import drafts_for
from tokroof.inputs.models.load import load_model
from tokroof.units import flag

_LAYOUT = ("gpu_count", "tp", "pp", "dp", "ep")
_OFFLOAD = ("cpu_layers", "cpu_experts", "n_cpu_moe", "offload")
_OF_AN_ENGINE = ("engine_version", "engine_date", "memory_fraction", "token_budget", *_OFFLOAD)
# A change to any of these would give the server another cache.
_SIZING = (
    *(*_LAYOUT, *_OFFLOAD, "engine", "weights", "weights_gib", "kv_dtype", "memory_fraction"),
    *("max_context", "max_seqs", "token_budget", "memory", "draft", "eager", "text_only"),
)
_CONTEXT = ("engine", "max_context", "max_seqs")
# The options that answer for a setting of another name.
_STANDS_IN = {
    "cache_tokens": "max_context",
    "gpu_layers": "cpu_layers",
    "value_dtype": "kv_dtype",
    "dtype": "weights",
    "repository": "model",
    "file": "model",
}
_ONE_OF_THEM = "This describes one, and gives it the whole load."
_NOT_NEEDED = ("revision", "config")


@dataclass(frozen=True, kw_only=True)
class ServerSetup:
    """A server's files as arguments: `estimate(it.model, it.gpu, load, it.setup)`."""

    model: Model = field(repr=False)
    gpu: DeviceLike = field(repr=False)
    setup: Setup = field(repr=False)
    config: ServerConfig = field(repr=False)
    options: Mapping[str, Any]  # those of `setup` that came from the files
    overridden: tuple[str, ...]  # the options in which the user's value replaced the files'
    unmodelled: tuple[str, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def server_setup(
    config: ServerConfig,
    model: ModelLike | None = None,
    gpu: DeviceLike | None = None,
    setup: Setup | None = None,
) -> ServerSetup:
    """Look up a server's model and GPU, and make its `Setup`. What is given here overrides it."""
    values = ((spec, getattr(setup or Setup(), spec.field)) for spec in SETUP_OPTIONS)
    return complete(config, model, gpu, {x.field: v for x, v in values if v != x.default})


def complete(
    config: ServerConfig, model: ModelLike | None, gpu: DeviceLike | None, typed: Mapping[str, Any]
) -> ServerSetup:
    """`server_setup` for options that may not make a `Setup` without the server's."""
    _ask_for_variables(config, {*typed, *(["model"] if model else [])})
    work = _Completion(config, typed)
    loaded = work.find_model(model)
    gpu, device = work.find_gpu(gpu)
    work.fit_to_model(loaded)
    if config.placement:
        work.place(config.placement, loaded, device)
    overridden = work.yield_to_typed(device)
    try:
        setup = Setup(**{**work.options, **typed})
    except InputError as error:
        if error.field in typed:
            raise
        raise InputError(f"In the server's settings, {error}", field="server") from None
    if config.needs_full_context and not setup.max_context:
        work.check_full_context(loaded, gpu, setup)
    if config.replicas > 1:
        work.notes.append(f"It starts {config.replicas:,} replicas. {_ONE_OF_THEM}")
    return ServerSetup(
        model=loaded,
        gpu=gpu,
        setup=setup,
        config=config,
        options={name: value for name, value in work.options.items() if name not in typed},
        overridden=overridden,
        unmodelled=tuple(work.unmodelled),
        notes=tuple(work.notes),
        warnings=tuple(work.warnings),
    )


def _ask_for_variables(config: ServerConfig, answered: set[str]) -> None:
    options = {spec.field for spec in SETUP_OPTIONS}
    for key, setting in config.open.items():
        option = _STANDS_IN.get(key, key)
        if option in answered or key in _NOT_NEEDED:
            continue
        ways = [f"--server-var {setting.variable}=VALUE"] if setting.variable else []
        if option in options or option == "model":
            ways.append("MODEL" if option == "model" else flag(option))
        fix = f"Give {' or '.join(ways)}" if ways else "Write its value in"
        raise InputError(f"In the server's file, {setting.question()}. {fix}.", field="server")


class _Completion:
    def __init__(self, config: ServerConfig, typed: Mapping[str, Any]) -> None:
        self.config, self.typed, self.options = config, typed, dict(config.options)
        self.unmodelled = list(config.unmodelled)
        self.notes, self.warnings = list(config.notes), list(config.warnings)
        self.is_other_gpu = False

    def find_model(self, given: ModelLike | None) -> Model:
        config = self.config
        if given:
            model, named = load_model(given), format_in(config.model or "")
            is_original = builtin_or_none(model.reference) and not format_in(model.name)
            is_plain = is_original or weight_format(model.weights).family == "float"
            is_converted = named and weight_format(named).family == "gguf"
            if model.gguf or model.named_weights or not (is_plain or is_converted):
                named = None  # the user's checkpoint knows its own format
            if model.gguf:
                self._drop("weights", "weights_gib")
        elif config.model:
            model, named, guess = find_model(config.model, config.revision)
            self.warnings += [guess] if guess else []
            if model.gguf:
                self._drop("weights", "weights_gib")
        else:
            raise InputError(
                f"The {config.sources[-1]} names no model; give MODEL too.", field="model"
            )
        if not model.gguf and weight_format(model.weights).family == "float":
            is_narrow = named and weight_format(named).family != "float"
            named = config.quantization or (named if is_narrow else config.dtype or named)
        if named and named != model.weights:
            self.options.setdefault("weights", named)
        return model

    def find_gpu(self, given: DeviceLike | None) -> tuple[DeviceLike, Device]:
        name, memory = self.config.gpu, self.typed.get("memory")
        try:
            own = find_device(name[:200], memory) if name else None
        except InputError:
            own = None
        if given:
            device = load_device(given, memory)
            slugs = [{card.slug for card in x.cards or [x]} for x in (own or device, device)]
            self.is_other_gpu = slugs[0] != slugs[1]
            return given, device
        if not own:
            cause = f"has a GPU that tokroof lacks, {name!r:.60}" if name else "names no GPU"
            raise InputError(f"The {self.config.sources[-1]} {cause}; give --gpu.", field="gpu")
        return own, own

    def fit_to_model(self, model: Model) -> None:
        options = self.options
        if not model.expert_blocks:
            self._drop("ep", "prefill_ep", "n_cpu_moe", "redundant_experts", "batch_overlap")
            if ranks := options.pop("dp", None):  # with no experts, the ranks share nothing
                self.notes.append(f"Its {ranks} DP ranks are replicas. {_ONE_OF_THEM}")
                for name in options.keys() & {"max_seqs", "token_budget"}:
                    options[name] = max(options[name] // ranks, 1)
        elif slots := self.config.expert_slots:
            experts = max(block.experts for _, block in model.expert_blocks)
            if "dp" in options and slots >= experts:
                options["redundant_experts"] = slots - experts
            else:
                self.unmodelled.append("this balancing of experts (load_balancer)")
        if self.config.shares_context and model.max_context and "max_context" in options:
            options["max_context"] = min(options["max_context"], model.max_context)
        draft = options.get("draft")
        if draft and draft not in DRAFT_HEAD_KINDS:
            self._find_draft(draft)
        elif draft == DSPARK and not drafts_for(model) and "draft" not in self.typed:
            self._drop("draft", "draft_tokens")
            self.unmodelled.append("a DSpark draft that tokroof doesn't know")

    def _find_draft(self, name: str) -> None:
        if "draft" in self.typed:
            return
        try:
            self.options["draft"], _, guess = find_model(name)
            self.warnings += [guess] if guess else []
        except InputError:
            self._drop("draft", "draft_tokens")
            self.unmodelled.append(remark("a draft model that can't be read here; give {draft}"))

    def place(self, placement: Placement, model: Model, device: Device) -> None:
        options = self.options
        count = self.typed.get("gpu_count") or _named_count(device) or options.get("gpu_count", 1)
        if count > 1 and placement.split == "tp":
            options["tp"] = count
        if device.shares_memory or device.kind == "cpu":
            self._drop("n_cpu_moe")
            if placement.gpu_layers == 0 and device.kind != "cpu":
                self.unmodelled.append("running on the CPU alone (--gpu-layers)")
            return
        # llama.cpp counts the output head as one more layer.
        if placement.gpu_layers is not None and placement.gpu_layers <= model.layers:
            options["cpu_layers"] = min(model.layers + 1 - placement.gpu_layers, model.layers)
        if placement.tensor_overrides:
            layers = cpu_experts(placement.tensor_overrides, model)
            if layers is None or (layers and "n_cpu_moe" in options):
                self.unmodelled.append("where some tensors are placed (--override-tensor)")
            elif layers:
                options["cpu_experts"] = layers
        is_placed = placement.gpu_layers is not None or {*options, *self.typed} & set(_OFFLOAD)
        if placement.fits_itself and not is_placed:
            options["offload"] = AUTO

    def yield_to_typed(self, device: Device) -> tuple[str, ...]:
        """Drop whatever the user's options contradict. It returns those that replace a value."""
        options, typed = self.options, dict(self.typed)
        if "engine" in typed:
            typed["engine"] = engine_name(typed["engine"])
        gpus = options.get("gpu_count") or _gpus(options)
        if count := _named_count(device):
            typed.setdefault("gpu_count", count)
        usual = {"tp": 1, "pp": 1, "dp": 1, "ep": 1, "gpu_count": gpus}
        changed = [name for name in typed if typed[name] != (usual | options).get(name)]
        overridden = tuple(name for name in changed if name in options)
        if "engine" in changed:
            self._drop(*_OF_AN_ENGINE)
        if {"engine_version", "engine_date"} & set(changed):
            self._drop("engine_version", "engine_date")
        if "weights" in changed:
            self._drop("weights_gib")
        if typed.keys() & {"offload"}:
            self._drop(*_OFFLOAD)
        if typed.keys() & {"cpu_experts", "n_cpu_moe"}:
            self._drop("cpu_experts", "n_cpu_moe")
        self._resize(typed, changed)
        causes = [flag(name) for name in changed if name in _SIZING] + ["--gpu"] * self.is_other_gpu
        if self.config.placement:  # llama.cpp takes the tokens that it is asked for, on any GPU
            causes = [flag(name) for name in changed if name in _CONTEXT]
        if causes and options.pop("kv_capacity", None) and "kv_capacity" not in typed:
            self.notes.append(f"The cache's size is estimated anew, since {causes[0]} changes it.")
        return overridden

    def _resize(self, typed: Mapping[str, Any], changed: list[str]) -> None:
        """Another number of GPUs takes a layout of its own, and spread experts stay spread."""
        options = self.options
        is_spread = options.get("ep", 1) == options.get("tp", 1) * options.get("dp", 1) > 1
        if "gpu_count" in changed and not (self.config.placement and "tp" in options):
            if _gpus(options) > 1:
                self.notes.append(
                    f"It has {_gpus(options)} GPUs, but {typed['gpu_count']} are given."
                )
            self._drop(*_LAYOUT)
        elif {"tp", "pp", "dp", "gpu_count"} & set(changed):
            self._drop("gpu_count")
            if is_spread:
                sizes = {**options, **typed}
                options["ep"] = sizes.get("tp", 1) * sizes.get("dp", 1)

    def check_full_context(self, model: Model, gpu: DeviceLike, setup: Setup) -> None:
        """With no limit set, the engine takes the model's, and must have room for one such."""
        if not model.max_context:
            return
        try:
            full = deploy(model, gpu, dataclasses.replace(setup, max_context=model.max_context))
            server = start_server(full, Load(input_tokens=1, output_tokens=1))
        except InputError:  # the estimate itself will say so
            return
        if not server.fits or server.is_fraction_raised:
            self.warnings.append(
                f"As written, it probably won't start: it sets no context length, and the model's "
                f"{model.max_context:,} tokens don't fit. The figures are for a shorter one."
            )

    def _drop(self, *names: str) -> None:
        for name in names:
            self.options.pop(name, None)


def _gpus(options: Mapping[str, Any]) -> int:
    return int(options.get("tp", 1) * options.get("dp", 1) * options.get("pp", 1))


def _named_count(device: Device) -> int:
    """The count in a name such as 2x3090. What was detected yields to the server's files."""
    return 0 if device.reference == THIS_MACHINE else len(device.cards)
