"""What the tasks of encoders share: from a head's outputs to labels, and from those to scores and files."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from parelm.core.errors import UserError, suggest
from parelm.data.batch import Batch, asking_everywhere, probe_rows
from parelm.data.collate import evenly
from parelm.data.labeled.classes import Rows
from parelm.data.labeled.layout import Item, Layout
from parelm.data.labeled.scheme import Example, Scheme, scheme_of
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.finding import list_files
from parelm.data.sources.splits import Split
from parelm.data.stores.examples import ExampleStore
from parelm.evaluation.task_scores import AnyScores
from parelm.inference.generate import Sampling
from parelm.inference.labeling import Labeled, Outputs, batch_outputs, outputs_for
from parelm.inference.structured_decoding import Scores
from parelm.models.base import normalized
from parelm.models.heads import HeadConfig
from parelm.models.native.electra import Electra
from parelm.runtimes.base import Runtime
from parelm.tasks.base import Prediction, Sample, Task

if TYPE_CHECKING:
    from parelm.tasks.scorer import Scorer

_ITEMS_AT_ONCE, _CHARACTERS_AT_ONCE = 1024, 1 << 21
_TEXTS_AT_ONCE = 256


class HeadedTask(Task):
    layout: Layout
    head: type[HeadConfig]
    least_spread = 1.0  # The log-probabilities of a few classes may well be alike.
    if_empty = "Check --data."

    @abstractmethod
    def decode(self, outputs: Outputs, example: Example, scheme: Scheme) -> Labeled: ...

    def measure(self, gold: Sequence[Example], found: Sequence[Labeled]) -> AnyScores:
        raise NotImplementedError

    def as_values(self, labeled: Labeled, scheme: Scheme) -> dict[str, Any]:
        """One example of `predict --json`."""
        fields = labeled.found._asdict().items()
        listed = {name: list(value) for name, value in fields if value and isinstance(value, list | tuple)}
        return listed | {"probability": labeled.confidence}

    def shown_labels(self, scheme: Scheme) -> list[str]:
        """For the model card."""
        return scheme.labels

    def closeness(self, ours: Tensor, theirs: Tensor) -> dict[str, float] | None:
        """How near two models' outputs are, where those are no probabilities."""
        return None

    def infer(
        self, runtime: Runtime, examples: Sequence[Example], context: int | None = None
    ) -> list[Labeled]:
        scheme, outputs = scheme_of(runtime.tokenizer), outputs_for(runtime, examples, context)
        return [self.decode(own, example, scheme) for own, example in zip(outputs, examples, strict=True)]

    def some_of(self, examples: Sequence[Example], share: float) -> list[Example]:
        """From all over, in a way that can be scored."""
        return [examples[index] for index in evenly(range(len(examples)), math.ceil(share * len(examples)))]

    def label(self, runtime: Runtime, examples: Sequence[Example], context: int) -> list[Example]:
        """With the model's labels, against which another model's scores are its agreement with this one."""
        return [labeled.found for labeled in self.infer(runtime, examples, context)]

    def score(self, scorer: "Scorer", runtime: Runtime, electra: Electra | None) -> AnyScores:
        scheme = scheme_of(runtime.tokenizer)

        def work(batch: Batch, units: Sequence[int]) -> list[tuple[int, Labeled]]:
            outputs = zip(units, batch_outputs(runtime, batch), strict=True)
            return [(unit, self.decode(own, scorer.items[unit], scheme)) for unit, own in outputs]

        units, found = zip(*itertools.chain(*scorer.of_each_batch(runtime, work)), strict=True)
        return self.measure([scorer.items[unit] for unit in units], found)

    def sample(self, runtime: Runtime, scorer: "Scorer", electra: Electra | None = None) -> Sample:
        found = self.infer(runtime, [scorer.items[0]._replace(labels=())], scorer.context)[0].found
        notes = [
            f"{label} of {head}" for label, head in zip(found.labels, found.heads, strict=False)
        ] or found.labels
        noted = (
            word if note == "O" else f"[{word}: {note}]"
            for word, note in zip(found.words, notes, strict=True)
        )
        return Sample("", " ".join(noted))

    def _answer(self, runtime: Runtime, prompt: str, options: Sampling) -> Iterator[str]:
        raise UserError(f"This is {self.noun}, which reads a file. Use `parelm predict`.")

    def predict(
        self, runtime: Runtime, data: str, options: ReadOptions, prompt_name: str | None = None
    ) -> Iterator[Prediction]:
        """The model's labels for every record of some files, written into those files' own format."""
        prompt, options = self._prompt(scheme_of(runtime.tokenizer), prompt_name), options.for_task(self.name)
        files = {
            path: Split((path,), options).as_trained(runtime.codec, labelled=False).options
            for path in list_files(data, options, every_kind=True)
        }
        items = self.layout.read_to_predict(files)
        return self._predictions(runtime, items, prompt, str(Split(tuple(files))))

    def _prompt(self, scheme: Scheme, name: str | None) -> str | None:
        if name is not None and (self.name != "embeddings" or not scheme.prompts):
            raise UserError("A prompt's name is for an embedder that comes with prompts. Leave it out.")
        if name is not None and name not in scheme.prompts:
            raise UserError(f"The model has no prompt '{name}'. {suggest(name, scheme.prompts)}")
        return None if name is None else scheme.prompts[name]

    def _predictions(
        self, runtime: Runtime, items: Iterator[Item], prompt: str | None, source: str
    ) -> Iterator[Prediction]:
        scheme, read, header = scheme_of(runtime.tokenizer), 0, ""
        while some := _next_items(items):
            examples = [example._replace(prompt=prompt) for item in some for example in item.examples]
            found = iter(self.infer(runtime, examples))
            for item in some:
                own = list(itertools.islice(found, len(item.examples)))
                read, lead, header = read + len(own), "" if header else item.header, item.header
                values = (self.as_values(result, scheme) for result in own)
                text = lead + item.written([result.found for result in own])
                yield Prediction(text, values if own else map(dict, item.unanswered))
        if not read:
            raise UserError(f"{source} holds nothing to predict. {self.if_empty}")

    def probe(self, runtime: Runtime, ids: Sequence[int]) -> Tensor:
        batch = asking_everywhere(self.name, *probe_rows(ids))
        return self.head.decisions(runtime.logits(batch), batch)


class ReadsInWindows(HeadedTask):
    def score(self, scorer: "Scorer", runtime: Runtime, electra: Electra | None) -> AnyScores:
        """A store's rows are windows, and a span may cross those. So whole texts are read again."""
        assert isinstance(scorer.store, ExampleStore)
        texts, rows = scorer.items, scorer.store.count
        numbers = dict.fromkeys(unit * len(texts) // rows for unit in scorer.units(self.name))
        gold, size = [texts[number] for number in numbers], scorer.batch_size or _TEXTS_AT_ONCE
        parts = (gold[start : start + size] for start in range(0, len(gold), size))
        found = scorer.group.divided(lambda part: self.infer(runtime, part, scorer.context), parts)
        return self.measure(gold, list(itertools.chain(*found)))


class RowTask(HeadedTask):
    """Of a text, or a pair of texts, as a whole."""

    layout: Rows

    def texts_of(self, example: Example) -> dict[str, Any]:
        return dict(zip(("text", "text_pair"), example.words, strict=False))

    def _shown(self, runtime: Runtime, example: Example, context: int | None = None) -> str:
        value = self.layout.value_of(self.infer(runtime, [example], context)[0].found)
        return ", ".join(map(str, value)) if isinstance(value, list) else str(value)

    def sample(self, runtime: Runtime, scorer: "Scorer", electra: Electra | None = None) -> Sample:
        example = scorer.items[0]._replace(labels=())
        return Sample(
            "".join(f"{text}\n" for text in example.words), self._shown(runtime, example, scorer.context)
        )

    def _answer(self, runtime: Runtime, prompt: str, options: Sampling) -> Iterator[str]:
        return iter([self._shown(runtime, Example("The prompt", [prompt.strip()]))])


def _next_items(items: Iterator[Item]) -> list[Item]:
    """Enough to sort into batches of like lengths, and few enough to hold."""
    some, characters = [], 0
    for item in itertools.islice(items, _ITEMS_AT_ONCE):
        some.append(item)
        characters += sum(len(word) for example in item.examples for word in example.words)
        if characters > _CHARACTERS_AT_ONCE:
            break
    return some


def log_probs_of(logits: Scores) -> Scores:
    return normalized(torch.from_numpy(logits)).numpy()


def label_losses(log_probs: Scores, labels: Sequence[str], scheme: Scheme) -> list[float]:
    """Of those that the model has."""
    numbers = {label: number for number, label in enumerate(scheme.labels)}
    return [
        -float(row[numbers[label]]) for row, label in zip(log_probs, labels, strict=False) if label in numbers
    ]


def as_labels(numbers: Scores) -> list[str]:
    """With as many digits as float32 has."""
    return list(map(str, numbers))
