"""The one way in for text files: decompression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_BLOCK_BYTES = 1 << 16
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def content_suffix(path: Path) -> str:
    """The extension that names the content: `.jsonl` for `a.JSONL.gz`."""
    name = Path(path.name.lower())
    return (Path(name.stem) if name.suffix in _DECOMPRESSORS else name).suffix


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    """The file's bytes, decompressed."""
    try:
        with _DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
        raise UserError(f"Cannot read {path}: {error}. Check that it is whole and readable.") from None


def read_blocks(path: Path, verbatim: bool = False) -> Iterator[str]:
    """The file's text in blocks, with every line end as `\\n`. With `verbatim`, CR and NUL are only text."""
    with opened(path) as file:
        yield from _decode(path, file, verbatim)


def read_lines(path: Path) -> Iterator[str]:
    return as_lines(read_blocks(path))


def as_lines(blocks: Iterable[str]) -> Iterator[str]:
    unfinished: list[str] = []
    for block in blocks:
        *lines, rest = block.split("\n")
        for line in lines:
            yield "".join([*unfinished, line, "\n"])
            unfinished.clear()
        unfinished.append(rest)
    if last := "".join(unfinished):
        yield last


def _decode(path: Path, file: io.BufferedIOBase, verbatim: bool) -> Iterator[str]:
    block = file.read(_BLOCK_BYTES)
    mark = next((mark for mark in _BYTE_ORDER_MARKS if block.startswith(mark)), b"")
    encoding = _BYTE_ORDER_MARKS.get(mark, "utf-8")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=not verbatim)
    bytes_read, block = len(block), block[len(mark) :]
    while True:
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            offset = bytes_read - len(error.object) + error.start
            raise UserError(
                f"{path} is not {encoding.upper()} text: byte {error.object[error.start]:#04x} at offset "
                f"{offset} is invalid. Save the file as UTF-8."
            ) from None
        if "\0" in text and not verbatim:
            raise UserError(f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
        if text:
            yield text
        if not block:
            return
        block = file.read(_BLOCK_BYTES)
        bytes_read += len(block)
