"""The errors that tokroof raises on purpose."""

import difflib
from collections.abc import Iterable


class TokroofError(Exception):
    """Base of every deliberate error. The message is one line: the cause, then a fix."""


class InputError(TokroofError, ValueError):
    """A flag, name or file is wrong. `field` names the option at fault, where one is."""

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class UnsupportedError(InputError):
    """The inputs are well formed, but this engine, format or layout can't run on this device."""


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest choices and a leading space, or nothing if none is near."""
    near = difflib.get_close_matches(name.lower()[:100], list(choices), n=3, cutoff=0.5)
    return f" Did you mean {', '.join(near)}?" if near else ""
