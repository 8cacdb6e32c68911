"""The one way in for text files: decompression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError, warn_once
from parelm.data.readers.limits import check_expansion, check_record

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


_BLOCK_BYTES = 1 << 16
_WINDOWS = "cp1252"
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


def content_name(path: Path) -> str:
    """`a.jsonl` for `a.JSONL.gz`."""
    name = Path(path.name.lower())
    return name.stem if name.suffix in _DECOMPRESSORS else name.name


def content_suffix(path: Path) -> str:
    return Path(content_name(path)).suffix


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
    return as_lines(read_blocks(path), path)


def as_lines(blocks: Iterable[str], path: Path) -> Iterator[str]:
    unfinished: list[str] = []
    number, length = 1, 0
    for block in blocks:
        *lines, rest = block.split("\n")
        for line in lines:
            yield "".join([*unfinished, line, "\n"])
            unfinished.clear()
        number, length = number + len(lines), len(rest) + (0 if lines else length)
        check_record(f"{path}, line {number}", length)
        unfinished.append(rest)
    if last := "".join(unfinished):
        yield last


def _decode(path: Path, file: io.BufferedIOBase, verbatim: bool) -> Iterator[str]:
    block = file.read(_BLOCK_BYTES)
    mark = next((mark for mark in _BYTE_ORDER_MARKS if block.startswith(mark)), b"")
    encoding = _BYTE_ORDER_MARKS.get(mark) or (None if verbatim else _unmarked_utf16(block)) or "utf-8"
    decoder = codecs.getincrementaldecoder(encoding)()
    line_ends = io.IncrementalNewlineDecoder(None, translate=not verbatim)
    bytes_read, block, may_change = len(block), block[len(mark) :], encoding == "utf-8" and not mark
    while True:
        try:
            if encoding == _WINDOWS and _is_mostly_utf8(block):
                raise UserError(
                    f"{path} mixes UTF-8 with another encoding, by offset {bytes_read}. Save it as UTF-8."
                )
            text = line_ends.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeDecodeError as error:
            offset = bytes_read - len(error.object) + error.start
            if may_change and _is_windows_text(error.object, error.start):
                warn_once(f"{path} is not UTF-8 (see offset {offset}), so it is read as Windows-1252")
                encoding, block, may_change = _WINDOWS, error.object, False
                decoder = codecs.getincrementaldecoder(encoding)()
                continue
            raise UserError(
                f"{path} is not {encoding.upper()} text: byte {error.object[error.start]:#04x} at offset "
                f"{offset} is invalid. Save the file as UTF-8."
            ) from None
        if "\0" in text and not verbatim:
            raise UserError(f"{path} holds NUL bytes, so it is binary. Give text, saved as UTF-8.")
        if text:
            may_change = may_change and text.isascii()
            yield text
        if not block:
            return
        block = file.read(_BLOCK_BYTES)
        bytes_read += len(block)
        check_expansion(path, bytes_read)


def _detected(sample: bytes, *encodings: str) -> Any:
    from charset_normalizer import from_bytes

    return from_bytes(sample, cp_isolation=list(encodings), enable_fallback=False).best()


def _unmarked_utf16(block: bytes) -> str | None:
    found = _detected(block, "utf_16_le", "utf_16_be") if b"\0" in block else None
    # Nearly any bytes are some UTF-16, but few have its spaces or line ends.
    return (
        found.encoding.replace("_", "-") if found is not None and re.search("[ \t\r\n]", str(found)) else None
    )


def _is_mostly_utf8(block: bytes) -> bool:
    """Then it is UTF-8 with a damaged byte, and any other encoding would garble the rest."""
    # In Windows-1252 a capital or ß before a closing quote or a dash happens to be valid too.
    text = re.sub(rb"(?<=[A-Za-z])[\xc9\xd3\xdc\xdf][\x85\x91-\x94\x96\x97\xab\xbb]", b"", block).decode(
        errors="replace"
    )
    invalid = text.count("\N{REPLACEMENT CHARACTER}")
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    return valid > 0 and valid >= invalid


def _is_windows_text(block: bytes, first_invalid: int) -> bool:
    # No text has these, which are left by damage, or where a UTF-16 file was appended.
    damaged = _is_mostly_utf8(block) or re.search(b"[\xfe\xff]{2}|(?<![A-Za-z])\xff", block)
    return not damaged and _detected(block[max(0, first_invalid - 200) :], _WINDOWS) is not None
