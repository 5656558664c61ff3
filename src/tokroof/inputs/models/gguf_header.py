"""The header of a GGUF file, read from any stream in bounded time and memory.

The layout is that of ggml's docs/gguf.md, versions 2 and 3, in either byte order.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokroof.errors import InputError
from tokroof.inputs.models.fields import MAX_LAYERS
from tokroof.units import MIB

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 * MIB
MAX_TENSORS = 200_000
MAX_KEYS = 20_000
MAX_ENTRIES = 4_000_000  # in the arrays read; the largest vocabularies have 0.8 million with merges
_MAX_KEPT_TEXT = 1024
_LEAST_READ, _MOST_READ = MIB // 4, 4 * MIB
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # as `struct` codes
_STRING, _ARRAY = 8, 9

ReadRange = Callable[[int, int], bytes]  # from an offset, at most so many bytes


@dataclass(frozen=True, slots=True)
class Tensor:
    """A tensor's description. `shape` starts with the row."""

    name: str
    shape: tuple[int, ...]
    type: str
    size_bytes: int

    @property
    def parameters(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class Header:
    """Metadata, without long texts and long arrays, and the tensors."""

    metadata: dict[str, Any]
    tensors: list[Tensor]
    file_bytes: int  # the least that the whole file must have


class _Cursor:
    def __init__(self, read: ReadRange, source: str) -> None:
        self._read, self.source = read, source
        self._buffer, self._start, self.position = b"", 0, 0
        self.order, self._entries = "<", 0

    def broken(self, cause: str) -> InputError:
        return InputError(f"{self.source} is not a sound GGUF file: {cause}; download it again.")

    def count(self, value: int, limit: int, things: str) -> int:
        if value > limit:
            raise self.broken(f"it claims {value:,} {things}, over the limit of {limit:,}")
        return value

    def take(self, size: int) -> bytes:
        offset = self.position - self._start
        if offset + size > len(self._buffer):
            self.count(self.position + size, MAX_HEADER_BYTES, "bytes of header")
            ahead = min(max(self.position, _LEAST_READ), _MOST_READ)
            self._buffer, self._start, offset = self._read(self.position, ahead), self.position, 0
            if size > len(self._buffer):
                raise self.broken("it is cut short in its header")
        self.position += size
        return self._buffer[offset : offset + size]

    def number(self, code: str) -> Any:
        code = self.order + code
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def text(self) -> str:
        size = self.number("Q")
        if size > _MAX_KEPT_TEXT:
            self.position += size
            return ""
        return self.take(size).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            raise self.broken(f"a value has the unknown type {kind}")
        kind, length = self.number("I"), self.number("Q")
        if kind == _STRING:
            self._entries = self.count(self._entries + length, MAX_ENTRIES, "array entries")
            order: Any = "little" if self.order == "<" else "big"
            for _ in range(length):
                size = int.from_bytes(self.take(8), order)
                self.position += size
            return None
        if kind not in _SCALARS:
            raise self.broken(f"an array has the unknown type {kind}")
        size = length * struct.calcsize(self.order + _SCALARS[kind])
        if length > MAX_LAYERS:
            self.position += size
            return None
        self._entries = self.count(self._entries + length, MAX_ENTRIES, "array entries")
        return list(struct.unpack(f"{self.order}{length}{_SCALARS[kind]}", self.take(size)))


def read_header(read: ReadRange, source: str) -> Header:
    """Parse a header, asking for no more of the file than it takes."""
    from gguf.constants import GGML_QUANT_SIZES

    types = {int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
    cursor = _Cursor(read, source)
    if cursor.take(4) != MAGIC:
        raise cursor.broken("it doesn't start with the letters GGUF")
    version = cursor.number("I")
    if version & 0xFFFF == 0:
        cursor.order, version = ">", version >> 24
    if version not in (2, 3):
        raise InputError(f"{source} is GGUF version {version}; convert it to version 2 or 3.")
    tensor_count = cursor.count(cursor.number("Q"), MAX_TENSORS, "tensors")
    metadata = {}
    for _ in range(cursor.count(cursor.number("Q"), MAX_KEYS, "metadata keys")):
        key = cursor.text()
        metadata[key] = cursor.value(cursor.number("I"))
    tensors, data_bytes = [], 0
    for _ in range(tensor_count):
        name = cursor.text()[:200]
        rank = cursor.count(cursor.number("I"), 4, "dimensions of a tensor")
        shape = tuple(cursor.number("Q") for _ in range(rank))
        kind, offset = cursor.number("I"), cursor.number("Q")
        if kind not in types:
            raise InputError(
                f"{source} has a tensor of the unknown type {kind}; upgrade the gguf package, or "
                "give the model's config.json with --weights."
            )
        if not shape or not 0 < math.prod(shape) <= 2**40:
            raise cursor.broken(f"tensor {name!r:.60} has the shape {shape}")
        type_name, block, block_bytes = types[kind]
        size = -(-math.prod(shape) // block) * block_bytes
        tensors.append(Tensor(name, shape, type_name, size))
        data_bytes = max(data_bytes, offset + size)
    return Header(metadata, tensors, cursor.position + data_bytes)
