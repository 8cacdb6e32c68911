"""A tagger's data may also be running text: a text to a line or a row, split into words as BERT splits it."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Regex, pre_tokenizers

from parelm.data.labeled.bio import is_tag
from parelm.data.labeled.classes import Classes
from parelm.data.labeled.encoding import Encoded, LabeledEncoder
from parelm.data.labeled.layout import Item
from parelm.data.labeled.matching import with_one_spelling
from parelm.data.labeled.scheme import Example, Scheme
from parelm.data.labeled.sentences import TaggedSentences
from parelm.data.readers.decoding import content_suffix, read_lines
from parelm.data.readers.fields import SHORT_TEXTS, plain
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.prose import SENTENCE_SUFFIXES, refuse_binary
from parelm.data.readers.rows import ORIGINAL_SUFFIXES, PLAIN_ROW_SUFFIXES, holds_rows

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 4096
# The splitter takes some hundred bytes a character, so it gets a long text in parts, which end at spaces if any.
_PARTS = re.compile(r".{1,65536}(?=\s|\Z)|.{65536}", re.DOTALL)


class Tags(TaggedSentences):
    suffixes = (*TaggedSentences.suffixes, PLAIN_ROW_SUFFIXES, ORIGINAL_SUFFIXES)
    takes_plain_text = True

    def read(self, path: Path, options: ReadOptions, labelled: bool | None) -> Iterator[Item]:
        if not labelled and _is_running_text(path, options):
            return _read_running_text(path, options)
        return super().read(path, options, labelled)

    def encode(self, encoder: LabeledEncoder, examples: Sequence[Example]) -> list[Encoded]:
        return encoder.in_windows(examples)

    def matched(self, examples: list[Example], scheme: Scheme) -> list[Example]:
        return with_one_spelling(examples, scheme.labels)


def _is_running_text(path: Path, options: ReadOptions) -> bool:
    """As against a word to a line, whose lines have equally many columns and mostly end in a tag."""
    if (suffix := content_suffix(path)) in SENTENCE_SUFFIXES:
        return False
    if (
        options.reader is not None
        or options.text_field is not None
        or (holds_rows(path) and suffix != ".tsv")
    ):
        return True
    refuse_binary(path)
    opening = itertools.islice(read_lines(path, options.encoding), _SAMPLE_LINES)
    lines = [line[:_SAMPLE_CHARACTERS].strip() for line in opening]
    filled = [line for line in lines if line and not line.startswith("#")]
    if not filled:
        return False
    if suffix == ".tsv" and any(plain(name) in SHORT_TEXTS for name in filled[0].split("\t")):
        return not any(is_tag(line.split()[-1]) for line in filled)
    # Chinese has no spaces, so a line of it shows by its parts that it is more than a word.
    widths = [len(line.split()) for line in filled]
    columned = sum(
        "\t" in line
        or is_tag(line.split()[-1])
        or (width == 1 and (line.isascii() or len(_words_in(line)) < 4))
        for line, width in zip(filled, widths, strict=True)
    )
    if 2 * columned >= len(filled):
        return False
    is_parted = "" in lines[lines.index(filled[0]) : -1] and len(filled) > 2 * lines.count("")
    return len(set(widths)) > 1 or not is_parted


@functools.cache
def _splitter() -> pre_tokenizers.PreTokenizer:
    characters = pre_tokenizers.Split(Regex(r"\p{Han}"), "isolated")
    return pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), characters])


def _words_in(text: str) -> list[str]:
    return [word for part in _PARTS.findall(text) for word, _ in _splitter().pre_tokenize_str(part)]


def sentence_in(text: str, place: str) -> Example:
    return Example(place, _words_in(text), text=text)


def _read_running_text(path: Path, options: ReadOptions) -> Iterator[Item]:
    """Predictions are written with a word to a line."""

    def written(found: Sequence[Example]) -> str:
        lines = (zip(example.words, example.labels, strict=True) for example in found)
        return "".join("".join(f"{word}\t{tag}\n" for word, tag in pairs) + "\n" for pairs in lines)

    for item in Classes().read(path, options, labelled=False):
        sentences = [sentence_in(text, item.place) for example in item.examples for text in example.words]
        unanswered = [{"text": "", "words": [], "labels": [], "entities": []} for _ in item.unanswered]
        yield Item(item.place, [one for one in sentences if one.words], written, unanswered=unanswered)
