"""A text or two to a row of a table or JSON lines, with their labels, and those rows written back with others."""

import csv
import functools
import io
import itertools
import json
import logging
import math
import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from parelm.core.errors import UserError, warn_once
from parelm.data.labeled.encoding import Columns, Encoded, LabeledEncoder
from parelm.data.labeled.layout import Item, Layout, require_several
from parelm.data.labeled.matching import from_indicators, has_labels, names_for, with_one_spelling
from parelm.data.labeled.queries import with_candidates, with_short_texts
from parelm.data.labeled.scheme import NO_LABEL, Example, Scheme
from parelm.data.readers.decoding import content_suffix, read_lines
from parelm.data.readers.fields import (
    IDS,
    LABEL_SETS,
    LABELS,
    NEGATIVES,
    NUMBERS,
    PAIRS,
    PASSAGES,
    QUERIES,
    RELEVANCES,
    SHORT_TEXTS,
    checked_text,
    choose_field,
    plain,
)
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.prose import require_prose
from parelm.data.readers.rows import (
    ORIGINAL_SUFFIXES,
    PLAIN_ROW_SUFFIXES,
    Row,
    holds_rows,
    named_by_header,
    read_rows,
)
from parelm.data.readers.squad import is_squad, read_squad
from parelm.data.readers.tables import TABLE_SUFFIXES, open_table
from parelm.data.task_spec import layout_for

log = logging.getLogger(__name__)

_FORMULA, _NUMBER = (
    re.compile(r"\s*[=+\-@].", re.DOTALL),
    re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?%?", re.IGNORECASE),
)


class Fields(NamedTuple):
    text: str
    pair: str | None
    label: str | None  # None if the rows have none.
    negatives: tuple[str, ...] = ()  # Passages that do not answer the query.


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
        """What takes the place of `replaced` in a row that is written back."""
        return self.value_of(example)

    def read(self, path: Path, options: ReadOptions, labelled: bool | None) -> Iterator[Item]:
        return _read_items(path, options, self, labelled)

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


def _layout_of(task: str | None) -> Rows:
    layout = layout_for(task)
    assert isinstance(layout, Rows)
    return layout


def _read_items(path: Path, options: ReadOptions, layout: Rows, labelled: bool | None) -> Iterator[Item]:
    """Unless `labelled`, the rows need no label, and a plain file may have a text on each line.

    If that is None, labels are read where the first row has them.
    """
    names, table = _names(options, layout), None
    if options.reader is not None:
        rows = _from_reader(path, options, layout)
    elif content_suffix(path) in TABLE_SUFFIXES:
        rows = named_by_header(table := open_table(path, options, names), names)
    elif holds_rows(path):
        rows = _rows(path, options, names)
    elif labelled:
        wanted = "a query and a passage" if layout.retrieves else "a text and a label"
        raise UserError(f"{path} is plain text. Give a CSV, TSV or JSONL file with {wanted} in each row.")
    else:
        require_prose(path, options)
        yield from _from_lines(path, options.encoding, layout)
        return
    delimiter = None if table is None else table.delimiter
    for number, (place, content) in enumerate(rows):
        if not isinstance(content, dict):
            raise UserError(f'{place} is no object. Give each as {{"text": ..., "label": ...}}.')
        if number == 0:
            fields = _fields_of(Row(place, content), options, layout, labelled)
            answer = _answer_field(fields, options, layout)
            columns = [*map(str.rstrip, content), *([] if answer in content else [answer])]
            header = "" if delimiter is None else _table_row(columns, delimiter)
        own = _same_fields(fields, Row(place, content), labelled is not False)
        yield Item(
            place,
            _examples(Row(place, content), own, layout, labelled),
            functools.partial(_written, content, _answer_field(own, options, layout), layout, delimiter),
            header,
        )


def _rows(path: Path, options: ReadOptions, names: Sequence[str]) -> Iterator[Row]:
    return (
        read_squad(path, options.encoding)
        if is_squad(path, options.encoding)
        else read_rows(path, options, names)
    )


def _names(options: ReadOptions, layout: Rows) -> list[str]:
    texts = [
        *SHORT_TEXTS,
        *itertools.chain(*PAIRS),
        *((*QUERIES, *PASSAGES) if layout.retrieves else ()),
    ]
    texts = [options.text_field] if options.text_field else list(dict.fromkeys(texts))
    labels = [options.label_field] if options.label_field else layout.label_fields
    return [*texts, *([options.pair_field] if options.pair_field else ()), *labels]


def fields_in(path: Path, options: ReadOptions, with_unused: bool = False) -> dict[str, str]:
    """Those that a file is read by in training."""
    if options.reader is not None or not holds_rows(path):
        return {}
    layout = _layout_of(options.layout)
    row = next(_rows(path, options, _names(options, layout)), None)
    if row is None or not isinstance(row.content, dict):
        return {}
    text, pair, label, negatives = _fields_of(row, options, layout, options.wants_labels)
    named = {"text_field": text, "pair_field": pair, "label_field": label}
    if with_unused:
        unused = (name for name in row.content if name not in (text, pair, label, *negatives))
        named["unused"] = "', '".join(unused) or None
    return {key: name for key, name in named.items() if name is not None}


def as_trained(
    options: ReadOptions, path: Path, trained: dict[str, str], labelled: bool = True
) -> ReadOptions:
    """Unless others are named, the fields that a model was trained on, where the file has them or will."""
    if not trained or options.reader is not None or not holds_rows(path):
        return options
    row = next(_rows(path, options, [*_names(options, _layout_of(options.layout)), *trained.values()]), None)
    present = set(map(plain, row.content)) if row is not None and isinstance(row.content, dict) else set()
    found = {
        key: name
        for key, name in trained.items()
        if plain(name) in present or (key == "label_field" and not labelled)
    }
    return options.model_copy(update={key: getattr(options, key) or name for key, name in found.items()})


def _from_reader(path: Path, options: ReadOptions, layout: Rows) -> Iterator[Row]:
    assert options.reader is not None
    for number, found in enumerate(options.reader.read(path), start=1):
        parts = [found] if isinstance(found, str) else found
        names = ("query", "passage") if layout.retrieves else ("text", "label")
        yield Row(f"{path}, record {number}", dict(zip(names, parts, strict=False)))


def _from_lines(path: Path, encoding: str | None, layout: Rows) -> Iterator[Item]:
    def written(found: Sequence[Example]) -> str:
        return f"{_cell(found[0].words[0])}\t{_cell(layout.value_of(found[0]))}\n"

    for number, line in enumerate(read_lines(path, encoding), start=1):
        example = Example(f"{path}, line {number}", [line.strip()])
        yield (
            Item(example.place, [example], written)
            if line.strip()
            else Item(example.place, [], lambda _: "\n")
        )


def _pair_in(row: Row, layout: Rows) -> tuple[str | None, str | None]:
    usual = [*itertools.product(QUERIES, PASSAGES), *PAIRS] if layout.retrieves else PAIRS
    present = {plain(field): field for field in reversed(row.content)}
    found = (pair for pair in usual if present.keys() >= set(pair))
    return next(((present[first], present[second]) for first, second in found), (None, None))


def _fields_of(row: Row, options: ReadOptions, layout: Rows, labelled: bool | None) -> Fields:
    """Of two fields, one that is known makes the other known. A text field that is named alone is read alone."""
    fields = list(row.content)
    first, pair = _pair_in(row, layout) if options.text_field is None else (None, None)
    pair = choose_field(fields, options.pair_field, (), row.place) or pair
    others = [field for field in fields if field != pair]
    usual = [*QUERIES, *SHORT_TEXTS, *PASSAGES] if layout.retrieves else SHORT_TEXTS
    text = first or choose_field(others, options.text_field, usual, row.place, "--text-field")
    if labelled is False and plain(options.label_field or "") not in ("", *map(plain, fields)):
        label = None
    else:
        label = choose_field(fields, options.label_field, layout.label_fields, row.place, "--label-field")
    if layout.retrieves:
        if text is None or (labelled and pair is None):
            raise UserError(
                f"{row.place}: cannot tell which of the fields {fields[:12]} hold the query and the passage. Give "
                "the file a header, or name them with --text-field and --pair-field."
            )
        negatives = (field for field in fields if re.sub(r"_?\d+$", "", plain(field)) in NEGATIVES)
        return Fields(text, pair, label, tuple(negatives)) if pair else Fields(text, None, None)
    others = [field for field in others if field not in (text, label)]
    if len(others) == 1 and labelled and (text is None) != (label is None) and plain(others[0]) not in IDS:
        text, label = text or others[0], label or others[0]
        warn_once(f"{row.place}: taking the field '{text}' for the text, and '{label}' for the label")
    if text is None or (label is None and labelled):
        raise UserError(
            f"{row.place}: cannot tell which of the fields {fields[:12]} hold the text and the label. Give the "
            "file a header, or name them with --text-field and --label-field."
        )
    return Fields(text, pair, label)


def _same_fields(first: Fields, row: Row, needs_label: bool) -> Fields:
    """Each later row must have the fields of the first."""
    names = list(row.content)

    def found(name: str | None) -> Any:
        return choose_field(names, name, (), row.place)

    label = found(first.label) if needs_label else choose_field(names, None, [plain(first.label or "-")], "")
    negatives = tuple(name for name in first.negatives if name in row.content)
    return Fields(found(first.text), found(first.pair), first.label and (label or first.label), negatives)


def _answer_field(fields: Fields, options: ReadOptions, layout: Rows) -> str:
    """Where a prediction goes. A model's score is no relevance, so it does not take the place of one."""
    if layout.retrieves:
        return options.label_field or ("score" if fields.pair else "embedding")
    return fields.label or options.label_field or layout.answer_field


def _examples(row: Row, fields: Fields, layout: Rows, labelled: bool | None) -> list[Example]:
    place, content = row
    text = checked_text(content[fields.text], place, "--text-field").strip()
    labels: Sequence[str] = ()
    if fields.label is not None and labelled is not False:
        labels = layout.parse_labels(content[fields.label], place)
    elif layout.retrieves and fields.pair is not None and labelled is not False:
        labels = ["1"]
    found = [Example(place, [text], labels)]
    if fields.pair is not None:
        sides = [(fields.pair, labels), *((name, labels and ["0"]) for name in fields.negatives)]
        found = [
            Example(place, [text, checked_text(second, place, "--pair-field").strip()], own)
            for name, own in sides
            for second in (
                content[name] if isinstance(content[name], list) and layout.retrieves else [content[name]]
            )
        ]
    if labels and not (found and all(all(example.words) for example in found)):
        raise UserError(f"{place} has no text. Complete the row, or remove it.")
    return found if any(word for example in found for word in example.words) else []


def _as_list(value: Any, splits: bool) -> list[Any]:
    """A table's cell holds a list as JSON, as Python prints it, or with commas, semicolons or bars between."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    text = value.strip()
    if bracketed := text.startswith("[") and text.endswith("]"):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            text = text[1:-1]
    parts = re.split(r"[,;|]", text) if splits or bracketed else [text]
    return [part.strip().strip("'") for part in parts if part.strip()]


def _label(value: Any, place: str) -> str:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    is_missing = isinstance(value, float) and not math.isfinite(value)
    if not isinstance(value, str | int | float) or not str(value).strip() or is_missing:
        raise UserError(
            f"{place} has the label {json.dumps(value, default=str)[:40]}. Give it one name or number."
        )
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _cell(value: Any) -> Any:
    """A spreadsheet would run what looks like a formula, unless an apostrophe comes first."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    if is_formula:
        warn_once(
            "Cells that a spreadsheet would run as formulas get an apostrophe first. --json changes none"
        )
    return f"'{value}" if is_formula else value


def _table_row(cells: Iterable[Any], delimiter: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerow(map(_cell, cells))
    return text.getvalue()


def _written(
    content: dict[str, Any], field: str, layout: Rows, delimiter: str | None, found: Sequence[Example]
) -> str:
    """A row with no text gets no label, and one with several passages a list."""
    values = [layout.written_value(example, content.get(field)) for example in found] or [""]
    value = values[0] if len(values) == 1 else values
    row = content | {field: value}
    return (
        json.dumps(row, ensure_ascii=False, default=str) + "\n"
        if delimiter is None
        else _table_row(row.values(), delimiter)
    )
