"""Finding a GGUF file and its other parts, on disk or on the hub."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tokroof.core.specs.model import Model
from tokroof.errors import InputError
from tokroof.inputs.files import unreadable
from tokroof.inputs.models.gguf_header import MAGIC, MAX_TENSORS, Header, read_header
from tokroof.inputs.models.gguf_shape import read_gguf

if TYPE_CHECKING:
    from tokroof.inputs.models.hub import Repository

MAX_PARTS = 2000
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.I)


def is_gguf(path: Path) -> bool:
    """By its name, or by its first bytes, since Ollama's files have no suffix."""
    if path.suffix.lower() == ".gguf":
        return True
    try:
        if not path.is_file():  # reading a pipe would use it up
            return False
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except (OSError, ValueError):
        return False


def only_gguf(files: Iterable[str], place: str, tag: str = "") -> str:
    """The one model among these files, or the one whose name ends in the type `tag`."""
    models = {
        _PART.sub("", file)[: -len(".gguf")]: file
        for file in sorted(files, reverse=True)
        if file.lower().endswith(".gguf") and "mmproj" not in file.lower()
    }
    if not models:
        raise InputError(f"{place} has no config.json and no GGUF file; is it a model?")
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}$" if tag else "", re.I)
    found = [file for stem, file in models.items() if ending.search(stem)]
    if len(found) == 1:
        return found[0]
    count = f"{len(found) or 'no'} GGUF models" + (f" of type {tag!r:.40}" if tag else "")
    choices = ", or ".join(sorted(found or models.values())[:4])
    raise InputError(f"{place} has {count}; name one, as in {place.rstrip('/')}/{choices}.")


def local_gguf(path: Path) -> Model:
    """The model in a file on disk."""

    def header(name: str) -> Header:
        part = path.with_name(name)
        try:
            with part.open("rb") as file:

                def read(offset: int, size: int) -> bytes:
                    file.seek(offset)
                    return file.read(size)

                found = read_header(read, str(part))
            size = part.stat().st_size
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise unreadable(part, error) from error
        if size < found.file_bytes:
            raise InputError(f"{part} is cut short in its tensors; download it again.")
        return found

    return _read(path.name, header, str(path))


def hub_gguf(repository: "Repository", file: str) -> Model:
    """The model in a file on the hub. Only headers are fetched."""

    def header(name: str) -> Header:
        return read_header(functools.partial(repository.read, name), f"{repository.id}/{name}")

    revision = f"/blob/{repository.revision}" if repository.revision else ""
    return replace(_read(file, header, f"{repository.id}{revision}/{file}"), hub_id=repository.id)


def _read(file: str, header: Callable[[str], Header], source: str) -> Model:
    parts = int(match[2]) if (match := _PART.search(file)) else 1
    if not 1 <= parts <= MAX_PARTS:
        raise InputError(f"{source} claims {parts} parts; the limit is {MAX_PARTS:,}.")
    first, *others = (_PART.sub(f"-{i:05}-of-{parts:05}", file) for i in range(1, parts + 1))
    whole = header(first)
    if whole.metadata.get("split.count", 0) not in (0, parts):
        raise InputError(
            f"{source} is one part of a split model; keep its parts' names, such as "
            "model-00001-of-00003.gguf."
        )
    for name in others:
        whole.tensors.extend(header(name).tensors)
        if len(whole.tensors) > MAX_TENSORS:
            raise InputError(f"{source} has over {MAX_TENSORS:,} tensors; is it a model?")
    name = re.sub(r"\.gguf$", "", _PART.sub("", file), flags=re.I).rpartition("/")[2]
    return read_gguf(whole, name, source)
