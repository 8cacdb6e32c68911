"""Keeps records under a name that does not say so from being learned as prose, brackets and all."""

import csv
import itertools
import re
from pathlib import Path

from parelm.core.errors import UserError, warn_once
from parelm.data.readers.decoding import content_suffix, opened, read_blocks
from parelm.data.readers.fields import KNOWN_NAMES
from parelm.data.readers.options import ReadOptions

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".xml", ".raw", ".tokens")
SENTENCE_SUFFIXES = (".conllu", ".conllup", ".conll", ".bio", ".iob", ".iob2")
_SIGNATURES = {
    b"PAR1": "Parquet. End its name in .parquet",
    b"ARROW1": "Arrow. End its name in .arrow",
    b"\xff\xff\xff\xff": "Arrow. End its name in .arrow",
    b"PK\3\4": "a zip or an office document. Give a .zip or .xlsx file, or save it as CSV or plain text",
    b"\xd0\xcf\x11\xe0": "an old office document, such as an .xls workbook. Save it as .xlsx, CSV or plain text",
    b"\x1f\x8b": "compressed. End its name in .gz",
    b"%PDF-": "a PDF. Extract its text",
    b"{\\rtf": "rich text. Save it as plain text",
    b"SQLite format": "a database. Export its table as CSV",
}
_JSON = re.compile(r'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^"\n]*"\s*,')
_SAMPLE_LINES, _FEWEST_LINES = 50, 5
_HEADER_NAMES = KNOWN_NAMES | {"prompt", "completion", "instruction", "response", "answer"}


def refuse_binary(path: Path) -> None:
    """For a file whose suffix is of no kind that is read."""
    with opened(path) as file:
        head = file.read(16)
    if kinds := [kind for signature, kind in _SIGNATURES.items() if head.startswith(signature)]:
        raise UserError(f"{path} is no plain text, but {kinds[0]}.")


def require_prose(path: Path, options: ReadOptions) -> None:
    """A file that is named as text is taken at its word, with a warning."""
    refuse_binary(path)
    if content_suffix(path) in SENTENCE_SUFFIXES:
        warn_once(
            f"{path} is read as prose, columns and all. To learn its labels, use a recipe such as `tag`"
        )
        return
    if (suffix := _suffix_for(next(read_blocks(path, options.encoding), ""))) is None:
        return
    if content_suffix(path) not in TEXT_SUFFIXES and not options.lenient:
        raise UserError(
            f"{path} holds records, and not prose. To read them, end its name in {suffix}. To learn it just as it "
            "is written, end it in .txt."
        )
    warn_once(f"{path} is read as prose, but seems to hold records. To read those, end its name in {suffix}")


def _suffix_for(opening: str) -> str | None:
    if _JSON.match(opening):
        return ".json"
    lines = [line for line in opening.split("\n")[:-1] if line.strip() and not line.startswith("#")]
    for delimiter, suffix in (("\t", ".tsv"), (",", ".csv"), (";", ".csv")):
        try:
            rows = list(itertools.islice(csv.reader(lines, delimiter=delimiter), _SAMPLE_LINES))
        except csv.Error:
            continue
        if len(rows) < 3 or len(rows[0]) < 2 or any(len(row) != len(rows[0]) for row in rows[:-1]):
            continue
        is_tabbed = delimiter == "\t" and len(rows) >= _FEWEST_LINES and all(row[0] for row in rows)
        # In prose a space follows.
        is_header = not _HEADER_NAMES.isdisjoint(name.lower() for name in rows[0])
        if is_tabbed or is_header:
            return suffix
    return None
