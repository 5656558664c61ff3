"""The command that starts one replica."""

import math
import re
import shlex
from dataclasses import dataclass

from tokroof.core.estimate import Estimate
from tokroof.core.specs.deployment import NODE_GPUS
from tokroof.engines.registry import rules_of
from tokroof.errors import InputError

_REVISION = re.compile(r"/(?:blob|resolve|raw|tree)/([^/]+)")


@dataclass(frozen=True, slots=True)
class Launch:
    """A command for a POSIX shell, and what must be done before it runs."""

    command: str
    notes: tuple[str, ...]


def launch_command(estimate: Estimate) -> str:
    """The command that starts the replica of this estimate."""
    return launch(estimate).command


def launch(estimate: Estimate) -> Launch:
    """`launch_command` with its notes: placeholders to fill in, and other machines to start."""
    deployment = estimate.deployment
    engine, model = rules_of(deployment), deployment.model
    notes: list[str] = []
    command = engine.command(estimate, notes)
    if not estimate.fits:
        raise InputError(
            f"{model.name} doesn't fit on the {deployment.device.name}, so it wouldn't start."
        )
    if unspelled := command.settings.keys() - engine.FLAGS.keys():
        raise KeyError(f"{engine.title}'s FLAGS lack {sorted(unspelled)}")
    words = list(command.program)
    for setting, flag in engine.FLAGS.items():
        value = command.settings.get(setting)
        if value is not None and value is not False:
            words += [flag] if value is True else [flag, str(value)]

    if estimate.gpu_count > NODE_GPUS:
        machines = math.ceil(estimate.gpu_count / NODE_GPUS)
        notes.append(
            f"A replica spans {machines} machines, which need a fast network: "
            f"add {engine.title}'s multi-node flags for each."
        )
    if model.hub_id and (pinned := _REVISION.search(model.reference)) and pinned[1] != "main":
        notes.append(f"The command takes the hub's main branch, not {pinned[1]}; pin it yourself.")
    if not engine.is_current:
        notes.append(f"The flags are those of the current {engine.title}; check them on yours.")
    return Launch(shlex.join(words), tuple(notes))
