"""The machine around the GPU: its CPU and RAM, and the weights that stay with them."""

import math
import re
from dataclasses import replace

from tokroof.core.remarks import remark
from tokroof.core.specs.device import Device
from tokroof.core.specs.model import Experts, Model
from tokroof.core.specs.setup import Setup
from tokroof.engines.base import EngineRules, Remarks
from tokroof.engines.registry import USUAL_LOCAL
from tokroof.errors import InputError, UnsupportedError
from tokroof.inputs.hardware.catalog import all_devices
from tokroof.inputs.hardware.ram import describe_ram, usual_ram_type

_INTEGRATED = re.compile(r"radeon-\d+m")  # such a GPU runs on whatever RAM the machine was given
_FEW_DENSE_SHARE = 0.25


def with_ram(device: Device, setup: Setup, remarks: Remarks) -> Device:
    """A CPU or an integrated GPU, at the speed of the RAM that the set-up describes."""
    if setup.ram_type is None and setup.ram_channels is None:
        return device
    ram = describe_ram(setup.ram_type, setup.ram_channels, usual_ram_type(device))
    if device.kind == "cpu" or _INTEGRATED.fullmatch(device.slug):
        stated = f"Its bandwidth is that of {ram.name}."
        remarks.notes += ram.notes or [stated]
        return replace(device, bandwidth_bytes_s=ram.bandwidth_bytes_s)
    if device.shares_memory:
        template = "The {device}'s memory is fixed, so {ram_type} and {ram_channels} do nothing."
        remarks.warnings.append(remark(template, device=device.name))
    return device


def within_model(model: Model, setup: Setup) -> Setup:
    """The set-up with its counts of layers as llama.cpp reads them: too many means all."""
    if not (setup.cpu_layers or setup.cpu_experts or setup.n_cpu_moe):
        return setup
    if (setup.cpu_experts or setup.n_cpu_moe) and not model.expert_layers:
        raise InputError(
            f"{model.name} has no experts to keep on the CPU; use --cpu-layers or --offload auto.",
            field="cpu_experts" if setup.cpu_experts else "n_cpu_moe",
        )
    cpu_experts = setup.cpu_experts or expert_layers_among(model, setup.n_cpu_moe)
    return replace(
        setup,
        cpu_layers=min(setup.cpu_layers, model.layers),
        cpu_experts=min(cpu_experts, model.expert_layers),
        n_cpu_moe=0,
        host=setup.host if setup.cpu_layers or cpu_experts else None,
    )


def expert_layers_among(model: Model, first_layers: int) -> int:
    """How many of a model's first layers have experts.

    A model keeps no order of layers. A few without experts lead, as in DeepSeek and GLM. Many
    alternate with the rest, as in Llama 4 Maverick and Nemotron-H.
    """
    first_layers, others = min(first_layers, model.layers), model.layers - model.expert_layers
    starts_dense = not isinstance(model.groups[0].block, Experts)
    if starts_dense and others <= _FEW_DENSE_SHARE * model.layers:
        return max(first_layers - others, 0)
    return first_layers * model.expert_layers // model.layers


def layers_holding(model: Model, expert_layers: int) -> int:
    """The fewest first layers that include so many with experts, which `--n-cpu-moe` counts."""
    counts = range(model.layers + 1)
    return next(count for count in counts if expert_layers_among(model, count) >= expert_layers)


def check_offload(device: Device, setup: Setup, engine: EngineRules) -> None:
    """Refuse to offload where it isn't modelled, or would gain nothing."""
    field = next(name for name in ("cpu_layers", "cpu_experts", "offload") if getattr(setup, name))
    if not engine.offloads:
        raise UnsupportedError(
            f"Offloading is modelled for --engine {USUAL_LOCAL} only.", field=field
        )
    if device.shares_memory and not setup.offload:
        raise UnsupportedError(
            f"The {device.name} shares its memory with the CPU; drop the offloading.", field=field
        )


def choose_host(
    device: Device, setup: Setup, engine: EngineRules, remarks: Remarks
) -> Device | None:
    """The CPU and RAM that run the offloaded layers, if there are any."""
    if not setup.offloads:
        return None
    check_offload(device, setup, engine)
    named = setup.host if isinstance(setup.host, Device) else None
    if named and setup.ram_type is None and setup.ram_channels is None:
        return named
    ram = describe_ram(setup.ram_type, setup.ram_channels, usual_ram_type(device))
    remarks.notes += ram.notes
    cpu = named or usual_cpu(ram.bandwidth_bytes_s)
    if not named:
        like = cpu.name.partition(",")[0]
        remarks.notes.append(
            remark("A guess: the CPU computes like the {like}; set {host}.", like=like)
        )
    return replace(cpu, name=ram.name, bandwidth_bytes_s=ram.bandwidth_bytes_s)


def usual_cpu(bandwidth_bytes_s: float) -> Device:
    """The catalog's x86 CPU whose RAM is nearest in speed. It stands in for the arithmetic."""
    cpus = (each for each in all_devices() if each.kind == "cpu" and each.vendor != "Apple")
    return min(cpus, key=lambda cpu: abs(math.log(cpu.bandwidth_bytes_s / bandwidth_bytes_s)))
