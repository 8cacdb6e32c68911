"""Keeps secrets out of a learned vocabulary, which ships as plain text in every export.

A token is learned only if several separate passages hold it, and never with a long run of digits.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from parelm.data.tokenizers.base import byte_alphabet

Source = str | Sequence[str]  # Running text, or the texts of one record.

FEWEST_PASSAGES = 3
_MOST_DIGITS = 3  # As in Llama 3's vocabulary. Four would be a PIN, or a group of a card's number.
SPARE_MERGES = (
    1 << 13
)  # A trainer is asked for so many more, which take the places of those that are refused.
_LONG_NUMBER = re.compile(rf"(\d{{{_MOST_DIGITS}}})\d+")
_SHORTEST_PASSAGE = 2000  # Characters. It goes on to the end of the line, for at most as many again.


def texts_in(source: Source) -> Sequence[str]:
    return [source] if isinstance(source, str) else source


def all_texts(sources: Iterable[Source]) -> Iterator[str]:
    return (text for source in sources for text in texts_in(source))


def passages_in(source: Source) -> Iterator[str]:
    """A record is one, however long. Running text has many, so that a single file can teach a vocabulary."""
    if not isinstance(source, str):
        yield "\n".join(source)
        return
    start = 0
    while len(source) - start >= 2 * _SHORTEST_PASSAGE:
        first = start + _SHORTEST_PASSAGE
        last = min(first + _SHORTEST_PASSAGE, len(source) - _SHORTEST_PASSAGE)
        ends = source.find("\n", first, last), source.rfind(" ", first, last), last
        end = next(end for end in ends if end >= 0)
        yield source[start:end]
        start = end
    yield source[start:]


def has_many_digits(text: str) -> bool:
    return sum(map(str.isdigit, text)) > _MOST_DIGITS


def without_long_numbers(text: str) -> str:
    """Each is cut to its first digits, or else a trainer's spare merges could all go to them."""
    return _LONG_NUMBER.sub(r"\1", text)


class PassageIndex:
    """Tells which merges of a byte-level BPE may be learned from the text that it has read."""

    def __init__(self) -> None:
        self._counts: Counter[bytes] = Counter()
        self._common: set[bytes] = set()
        # A line for each passage, without the words that enough earlier ones hold. So no word is kept often.
        self._lines = bytearray()
        self._byte_of = {symbol: byte for byte, symbol in enumerate(byte_alphabet())}

    def reading(self, sources: Iterable[Source]) -> Iterator[str]:
        """Passes the texts on, so that they are read only once."""
        for source in sources:
            for passage in passages_in(source):
                if words := set(passage.encode().split()) - self._common:
                    self._counts.update(words)
                    self._common.update(word for word in words if self._counts[word] >= FEWEST_PASSAGES)
                    self._lines += b" ".join(words) + b"\n"
            yield from texts_in(source)

    def allows(self, token: str) -> bool:
        """`token` is spelled in the byte-level alphabet."""
        text = bytes(map(self._byte_of.__getitem__, token)).strip()
        if has_many_digits(text.decode(errors="ignore")):
            return False
        if not text or text in self._common:
            return True
        at = 0
        for _ in range(FEWEST_PASSAGES):
            if (at := self._lines.find(text, at)) < 0:
                return False
            at = self._lines.index(b"\n", at)
        return True


def add_merges(
    vocabulary: dict[str, int], merges: Iterable[Sequence[str]], most: int, index: PassageIndex | None
) -> list[list[str]]:
    """Adds up to `most` tokens to the vocabulary, and returns the merges that build them."""
    size, kept = len(vocabulary) + most, []
    for left, right in merges:
        if len(vocabulary) >= size:
            break
        if left in vocabulary and right in vocabulary and (index is None or index.allows(left + right)):
            kept.append([left, right])
            vocabulary.setdefault(left + right, len(vocabulary))
    return kept
