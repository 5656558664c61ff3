"""Options to and from the text of command-line arguments, which the web page shares."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tokroof.core.specs.device import Device
from tokroof.core.specs.load import Load
from tokroof.core.specs.model import Model
from tokroof.core.specs.setup import Setup
from tokroof.errors import InputError
from tokroof.inputs.profiles import Profile
from tokroof.units import flag, parse_count, parse_gigabytes, parse_number, parse_tokens

_SHORT_NAMES = {"input_tokens": "input", "output_tokens": "output", "context_tokens": "context"}
_LISTED = ("weights", "kv_dtype", "engine", "gpu_count", "memory", "price")
_PARSERS: dict[str, Callable[[str, str], float]] = {
    **dict.fromkeys(("input", "output", "context", "max_context", "token_budget"), parse_tokens),
    **dict.fromkeys(("gpu_count", "tp", "pp", "ep", "max_seqs", "draft_tokens"), parse_count),
    **dict.fromkeys(("cpu_layers", "cpu_experts", "users", "batch", "requests"), parse_count),
    **dict.fromkeys(("memory_fraction", "price", "acceptance", "prefix_hit"), parse_number),
    **dict.fromkeys(("memory", "weights_gib"), parse_gigabytes),
    "rate": lambda text, field: parse_number(text.strip().removesuffix("/s"), field),
}


def _parsed(kind: type[Setup | Load], texts: Mapping[str, object]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        name = _SHORT_NAMES.get(field.name, field.name)
        text = texts.get(name)
        if isinstance(text, str) and name in _PARSERS:
            values[field.name] = _PARSERS[name](text, name)
        elif text is not None:
            values[field.name] = text
    return values


def parse_setup(texts: Mapping[str, object]) -> Setup:
    """A `Setup` from typed values, keyed by flag name with underscores. Other keys are ignored."""
    return Setup(**_parsed(Setup, texts))


def parse_setups(texts: Mapping[str, object]) -> list[Setup]:
    """One `Setup` for each value of the options that are given as lists. `-` keeps a default."""
    lists = {name: str(texts[name]).split(",") for name in _LISTED if texts.get(name) is not None}
    size = max(map(len, lists.values()), default=1)
    for name, values in lists.items():
        if len(values) not in (1, size):
            raise InputError(
                f"{flag(name)} has {len(values)} values; give 1 or {size}.", field=name
            )
    chosen = ({name: v[i % len(v)].strip() for name, v in lists.items()} for i in range(size))
    return [
        parse_setup(
            {**texts, **{name: None if text == "-" else text for name, text in each.items()}}
        )
        for each in chosen
    ]


def parse_load(texts: Mapping[str, object]) -> Load:
    """The same for a `Load`."""
    return Load(**_parsed(Load, texts))


def to_args(*options: Setup | Load, since: Setup | Load | None = None) -> list[str]:
    """A flag for each field that differs from its default."""
    args: list[str] = []
    for group in options:
        for field in dataclasses.fields(group):
            value = getattr(group, field.name)
            if value == (getattr(since, field.name) if since else field.default):
                continue
            name = _SHORT_NAMES.get(field.name, field.name)
            if isinstance(value, bool):
                args.append(flag(name if value else f"no_{name}"))
            elif isinstance(value, Profile):
                args += [flag(name), value.path or "PROFILE"]
            else:
                args += [
                    flag(name),
                    value.reference if isinstance(value, Model | Device) else str(value),
                ]
    return args
