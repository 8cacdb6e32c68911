"""The Hebbian softmax (Rae et al., 2018): a rare word's row moves toward the states that predicted it."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from parelm.compression.base import METHODS, Method, MethodConfig, MethodSetting
from parelm.core.config import Fraction
from parelm.core.errors import UserError
from parelm.core.patterns import select
from parelm.models.base import LanguageModel
from parelm.models.native.adaptive import AdaptiveModel


class OutputMatrix(NamedTuple):
    first_word: int
    rows: Callable[[], Tensor]  # Looked up late, as a method listed after this one may replace the matrix.
    project: Callable[[Tensor], Tensor] = lambda hidden: hidden


def _named_matrix(model: nn.Module, name: str) -> Tensor:
    try:
        return model.get_parameter(name)
    except AttributeError:
        raise UserError(
            f"Another method has replaced {name}, which hebbian updates. Exclude it there."
        ) from None


@METHODS.register
class HebbianConfig(MethodConfig):
    needs_new_model: ClassVar[bool] = True  # A word's first sighting replaces its row.
    kind: str = "hebbian"
    """The Hebbian softmax (Rae et al., 2018), for a new model. After each step, a word's output embedding moves
    toward the hidden states before it."""
    floor: Fraction = 0.01
    """γ, the least that a row moves."""
    limit: PositiveInt = 500
    """T. A word that has been seen this often is left to the optimizer."""
    table: str | None = None
    """The output matrix, in a module that is not one of parelm's language models."""

    def works_in_episodes(self) -> bool:
        return False

    def matrices(self, model: nn.Module) -> list[OutputMatrix]:
        if self.table is not None:
            name = select(
                dict(model.named_parameters(remove_duplicate=False)), [self.table], "hebbian.table"
            )[0]
            return [OutputMatrix(0, lambda: _named_matrix(model, name))]
        if isinstance(model, AdaptiveModel):
            return [
                OutputMatrix(part.start, part.output_rows, part.project) for part in model.vocabulary.parts
            ]
        if isinstance(model, LanguageModel) and (head := model.linear_head()) is not None:
            return [OutputMatrix(0, lambda: head.weight)]
        raise UserError("hebbian cannot find this model's output matrix. Name that parameter with 'table'.")

    def rehearse(self, model: nn.Module) -> None:
        self.matrices(model)

    def build(self, model: nn.Module, setting: MethodSetting) -> "Hebbian":
        return Hebbian(self, self.matrices(model))


class Hebbian(Method):
    def __init__(self, config: HebbianConfig, matrices: list[OutputMatrix]) -> None:
        self._config = config
        self._matrices = matrices
        last = matrices[-1]
        self._counts = last.rows().new_ones(last.first_word + len(last.rows()), dtype=torch.long)
        self._seen: list[tuple[Tensor, Tensor]] = []

    def observe(self, hidden: Tensor, targets: Tensor) -> None:
        scored = targets >= 0
        self._seen.append((hidden[scored].float(), targets[scored]))

    def skip_step(self) -> None:
        self._seen.clear()

    @torch.no_grad()
    def after_step(self) -> None:
        if not self._seen:
            return
        hidden, targets = (torch.cat(parts) for parts in zip(*self._seen, strict=True))
        self._seen.clear()
        still_rare = self._counts[targets] < self._config.limit
        for matrix in self._matrices:
            rows = matrix.rows().detach()
            here = still_rare & (targets >= matrix.first_word) & (targets < matrix.first_word + len(rows))
            words, which, sightings = targets[here].unique(return_inverse=True, return_counts=True)
            directions = functional.normalize(matrix.project(hidden[here]), dim=1)
            old = rows[words - matrix.first_word]
            mean = torch.zeros_like(old).index_add_(0, which, directions) / sightings[:, None]
            rate = (1 / self._counts[words]).clamp_min(self._config.floor)[:, None]
            rows[words - matrix.first_word] = old.lerp(mean * old.norm(dim=1, keepdim=True), rate)
        self._counts += torch.bincount(targets, minlength=len(self._counts))

    def metrics(self) -> dict[str, float]:
        return {"rare_words": int((self._counts < self._config.limit).sum())}

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self._counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts.copy_(state["counts"])
