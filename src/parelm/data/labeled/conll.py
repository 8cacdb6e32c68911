"""Files with a word to a line and a blank line after each sentence, kept so that they can be written back."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from parelm.core.errors import UserError
from parelm.data.labeled.bio import is_tag
from parelm.data.readers.decoding import content_suffix, read_lines

CONLLU_COLUMNS = 10
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")
_SPAN = re.compile(r"\d+[-.]\d+")
_MOST_LINES = 100_000


class Line(NamedTuple):
    number: int
    cells: list[str]
    separator: str
    is_word: bool  # Not a comment, a range of words or an empty node.


@dataclass(frozen=True)
class Sentence:
    path: Path
    is_conllu: bool
    lines: list[Line] = field(default_factory=list)

    @property
    def words(self) -> list[Line]:
        return [line for line in self.lines if line.is_word]

    def place(self, line: Line | None = None) -> str:
        return f"{self.path}, line {(line or self.words[0]).number}"

    def column(self, index: int) -> list[str]:
        return [line.cells[index] for line in self.words]

    @property
    def width(self) -> int:
        """The count of its columns, which every word must have."""
        first, *others = self.words
        for line in others:
            if len(line.cells) != len(first.cells):
                raise UserError(
                    f"{self.place(line)} has {len(line.cells)} column(s), and line {first.number} has "
                    f"{len(first.cells)}. Give a word to a line, and a blank line after each sentence."
                )
        return len(first.cells)

    def written(self, columns: Mapping[int, Sequence[str]]) -> str:
        """With those columns replaced or added."""
        texts, position = [], 0
        for line in self.lines:
            cells = dict(enumerate(line.cells))
            if line.is_word:
                cells |= {index: values[position] for index, values in sorted(columns.items())}
                position += 1
            texts.append(line.separator.join(cells.values()) + "\n")
        return "".join(texts) + "\n"


def _split(text: str) -> tuple[list[str], str]:
    if "\t" in text:
        return [cell.strip(" ") for cell in text.rstrip("\t ").split("\t")], "\t"
    cells = text.strip(" ").split(" ") if "  " not in text else text.split()
    return cells, " " if len(cells) > 1 else "\t"


def _is_conllu(path: Path, encoding: str | None) -> bool:
    first = next(
        (line for line in read_lines(path, encoding) if line.strip() and not line.startswith("#")), ""
    )
    cells, _ = _split(first.rstrip("\n"))
    looks_so = len(cells) >= CONLLU_COLUMNS and _CONLLU_ID.fullmatch(cells[0]) is not None
    return looks_so or content_suffix(path) == ".conllu"


def read_sentences(path: Path, encoding: str | None) -> Iterator[Sentence]:
    """A block of comments alone is a sentence with no words."""
    sentence = Sentence(path, _is_conllu(path, encoding))
    for number, text in enumerate(read_lines(path, encoding), start=1):
        if text.strip():
            sentence.lines.append(_line(sentence, number, text.rstrip("\n")))
        elif sentence.lines:
            yield _without_spans(sentence)
            sentence = Sentence(path, sentence.is_conllu)
        if len(sentence.lines) > _MOST_LINES:
            raise UserError(
                f"{path}, line {number}: a sentence has over {_MOST_LINES:,} lines. Put a blank line after each."
            )
    if sentence.lines:
        yield _without_spans(sentence)


def _without_spans(sentence: Sentence) -> Sentence:
    """Outside CoNLL-U, 1-2 and 3.5 are a range and an empty node only if the first column counts the other words."""
    if sentence.is_conllu:
        return sentence
    spans = {
        number
        for number, cells, *_ in sentence.words
        if _SPAN.fullmatch(cells[0]) and len(cells) > 2 and not is_tag(cells[-1])
    }
    counts = [line.cells[0] for line in sentence.words if line.number not in spans] if spans else []
    if not counts or counts != [str(at + (counts[0] != "0")) for at in range(len(counts))]:
        return sentence
    return replace(
        sentence,
        lines=[line._replace(is_word=False) if line.number in spans else line for line in sentence.lines],
    )


def _line(sentence: Sentence, number: int, text: str) -> Line:
    # Outside CoNLL-U a word may begin with #, as a hashtag does.
    opens = text.startswith("# ") and not sentence.words and not is_tag(text.split()[-1])
    is_comment = text.startswith("#") and (
        sentence.is_conllu or ("\t" not in text and (opens or " = " in text))
    )
    if is_comment or text.startswith("-DOCSTART-"):
        return Line(number, [text], "", False)
    cells, separator = _split(text)
    if not sentence.is_conllu:
        return Line(number, cells, separator, True)
    if len(cells) < CONLLU_COLUMNS or not _CONLLU_ID.fullmatch(cells[0]):
        raise UserError(
            f"{sentence.path}, line {number} is not CoNLL-U, which has a word's number and nine more fields, "
            "with tabs between them. Correct it, or begin it with # if it is a comment."
        )
    return Line(number, cells, "\t", cells[0].isdecimal())
