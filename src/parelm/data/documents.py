"""Reads documents: a whole text file, a JSONL record or a table row each."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from parelm.core.errors import UserError, suggest
from parelm.data.decoding import content_suffix, read_blocks, read_lines

RECORD_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
_USUAL_TEXT_FIELDS = ("text", "content", "body", "document", "sentence")
_LONGEST_FIELD = (1 << 31) - 1
_LONGEST_UNCUT = 1 << 20
# Greedy, so each finds the last place where cutting the text leaves its tokens unchanged.
_SAFE_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))


class Piece(NamedTuple):
    """Part of a document, small enough to hold in memory."""

    text: str
    opens_document: bool


def read_pieces(paths: Iterable[Path], text_field: str | None = None) -> Iterator[Piece]:
    for path in paths:
        for blocks in _documents(path, text_field):
            for index, text in enumerate(_recut(blocks)):
                yield Piece(text, opens_document=index == 0)


def _documents(path: Path, text_field: str | None) -> Iterator[Iterable[str]]:
    suffix = content_suffix(path)
    if suffix == ".json":  # As plain text it would teach the model brackets and quotation marks.
        raise UserError(f"{path} is JSON. Give one record a line, in a file that ends in .jsonl.")
    if suffix in RECORD_SUFFIXES:
        yield from ([text] for text in _record_texts(path, text_field))
    elif suffix in TABLE_SUFFIXES:
        yield from ([text] for text in _table_texts(path, text_field))
    else:
        yield read_blocks(path)


def _recut(blocks: Iterable[str]) -> Iterator[str]:
    held = ""
    for block in blocks:
        if held:
            match = next(filter(None, (cut.match(held) for cut in _SAFE_CUTS)), None)
            end = match.end() if match else len(held) if len(held) > _LONGEST_UNCUT else 0
            if end:
                yield held[:end]
                held = held[end:]
        held += block
    if held:
        yield held


def _choose_field(fields: Sequence[str], wanted: str | None, place: str) -> str:
    by_plain_name = {field.strip().lower(): field for field in fields}
    if wanted is not None:
        if wanted in fields:
            return wanted
        if wanted.lower() not in by_plain_name:
            raise UserError(f"{place} has no field '{wanted}'. {suggest(wanted, fields)}")
        return by_plain_name[wanted.lower()]
    for usual in _USUAL_TEXT_FIELDS:
        if usual in by_plain_name:
            return by_plain_name[usual]
    raise UserError(
        f"{place}: cannot tell which of the fields {list(fields)[:12]} holds the text. "
        "Name it with --text-field."
    )


def _record_texts(path: Path, text_field: str | None) -> Iterator[str]:
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(f"{place} is not JSON ({reason}). Put one whole object on each line.") from None
        if isinstance(record, dict):
            text_field = _choose_field(list(record), text_field, place)
            record = record[text_field]
        if not isinstance(record, str):
            raise UserError(
                f"{place}: the text must be a string, not {json.dumps(record)[:40]}. "
                "Correct the record, or name another field with --text-field."
            )
        if re.search("[\ud800-\udfff]", record):
            raise UserError(f"{place} escapes half of a surrogate pair. Correct or remove the record.")
        yield record


def _has_bare_quotes(path: Path) -> bool:
    """Many tab-separated files quote nothing. In one, each line is a row, and a quotation mark is only text."""
    widths, bare = set(), False
    for line in filter(str.strip, read_lines(path)):
        cells = line.rstrip("\n").split("\t")
        widths.add(len(cells))
        bare = bare or any(cell.startswith('"') and not re.fullmatch(r'("[^"]*")+', cell) for cell in cells)
    return bare and len(widths) == 1 and widths != {1}


def _table_texts(path: Path, text_field: str | None) -> Iterator[str]:
    csv.field_size_limit(_LONGEST_FIELD)
    lines = read_lines(path)
    above: list[str] = []
    for line in lines:
        above.append(line)
        if line.strip():
            break
    else:
        return
    delimiter = max("\t,;" if content_suffix(path) == ".tsv" else ",\t;", key=above[-1].count)
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and _has_bare_quotes(path) else csv.QUOTE_MINIMAL
    reader = csv.reader(itertools.chain(above, lines), delimiter=delimiter, quoting=quoting, strict=True)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        header = next(rows, [])
        column = header.index(_choose_field(header, text_field, str(path)))
        for row in rows:
            if len(row) != len(header):
                raise csv.Error(f"it has {len(row)} fields and the header has {len(header)}")
            yield row[column]
    except csv.Error as error:
        raise UserError(
            f"{path}, line {reader.line_num}: {error}. Put fields that hold a {delimiter!r}, a quote or a "
            "line break in double quotes, and double the quotes inside them."
        ) from None
