"""Results as tables in Jupyter."""

import importlib


class Displayed:
    """A result that has a document in `report/notebook.py`."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        # By name and only now: the renderer is far above this layer, and slow to import.
        markup: str = importlib.import_module("tokroof.report.notebook").table(self)
        return markup
