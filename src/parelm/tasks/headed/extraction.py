"""An extractor gives one tool call or flat JSON object, whose values are spans of the text or come from closed sets.

Its model is a tagger whose first position is labeled several times: with the tool, and with each closed value. One
softmax over all labels learns each group's probabilities up to a factor, so decoding normalizes within a group.
All that it can answer is spelled in its labels, and so travels with them:

    O, B-string city, I-number[] ids                   a span's type and argument
    {"name": …, "spans": …, "choices": …, "defaults": …}   a tool and its arguments
    {"argument": …, "value": …}                        a closed value, or without `value`, its absence
"""

import functools
import itertools
import json
import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from tokenizers import Regex, pre_tokenizers

from parelm.core.errors import UserError
from parelm.data.batch import Batch
from parelm.data.labeled.batches import LabeledBatches, word_batch
from parelm.data.labeled.bio import spans_of
from parelm.data.labeled.classes import Rows
from parelm.data.labeled.encoding import Columns, Encoded, LabeledEncoder
from parelm.data.labeled.scheme import Example, Scheme
from parelm.data.readers.fields import LABELS
from parelm.evaluation.labeled_scores import CallScores, mean_or_zero
from parelm.inference.labeling import Labeled, Outputs
from parelm.inference.structured_decoding import best_tags
from parelm.models.heads import HeadConfig
from parelm.runtimes.base import Runtime
from parelm.tasks.base import WITH_RECOVERY, Column, Quality
from parelm.tasks.headed.base import ReadsInWindows, RowTask, log_probs_of

# Digits are parted from letters, so that `10km` holds a number. Chinese and Japanese go by the character.
WORDS = r"[\u3040-\u30ff\u3400-\u9fff]|\p{N}+|(?:(?![\u3040-\u30ff\u3400-\u9fff])[\p{L}\p{M}])+|\S"
NUMBER = re.compile(r"-?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?")
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_MOST_CHOICES = 64  # The values of a closed set.
_NEARLY_ALL = 0.9  # If so many of an argument's values are in the text, the rest are slips.
_NOTHING: tuple[Any, ...] = (None, "", [])  # What an argument may hold where the text says nothing of it.

Call = dict[
    str, Any
]  # A `name`, which is None for plain JSON or for no call, `arguments`, and any `more` calls.


class ExtractorConfig(HeadConfig):
    kind: Literal["extractor"] = "extractor"
    """One tool call or flat JSON object for a text."""


def call_in(answer: Any) -> Call | None:
    """From a call, a list of them, a JSON object, or the text of any of those. None for anything else."""
    if isinstance(answer, str):
        fenced = _FENCED.fullmatch(answer.strip())
        try:
            answer = json.loads(fenced[1] if fenced else answer)
        except (ValueError, RecursionError):
            return None
    if isinstance(answer, list) and answer and all(map(_is_call, answer)):
        return dict(answer[0]) | ({"more": answer[1:]} if answer[1:] else {})
    if not isinstance(answer, dict):
        return None
    return dict(answer) if _is_call(answer) else {"name": None, "arguments": answer}


def _is_call(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and value.keys() - {"more"} == {"name", "arguments"}
        and isinstance(value["name"], str | None)
        and isinstance(value["arguments"], dict)
    )


def _spelled(value: Any) -> str:
    """Equal for equal JSON values. Python itself takes true for 1."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _same(ours: Any, theirs: Any) -> bool:
    """JSON has one type of number, so 5 and 5.0 are the same."""
    return bool(ours == theirs) and isinstance(ours, bool) == isinstance(theirs, bool)


class _Text:
    """Its words, and which of them are taken by a value."""

    def __init__(self, text: str) -> None:
        found = _splitter().pre_tokenize_str(text) or [(text, (0, len(text)))]
        self.text, self.words = text, [word for word, _ in found]
        self.starts, self.ends = ([offsets[side] for _, offsets in found] for side in (0, 1))
        self.tags = ["O"] * len(found)

    @functools.cached_property
    def _numbers(self) -> tuple[dict[int, int], dict[int, int]]:
        """Of the words, by the character at which each starts, and by that at which it ends."""
        starts, ends = ({at: number for number, at in enumerate(side)} for side in (self.starts, self.ends))
        return starts, ends

    def _places(self, value: Any) -> Iterator[tuple[int, int]]:
        if isinstance(value, str) and value:
            # A value in another case cannot be given back, but its words are still no O.
            for text, wanted in ((self.text, value), (self.text.lower(), value.lower())):
                start = text.find(wanted) if len(text) == len(self.text) else -1
                while start >= 0:
                    yield start, start + len(wanted)
                    start = text.find(wanted, start + 1)
        elif isinstance(value, int | float) and not isinstance(value, bool):
            for match in NUMBER.finditer(self.text):
                # The sign may be a dash, as in a range.
                for start in (match.start(), match.start() + match[0].startswith("-")):
                    if _value_of(self.text[start : match.end()], "number") == value:
                        yield start, match.end()

    def holds(self, value: Any) -> bool:
        places = self._places(value)
        return any(not isinstance(value, str) or self.text[start:end] == value for start, end in places)

    def take(self, value: Any, kind: str) -> None:
        """Tags the first free words that spell the value."""
        firsts, lasts = self._numbers
        for start, end in self._places(value):
            if start in firsts and end in lasts and {*self.tags[firsts[start] : lasts[end] + 1]} == {"O"}:
                first, last = firsts[start], lasts[end]
                self.tags[first : last + 1] = [f"B-{kind}", *[f"I-{kind}"] * (last - first)]
                return


@functools.cache
def _splitter() -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(WORDS), "removed", invert=True)


def _value_of(span: str, value_type: str) -> Any:
    """None if it should be a number and is none."""
    if value_type == "string":
        return span
    if not NUMBER.fullmatch(span):
        return None
    with suppress(ValueError):  # Python refuses thousands of digits.
        return (float if value_type == "float" or "." in span else int)(span.replace(",", ""))
    return None


def _elements(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _span_kind(argument: str, values: Sequence[Any]) -> str:
    """Its commonest type, with [] if it is mostly a list, and its name."""
    types = Counter(type(element) for value in values for element in _elements(value))
    numbers = types[int] + types[float]
    value_type = "string" if types[str] >= numbers else "number" if types[int] else "float"
    is_list = 2 * sum(isinstance(value, list) for value in values) > len(values)
    return f"{value_type}{'[]' * is_list} {argument}"


def _parts(kind: str) -> tuple[str, bool, str]:
    value_type, _, argument = kind.partition(" ")
    return value_type.removesuffix("[]"), value_type.endswith("[]"), argument


def learn_labels(examples: Sequence[Example]) -> list[str]:
    """Each argument becomes spans or a closed set, whichever gives more of its values back."""
    calls: dict[str | None, list[tuple[str, dict[str, Any]]]] = defaultdict(list)
    for example in examples:
        call = json.loads(example.labels[0])
        calls[call["name"]].append((example.words[0], call["arguments"]))
    labels = {"O"}
    for name, cases in calls.items():
        tool: dict[str, Any] = {"name": name, "spans": [], "choices": [], "defaults": {}}
        filled = defaultdict(list)
        for text, arguments in cases:
            words = _Text(text)
            for argument, value in arguments.items():
                filled[argument].append((words, value))
        for argument, found in filled.items():
            given = [(words, value) for words, value in found if value not in _NOTHING]
            counts = Counter(_spelled(value) for _, value in given)
            in_text = sum(all(map(words.holds, _elements(value))) for words, value in given)
            # A value that occurs once stands for those of new texts, which no closed set holds.
            repeated = sum(count for _, count in counts.most_common(_MOST_CHOICES) if count > 1)
            if repeated > in_text and in_text < _NEARLY_ALL * len(given):
                tool["choices"].append(argument)
                common = Counter(_spelled(value) for _, value in found).most_common(_MOST_CHOICES)
                labels |= {_choice_label(argument, json.loads(value)) for value, _ in common}
                labels.add(_spelled({"argument": argument}))
                continue
            tool["spans"].append(kind := _span_kind(argument, [value for _, value in given]))
            labels |= {f"B-{kind}", f"I-{kind}"}
            empty = Counter(_spelled(value) for _, value in found if value in _NOTHING).most_common(1)
            if empty and empty[0][1] > len(cases) - len(found):
                tool["defaults"][argument] = json.loads(empty[0][0])
        labels.add(_spelled(tool))
    return sorted(labels)


def _choice_label(argument: str, value: Any) -> str:
    return _spelled({"argument": argument, "value": value})


class _Targets(NamedTuple):
    whole: list[int]  # The labels of the first position.
    tags: list[int]
    faults: list[str]  # The arguments that those do not give back.


@dataclass(frozen=True)
class Schema:
    """A model's labels, parsed."""

    numbers: dict[str, int]
    tools: dict[int, dict[str, Any]]  # By the label's number.
    choices: dict[str, dict[int, dict[str, Any]]]  # By the argument, and then by the label's number.

    @staticmethod
    @functools.lru_cache(maxsize=4)
    def of(labels: tuple[str, ...]) -> "Schema":
        schema = Schema({label: number for number, label in enumerate(labels)}, {}, defaultdict(dict))
        for label, number in schema.numbers.items():
            if label.startswith("{"):
                parsed = json.loads(label)
                (schema.tools if "name" in parsed else schema.choices[parsed["argument"]])[number] = parsed
        return schema

    def targets(self, text: _Text, call: Call) -> _Targets:
        number = next((number for number, tool in self.tools.items() if tool["name"] == call["name"]), None)
        if number is None:
            return _Targets([], [self.numbers["O"]] * len(text.words), ["the tool"])
        tool, arguments, whole = self.tools[number], call["arguments"], [number]
        for argument in tool["choices"]:
            value = {"value": arguments[argument]} if argument in arguments else {}
            if (label := _spelled({"argument": argument, **value})) in self.numbers:
                whole.append(self.numbers[label])
        spans = [
            (element, kind)
            for argument, value in arguments.items()
            for kind in tool["spans"]
            if _parts(kind)[2] == argument
            for element in _elements(value)
        ]
        # A short value may also occur inside a long one.
        for element, kind in sorted(spans, key=lambda span: -len(str(span[0]))):
            text.take(element, kind)
        given = self.call(whole, text, text.tags, np.zeros(len(text.tags)))["arguments"]
        faults = [
            name
            for name in arguments | given
            if not (name in arguments and name in given and _same(arguments[name], given[name]))
        ]
        faults += ["the calls after the first"] if "more" in call else []
        return _Targets(whole, [self.numbers[tag] for tag in text.tags], faults)

    def call(self, whole: Sequence[int], text: _Text, tags: Sequence[str], scores: np.ndarray) -> Call:
        """Of several spans for one value, that with the best score at its first word is taken."""
        tool, arguments, best = self.tools[whole[0]], dict[str, Any](), dict[str, float]()
        for kind, first, last in sorted(spans_of(tags), key=lambda span: span[1]):
            value_type, is_list, argument = _parts(kind)
            if (value := _value_of(text.text[text.starts[first] : text.ends[last]], value_type)) is None:
                continue
            if is_list:
                arguments.setdefault(argument, []).append(value)
            elif scores[first] > best.get(argument, -math.inf):
                arguments[argument], best[argument] = value, scores[first]
        for argument in tool["choices"]:
            options = self.choices[argument]
            if "value" in (choice := next((options[number] for number in whole if number in options), {})):
                arguments[argument] = choice["value"]
        defaults = {name: value for name, value in tool["defaults"].items() if name not in arguments}
        return {"name": tool["name"], "arguments": arguments | defaults}


def inexpressible(examples: Sequence[Example]) -> tuple[float, Counter[str]]:
    """The share of the answers that an extractor could not give, and how often each argument is at fault.

    The labels are learned from four examples in five and tried on the fifth, as they will meet new texts.
    """
    shuffled = random.Random(0).sample(list(examples), len(examples))
    tried, learned = shuffled[: math.ceil(len(examples) / 5)], shuffled[math.ceil(len(examples) / 5) :]
    schema, missed, faults = Schema.of(tuple(learn_labels(learned))), 0, Counter[str]()
    for example in tried:
        own = schema.targets(_Text(example.words[0]), json.loads(example.labels[0])).faults
        missed += bool(own)
        faults.update(own)
    return missed / len(tried), faults


class _CallBatches(LabeledBatches):
    """Its store holds the model's own numbers for the labels."""

    def __call__(self, numbers: Sequence[int], generators: Sequence[np.random.Generator]) -> Batch:
        return word_batch(list(map(self._store.row, numbers)), self._tokenizer.pad_id)


class Calls(Rows):
    """An example's one label is its call, as JSON."""

    label_fields = ("call", "tool_call", "json", "arguments", "output", "answer", "response", *LABELS)
    answer_field = "call"
    batches = _CallBatches

    def parse_labels(self, value: Any, place: str) -> list[str]:
        """Words, or nothing, are no call. What begins as JSON and is none is a slip."""
        is_words = value is None or (isinstance(value, str) and not value.lstrip().startswith(("{", "[")))
        if (call := call_in(value) or (call_in({}) if is_words else None)) is None:
            raise UserError(
                f"{place} has the answer {json.dumps(value, default=str)[:60]}. Give it one tool call or JSON object."
            )
        return [json.dumps(call, ensure_ascii=False, default=str)]

    def value_of(self, example: Example) -> Any:
        call = json.loads(example.labels[0])
        return call["arguments"] if call["name"] is None else call

    def label_names(self, examples: Sequence[Example]) -> list[str]:
        return []

    def output_names(self, examples: Sequence[Example], scheme: Scheme) -> list[str]:
        return learn_labels([example for example in examples if example.labels])

    def model_labels(self, scheme: Scheme, found: Collection[str]) -> list[str]:
        """A tool's label lists its arguments, so those of new data take the place of a trained model's."""
        tools = Schema.of(tuple(scheme.labels)).tools
        known = {tool["name"]: number for number, tool in tools.items()}
        merged = dict(enumerate(scheme.labels))
        for tool in Schema.of(tuple(sorted(found))).tools.values():
            if tool["name"] in known:
                found = set(found) - {_spelled(tool)}
                merged[known[tool["name"]]] = _spelled(_with_arguments_of(tools[known[tool["name"]]], tool))
        return [*merged.values(), *sorted(set(found) - set(scheme.labels))]

    def targets(self, encoder: LabeledEncoder, example: Example) -> Columns:
        raise NotImplementedError  # They depend on the words, which `encode` finds.

    def encode(self, encoder: LabeledEncoder, examples: Sequence[Example]) -> list[Encoded]:
        """The first of a text's windows also has the first position, once for each of its labels."""
        if pair := next((example for example in examples if len(example.words) > 1), None):
            raise UserError(
                f"{pair.place} has two texts, and an extractor reads one. Name it with --text-field."
            )
        schema, texts = Schema.of(tuple(encoder.scheme.labels)), [_Text(one.words[0]) for one in examples]
        sentences = [Example(one.place, text.words) for one, text in zip(examples, texts, strict=True)]
        wanted = (
            schema.targets(text, json.loads(example.labels[0]))
            if example.labels
            else _Targets([0], [0] * len(text.words), [])
            for example, text in zip(examples, texts, strict=True)
        )
        rows, answered = [], 0
        for row in encoder.in_windows(sentences):
            if not row.continues:
                targets, answered = next(wanted), 0
            whole, words = [] if row.continues else targets.whole, row.columns["words"]
            first, last, _ = row.answers.indices(len(words))
            tags = targets.tags[answered - first : answered - first + len(words)]
            answered += last - first
            columns = row.columns | {"words": [0] * len(whole) + words, "labels": whole + tags}
            rows.append(row._replace(columns=columns, answers=slice(first, len(whole) + last)))
        return rows


def _with_arguments_of(tool: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    known = {*tool["choices"], *(_parts(kind)[2] for kind in tool["spans"])}
    return tool | {
        "spans": [*tool["spans"], *(kind for kind in other["spans"] if _parts(kind)[2] not in known)],
        "choices": [*tool["choices"], *(name for name in other["choices"] if name not in known)],
    }


class Extraction(ReadsInWindows, RowTask):
    name = "calls"
    noun = "an extractor"
    layout = Calls()
    head = ExtractorConfig
    objective = "tag"
    quality = Quality("exact", "exact calls", "higher", is_share=True)
    columns = (
        Column("exact", "exact", ".1%", WITH_RECOVERY, "same call"),
        Column("name_accuracy", "right tool", ".1%"),
        Column("argument_f1", "argument F1", ".1%"),
    )

    def decode(self, outputs: Outputs, example: Example, scheme: Scheme) -> Labeled:
        """The likeliest tool, and then the likeliest of its own closed values and tags."""
        schema, text = Schema.of(tuple(scheme.labels)), _Text(example.words[0])
        logits, whole, log_probability = outputs["logits"][: 1 + len(text.words)], [], 0.0

        def choose(numbers: Collection[int]) -> None:
            nonlocal log_probability
            log_probs = log_probs_of(logits[:1, list(numbers)])[0]
            whole.append(list(numbers)[log_probs.argmax()])
            log_probability += float(log_probs.max())

        choose(schema.tools)
        tool = schema.tools[whole[0]]
        for argument in tool["choices"]:
            choose(schema.choices[argument])
        allowed = ["O", *(f"{prefix}-{kind}" for kind, prefix in itertools.product(tool["spans"], "BI"))]
        log_probs = log_probs_of(logits[1:, [schema.numbers[tag] for tag in allowed]])
        path = best_tags(log_probs, allowed)
        scores = log_probs[range(len(path)), path]
        call = schema.call(whole, text, [allowed[index] for index in path], scores)
        losses = []
        if example.labels:
            wanted = schema.targets(text, json.loads(example.labels[0]))
            places = [0] * len(wanted.whole) + list(range(1, len(logits)))
            losses = (-log_probs_of(logits)[places, wanted.whole + wanted.tags]).tolist()
        found = example._replace(labels=[json.dumps(call, ensure_ascii=False)])
        return Labeled(found, losses, math.exp(log_probability + float(scores.sum())))

    def measure(self, gold: Sequence[Example], found: Sequence[Labeled]) -> CallScores:
        exact = names = right = listed = 0
        for example, labeled in zip(gold, found, strict=True):
            wanted, given = json.loads(example.labels[0]), json.loads(labeled.found.labels[0])
            ours, theirs, is_named = given["arguments"], wanted["arguments"], given["name"] == wanted["name"]
            same = sum(_same(ours[name], theirs[name]) for name in ours.keys() & theirs.keys())
            exact += is_named and same == len(ours) == len(theirs) and "more" not in wanted
            names, right, listed = names + is_named, right + same, listed + len(ours) + len(theirs)
        return CallScores(
            loss=mean_or_zero(loss for labeled in found for loss in labeled.losses),
            exact=exact / len(gold),
            name_accuracy=names / len(gold),
            argument_f1=2 * right / listed if listed else 1.0,
            examples=len(gold),
        )

    def as_values(self, labeled: Labeled, scheme: Scheme) -> dict[str, Any]:
        call = json.loads(labeled.found.labels[0])
        return self.texts_of(labeled.found) | call | {"probability": labeled.confidence}

    def shown_labels(self, scheme: Scheme) -> list[str]:
        """Its tools, or else its keys. The closed values are the user's data."""
        tools = Schema.of(tuple(scheme.labels)).tools.values()
        keys = (
            key for tool in tools for key in (*tool["choices"], *(_parts(kind)[2] for kind in tool["spans"]))
        )
        return [tool["name"] for tool in tools if tool["name"] is not None] or list(keys)

    def _shown(self, runtime: Runtime, example: Example, context: int | None = None) -> str:
        found = self.infer(runtime, [example], context)[0].found
        return json.dumps(self.layout.value_of(found), ensure_ascii=False)


TASKS = [Extraction()]
