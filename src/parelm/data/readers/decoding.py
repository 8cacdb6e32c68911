"""The one way in for text files: decompression, encoding and line ends."""

import bz2
import functools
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
from parelm.core.files import version_of
from parelm.data.readers.limits import check_expansion, check_record

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


BLOCK_SIZE = 1 << 16
_STRETCH = re.compile(rb".{1,200}\S*\s?")  # A line, or some words of a long one.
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


def _sample(path: Path) -> bytes:
    """The first stretches on which encodings can differ. Those of plain ASCII would only drown them."""
    sample = b""
    with opened(path) as file:
        while len(sample) < BLOCK_SIZE and (block := file.read(BLOCK_SIZE) + file.readline(BLOCK_SIZE)):
            check_expansion(path, file.tell())
            if b"\0" in block:  # As in UTF-16, whose bytes cannot be parted at spaces.
                sample += block
            elif not block.isascii():
                sample += b"".join(stretch for stretch in _STRETCH.findall(block) if not stretch.isascii())
    return sample


@functools.lru_cache(maxsize=1024)
def _detected(path: Path, _version: object) -> str | None:
    """None if the file is plain ASCII, or no text at all."""
    if not (sample := _sample(path)):
        return None
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    return chardet.detect(sample, encoding_era=era, prefer_superset=True, compat_names=False)["encoding"]


def encoding_of(path: Path, named: str | None = None) -> str:
    """The encoding that the user `named` is that of the code pages among the files, and not of those in Unicode."""
    found = _detected(path, version_of(path))
    if named is None or (found and found.startswith("utf") and not named.lower().startswith("utf")):
        return "utf-8" if found in (None, "ascii") else str(found)
    return named


def read_blocks(path: Path, named: str | None = None, verbatim: bool = False) -> Iterator[str]:
    """The file's text in blocks, with every line end as `\\n`. With `verbatim`, CR and NUL are only text."""
    encoding = encoding_of(path, named)
    if named is None and not encoding.startswith("utf"):
        warn_once(f"{path} is read as {encoding}. If it is in another encoding, name that with --encoding")
    with opened(path) as file:
        text = io.TextIOWrapper(file, encoding, newline="" if verbatim else None)
        try:
            block = text.read(BLOCK_SIZE).removeprefix("\ufeff")
            while block:
                if "\0" in block and not verbatim:
                    raise UserError(
                        f"{path} holds NUL bytes, so it is binary. Give text, or name its encoding with --encoding."
                    )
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
