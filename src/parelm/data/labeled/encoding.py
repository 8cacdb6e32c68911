"""From labelled examples and dialogues to rows of ids."""

import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from parelm.core.errors import UserError
from parelm.data.labeled.annotation import UPOS, Dialogue, Example, scheme_of
from parelm.data.tokenizers.base import Tokenizer

_REPLY_SHARE = 3  # A reply may fill one part in so many of the context, and its history the rest.
_TOKENS_WITHOUT_LEADING_SPACE = ("word", "wordpiece", "fastbpe")

Columns = dict[str, list[int]]


class Encoded(NamedTuple):
    """`x` holds the ids and `segments` their marks. `words` says where each word begins, and `y` is a reply."""

    columns: Columns
    shortened: bool = False


class AnnotationEncoder:
    """`labels` numbers the labels, or the dialogues' domains."""

    def __init__(self, tokenizer: Tokenizer, context: int, labels: Sequence[str] = ()) -> None:
        self.scheme = scheme_of(tokenizer)
        self.longest_reply = max(1, context // _REPLY_SHARE - 1)
        self._tokenizer, self._context = tokenizer, context
        self._numbers = {label: number for number, label in enumerate(labels)}
        self._before, self._after = (
            ([], []) if tokenizer.bos_id is None else ([tokenizer.bos_id], [tokenizer.eos_id])
        )
        self._room = max(1, context - len(self._before) - len(self._after))
        self._unknown = tokenizer.pad_id if tokenizer.unknown_id is None else tokenizer.unknown_id
        bare = tokenizer.family in _TOKENS_WITHOUT_LEADING_SPACE or tokenizer.adds_leading_space
        self._space = "" if bare else " "

    def _pieces(self, groups: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        texts = [self._space + text for group in groups for text in group]
        rows = (row or [self._unknown] for row in self._tokenizer.encode_batch(texts))
        return [list(itertools.islice(rows, len(group))) for group in groups]

    def examples(self, examples: Sequence[Example]) -> list[Encoded]:
        for example in examples:
            if self.scheme.words != "forms" and "_" in example.tags:
                raise UserError(
                    f"{example.place}: the sentence lacks a UPOS tag, and this parser reads those. Tag it, or "
                    "train one with data.inputs.words=forms."
                )
        read = [example.tags if self.scheme.words == "tags" else example.words for example in examples]
        return list(map(self._example, examples, self._pieces(read)))

    def _example(self, example: Example, pieces: list[list[int]]) -> Encoded:
        """Where they do not fit, the longest words lose their last pieces. No word is ever dropped."""
        most, shortened = min(self._room, max(map(len, pieces))), sum(map(len, pieces)) > self._room
        while most > 1 and sum(min(most, len(word)) for word in pieces) > self._room:
            most -= 1
        pieces = [word[:most] for word in pieces]
        lengths, lead = list(map(len, pieces)), len(self._before)
        columns = {
            "x": [*self._before, *itertools.chain(*pieces), *self._after],
            "words": list(itertools.accumulate(lengths[:-1], initial=lead)),
            "labels": [self._numbers[label] for label in example.labels] or [0] * len(pieces),
        }
        if self.scheme.layout == "trees":
            tags = [UPOS.index(tag) if tag in UPOS else len(UPOS) for tag in example.tags]
            columns |= {"heads": list(example.heads) or [0] * len(pieces), "tags": tags}
        if self.scheme.segments:
            marks = example.predicate or [(tag + 1) % self.scheme.segments for tag in columns["tags"]]
            spread = (mark for mark, length in zip(marks, lengths, strict=True) for _ in range(length))
            columns["segments"] = [*[0] * lead, *spread, *[0] * len(self._after)]
        return Encoded(columns, shortened)

    def dialogues(self, dialogues: Sequence[Dialogue]) -> list[Encoded]:
        encoded = zip(dialogues, self._pieces([dialogue.turns for dialogue in dialogues]), strict=True)
        return [
            self._reply(dialogue, pieces, turn)
            for dialogue, pieces in encoded
            for turn in self.scheme.replies_in(dialogue)
        ]

    def reply(self, dialogue: Dialogue, turn: int) -> Encoded:
        return self._reply(dialogue, self._pieces([dialogue.turns])[0], turn)

    def _reply(self, dialogue: Dialogue, pieces: list[list[int]], turn: int) -> Encoded:
        """The end token begins each turn, and bears its speaker's mark as the turn does. So no token is added."""
        ids, marks = list[int](), list[int]()
        for at in range(max(0, turn - self.scheme.history), turn + 1):
            said = [self._tokenizer.eos_id, *(pieces[at] if at < turn else ())]
            ids, marks = ids + said, marks + [1 + dialogue.speakers[at]] * len(said)
        # The same for any reply, so that the history's length says nothing of which candidate is true.
        room = max(1, self._context - self.longest_reply - 2)
        columns = {
            "x": [self._tokenizer.start_id, *ids[-room:]],
            "segments": [0, *marks[-room:]],
            "y": pieces[turn][: self.longest_reply],
            "labels": [self._numbers.get(dialogue.domain, 0)],
            "dialogue": [zlib.crc32("\n".join([dialogue.id, *dialogue.turns]).encode())],
        }
        return Encoded(columns, len(pieces[turn]) > self.longest_reply)
