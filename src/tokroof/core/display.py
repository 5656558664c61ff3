"""Results as tables in Jupyter."""

from collections.abc import Callable
from typing import ClassVar


class Displayed:
    """A result that has a document in report/notebook.py."""

    __slots__ = ()

    # The renderer is in the top layer, so tokroof/__init__.py hands it down.
    to_html: ClassVar[Callable[["Displayed"], str]]

    def _repr_html_(self) -> str:
        return Displayed.to_html(self)
