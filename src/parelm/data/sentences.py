"""What a sentence's columns mean for tagging, roles and parsing, and where predictions go in them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from parelm.core.errors import UserError
from parelm.data.annotation import Example
from parelm.data.batch import Annotation
from parelm.data.bio import PREDICATE, as_bio, is_tag
from parelm.data.conll import Sentence, read_sentences

_FORM, _UPOS, _HEAD, _DEPREL, _ROLESET, _FIRST_ROLE = 1, 3, 6, 7, 10, 11


class Item(NamedTuple):
    """One record of a file: its examples, and its text once they have been given other labels."""

    place: str
    examples: list[Example]
    written: Callable[[Sequence[Example]], str]


def read_sentence_items(path: Path, layout: Annotation, labelled: bool) -> Iterator[Item]:
    """Unless `labelled`, the file need not have the columns that are to be predicted."""
    readers: dict[str, Callable[[Sentence, bool], Item]] = {
        "tags": _Tagged(),
        "roles": _with_roles,
        "trees": _tree,
    }
    for sentence in read_sentences(path):
        yield readers[layout](sentence, labelled) if sentence.words else _as_it_is(sentence)


def _as_it_is(sentence: Sentence) -> Item:
    return Item(str(sentence.path), [], lambda _: sentence.written({}))


def _word_column(sentence: Sentence) -> int:
    """The first, unless that numbers the words."""
    numbered = sentence.column(0) == [str(number + 1) for number in range(len(sentence.words))]
    return int(numbered and sentence.width > 2)


def _tags_in(sentence: Sentence, column: int) -> list[str]:
    for line in sentence.words:
        if not is_tag(line.cells[column]):
            raise UserError(
                f"{sentence.place(line)}: '{line.cells[column]}' is no tag. Give a word and then its tag: O, "
                "or B- or I- and a name."
            )
    return as_bio(sentence.column(column))


class _Tagged:
    """The first sentence shows which column has the tags: the last that can."""

    def __init__(self) -> None:
        self._columns: tuple[int, int, int] | None = None

    def __call__(self, sentence: Sentence, labelled: bool) -> Item:
        width = sentence.width
        if self._columns is None:
            words = _word_column(sentence)
            tagged = [each for each in range(words + 1, width) if all(map(is_tag, sentence.column(each)))]
            self._columns = width, words, max(tagged, default=width - labelled)
        usual, words, tags = self._columns
        if width != usual:
            raise UserError(
                f"{sentence.place()} has {width} column(s), and the file began with {usual}. Correct it."
            )
        example = Example(
            sentence.place(), sentence.column(words), _tags_in(sentence, tags) if labelled else ()
        )
        return Item(example.place, [example], lambda found: sentence.written({tags: found[0].labels}))


def _with_roles(sentence: Sentence, labelled: bool) -> Item:
    return (_propositions if sentence.is_conllu else _role_columns)(sentence, labelled)


def _role_columns(sentence: Sentence, labelled: bool) -> Item:
    """A column of tags for each predicate, which has the tag V or a 1 in a column of 0s and 1s."""
    first, width = _word_column(sentence), sentence.width
    columns = {index: sentence.column(index) for index in range(first + 1, width)}
    flags = [list(map(int, cells)) for cells in columns.values() if "1" in cells and set(cells) <= {"0", "1"}]
    tagged = [
        index
        for index, cells in columns.items()
        if any(cell[2:] == PREDICATE and is_tag(cell) for cell in cells)
    ]
    if flags and not tagged:
        places = [width - 1 if labelled or all(map(is_tag, columns[width - 1])) else width]
    else:
        places = tagged
        flags = [[int(cell[2:] == PREDICATE) for cell in columns[index]] for index in tagged]
    if not places and any(is_tag(cell) and cell != "O" for cell in columns.get(width - 1, ())):
        raise UserError(
            f"{sentence.place()}: the sentence has roles and no predicate. Tag it B-V, or give it a 1 in a "
            "column of 0s."
        )
    examples = [
        Example(
            sentence.place(), sentence.column(first), _tags_in(sentence, index) if labelled else (), marks
        )
        for index, marks in zip(places, flags, strict=False)
    ]
    return Item(
        sentence.place(),
        examples,
        lambda found: sentence.written(
            {index: each.labels for index, each in zip(places, found, strict=True)}
        ),
    )


def _propositions(sentence: Sentence, labelled: bool) -> Item:
    """Universal Propositions: a column of rolesets, then one of roles for each. A role is on one word, its head."""
    if any(line.cells[0].replace(" ", "") == "#propbank=no-up" for line in sentence.lines):
        return _as_it_is(sentence)
    if sentence.width <= _ROLESET:
        raise UserError(
            f"{sentence.place()} has no eleventh column. Add it, with a roleset for each predicate and _ "
            "for other words."
        )
    predicates = [at for at, roleset in enumerate(sentence.column(_ROLESET)) if roleset not in ("_", "")]
    if labelled and predicates and sentence.width != _FIRST_ROLE + len(predicates):
        raise UserError(
            f"{sentence.place()}: the sentence has {len(predicates)} predicate(s) and "
            f"{sentence.width - _FIRST_ROLE} column(s) of roles. Give a column for each."
        )
    words, examples = sentence.column(_FORM), []
    for column, at in enumerate(predicates, start=_FIRST_ROLE):
        roles = (
            ["O" if role in ("_", "") else f"B-{role}" for role in sentence.column(column)]
            if labelled
            else []
        )
        examples.append(
            Example(sentence.place(), words, roles, [int(each == at) for each in range(len(words))])
        )

    def written(found: Sequence[Example]) -> str:
        roles = ([tag[2:] if tag.startswith("B-") else "_" for tag in each.labels] for each in found)
        return sentence.written(dict(zip(itertools.count(_FIRST_ROLE), roles)))

    return Item(sentence.place(), examples, written)


def _tree(sentence: Sentence, labelled: bool) -> Item:
    if not sentence.is_conllu:
        raise UserError(f"{sentence.place()} is not CoNLL-U, which a parser needs. Give it the ten columns.")
    count = len(sentence.words)
    for number, line in enumerate(sentence.words, start=1):
        head = line.cells[_HEAD]
        if int(line.cells[0]) != number:
            raise UserError(
                f"{sentence.place(line)} is word {line.cells[0]}, where {number} is due. Number each sentence "
                "from 1, and put a blank line after it."
            )
        if labelled and not (
            head.isdecimal() and number != int(head) <= count and line.cells[_DEPREL] != "_"
        ):
            raise UserError(
                f"{sentence.place(line)} has the head '{head}' and the relation '{line.cells[_DEPREL]}'. Give "
                f"another word's number, up to {count}, or 0 for the root, and a relation."
            )
    example = Example(sentence.place(), sentence.column(_FORM), tags=sentence.column(_UPOS))
    if labelled:
        relations = [each.partition(":")[0] for each in sentence.column(_DEPREL)]
        example = example._replace(labels=relations, heads=list(map(int, sentence.column(_HEAD))))

    def written(found: Sequence[Example]) -> str:
        (tree,) = found
        return sentence.written({_UPOS: tree.tags, _HEAD: list(map(str, tree.heads)), _DEPREL: tree.labels})

    return Item(example.place, [example], written)
