"""Flags that several commands share, declared once."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin


@dataclass(frozen=True)
class Group:
    """Marks a parameter as `Annotated[Value, Group(flags)]`.

    The parameters of `flags` become flags of the command, which receives what `flags` returns.
    """

    flags: Callable[..., object]
    without: tuple[str, ...] = ()
    raw: bool = False  # the command receives the typed values themselves, as a dict


def expand_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """The command with each group's flags in its signature, as typer wants them."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[Group, list[str]]] = {}
    for parameter in inspect.signature(command).parameters.values():
        marks = (
            get_args(parameter.annotation) if get_origin(parameter.annotation) is Annotated else ()
        )
        group = next((mark for mark in marks if isinstance(mark, Group)), None)
        if group is None:
            parameters.append(parameter)
            continue
        flags = inspect.signature(group.flags).parameters.values()
        kept = [flag for flag in flags if flag.name not in group.without]
        groups[parameter.name] = group, [flag.name for flag in kept]
        parameters += kept

    @functools.wraps(command)
    def expanded(**values: Any) -> Any:
        built = {
            name: (dict if group.raw else group.flags)(**{flag: values.pop(flag) for flag in flags})
            for name, (group, flags) in groups.items()
        }
        return command(**values, **built)

    keyword = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters]
    expanded.__signature__ = inspect.Signature(keyword)  # type: ignore[attr-defined]
    expanded.__annotations__ = {p.name: p.annotation for p in parameters}
    return expanded
