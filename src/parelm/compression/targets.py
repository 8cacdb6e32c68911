"""Which parameters a method works on."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import nn

from parelm.compression.base import MethodConfig, Phase
from parelm.core.config import Patterns
from parelm.core.errors import UserError
from parelm.core.patterns import matches, select
from parelm.models.native.electra import Electra
from parelm.models.record import record_of
from parelm.models.weights import Weight, weights_of


class TargetedConfig(MethodConfig):
    targets: Patterns | None = None
    """Patterns. By default every matrix but position embeddings, routers and short convolutions. Biases and norms
    are selected only by a pattern that matches no matrix."""
    exclude: Patterns = Field(default_factory=list)
    """Patterns to skip."""
    embeddings: bool = True
    """Whether the default targets include the embedding and the output layer."""

    def chosen_weights(self, model: nn.Module) -> list[Weight]:
        weights = weights_of(model)
        usual = {name for name, weight in weights.items() if weight.is_compressible}
        if self.targets is None:
            names = {name for name in usual if self.embeddings or not weights[name].in_vocabulary}
            # The generator is never shipped, and a worse one flatters the scores.
            if isinstance(model, Electra):
                names = {name for name in names if not name.startswith("generator.")}
        else:
            names = set()
            for pattern in self.targets:
                found = set(select(weights, [pattern], f"{self.kind}.targets"))
                # `blocks.0` means the block's matrices; `*.bias`, which matches none, means what it says.
                names |= found & usual or found
        select(weights, self.exclude, f"{self.kind}.exclude")
        chosen = [
            weight
            for name, weight in weights.items()
            if name in names
            and weight.parameter.numel()
            and not any(matches(name, pattern) for pattern in self.exclude)
        ]
        if not chosen:
            raise UserError(f"{self.kind} matches no layer of this model. Check its targets and exclude.")
        return chosen

    def rehearse(self, model: nn.Module) -> None:
        self.chosen_weights(model)


class PruningConfig(TargetedConfig):
    phase: ClassVar[Phase] = Phase.MASK
    embeddings: bool = False

    def rehearse(self, model: nn.Module) -> None:
        """Marks its tensors as pruned, so that a later format with no exact 0 is refused early."""
        for weight in self.chosen_weights(model):
            every = torch.ones(weight.parameter.shape, dtype=torch.bool, device=weight.parameter.device)
            record_of(model).masks.setdefault(weight.name, every)
