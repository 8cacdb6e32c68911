"""A text or two to a row of a table or JSON lines, with their labels, and those rows written back with others."""

import ast
import functools
import json
import logging
import math
import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from parelm.core.errors import UserError
from parelm.data.chat.conversations import Message
from parelm.data.labeled.encoding import Columns, Encoded, LabeledEncoder
from parelm.data.labeled.exchanges import exchange_in
from parelm.data.labeled.layout import Item, Layout, require_several
from parelm.data.labeled.matching import from_indicators, has_labels, names_for, with_one_spelling
from parelm.data.labeled.queries import with_candidates, with_short_texts
from parelm.data.labeled.row_fields import Fields, rows_in, wanted_names, with_fields
from parelm.data.labeled.scheme import NO_LABEL, Example, Scheme
from parelm.data.labeled.writing_back import AllFields, RowWriter, is_missing
from parelm.data.readers.decoding import content_suffix, read_lines
from parelm.data.readers.fields import LABEL_SETS, LABELS, NUMBERS, RELEVANCES, checked_text
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.prose import refuse_binary, require_prose
from parelm.data.readers.rows import ORIGINAL_SUFFIXES, PLAIN_ROW_SUFFIXES, Row, holds_rows
from parelm.data.readers.tables import TABLE_SUFFIXES, open_table
from parelm.data.readers.workbooks import WORKBOOK_SUFFIXES, number_behind

log = logging.getLogger(__name__)

_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_STRINGS = re.compile(rf"\[\s*(?:(?:{_STRING.pattern})[\s,]*+)*+\]", re.DOTALL)


class Rows(Layout):
    """A text or a pair of texts to a row, with one field of labels."""

    suffixes = (PLAIN_ROW_SUFFIXES, ORIGINAL_SUFFIXES, (".json",), (".txt",))
    reads_rows = True
    takes_plain_text = True
    label_fields: tuple[str, ...]  # The usual names of that field.
    answer_field: str  # Where a prediction goes, if a row has no such field.

    @abstractmethod
    def parse_labels(self, value: Any, place: str) -> list[str]: ...

    @abstractmethod
    def value_of(self, example: Example) -> Any:
        """Its labels as JSON would hold them."""

    @abstractmethod
    def targets(self, encoder: LabeledEncoder, example: Example) -> Columns:
        """The columns of a store that hold its labels."""

    def written_value(self, example: Example, replaced: Any) -> Any:
        """The prediction for a row that is written back, whose own label is `replaced`."""
        return self.value_of(example)

    def answer_of(self, message: Message) -> Any:
        """The label in a conversation's answer, for `parse_labels`."""
        return [call["function"] for call in message.get("tool_calls", ())] or message["content"]

    def read(self, path: Path, options: ReadOptions, labelled: bool | None) -> Iterator[Item]:
        """Unless `labelled`, the rows need no label, and a plain file may have a text on each line."""
        return _items(path, options, self, labelled, RowWriter(AllFields(), self.answer_field, None))

    def read_to_predict(self, files: Mapping[Path, ReadOptions]) -> Iterator[Item]:
        writer = _writer_for(files, self)
        for path, options in files.items():
            yield from _items(path, options, self, False, writer)

    def encode(self, encoder: LabeledEncoder, examples: Sequence[Example]) -> list[Encoded]:
        return encoder.rows(examples, functools.partial(self.targets, encoder))


class _NamedLabels(Rows):
    has_classes = True

    def matched(self, examples: list[Example], scheme: Scheme) -> list[Example]:
        examples = with_one_spelling(examples, scheme.labels)
        if not scheme.from_checkpoint:
            return examples
        names = names_for(self.label_names(examples), scheme.labels)
        return [
            example._replace(labels=[names.get(label, label) for label in example.labels])
            for example in examples
        ]

    def model_labels(self, scheme: Scheme, found: Collection[str]) -> list[str]:
        """Classes with none in common are another task, and replace those of a trained model."""
        if scheme.labels and len(found) > 1 and set(found).isdisjoint(scheme.labels):
            log.warning("The model knows none of these classes, so they replace its %d", len(scheme.labels))
            return sorted(set(found))
        return super().model_labels(scheme, found)


class Classes(_NamedLabels):
    label_fields: tuple[str, ...] = LABELS
    answer_field = "label"
    leads_with_space = True

    def parse_labels(self, value: Any, place: str) -> list[str]:
        return [_label(value, place)]

    def value_of(self, example: Example) -> str:
        return example.labels[0]

    def written_value(self, example: Example, replaced: Any) -> Any:
        """A class that was a number stays so."""
        label = self.value_of(example)
        is_number = isinstance(replaced, int | float) and re.fullmatch(r"-?\d+(\.\d+)?|true|false", label)
        return json.loads(label) if is_number else label

    def targets(self, encoder: LabeledEncoder, example: Example) -> Columns:
        return {"labels": [encoder.numbers[label] for label in example.labels] or [0]}

    def model_labels(self, scheme: Scheme, found: Collection[str]) -> list[str]:
        return require_several(super().model_labels(scheme, found))


class LabelSets(_NamedLabels):
    label_fields = LABEL_SETS
    answer_field = "labels"

    def parse_labels(self, value: Any, place: str) -> list[str]:
        return [_label(label, place) for label in _as_list(value, splits=True)] or [NO_LABEL]

    def value_of(self, example: Example) -> list[str]:
        return [label for label in example.labels if label != NO_LABEL]

    def targets(self, encoder: LabeledEncoder, example: Example) -> Columns:
        return _value_columns([float(label in example.labels) for label in encoder.scheme.labels])

    def matched(self, examples: list[Example], scheme: Scheme) -> list[Example]:
        return super().matched(from_indicators(examples, scheme.labels), scheme)


class _NumericLabels(Rows):
    answer_field = "score"

    def parse_labels(self, value: Any, place: str) -> list[str]:
        try:
            numbers = [
                float({"true": 1, "false": 0}.get(str(number).strip().lower(), number))
                for number in _as_list(value, splits=False)
            ]
        except (TypeError, ValueError, OverflowError):
            numbers = []
        if not (numbers and all(map(math.isfinite, numbers))) or (self.retrieves and len(numbers) > 1):
            raise UserError(
                f"{place} has the label {json.dumps(value, default=str)[:40]}. Give it a number, with a point before "
                "any decimals, or name another field with --label-field."
            )
        return list(map(repr, numbers))

    def value_of(self, example: Example) -> float | list[float]:
        numbers = list(map(float, example.labels))
        return numbers[0] if len(numbers) == 1 else numbers

    def targets(self, encoder: LabeledEncoder, example: Example) -> Columns:
        return _value_columns(list(map(float, example.labels)) or [0.0] * max(1, len(encoder.scheme.labels)))

    def label_names(self, examples: Sequence[Example]) -> list[str]:
        return []


class Numbers(_NumericLabels):
    label_fields = NUMBERS

    def matched(self, examples: list[Example], scheme: Scheme) -> list[Example]:
        outputs = len(scheme.labels) or len(examples[0].labels)
        for example in examples:
            if example.labels and len(example.labels) != outputs:
                raise UserError(
                    f"{example.place} has {len(example.labels)} number(s) for {outputs} output(s). Give one for each."
                )
        return examples

    def output_names(self, examples: Sequence[Example], scheme: Scheme) -> list[str]:
        if scheme.labels or not examples:
            return []
        return [f"value_{number:03d}" for number in range(len(examples[0].labels))]


class Rankings(_NumericLabels):
    label_fields = RELEVANCES
    retrieves = True

    def matched(self, examples: list[Example], scheme: Scheme) -> list[Example]:
        return with_candidates(_with_relevance(examples) if has_labels(examples) else examples)


class Embeddings(_NumericLabels):
    label_fields = RELEVANCES
    retrieves = True
    token_columns = "xy"

    def matched(self, examples: list[Example], scheme: Scheme) -> list[Example]:
        return _with_relevance(examples) if has_labels(examples) else with_short_texts(examples)

    def encode(self, encoder: LabeledEncoder, examples: Sequence[Example]) -> list[Encoded]:
        return [encoder.embedded(example, functools.partial(self.targets, encoder)) for example in examples]


def _value_columns(values: list[float]) -> Columns:
    """Numbers are stored as the bits of float32."""
    return {"labels": [0], "values": np.array(values, np.float32).view(np.uint32).tolist()}


def _with_relevance(pairs: list[Example]) -> list[Example]:
    """With labels from 0 to 1."""
    highest = max(1.0, *(float(pair.labels[0]) for pair in pairs))
    return [pair._replace(labels=[repr(max(0.0, float(pair.labels[0])) / highest)]) for pair in pairs]


def _is_lines(path: Path, options: ReadOptions) -> bool:
    return options.reader is None and not holds_rows(path)


def _rows_of(
    path: Path, options: ReadOptions, layout: Rows, labelled: bool | None, text_field: str = "text"
) -> Iterator[tuple[Row, Fields]]:
    """A plain file's lines are rows with the one field `text_field`."""
    if options.reader is not None:
        return with_fields(_from_reader(path, options, layout), options, layout, labelled)
    if holds_rows(path):
        return with_fields(rows_in(path, options, wanted_names(options, layout)), options, layout, labelled)
    if labelled:
        refuse_binary(path)
        wanted = "a query and a passage" if layout.retrieves else "a text and a label"
        raise UserError(f"{path} is plain text. Give a CSV, TSV or JSONL file with {wanted} in each row.")
    require_prose(path, options)
    lines, fields = enumerate(read_lines(path, options.encoding), start=1), Fields(text_field, None, None)
    return ((Row(f"{path}, line {number}", {text_field: line.strip()}), fields) for number, line in lines)


def _from_reader(path: Path, options: ReadOptions, layout: Rows) -> Iterator[Row]:
    assert options.reader is not None
    for number, found in enumerate(options.reader.read(path), start=1):
        parts = [found] if isinstance(found, str) else found
        names = ("query", "passage") if layout.retrieves else ("text", "label")
        yield Row(f"{path}, record {number}", dict(zip(names, parts, strict=False)))


def _writer_for(files: Mapping[Path, ReadOptions], layout: Rows) -> RowWriter:
    """It reads every row once, so a fault in a later file shows before anything is printed."""
    seen, first = AllFields(), None
    with_rows = {path: options for path, options in files.items() if not _is_lines(path, options)}
    for path, options in with_rows.items():
        for row, fields in _rows_of(path, options, layout, False):
            seen.add(row.content)
            first = first or (fields, options)
    text_field = (first and first[0].text) or "text"
    if len(with_rows) < len(files):
        seen.add({text_field: "A line"})
    if first is None:
        return RowWriter(seen, layout.answer_field, "\t", text_field, has_header=False)
    fields, options = first
    if layout.retrieves:
        answer_field = options.label_field or ("score" if fields.pair else "embedding")
    else:
        answer_field = fields.label or options.label_field or layout.answer_field
    delimiter = None
    if all(content_suffix(path) in TABLE_SUFFIXES and own.reader is None for path, own in with_rows.items()):
        path, options = next(iter(with_rows.items()))
        delimiter = open_table(path, options, wanted_names(options, layout)).delimiter
    return RowWriter(seen, answer_field, delimiter, text_field)


def _items(
    path: Path, options: ReadOptions, layout: Rows, labelled: bool | None, writer: RowWriter
) -> Iterator[Item]:
    is_lines = _is_lines(path, options)
    has_formatted_numbers = isinstance(layout, _NumericLabels) and content_suffix(path) in WORKBOOK_SUFFIXES
    unanswered = [{"text": "", layout.answer_field: None}]
    for (place, content), fields in _rows_of(path, options, layout, labelled, writer.text_field):
        if is_lines and not content[writer.text_field]:
            yield Item(place, [], lambda _: "" if writer.has_header else "\n", writer.header)
            continue
        label = content.get(fields.label)
        if has_formatted_numbers and labelled is not False and options.reader is None:
            label = number_behind(label, path, options)
        examples = _examples(Row(place, content), fields, label, layout, labelled)
        written = functools.partial(_written, writer, content, label, layout)
        keeping_place = () if examples else unanswered
        yield Item(place, examples, written, writer.header, keeping_place, content, fields.text is None)


def _written(
    writer: RowWriter, content: dict[str, Any], label: Any, layout: Rows, found: Sequence[Example]
) -> str:
    """A row with no text gets no label, and one with several passages a list."""
    values = [layout.written_value(example, label) for example in found] or [""]
    return writer.line(content, values[0] if len(values) == 1 else values)


def _examples(row: Row, fields: Fields, label: Any, layout: Rows, labelled: bool | None) -> list[Example]:
    place, content = row
    has_label = fields.label is not None
    if fields.text is None:
        text, answer = exchange_in(content, place, needs_answer=bool(labelled) and not has_label)
        if answer is not None and not has_label:
            label, has_label = layout.answer_of(answer), True
    else:
        text = _text(content[fields.text], place, "--text-field")
    # In a table, an empty cell is how a set of no labels is written.
    is_unlabeled = is_missing(label) and not (isinstance(layout, LabelSets) and isinstance(label, str))
    labels: Sequence[str] = ()
    if has_label and (labelled or (labelled is None and not is_unlabeled)):
        labels = layout.parse_labels(label, place)
    elif layout.retrieves and fields.pair is not None and not has_label and labelled is not False:
        labels = ["1"]
    found = [Example(place, [text.strip()], labels)]
    if fields.pair is not None:
        seconds = _passages(content[fields.pair]) if layout.retrieves else [content[fields.pair]]
        wrong = (passage for name in fields.negatives for passage in _passages(content[name]))
        sides = [(second, labels) for second in seconds]
        sides += [(passage, labels and ["0"]) for passage in wrong if not is_missing(passage)]
        found = [Example(place, [text, _text(second, place, "--pair-field")], own) for second, own in sides]
    if labels and not (found and all(all(example.words) for example in found)):
        raise UserError(f"{place} has no text. Complete the row, or remove it.")
    return found if any(word for example in found for word in example.words) else []


def _text(value: Any, place: str, option: str) -> str:
    return "" if is_missing(value) else checked_text(value, place, option).strip()


def _passages(value: Any) -> list[Any]:
    listed = _strings_in(value) if isinstance(value, str) else value
    return listed if isinstance(listed, list) else [value]


def _strings_in(cell: str) -> list[str] | None:
    """A list of strings as JSON has it, as Python prints it, or as NumPy does, with no commas."""
    if not _STRINGS.fullmatch(cell.strip()):
        return None
    with suppress(ValueError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError):
        return [ast.literal_eval(literal) for literal in _STRING.findall(cell)]
    return None


def _as_list(value: Any, splits: bool) -> list[Any]:
    """A table's cell holds a list as JSON, as Python prints it, or with commas, semicolons or bars between."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    text = value.strip()
    if (strings := _strings_in(text)) is not None:
        return strings
    if bracketed := text.startswith("[") and text.endswith("]"):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            text = text[1:-1]
    parts = re.split(r"[,;|]", text) if splits or bracketed else [text]
    return [part.strip().strip("'") for part in parts if part.strip()]


def _label(value: Any, place: str) -> str:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    is_infinite = isinstance(value, float) and not math.isfinite(value)
    if not isinstance(value, str | int | float) or not str(value).strip() or is_infinite:
        raise UserError(
            f"{place} has the label {json.dumps(value, default=str)[:40]}. Give it one name or number."
        )
    return value.strip() if isinstance(value, str) else json.dumps(value)
