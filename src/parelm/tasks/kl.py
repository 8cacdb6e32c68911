"""How far one model's predictions are from another's, on the same tokens."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from parelm.data.labeled.scheme import scheme_of
from parelm.data.task_spec import is_labeled
from parelm.runtimes.base import Runtime
from parelm.tasks.headed.base import RowTask
from parelm.tasks.language.replaced import electra_of, replaced_by
from parelm.tasks.registry import task_named
from parelm.tasks.scorer import Scorer

_FEWEST_PASSAGES = 5
ROWS_AT_ONCE = 32  # Each is as long as the vocabulary.


@dataclass(frozen=True)
class Divergence:
    nats: float  # KL(reference ‖ model), a token.
    same_top_token: float
    tokens: int
    standard_error: float
    percentile_99: float


class Divergences:
    """Gathers the divergence of each prediction, a passage at a time."""

    def __init__(self) -> None:
        self._nats: list[torch.Tensor] = []
        self._same = 0

    def add(self, wanted: torch.Tensor, found: torch.Tensor) -> None:
        """Log-probabilities, [predictions, choices] each. A file may have padding after the last choice."""
        if (choices := min(wanted.shape[1], found.shape[1])) < max(wanted.shape[1], found.shape[1]):
            wanted, found = wanted[:, :choices].log_softmax(1), found[:, :choices].log_softmax(1)
        nats = [
            torch.where(ours.isinf(), 0, ours.exp() * (ours - theirs)).sum(1)
            for ours, theirs in zip(wanted.split(ROWS_AT_ONCE), found.split(ROWS_AT_ONCE), strict=True)
        ]
        self._nats.append(torch.cat(nats).double())
        self._same += int((wanted.argmax(1) == found.argmax(1)).sum())

    def summary(self) -> Divergence:
        """A passage's tokens are alike, so the error is that of a sample of passages, where there are some."""
        nats = torch.cat(self._nats)
        parts = self._nats if len(self._nats) >= _FEWEST_PASSAGES else nats.split(1)
        excess = torch.stack([(part - nats.mean()).sum() for part in parts])
        error = float((excess.square().sum() * len(parts) / max(1, len(parts) - 1)).sqrt()) / len(nats)
        return Divergence(
            float(nats.mean().clamp_min(0)),
            self._same / len(nats),
            len(nats),
            error,
            float(nats.quantile(0.99)),
        )


class Reference:
    """Holds one model's predictions for the start of some data. A causal model's go passage by passage instead."""

    def __init__(self, runtime: Runtime, scorer: Scorer, tokens: int) -> None:
        self._batch = scorer.opening(runtime, tokens)
        if runtime.task == "replaced":
            self._batch = replaced_by(electra_of(runtime), self._batch)
        self._log_probs = runtime.predictions(self._batch)
        self._labels = _labels_of(runtime)
        self._task = task_named(runtime.task)
        self._outputs = None
        if isinstance(self._task, RowTask):
            self._outputs = runtime.logits(self._batch)["logits"]

    def has_choices_of(self, runtime: Runtime) -> bool:
        return _labels_of(runtime) == self._labels

    def distance_of(self, runtime: Runtime, name: str) -> dict[str, Any]:
        """For a report's row: its `closeness` to the model called `name`, or else its `divergence`."""
        if self._outputs is not None and isinstance(self._task, RowTask):
            closeness = self._task.closeness(self._outputs, runtime.logits(self._batch)["logits"])
            if closeness is not None:
                return {"closeness": {"from": name, **closeness}}
        divergences = Divergences()
        divergences.add(self._log_probs, runtime.predictions(self._batch))
        return {"divergence": {"from": name, **asdict(divergences.summary())}}


def _labels_of(runtime: Runtime) -> list[str]:
    return scheme_of(runtime.tokenizer).labels if is_labeled(runtime.task) else []
