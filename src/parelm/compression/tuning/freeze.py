"""Keeps some parameters as they are for a stage, which also spares their gradients and optimizer state."""

from typing import ClassVar

from pydantic import PositiveInt
from torch import Tensor, nn

from parelm.compression.base import METHODS, Method, MethodConfig, MethodSetting
from parelm.core.config import Patterns
from parelm.core.errors import UserError
from parelm.core.patterns import select
from parelm.models.weights import weights_of


@METHODS.register
class FreezeConfig(MethodConfig):
    acts_at_once: ClassVar[bool] = True
    kind: str = "freeze"
    """Keeps parameters as they are, which saves their gradients and optimizer state."""
    targets: Patterns | None = None
    """Patterns. By default, the embedding."""
    rows: PositiveInt | None = None
    """Only so many first rows stay, so that tokens that were added after them learn."""

    def _parameters(self, model: nn.Module) -> list[nn.Parameter]:
        weights = weights_of(model)
        if self.targets is None:
            names = [
                name for name, weight in weights.items() if weight.is_embedding and weight.is_compressible
            ]
        else:
            names = select(weights, self.targets, f"{self.kind}.targets")
        if len(names) in (0, len(weights)):
            raise UserError(
                f"{self.kind} matches {'all' if names else 'none'} of the parameters. Check its targets."
            )
        return [weights[name].parameter for name in names]

    def works_sharded(self) -> bool:
        return self.rows is None

    def rehearse(self, model: nn.Module) -> None:
        self._parameters(model)

    def build(self, model: nn.Module, setting: MethodSetting) -> Method:
        trained = [parameter for parameter in self._parameters(model) if parameter.requires_grad]
        return Freeze(trained) if self.rows is None else FreezeRows(trained, self.rows)


class Freeze(Method):
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parameters = parameters
        for parameter in parameters:
            parameter.requires_grad_(False)

    def finalize(self) -> None:
        for parameter in self._parameters:
            parameter.requires_grad_(True)


class FreezeRows(Method):
    """They are put back after each step, since weight decay would move them without a gradient."""

    def __init__(self, parameters: list[nn.Parameter], rows: int) -> None:
        self._parameters, self._rows, self._kept = parameters, rows, list[Tensor]()

    def before_step(self) -> None:
        self._kept = [parameter.data[: self._rows].clone() for parameter in self._parameters]

    def after_step(self) -> None:
        for parameter, kept in zip(self._parameters, self._kept, strict=True):
            parameter.data[: self._rows] = kept
