"""What a sentence's columns mean for tagging, roles and parsing, and where predictions go in them."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from parelm.core.errors import UserError, warn_once
from parelm.data.labeled.bio import PREDICATE, as_bio, is_tag
from parelm.data.labeled.conll import Sentence, read_sentences
from parelm.data.labeled.encoding import Columns, Encoded, LabeledEncoder
from parelm.data.labeled.layout import Item, Layout, require_several
from parelm.data.labeled.scheme import UPOS, Example, Scheme
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.prose import SENTENCE_SUFFIXES, refuse_binary

_SAMPLE_SENTENCES = 20
_FORM, _UPOS, _HEAD, _DEPREL, _ROLESET, _FIRST_ROLE = 1, 3, 6, 7, 10, 11
# Those of Universal Dependencies.
_RELATIONS = (
    "acl advcl advmod amod appos aux case cc ccomp clf compound conj cop csubj dep det discourse dislocated "
    "expl fixed flat goeswith iobj list mark nmod nsubj nummod obj obl orphan parataxis punct reparandum root "
    "vocative xcomp"
)

SentenceReader = Callable[[Sentence, bool], Item]


class Sentences(Layout):
    """A word to a line, with its labels in columns."""

    suffixes: tuple[tuple[str, ...], ...] = (SENTENCE_SUFFIXES, (".txt", ".tsv"))

    @abstractmethod
    def _reader(self, sample: list[Sentence], labelled: bool) -> SentenceReader:
        """For a file that begins with these sentences."""

    def read(self, path: Path, options: ReadOptions, labelled: bool | None) -> Iterator[Item]:
        refuse_binary(path)
        sentences = read_sentences(path, options.encoding)
        opening = list(itertools.islice(sentences, _SAMPLE_SENTENCES))
        sample = [sentence for sentence in opening if sentence.words]
        if labelled is None:
            labelled = bool(sample) and any(
                all(map(is_tag, sample[0].column(at))) for at in range(1, sample[0].width)
            )
        read, unused = self._reader(sample, labelled) if sample else _tree, []
        for sentence in itertools.chain(opening, sentences):
            item = read(sentence, labelled) if sentence.words else _as_it_is(sentence)
            unused += [sentence.place()] if sentence.words and not item.examples else []
            yield item
        if unused and labelled:
            warn_once(
                f"{unused[0]} and {len(unused) - 1} more sentences have no labelled predicate, and are left out"
            )

    def encode(self, encoder: LabeledEncoder, examples: Sequence[Example]) -> list[Encoded]:
        return encoder.words(examples)


class TaggedSentences(Sentences):
    def _reader(self, sample: list[Sentence], labelled: bool) -> SentenceReader:
        """The tags are in the last column that can hold them."""
        first, (counted, words) = sample[0], _word_column(sample, labelled)
        tagged = [
            column for column in range(words + 1, first.width) if all(map(is_tag, first.column(column)))
        ]
        if (
            not (labelled or tagged or counted)
            and first.width > 1
            and first.words[0].separator == " "
            and len(sample) == 1
        ):
            raise UserError(
                f"{first.place()} looks like running text. Give a word to a line, and a blank line after each sentence."
            )
        return functools.partial(_tagged, first.width, words, max(tagged, default=first.width - 1))

    def model_labels(self, scheme: Scheme, found: Collection[str]) -> list[str]:
        return require_several(
            super().model_labels(scheme, found if scheme.from_checkpoint else {*found, "O"})
        )


class Roles(TaggedSentences):
    def _reader(self, sample: list[Sentence], labelled: bool) -> SentenceReader:
        _, words = _word_column(sample, labelled)
        return _propositions if sample[0].is_conllu else functools.partial(_role_columns, words)

    def segments(self, scheme: Scheme) -> int:
        return 2  # A word is the predicate's, or it is not.


class Trees(Sentences):
    inputs = frozenset({"words"})

    def _reader(self, sample: list[Sentence], labelled: bool) -> SentenceReader:
        return _tree

    def encode(self, encoder: LabeledEncoder, examples: Sequence[Example]) -> list[Encoded]:
        def targets(example: Example) -> Columns:
            tags = [UPOS.index(tag) if tag in UPOS else len(UPOS) for tag in example.tags]
            return {"heads": list(example.heads) or [0] * len(example.words), "tags": tags}

        return encoder.words(examples, targets)

    def model_labels(self, scheme: Scheme, found: Collection[str]) -> list[str]:
        return super().model_labels(scheme, {*found, *_RELATIONS.split()})

    def segments(self, scheme: Scheme) -> int:
        return 1 + len(UPOS) if scheme.words == "both" else 0


def _word_column(sample: list[Sentence], labelled: bool) -> tuple[bool, int]:
    """Whether the first column counts the words, and the column that holds them."""
    counted = any(
        all(
            sentence.width > 2 - (not labelled)
            and sentence.column(0) == [str(start + at) for at in range(len(sentence.words))]
            for sentence in sample
        )
        for start in (0, 1)
    )
    return counted, int(counted and any(len(sentence.words) > 1 for sentence in sample))


def _as_it_is(sentence: Sentence) -> Item:
    return Item(str(sentence.path), [], lambda _: sentence.written({}))


def _tags_in(sentence: Sentence, column: int) -> list[str]:
    for line in sentence.words:
        if not is_tag(line.cells[column]):
            raise UserError(
                f"{sentence.place(line)}: '{line.cells[column]}' is no tag. Give a word and then its tag: O, "
                "or B- or I- and a name."
            )
    return as_bio(sentence.column(column))


def _tagged(width: int, words: int, tags: int, sentence: Sentence, labelled: bool) -> Item:
    """Predictions follow the file's own columns, which is where the CoNLL scorer expects them."""
    if sentence.width != width:
        raise UserError(
            f"{sentence.place()} has {sentence.width} column(s), and the file began with {width}. Correct it."
        )
    example = Example(sentence.place(), sentence.column(words), _tags_in(sentence, tags) if labelled else ())
    return Item(example.place, [example], lambda found: sentence.written({width: found[0].labels}))


def _role_columns(first: int, sentence: Sentence, labelled: bool) -> Item:
    """A column of tags for each predicate, which has the tag V or a 1 in a column of 0s and 1s."""
    width = sentence.width
    columns = {index: sentence.column(index) for index in range(first + 1, width)}
    flags = [list(map(int, cells)) for cells in columns.values() if "1" in cells and set(cells) <= {"0", "1"}]
    tagged = [
        index
        for index, cells in columns.items()
        if any(cell[2:] == PREDICATE and is_tag(cell) for cell in cells)
    ]
    if len(flags) > 1 and not tagged:
        raise UserError(
            f"{sentence.place()} has several columns of 0s and 1s. Tag each predicate B-V in its own roles."
        )
    if flags and not tagged:
        places = [width - 1 if labelled or all(map(is_tag, columns[width - 1])) else width]
    else:
        places = tagged
        flags = [[int(cell[2:] == PREDICATE) for cell in columns[index]] for index in tagged]
    if not places and any(
        (is_tag(cell) and cell != "O") or "*" in cell for cell in columns.get(width - 1, ())
    ):
        raise UserError(
            f"{sentence.place()}: the sentence has roles and no predicate. Give BIO tags with B-V, or give it a 1 in a "
            "column of 0s."
        )
    examples = [
        Example(
            sentence.place(), sentence.column(first), _tags_in(sentence, index) if labelled else (), marks
        )
        for index, marks in zip(places, flags, strict=True)
    ]
    return Item(
        sentence.place(),
        examples,
        lambda found: sentence.written(
            {index: example.labels for index, example in zip(places, found, strict=True)}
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
            Example(sentence.place(), words, roles, [int(position == at) for position in range(len(words))])
        )

    def written(found: Sequence[Example]) -> str:
        roles = ([tag[2:] if tag.startswith("B-") else "_" for tag in example.labels] for example in found)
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
        relations = [relation.partition(":")[0] for relation in sentence.column(_DEPREL)]
        example = example._replace(labels=relations, heads=list(map(int, sentence.column(_HEAD))))

    def written(found: Sequence[Example]) -> str:
        (tree,) = found
        return sentence.written({_UPOS: tree.tags, _HEAD: list(map(str, tree.heads)), _DEPREL: tree.labels})

    return Item(example.place, [example], written)
