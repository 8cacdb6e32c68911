"""A task that parelm lacks, with a layout and a head of its own: which word of a row's text is its answer."""

import json
from typing import ClassVar, Literal

from parelm.data.batch import IGNORED
from parelm.data.labeled.layout import Item, Layout
from parelm.data.labeled.scheme import Example
from parelm.data.readers.rows import read_rows
from parelm.evaluation.labeled_scores import score_classes
from parelm.inference.labeling import Labeled
from parelm.layers.linear import Linear
from parelm.models.heads import IMPOSSIBLE, Head, HeadConfig, OutputKind, yes_or_no
from parelm.objectives.base import OBJECTIVES, PlainObjectiveConfig, Term
from parelm.objectives.labeled import OnCodes, losses_and_hits
from parelm.tasks.base import Column, Quality, Sample
from parelm.tasks.headed.base import HeadedTask, log_probs_of


class Answers(Layout):
    suffixes = ((".jsonl",),)

    def read(self, path, options, labelled):
        for place, row in read_rows(path, options):
            example = Example(place, row["text"].split(), [row["answer"]] if labelled else ())
            yield Item(place, [example], lambda found: json.dumps({"answer": found[0].labels[0]}) + "\n")

    def label_names(self, examples):
        return []

    def encode(self, encoder, examples):
        def targets(example):
            return {"heads": [list(example.words).index(label) for label in example.labels] or [0]}

        encoded = encoder.words([example._replace(labels=()) for example in examples])
        return [
            row._replace(columns=row.columns | targets(example))
            for row, example in zip(encoded, examples, strict=True)
        ]


class Pointer(Head):
    def __init__(self, width):
        super().__init__()
        self.labels = Linear(width, 1)

    def forward(self, states, batch):
        return {"logits": self.labels(states)[..., 0].masked_fill(batch.targets == IGNORED, IMPOSSIBLE)}


class PointerConfig(HeadConfig):
    outputs: ClassVar[OutputKind] = "other"
    kind: Literal["pointer"] = "pointer"

    def build(self, width, labels):
        return Pointer(width)

    @classmethod
    def decisions(cls, found, batch):
        return yes_or_no(found["logits"][batch.targets != IGNORED])


class PointingLoss(OnCodes):
    def _terms(self, model, codes, batch):
        losses, _ = losses_and_hits(model.head(codes, batch)["logits"], batch.heads[:, 0])
        return {"label_loss": Term(losses.sum(), "sentences")}


@OBJECTIVES.register
class PointConfig(PlainObjectiveConfig):
    kind: str = "point"

    def build(self, setting):
        return PointingLoss()


class Pointing(HeadedTask):
    name = "answers"
    noun = "a pointer"
    layout = Answers()
    head = PointerConfig
    objective = "point"
    quality = Quality("accuracy", "right words", "higher", is_share=True)
    columns = (Column("accuracy", "right words", ".1%"),)

    def decode(self, outputs, example, scheme):
        log_probs = log_probs_of(outputs["logits"])
        losses = [-float(log_probs[example.words.index(label)]) for label in example.labels]
        return Labeled(example._replace(labels=[example.words[log_probs.argmax()]]), losses, 1.0)

    def measure(self, gold, found):
        return score_classes(gold, found)

    def sample(self, runtime, scorer, electra=None):
        found = self.infer(runtime, scorer.items[:1])[0].found
        return Sample(" ".join(found.words), found.labels[0])


TASKS = [Pointing()]
