"""Commands from typed signatures, with the flags that several share declared once.

This stands in for typer, whose imports alone take half of an estimate's time.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

import click

from tokroof.units import flag


class Option:
    """Marks a parameter as `Annotated[Value, Option(...)]`. By default it is named after it."""

    def __init__(self, *names: str, metavar: str | None = None, help: str) -> None:
        self.names, self.metavar, self.help = names, metavar, help


class Argument(Option):
    """Marks a positional parameter."""


@dataclass(frozen=True)
class Group:
    """Marks a parameter that stands for the flags of a function, and receives what it returns."""

    flags: Callable[..., object]
    without: tuple[str, ...] = ()
    raw: bool = False  # the command receives the typed values themselves, as a dict


def _to_click(parameter: inspect.Parameter) -> click.Parameter:
    hint, mark = get_args(parameter.annotation)
    kinds = {hint, *get_args(hint)}
    required = parameter.default is parameter.empty
    many = any(get_origin(kind) is list for kind in kinds)
    settings: dict[str, Any] = {"metavar": mark.metavar, "help": mark.help, "required": required}
    if not required and not many:
        settings["default"] = parameter.default
    if bool not in kinds:
        settings["type"] = (
            click.Path(path_type=Path) if Path in kinds else int if int in kinds else str
        )
    if isinstance(mark, Argument):
        return click.Argument([parameter.name], nargs=-1 if many else 1, **settings)
    names = mark.names or [flag(parameter.name)]
    if hint == bool | None:
        names = [f"{names[0]}/{flag(f'no_{parameter.name}')}"]
    shown = bool not in kinds and not required and bool(parameter.default)
    return click.Option(
        [*names, parameter.name],
        is_flag=bool in kinds,
        multiple=many,
        show_default=shown,
        **settings,
    )


def to_command(
    name: str, function: Callable[..., None], kind: type[click.Command] = click.Command, **more: Any
) -> click.Command:
    """The command that calls a function. Its docstring is the help."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[Group, list[str]]] = {}
    for parameter in inspect.signature(function).parameters.values():
        mark = get_args(parameter.annotation)[1]
        if isinstance(mark, Group):
            flags = inspect.signature(mark.flags).parameters.values()
            kept = [each for each in flags if each.name not in mark.without]
            groups[parameter.name] = mark, [each.name for each in kept]
            parameters += kept
        else:
            parameters.append(parameter)

    def call(**values: Any) -> None:
        built = {
            key: (dict if group.raw else group.flags)(**{each: values.pop(each) for each in flags})
            for key, (group, flags) in groups.items()
        }
        function(**values, **built)

    params = [_to_click(parameter) for parameter in parameters]
    return kind(name, callback=call, params=params, help=inspect.getdoc(function), **more)
