"""What a model is given in one pass."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from parelm.data.task_spec import is_labeled, reads_rows

IGNORED = -100  # A target that adds nothing to any loss or count.

TaskName = str  # The `name` of a task in `parelm.tasks`.


@dataclass(frozen=True)
class Batch:
    """Rows are padded on the right."""

    inputs: Tensor  # [rows, length]
    targets: Tensor  # [rows, length]: what to predict at each input, or at each of `words`; or IGNORED.
    starts: Tensor | None = None  # [rows]: where in the corpus each row's inputs begin.
    continues: bool = False  # Whether each row goes on from the same row of the batch before.
    present: Tensor | None = None  # [rows, length]: False at padding. None if there is none.
    source: Tensor | None = None  # [rows, source length], of an encoder-decoder, or an embedder's passages.
    source_present: Tensor | None = None
    noise: Tensor | None = None  # [rows, length], uniform: draws that do not depend on how rows are split.
    task_name: str | None = None  # In meta-learning: whose rows these are.
    segments: Tensor | None = None  # [rows, length]: token types, or marks of a predicate, speaker or tag.
    # [rows, words]: where each begins. Of a dialogue, where its reply ends; of an embedder, where pooling begins.
    words: Tensor | None = None
    heads: Tensor | None = None  # [rows, words], counted from 1, with 0 for the root.
    tags: Tensor | None = None  # [rows, words]: parts of speech, or IGNORED.
    distractors: Tensor | None = None  # [rows, count, 2, length]: ids and segments, with a wrong reply.
    distractor_ends: Tensor | None = None  # [rows, count]
    packable: bool = False  # Whether its rows are whole chats, which a model may read as one packed sequence.
    values: Tensor | None = None  # [rows, outputs]: targets that are numbers, such as a pair's relevance.
    unlabeled: bool = False  # If so its targets mean nothing, and only a teacher can give it a loss.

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
        moved = self._mapped(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))
        return replace(moved, starts=self.starts)

    def pinned(self) -> "Batch":
        return self._mapped(lambda tensor: tensor.contiguous().pin_memory())

    def part(self, index: int, parts: int) -> "Batch":
        """One of so many runs of rows, as equal as they can be."""
        rows = len(self.inputs)
        return self._mapped(lambda tensor: tensor[index * rows // parts : (index + 1) * rows // parts])

    def parts(self, tokens: int) -> list["Batch"]:
        """The fewest runs of rows with at most so many tokens, padding included. A longer row goes alone."""
        rows, length = self.inputs.shape
        count = math.ceil(rows / max(1, tokens // length))
        return [self.part(index, count) for index in range(count)]

    def repeated(self, times: int) -> "Batch":
        """All rows, and then all of them again."""
        return self._mapped(lambda tensor: torch.cat([tensor] * times))

    def rows(self) -> list["Batch"]:
        return [self.part(index, len(self.inputs)) for index in range(len(self.inputs))]


def real_tokens(ids: Tensor, present: Tensor | None) -> Tensor:
    """`present` as a mask, also where there is no padding."""
    return torch.ones_like(ids, dtype=torch.bool) if present is None else present


def padded(rows: Sequence[ArrayLike], filler: int) -> tuple[Tensor, Tensor | None]:
    """Ids [rows, longest], and where they are no padding, unless that is everywhere."""
    arrays = [np.asarray(row, np.int64) for row in rows]
    lengths = np.array([len(row) for row in arrays])
    present = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(present.shape, filler, np.int64)
    ids[present] = np.concatenate(arrays)
    return torch.from_numpy(ids), None if present.all() else torch.from_numpy(present)


def asking_everywhere(task: TaskName, ids: Tensor, present: Tensor | None = None) -> Batch:
    """To try or time a bidirectional model: each token is a word, and every third has a mark."""
    targets = (~real_tokens(ids, present)).long() * IGNORED
    if not is_labeled(task):
        return Batch(ids, targets, present=present)
    positions, count = torch.arange(ids.shape[1]).expand_as(ids), 1 if reads_rows(task) else None
    marks = (positions % 3 == 0).long()
    return Batch(ids, targets[:, :count], present=present, segments=marks, words=positions[:, :count])


def probe_rows(ids: Sequence[int]) -> tuple[Tensor, Tensor | None]:
    """To compare bidirectional models: the ids and their first half, so that padding is compared too."""
    return padded([ids, ids[: (len(ids) + 1) // 2]], 0)
