"""`predict`: a task model's labels for some files, written into those files' own format."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from parelm.core.errors import UserError
from parelm.data.labeled.annotation import Example, scheme_of
from parelm.data.labeled.batches import word_batch
from parelm.data.labeled.encoding import AnnotationEncoder
from parelm.data.readers.records import read_items
from parelm.data.sources.splits import Split
from parelm.data.tokenizers.base import Tokenizer
from parelm.inference.annotate import Annotated, annotate
from parelm.runtimes.base import BATCH_TOKENS, Runtime

log = logging.getLogger(__name__)

_ITEMS_AT_ONCE = 1024


@dataclass(frozen=True)
class Prediction:
    """Of one row, sentence or dialogue."""

    text: str  # In the input's format. All of them end to end make a file.
    examples: list[dict[str, Any]]  # The same as values: one, or one for each predicate.


def annotate_examples(runtime: Runtime, examples: Sequence[Example]) -> list[Annotated]:
    tokenizer = runtime.codec
    assert isinstance(tokenizer, Tokenizer)
    encoder = AnnotationEncoder(tokenizer, runtime.context)
    encoded, found = encoder.examples(examples), dict[int, Annotated]()
    lengths = [len(row.columns["x"]) for row in encoded]
    for example, length in zip(examples, lengths, strict=True):
        if runtime.max_context is not None and length > runtime.max_context:
            raise UserError(
                f"{example.place}: the sentence has {len(example.words)} words, and the model has "
                f"{runtime.max_context} positions. Split it."
            )
    if cut := [example.place for example, row in zip(examples, encoded, strict=True) if row.shortened]:
        log.warning(
            "%s and %d more are over %d tokens, and were not read whole",
            cut[0],
            len(cut) - 1,
            runtime.context,
        )
    waiting = sorted(range(len(examples)), key=lengths.__getitem__, reverse=True)
    while waiting:
        rows = max(1, BATCH_TOKENS // lengths[waiting[0]])
        numbers, waiting = waiting[:rows], waiting[rows:]
        batch = word_batch([encoded[number].columns for number in numbers], tokenizer.pad_id)
        found |= zip(
            numbers,
            annotate(runtime, encoder.scheme, batch, [examples[number] for number in numbers]),
            strict=True,
        )
    return [found[number] for number in range(len(examples))]


def predict_items(runtime: Runtime, split: Split) -> Iterator[Prediction]:
    assert isinstance(runtime.codec, Tokenizer)
    layout, read, header = scheme_of(runtime.codec).layout, 0, ""
    split = split.as_trained(runtime.codec, labelled=False)
    items = itertools.chain.from_iterable(
        read_items(path, split.options, labelled=False) for path in split.files
    )
    while some := list(itertools.islice(items, _ITEMS_AT_ONCE)):
        found = iter(annotate_examples(runtime, [example for item in some for example in item.examples]))
        for item in some:
            own = list(itertools.islice(found, len(item.examples)))
            if read and item.header != header:
                raise UserError(
                    f"{item.place}: this file has other columns than the one before. Give one at a time."
                )
            read, lead, header = read + len(own), item.header * (item.header != header), item.header
            yield Prediction(
                lead + item.written([result.found for result in own]),
                [_values(result, layout) for result in own],
            )
    if not read:
        hint = " Mark each predicate with B-V, or with a 1 in a column of 0s." * (layout == "roles")
        raise UserError(f"{split} holds nothing to predict.{hint or ' Check --data.'}")


def _values(annotated: Annotated, layout: str) -> dict[str, Any]:
    found = annotated.found
    if layout == "classes":
        return {"text": found.words[0], "label": found.labels[0], "probability": annotated.confidence}
    fields = {name: list(value) for name, value in found._asdict().items() if value and name != "place"}
    return fields | {"probability": annotated.confidence}
