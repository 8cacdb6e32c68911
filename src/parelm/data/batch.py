"""What a model is given in one pass, and the tasks that it can be for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

IGNORED = -100  # A target that adds nothing to any loss or count.

# What a model predicts: the next token, masked tokens, which tokens were replaced, or a source's target.
Task = Literal["causal", "masked", "replaced", "seq2seq"]
MODEL_NOUNS: dict[Task, str] = {
    "causal": "a causal model",
    "masked": "a masked language model",
    "replaced": "an ELECTRA model",
    "seq2seq": "an encoder-decoder",
}


def reads_masks(task: Task) -> bool:
    return task in ("masked", "replaced")


@dataclass(frozen=True)
class Batch:
    """Rows are padded on the right."""

    inputs: Tensor  # [rows, length]
    targets: Tensor  # [rows, length]: what to predict at each input, or IGNORED.
    starts: Tensor | None = None  # [rows]: where in the corpus each row's inputs begin.
    continues: bool = False  # Whether each row goes on from the same row of the batch before.
    present: Tensor | None = None  # [rows, length]: False at padding. None if there is none.
    source: Tensor | None = None  # [rows, source length], for an encoder-decoder.
    source_present: Tensor | None = None
    noise: Tensor | None = None  # [rows, length], uniform: draws that do not depend on how rows are split.
    task_name: str | None = None  # In meta-learning: whose rows these are.

    @property
    def scored_tokens(self) -> Tensor:
        return (self.targets != IGNORED).sum()

    @property
    def tokens(self) -> int:
        """Those that a model reads, without padding."""
        pairs = (self.inputs, self.present), (self.source, self.source_present)
        return sum(ids.numel() if real is None else int(real.sum()) for ids, real in pairs if ids is not None)

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        changed: dict[str, Any] = {
            name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **changed)

    def to(self, device: torch.device) -> "Batch":
        return replace(self._mapped(lambda tensor: tensor.to(device)), starts=self.starts)

    def part(self, index: int, parts: int) -> "Batch":
        """One of so many runs of rows, as equal as they can be."""
        rows = len(self.inputs)
        return self._mapped(lambda tensor: tensor[index * rows // parts : (index + 1) * rows // parts])

    def rows(self) -> list["Batch"]:
        return [self.part(index, len(self.inputs)) for index in range(len(self.inputs))]


def padded(rows: Sequence[ArrayLike], filler: int) -> tuple[Tensor, Tensor | None]:
    """Ids [rows, longest], and where they are no padding, unless that is everywhere."""
    arrays = [np.asarray(row, np.int64) for row in rows]
    lengths = np.array([len(row) for row in arrays])
    present = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(present.shape, filler, np.int64)
    ids[present] = np.concatenate(arrays)
    return torch.from_numpy(ids), None if present.all() else torch.from_numpy(present)
