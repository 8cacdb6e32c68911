"""Finds the weight matrices of any module, whatever kind of layer holds them."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from parelm.core.lazy_tensor import peak_of, row_chunks
from parelm.core.sharding import whole
from parelm.layers.lora import ADAPTER_PARAMETERS
from parelm.models.base import LanguageModel
from parelm.models.hf import HuggingFaceModel
from parelm.models.native.adaptive import AdaptiveModel


@dataclass(frozen=True)
class Weight:
    """A parameter under its one name, even if it is tied into several layers."""

    name: str
    parameter: nn.Parameter
    is_embedding: bool  # An embedding matrix, or the output head.
    in_vocabulary: bool  # One of those, or a projection or bias of an adaptive vocabulary.
    is_position_embedding: bool
    transposed: bool  # Stored as [inputs, outputs], as in GPT-2's Conv1D.
    is_experts: bool  # [experts, outputs, inputs].
    stays_float: bool  # An adapter, or a router or short convolution, which is float32 in llama.cpp too.

    @property
    def is_compressible(self) -> bool:
        """Whether methods take it without being told to."""
        return self.parameter.ndim > 1 and not (self.is_position_embedding or self.stays_float)

    @property
    def inputs(self) -> int:
        """The width that a format's blocks must divide."""
        shape = self.parameter.shape
        if self.is_experts or len(shape) == 1:
            return shape[-1]
        return shape[0] if self.transposed else shape[1:].numel()

    def oriented(self, tensor: Tensor) -> Tensor:
        """Views a tensor of the parameter's shape as [outputs, inputs], or the other way round."""
        return tensor.T if self.transposed else tensor

    @property
    def matrix(self) -> Tensor:
        """The values as [outputs, inputs]. A vector is one row, and so is each filter or expert."""
        return self.as_matrix(whole(self.parameter.detach()))

    def as_matrix(self, tensor: Tensor) -> Tensor:
        return self.oriented(tensor).flatten(1) if tensor.ndim > 1 else tensor.reshape(1, -1)

    def as_stack(self, tensor: Tensor) -> Tensor:
        """A view as [layers, outputs, inputs], with a layer for each expert, or else one."""
        return tensor if self.is_experts else self.as_matrix(tensor)[None]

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


def is_experts(module: nn.Module) -> bool:
    """FFNs as transformers stacks them, in `gate_up_proj` or `up_proj`, and `down_proj` [experts, outputs, inputs]."""
    usual = {"is_concatenated": True, "is_transposed": False, "has_bias": False}
    return all(getattr(module, name, None) == value for name, value in usual.items())


def head_parameter(model: LanguageModel) -> Tensor | None:
    """The whole parameter of a linear head, with any padding rows."""
    if isinstance(model, HuggingFaceModel) and not model.is_headless:
        return model.output_layer.weight
    head = model.linear_head()
    return None if head is None else head.weight if head.weight._base is None else head.weight._base


def weights_of(model: nn.Module) -> dict[str, Weight]:
    modules = list(model.modules())
    embeddings = {id(module.weight) for module in modules if isinstance(module, nn.Embedding)}
    transposed = {id(module.weight) for module in modules if is_conv1d(module)}
    experts = {
        id(stack) for module in filter(is_experts, modules) for stack in module.parameters(recurse=False)
    }
    floats = {
        id(weight) for module in modules if isinstance(module, HuggingFaceModel) for weight in _floats(module)
    }
    floats |= {
        id(parameter) for name, parameter in model.named_parameters() if name.endswith(ADAPTER_PARAMETERS)
    }
    positions: set[int] = set()
    if isinstance(model, LanguageModel):
        positions = set(map(id, model.position_tables()))
        if isinstance(model, AdaptiveModel) and model.vocabulary.chooser is not None:
            embeddings.add(id(model.vocabulary.chooser.weight))
        embeddings.add(id(head_parameter(model)))
    vocabulary = set(map(id, model.vocabulary.parameters())) if isinstance(model, AdaptiveModel) else set()
    embeddings |= positions
    groups = embeddings, embeddings | vocabulary, positions, transposed, experts, floats
    return {
        name: Weight(name, parameter, *(id(parameter) in group for group in groups))
        for name, parameter in model.named_parameters()
    }


def _floats(model: HuggingFaceModel) -> list[Tensor]:
    family = model.family
    routers = [family.experts.router, family.ffn.output_gate] if family and family.experts else []
    return [
        module.get_parameter("weight")
        for name, module in model.named_modules()
        if (isinstance(module, nn.Conv1d) and module.groups > 1)
        or any(name.endswith(f".{router}") for router in routers if router)
    ]


def beyond_half(weight: Weight) -> bool:
    """Whether float16 would make some value infinite."""
    return peak_of(whole(weight.parameter.detach())) > torch.finfo(torch.float16).max


def weights_fingerprint(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for _, parameter in sorted(model.named_parameters()):
        for _, chunk in row_chunks(torch.atleast_1d(parameter.detach())):
            digest.update(chunk.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
