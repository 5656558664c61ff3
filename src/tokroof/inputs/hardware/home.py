"""Where refreshed prices and this machine's measurements are kept."""

import os
from functools import lru_cache
from pathlib import Path

from tokroof.errors import InputError
from tokroof.inputs.files import write_text


@lru_cache(maxsize=16)
def _path(home: str | None, name: str) -> str:
    if not home:
        from platformdirs import user_cache_dir

        home = user_cache_dir("tokroof", appauthor=False)
    return str(Path(os.path.expanduser(home), name))  # noqa: PTH111 (Path raises on ~nobody)


def home_file(name: str) -> str:
    """The path of a file under $TOKROOF_HOME, else in the user's cache folder."""
    return _path(os.environ.get("TOKROOF_HOME"), name)


def save(name: str, text: str) -> str:
    """Write one such file, whole or not at all, and return its path."""
    path = Path(home_file(name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Can't make {path.parent}: {error.strerror}. Set TOKROOF_HOME to another folder."
        ) from error
    write_text(path, text)
    return str(path)
