"""The one way in for text files: decompression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError

_BLOCK_BYTES = 1 << 16
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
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


def read_blocks(path: Path) -> Iterator[str]:
    """The file's text in blocks, with every line end as `\\n`."""
    try:
        with _DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield from _decode(path, file)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Check that it is whole and readable.") from None


def read_lines(path: Path) -> Iterator[str]:
    unfinished: list[str] = []
    for block in read_blocks(path):
        *lines, rest = block.split("\n")
        for line in lines:
            yield "".join([*unfinished, line, "\n"])
            unfinished.clear()
        unfinished.append(rest)
    if last := "".join(unfinished):
        yield last


def _decode(path: Path, file: io.BufferedIOBase) -> Iterator[str]:
    block = file.read(_BLOCK_BYTES)
    mark = next((mark for mark in _BYTE_ORDER_MARKS if block.startswith(mark)), b"")
    encoding = _BYTE_ORDER_MARKS.get(mark, "utf-8")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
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
        if "\0" in text:
            raise UserError(f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
        if text:
            yield text
        if not block:
            return
        block = file.read(_BLOCK_BYTES)
        bytes_read += len(block)
