"""Reads a GGUF file, and writes it again with other tensors.

Metadata stays as its bytes. So nothing in it is lost, and a vocabulary takes a moment, where the library's reader
takes seconds.
"""

import math
import mmap
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from parelm.core.errors import UserError

_OPENING = struct.pack("<4sI", b"GGUF", 3)  # The version, in little-endian order.
_OLDER_OPENING = struct.pack("<4sI", b"GGUF", 2)  # It has the same layout.
_UINT32, _STRING, _ARRAY = 4, 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # By the value's type.
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_FILE_TYPES = {"F32": "ALL_F32", **{f"Q{bits}_K": f"MOSTLY_Q{bits}_K_M" for bits in (3, 4, 5)}}


class Entry(NamedTuple):
    """A tensor of a file, whose data is made only when its turn comes."""

    name: str
    shape: tuple[int, ...]
    type: str
    data: Callable[[], NDArray[Any]]

    @property
    def bytes(self) -> int:
        block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        return int(math.prod(self.shape) // block * size)

    @property
    def rows(self) -> int:
        """Of all its experts, if it has several."""
        return math.prod(self.shape[:-1])

    def floats(self, rows: slice | NDArray[Any]) -> NDArray[np.float32]:
        """As llama.cpp's Python library decodes those rows."""
        stored = self.data().view(np.uint8).reshape(self.rows, -1)[rows]
        with np.errstate(all="ignore"):  # Wrong bytes may hold any scale.
            return gguf.dequantize(stored, gguf.GGMLQuantizationType[self.type])


def file_type(entries: Sequence[Entry]) -> int:
    """llama.cpp's label for a file, by the type of most of its weights."""
    weights = {entry.type: 0 for entry in entries}
    for entry in entries:
        weights[entry.type] += math.prod(entry.shape)
    commonest = max(weights, key=weights.__getitem__)
    return int(gguf.LlamaFileType[_FILE_TYPES.get(commonest, f"MOSTLY_{commonest}")])


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, bytes]  # Each value follows its type.
    entries: list[Entry]

    def value(self, key: str) -> Any:
        """A number or a string, or None if there is no such key."""
        if key not in self.metadata:
            return None
        cursor = _Cursor(self.metadata[key])
        kind = cursor.number("I")
        return cursor.string() if kind == _STRING else cursor.number(_NUMBERS[kind])

    @property
    def alignment(self) -> int:
        return int(self.value("general.alignment") or gguf.GGUF_DEFAULT_ALIGNMENT)

    def size_with(self, entries: Sequence[Entry]) -> int:
        return sum(map(self._padded, [len(self._header(entries)), *(entry.bytes for entry in entries)]))

    def write_with(self, entries: Sequence[Entry], path: Path) -> None:
        with path.open("wb") as file:
            file.write(self._header(entries))
            for entry in entries:
                file.write(bytes(-file.tell() % self.alignment))
                file.write(np.ascontiguousarray(entry.data()).data)
            file.write(bytes(-file.tell() % self.alignment))

    def _padded(self, size: int) -> int:
        return size + -size % self.alignment

    def _header(self, entries: Sequence[Entry]) -> bytes:
        labels = {"file_type": file_type(entries), "quantization_version": gguf.GGML_QUANT_VERSION}
        metadata = self.metadata | {
            f"general.{key}": struct.pack("<II", _UINT32, value) for key, value in labels.items()
        }
        parts, offset = [_OPENING, struct.pack("<QQ", len(entries), len(metadata))], 0
        parts += [_packed_string(key) + value for key, value in metadata.items()]
        for entry in entries:
            numbers = len(entry.shape), *reversed(entry.shape), gguf.GGMLQuantizationType[entry.type], offset
            parts.append(_packed_string(entry.name) + struct.pack(f"<I{len(entry.shape)}QIQ", *numbers))
            offset += self._padded(entry.bytes)
        return b"".join(parts)


def shards_of(path: Path) -> list[Path]:
    """All the files of a split one, by llama.cpp's rule for their names, or else the one."""
    if (found := _SHARD.fullmatch(path.name)) is None:
        return [path]
    numbers = range(1, int(found[2]) + 1)
    return [path.with_name(f"{found[1]}-{number:05d}-of-{found[2]}.gguf") for number in numbers] or [path]


def read_gguf(path: Path) -> GgufFile:
    """A split file is read as one. The tensors stay on disk."""
    shards = [_read_shard(shard) for shard in shards_of(path)]
    entries = [entry for shard in shards for entry in shard.entries]
    if shards[0].value("split.tensors.count") not in (None, 0, len(entries)):
        raise UserError(
            f"{path} is part of a split file. Keep all parts together, under their own names, such as "
            "model-00001-of-00002.gguf."
        )
    metadata = {key: value for key, value in shards[0].metadata.items() if not key.startswith("split.")}
    return GgufFile(metadata, entries)


def _read_shard(path: Path) -> GgufFile:
    if not path.is_file():
        raise UserError(f"No file at {path}. Check the path.")
    try:
        with path.open("rb") as file:
            return _parsed(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (struct.error, KeyError, ValueError, OverflowError, RecursionError):
        raise UserError(
            f"{path} is not a whole GGUF file of a known kind. Download or convert it again."
        ) from None


def _parsed(data: mmap.mmap) -> GgufFile:
    cursor, metadata = _Cursor(data), {}
    if cursor.take(len(_OPENING)) not in (_OPENING, _OLDER_OPENING):
        raise ValueError
    tensors, keys = cursor.number("Q"), cursor.number("Q")
    for _ in range(keys):
        key, start = cursor.string(), cursor.place
        cursor.skip(cursor.number("I"))
        metadata[key] = data[start : cursor.place]
    described = []
    for _ in range(tensors):
        name, shape = cursor.string(), [cursor.number("Q") for _ in range(cursor.number("I"))]
        kind = gguf.GGMLQuantizationType(cursor.number("I")).name
        described.append((Entry(name, tuple(reversed(shape)), kind, lambda: np.empty(0)), cursor.number("Q")))
    file = GgufFile(metadata, [])
    for entry, offset in described:
        stored = np.frombuffer(data, np.uint8, entry.bytes, file._padded(cursor.place) + offset)
        file.entries.append(entry._replace(data=stored.view))
    return file


def _packed_string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


class _Cursor:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self._data, self.place = data, 0

    def take(self, count: int) -> bytes:
        self.place += count
        return self._data[self.place - count : self.place]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def string(self) -> str:
        return self.take(self.number("Q")).decode()

    def skip(self, kind: int, count: int = 1) -> None:
        """So many values of that type."""
        if kind not in (_STRING, _ARRAY):
            self.place += count * struct.calcsize(f"<{_NUMBERS[kind]}")
            return
        for _ in range(count):
            if kind == _STRING:
                self.take(self.number("Q"))
            else:
                self.skip(self.number("I"), self.number("Q"))
