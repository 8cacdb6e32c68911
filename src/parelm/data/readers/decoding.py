"""The one way in for text files: decompression, encoding and line ends."""

import bz2
import codecs
import functools
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError, warn_once
from parelm.core.files import version_of
from parelm.data.readers.limits import check_expansion, check_record

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


BLOCK_SIZE = 1 << 16
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}


def content_name(path: Path) -> str:
    """`a.jsonl` for `a.JSONL.gz`."""
    name = Path(path.name.lower())
    return name.stem if name.suffix in _DECOMPRESSORS else name.name


def content_suffix(path: Path) -> str:
    return Path(content_name(path)).suffix


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file's bytes, decompressed."""
    try:
        with _DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
        raise UserError(f"Cannot read {path}: {error}. Check that it is whole and readable.") from None


def _is_utf8(sample: bytes) -> bool:
    """Whether most of its characters past ASCII are, which in another encoding happens only by chance."""
    accents = re.findall(
        "[^\0-\x7f]", codecs.utf_8_decode(sample.replace(b"\xef\xbf\xbd", b"\xc3\xa9"), "replace")[0]
    )
    return 2 * accents.count("\N{REPLACEMENT CHARACTER}") < len(accents)


@functools.lru_cache(maxsize=1024)
def _encoding_of(path: Path, named: str | None, _version: object, verbatim: bool) -> str:
    """Unicode shows itself. Other code pages cannot be told apart, so any but Excel's in the West must be named."""
    from charset_normalizer import from_bytes

    with opened(path) as file:
        sample = file.read(BLOCK_SIZE)
        if (shown := json.detect_encoding(sample)) != "utf-8":
            return shown
        while sample.isascii() and b"\0" not in sample and (sample := file.read(BLOCK_SIZE)):
            check_expansion(path, file.tell())
        sample += file.read(4)  # The rest of a character.
    if _is_utf8(sample):
        return "utf-8"
    is_wide = b"\0" in sample and not verbatim
    if named or (sample.isascii() and not is_wide):
        return named or "utf-8"
    usual = ["utf_16_le", "utf_16_be"] if is_wide else ["cp1252"]
    found = from_bytes(sample, cp_isolation=usual, enable_fallback=False).best()
    # Nearly any bytes are some UTF-16, but few have its spaces or line ends.
    return found.encoding if found and (not is_wide or re.search("[ \t\n]", str(found))) else "utf-8"


def read_blocks(path: Path, named: str | None = None, verbatim: bool = False) -> Iterator[str]:
    """The file's text in blocks, with every line end as `\\n`. With `verbatim`, CR and NUL are only text.

    `named` is the encoding that the user gave, which applies unless the file is Unicode.
    """
    encoding = _encoding_of(path, named, version_of(path), verbatim)
    if is_guess := named is None and encoding == "cp1252":
        warn_once(
            f"{path} is not UTF-8, and is read as Windows-1252. If it is another, name that with --encoding"
        )
    with opened(path) as file:
        text = io.TextIOWrapper(file, encoding, newline="" if verbatim else None)
        try:
            block = text.read(BLOCK_SIZE).removeprefix("\ufeff")
            while block:
                if "\0" in block and not verbatim:
                    raise UserError(
                        f"{path} holds NUL bytes, so it is binary. Give text, or name its encoding with --encoding."
                    )
                if is_guess and _is_utf8(block.encode(encoding)):
                    raise UserError(f"{path} mixes UTF-8 with another encoding. Save it as UTF-8.")
                yield block
                block = text.read(BLOCK_SIZE)
                check_expansion(path, file.tell())
        except UnicodeError as error:
            where = ""
            if isinstance(error, UnicodeDecodeError):
                offset = file.tell() - len(error.object) + error.start
                where = f": byte {error.object[error.start]:#04x} at offset {offset} is invalid"
            raise UserError(
                f"{path} is not {encoding.upper()} text{where}. Save it as UTF-8, or name its "
                "encoding with --encoding."
            ) from None


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Files that were joined end to end may each have begun with a byte-order mark."""
    return (line.removeprefix("\ufeff") for line in as_lines(read_blocks(path, encoding), path))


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
