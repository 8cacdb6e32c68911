"""Finds the weight matrices of any module, whatever kind of layer holds them."""

import hashlib
from dataclasses import dataclass

from torch import Tensor, nn

from parelm.core.sharding import whole
from parelm.models.base import LanguageModel
from parelm.models.native.adaptive import AdaptiveModel


@dataclass(frozen=True)
class Weight:
    """A parameter under its one name, even if it is tied into several layers."""

    name: str
    parameter: nn.Parameter
    is_embedding: bool  # An embedding, or the output head.
    in_vocabulary: bool  # A table, or a projection or bias of an adaptive vocabulary.
    is_position_embedding: bool
    transposed: bool  # Stored as [inputs, outputs], as in GPT-2's Conv1D.

    def oriented(self, tensor: Tensor) -> Tensor:
        """Views a tensor of the parameter's shape as [outputs, inputs], or the other way round."""
        return tensor.T if self.transposed else tensor

    @property
    def matrix(self) -> Tensor:
        """The values as [outputs, inputs]. A vector is one row; a convolution's inputs are flattened."""
        return self.as_matrix(whole(self.parameter.detach()))

    def as_matrix(self, tensor: Tensor) -> Tensor:
        return self.oriented(tensor).flatten(1) if tensor.ndim > 1 else tensor.reshape(1, -1)

    def shaped(self, matrix: Tensor) -> Tensor:
        """The inverse of `matrix`."""
        return self.oriented(matrix).reshape(self.parameter.shape)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer. Known by name, to spare the import of transformers."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def dense_parts(module: nn.Module) -> tuple[Tensor, Tensor | None] | None:
    """The matrix [outputs, inputs] and bias of a linear layer of any kind, or None for other modules."""
    if isinstance(module, nn.Linear):
        return module.weight, module.bias
    if is_conv1d(module):
        return module.get_parameter("weight").T, module.get_parameter("bias")
    return None


def head_parameter(model: LanguageModel) -> Tensor | None:
    """The whole parameter of a linear head, with any padding rows."""
    head = model.linear_head()
    return None if head is None else head.weight if head.weight._base is None else head.weight._base


def weights_of(model: nn.Module) -> dict[str, Weight]:
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    transposed = {id(module.weight) for module in model.modules() if is_conv1d(module)}
    positions: set[int] = set()
    if isinstance(model, LanguageModel):
        positions = set(map(id, model.position_tables()))
        if isinstance(model, AdaptiveModel) and model.vocabulary.chooser is not None:
            tables.add(id(model.vocabulary.chooser.weight))
        tables.add(id(head_parameter(model)))
    vocabulary = set(map(id, model.vocabulary.parameters())) if isinstance(model, AdaptiveModel) else set()
    tables |= positions
    return {
        name: Weight(
            name, each, *(id(each) in group for group in (tables, tables | vocabulary, positions, transposed))
        )
        for name, each in model.named_parameters()
    }


def weights_fingerprint(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for _, parameter in sorted(model.named_parameters()):
        digest.update(parameter.detach().cpu().flatten().numpy().data)
    return digest.hexdigest()


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
