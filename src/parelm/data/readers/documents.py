"""Reads documents: a whole text file, a record or a table row each."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from parelm.core.errors import UserError
from parelm.data.readers.decoding import BLOCK_SIZE, read_blocks
from parelm.data.readers.fields import CHATS, TEXTS, chat_lines, checked_text, choose_field
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.prose import require_prose
from parelm.data.readers.rows import holds_rows, read_rows

_LONGEST_UNCUT = 1 << 20
# Greedy, so each finds the last place where cutting the text leaves its tokens unchanged.
_SAFE_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))


class Piece(NamedTuple):
    """Part of a document, small enough to hold in memory."""

    text: str
    opens_document: bool


def read_pieces(paths: Iterable[Path], options: ReadOptions) -> Iterator[Piece]:
    for path in paths:
        for blocks in read_documents(path, options):
            for index, text in enumerate(_recut(blocks)):
                yield Piece(text, opens_document=index == 0)


def read_documents(path: Path, options: ReadOptions) -> Iterator[Iterable[str]]:
    """Each as its blocks of text."""
    if (reader := options.reader) is not None:
        for document in reader.read(path):
            if not isinstance(document, str):
                raise UserError(f"{reader.kind} gave {document!r:.60} for {path}, where a string is needed.")
            yield _in_blocks(document)
    elif holds_rows(path):
        yield from map(_in_blocks, _row_texts(path, options))
    else:
        require_prose(path, options)
        yield read_blocks(path, options.encoding)


def in_pieces(text: str) -> Iterator[str]:
    """Each is small, and their tokens are those of the whole."""
    return _recut(_in_blocks(text))


def _in_blocks(text: str) -> Iterator[str]:
    """A tokenizer takes a hundred times the memory of what it is given at once."""
    return (text[start : start + BLOCK_SIZE] for start in range(0, len(text), BLOCK_SIZE))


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


def _row_texts(path: Path, options: ReadOptions) -> Iterator[str]:
    text_field = options.text_field
    for place, content in read_rows(path, options, TEXTS if text_field is None else [text_field]):
        if isinstance(content, dict):
            text_field = choose_field(list(content), text_field, (*TEXTS, *CHATS), place, "--text-field")
            if text_field is None:
                raise UserError(
                    f"{place}: cannot tell which of the fields {list(content)[:12]} holds the text. "
                    "Name it with --text-field."
                )
            content = content[text_field]
            if isinstance(content, list) and text_field.lower() in CHATS:
                content = "\n".join(chat_lines(content, place))
        yield checked_text(content, place, "--text-field")
