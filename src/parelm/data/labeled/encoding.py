"""From labelled examples and dialogues to rows of ids."""

import bisect
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tokenizers

from parelm.core.errors import UserError
from parelm.data.labeled.scheme import Dialogue, Example, scheme_of, word_starts
from parelm.data.labeled.windows import windows
from parelm.data.task_spec import layout_for
from parelm.data.tokenizers.base import LONGEST_AT_ONCE, Tokenizer

_REPLY_SHARE = 3  # A reply may fill one part in so many of the context, and its history the rest.
_CHARACTERS_AT_ONCE = 1 << 15  # Of a text to tag. Offsets take the tokenizer some hundred bytes a character.
_TOKENS_WITHOUT_LEADING_SPACE = ("word", "wordpiece", "fastbpe")

Columns = dict[str, list[int]]
Targets = Callable[[Example], Columns]


class Encoded(NamedTuple):
    """`x` holds the ids and `segments` their marks. `words` says where each word begins, and `y` is a reply."""

    columns: Columns
    shortened: bool = False
    # A long example may take several rows, each of which answers for some of the words that it reads.
    answers: slice = slice(None)
    continues: bool = False  # Whether it is of the same example as the row before.


def _no_targets(example: Example) -> Columns:
    return {}


def _ends_of(text: str) -> str:
    """No context reaches the middle of so long a text, from whichever side it is cut."""
    half = LONGEST_AT_ONCE // 2
    return text if len(text) <= LONGEST_AT_ONCE else text[:half] + text[-half:]


class LabeledEncoder:
    """`labels` numbers the labels, or the dialogues' domains."""

    def __init__(self, tokenizer: Tokenizer, context: int, labels: Sequence[str] = ()) -> None:
        self.scheme = scheme_of(tokenizer)
        self._layout = layout_for(self.scheme.layout)
        self.longest_reply = max(1, context // _REPLY_SHARE - 1)
        self._tokenizer, self._context = tokenizer, context
        self.numbers = {label: number for number, label in enumerate(labels)}
        self._before, self._after = (
            ([], []) if tokenizer.bos_id is None else ([tokenizer.bos_id], [tokenizer.eos_id])
        )
        self._room = max(1, context - len(self._before) - len(self._after))
        self._unknown = tokenizer.pad_id if tokenizer.unknown_id is None else tokenizer.unknown_id
        bare = tokenizer.family in _TOKENS_WITHOUT_LEADING_SPACE or tokenizer.adds_leading_space
        self._space = "" if bare else " "
        is_framed = bool(self._before) and tokenizer.frame == (self._before, self._after)
        self.reads_as_transformers = self.scheme.from_checkpoint or (
            self._layout.reads_rows and is_framed and (bare or not self._layout.leads_with_space)
        )

    @property
    def word_rules(self) -> dict[str, Any]:
        """What another program needs to make the same ids of some words."""
        return {"frame": (self._before, self._after), "space": self._space, "unknown": self._unknown}

    def _pieces(self, groups: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        texts = [self._space + text for group in groups for text in group]
        rows = (row or [self._unknown] for row in self._tokenizer.encode_batch(texts))
        return [list(itertools.islice(rows, len(group))) for group in groups]

    def examples(self, examples: Sequence[Any]) -> list[Encoded]:
        return self._layout.encode(self, examples)

    def words(self, examples: Sequence[Example], targets: Targets = _no_targets) -> list[Encoded]:
        """Sentences with a label for each word. `targets` gives any further columns."""
        if self.scheme.from_checkpoint:
            return self._sentences(examples)
        for example in examples:
            if self.scheme.words != "forms" and "_" in example.tags:
                raise UserError(
                    f"{example.place}: the sentence lacks a UPOS tag, and this parser reads those. Tag it, or "
                    "train one with data.inputs.words=forms."
                )
        read = [example.tags if self.scheme.words == "tags" else example.words for example in examples]
        return [
            self._example(example, pieces, targets(example))
            for example, pieces in zip(examples, self._pieces(read), strict=True)
        ]

    def in_windows(self, examples: Sequence[Example]) -> list[Encoded]:
        """As `words`, but a sentence that does not fit becomes a row for each of its windows."""
        are_short = [
            len(example.text or " ".join(example.words)) <= _CHARACTERS_AT_ONCE for example in examples
        ]
        wholes, rows = iter(self.words(list(itertools.compress(examples, are_short)))), list[Encoded]()
        for example, is_short in zip(examples, are_short, strict=True):
            whole = next(wholes) if is_short else None
            rows += self._windows_of(example) if whole is None or whole.shortened else [whole]
        return rows

    def _windows_of(self, example: Example) -> Iterator[Encoded]:
        """A word is known by its first token, so one that fills a window by itself loses nothing that is asked for."""
        ids, starts = self._tokens_of(example)
        before, after = self._tokenizer.frame if self.scheme.from_checkpoint else (self._before, self._after)
        room, bounds = max(1, self._context - len(before) - len(after)), [*starts, len(ids)]
        for start, stop, first, last in windows([max(1, b - a) for a, b in itertools.pairwise(bounds)], room):
            opening = bounds[start]
            read = ids[opening : min(max(bounds[stop], bounds[stop - 1] + 1), opening + room)] or [
                self._unknown
            ]
            columns = {
                "x": [*before, *read, *after],
                "words": [len(before) + min(at - opening, len(read) - 1) for at in starts[start:stop]],
                "labels": [self.numbers[label] for label in example.labels[start:stop]]
                or [0] * (stop - start),
            }
            if self.scheme.token_types:
                columns["segments"] = [0] * len(columns["x"])
            yield Encoded(columns, answers=slice(first - start, last - start), continues=first > 0)

    def _tokens_of(self, example: Example) -> tuple[list[int], list[int]]:
        """A whole text's ids, made a part at a time, and the index of each word's first."""
        text, offsets = word_starts(example)
        ids, starts, first = list[int](), list[int](), 0
        while first < len(offsets):
            last = bisect.bisect_right(offsets, offsets[first] + _CHARACTERS_AT_ONCE)
            if self.scheme.from_checkpoint:
                begin = offsets[first] - (text[offsets[first] - 1 : offsets[first]] == " ")
                end = offsets[last - 1] + min(len(example.words[last - 1]), _CHARACTERS_AT_ONCE)
                encoding = self._tokenizer.backend.encode(text[begin:end], add_special_tokens=False)
                ends = [token_end for _, token_end in encoding.offsets]
                starts += [len(ids) + bisect.bisect_right(ends, at - begin) for at in offsets[first:last]]
                ids += encoding.ids
            else:
                for pieces in self._pieces(
                    [[word[:_CHARACTERS_AT_ONCE] for word in example.words[first:last]]]
                )[0]:
                    starts.append(len(ids))
                    ids += pieces
            first = last
        return ids, starts

    def _texts(self, texts: Sequence[Sequence[str]]) -> list[Encoded]:
        """Of a text or a pair each."""
        if self.reads_as_transformers:
            inputs = [
                _ends_of(parts[0]) if len(parts) == 1 else tuple(map(_ends_of, parts)) for parts in texts
            ]
            return list(map(self._whole, self._tokenizer.cutting_at(self._context).encode_batch(inputs)))
        encoded = []
        for pieces in self._pieces(texts):
            if len(pieces) == 2:
                pieces[1].insert(0, self._tokenizer.eos_id)
            columns, shortened, *_ = self._example(Example("", ()), pieces, {})
            encoded.append(Encoded({"x": columns["x"], "words": columns["words"][:1]}, shortened))
        return encoded

    def _whole(self, encoding: tokenizers.Encoding) -> Encoded:
        types = {"segments": encoding.type_ids} if self.scheme.token_types else {}
        return Encoded({"x": encoding.ids, "words": [0], **types}, bool(encoding.overflowing))

    def rows(self, examples: Sequence[Example], targets: Targets) -> list[Encoded]:
        """A text or a pair each, with the columns that `targets` gives."""
        prompt = self.scheme.prompt_for()
        texts = self._texts([[prompt + example.words[0], *example.words[1:]] for example in examples])
        return [
            Encoded(columns | targets(example), shortened)
            for example, (columns, shortened, *_) in zip(examples, texts, strict=True)
        ]

    def embedded(self, example: Example, targets: Targets) -> Encoded:
        """A query is `x` and its passage `y`. `words` counts the tokens of each that pooling leaves out."""
        if len(example.words) == 2:
            prompts = [self.scheme.prompt_for("query"), self.scheme.prompt_for("passage")]
        else:
            prompts = [self.scheme.prompt_for() if example.prompt is None else example.prompt]
        found = self._texts([[prompt + text] for prompt, text in zip(prompts, example.words, strict=True)])
        skipped = [
            len(self._texts([[prompt]])[0].columns["x"]) - len(self._tokenizer.frame[1])
            if prompt and not self.scheme.pools_prompt
            else 0
            for prompt in prompts
        ]
        ids = {name: text.columns["x"] for name, text in zip("xy", found, strict=False)}
        return Encoded(ids | {"words": skipped} | targets(example), any(text.shortened for text in found))

    def _sentences(self, examples: Sequence[Example]) -> list[Encoded]:
        """Each as one text. The words that lie past the context are in neither `words` nor `labels`."""
        texts = list(map(word_starts, examples))
        encodings = self._tokenizer.cutting_at(self._context).encode_batch([text for text, _ in texts])
        found = []
        for example, (_, starts), encoding in zip(examples, texts, encodings, strict=True):
            tokens = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None] or [0]
            offsets, (columns, shortened, *_) = encoding.offsets, self._whole(encoding)
            ends = [offsets[at][1] for at in tokens]
            places = [bisect.bisect_right(ends, start) for start in starts]
            words = [
                tokens[min(place, len(tokens) - 1)]
                for place in places
                if place < len(tokens) or not shortened
            ]
            labels = [self.numbers[label] for label in example.labels[: len(words)]] or [0] * len(words)
            found.append(Encoded(columns | {"words": words, "labels": labels}, shortened))
        return found

    def _example(self, example: Example, pieces: list[list[int]], targets: Columns) -> Encoded:
        """Where they do not fit, the longest words lose their last pieces. No word is ever dropped."""
        most, shortened = min(self._room, max(map(len, pieces))), sum(map(len, pieces)) > self._room
        while most > 1 and sum(min(most, len(word)) for word in pieces) > self._room:
            most -= 1
        pieces = [word[:most] for word in pieces]
        lengths, lead = list(map(len, pieces)), len(self._before)
        columns = {
            "x": [*self._before, *itertools.chain(*pieces), *self._after],
            "words": list(itertools.accumulate(lengths[:-1], initial=lead)),
            "labels": [self.numbers[label] for label in example.labels] or [0] * len(pieces),
            **targets,
        }
        if segments := self.scheme.segments:
            marks = example.predicate or [(tag + 1) % segments for tag in columns["tags"]]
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
            "labels": [self.numbers.get(dialogue.domain, 0)],
            "dialogue": [zlib.crc32("\n".join([dialogue.id, *dialogue.turns]).encode())],
        }
        return Encoded(columns, len(pieces[turn]) > self.longest_reply)
