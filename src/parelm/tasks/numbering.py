"""Numbered labels stand for a checkpoint's classes in its order, unless its own answers show another."""

import itertools
import math
from collections import Counter
from collections.abc import Callable

from parelm.core.errors import UserError
from parelm.data.collate import evenly
from parelm.data.labeled.matching import matched
from parelm.data.labeled.scheme import NO_LABEL, Example, Scheme
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import items_in
from parelm.data.task_spec import layout_for
from parelm.runtimes.base import Runtime
from parelm.tasks.headed.base import HeadedTask
from parelm.tasks.registry import task_named

_TEXTS = 256  # That the model is asked about, as far as each label gets between the next two.
_FEWEST_OF_A_LABEL, _MOST_OF_A_LABEL = 8, 32
_STANDARD_ERRORS = 2.5
_SHOWN = 6


def check_numbered_labels(split: Split, scheme: Scheme, opened: Callable[[], Runtime]) -> None:
    """The model is `opened` only if the labels are numbers, and its own are names."""
    if not (scheme.from_checkpoint and layout_for(scheme.layout).has_classes):
        return
    examples = []
    for example in items_in(split):
        labels = set(example.labels) - {NO_LABEL}
        if not all(label.replace(".", "", 1).isdecimal() and label not in scheme.labels for label in labels):
            return
        examples.append(example)
    by_label: dict[str, list[Example]] = {}
    for example in matched(examples, scheme):
        for label in set(example.labels).intersection(scheme.labels):
            by_label.setdefault(label, []).append(example)
    if len(by_label) < 2:
        return
    most = min(_MOST_OF_A_LABEL, max(_FEWEST_OF_A_LABEL, _TEXTS // len(by_label)))
    asked = {
        label: [own[at] for at in evenly(range(len(own)), most)] for label, own in sorted(by_label.items())
    }
    task, runtime = task_named(scheme.layout), opened()
    assert isinstance(task, HeadedTask)
    found = iter(task.label(runtime, list(itertools.chain(*asked.values())), runtime.context))
    answers = {
        label: Counter(answer for example in itertools.islice(found, len(own)) for answer in example.labels)
        for label, own in asked.items()
    }
    sizes = {label: len(own) for label, own in asked.items()}
    if (swap := _misplaced(answers, sizes)) is not None:
        label, answer = swap
        names = ", ".join(scheme.labels[:_SHOWN]) + (", ..." if len(scheme.labels) > _SHOWN else "")
        raise UserError(
            f"{split} numbers its labels in another order than the model, whose {scheme.labels.index(label)} is "
            f"'{label}': to {answers[label][answer]} of {sizes[label]} texts with that number it answers '{answer}'. "
            f"Replace the numbers with the model's names: {names}."
        )


def _misplaced(answers: dict[str, Counter[str]], sizes: dict[str, int]) -> tuple[str, str] | None:
    """A label whose texts get another answer clearly more often than their own, and than that answer's texts do.

    A model that is merely weak, or that gives one answer to everything, does not meet the second test.
    """

    def share(label: str, answer: str) -> float:
        return answers[label][answer] / sizes[label]

    for label, counts in answers.items():
        for answer in sorted(counts.keys() - {label, NO_LABEL}):
            others = (other for other in answers if other != label)
            rival = answer if answer in answers else max(others, key=lambda other: share(other, answer))
            margin = _STANDARD_ERRORS * 0.5 * math.sqrt(1 / sizes[label] + 1 / sizes[rival])
            if share(label, answer) - max(share(label, label), share(rival, answer)) > margin:
                return label, answer
    return None
