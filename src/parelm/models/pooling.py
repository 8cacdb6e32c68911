"""From an encoder's token states to one vector for a text, and the layers between those and a head."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.config import Config, Size
from parelm.layers.linear import Linear

Pooling = Literal["mean", "first", "last", "max", "mean_sqrt_length", "weighted_mean"]

COSINE_SCALE = 20.0  # Makes logits of cosines, as in sentence-transformers.

# By transformers' names for them.
ACTIVATIONS: dict[str, type[nn.Module]] = {
    "linear": nn.Identity,
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "sigmoid": nn.Sigmoid,
}


def pool(states: Tensor, mask: Tensor, pooling: Pooling) -> Tensor:
    """[rows, length, width] to [rows, 1, width]. `mask` [rows, length] is 1 at the tokens that count."""
    weights = mask.long()[:, None]
    if pooling == "max":
        return states.masked_fill(weights.transpose(1, 2) == 0, -torch.inf).amax(1, keepdim=True)
    if pooling == "first":
        weights = weights * (weights.cumsum(2) == 1)
    elif pooling == "last":
        weights = weights * (weights.cumsum(2) == weights.sum(2, keepdim=True))
    elif pooling == "weighted_mean":
        weights = weights * torch.ones_like(weights).cumsum(2)
    total = weights.sum(2, keepdim=True).to(states.dtype).clamp_min(1)
    return weights.to(states.dtype) @ states / (total.sqrt() if pooling == "mean_sqrt_length" else total)


def similarities(queries: Tensor, passages: Tensor, kind: str) -> Tensor:
    """[queries, width] and [passages, width] to [queries, passages], by a `Scheme.similarity`."""
    if kind in ("euclidean", "manhattan"):
        return -torch.cdist(queries, passages, 2 if kind == "euclidean" else 1)
    if kind == "cosine":
        queries, passages = functional.normalize(queries, dim=-1), functional.normalize(passages, dim=-1)
    return queries @ passages.T


class DenseConfig(Config):
    kind: Literal["dense"] = "dense"
    """A linear layer in a checkpoint's `pooler`."""
    width: Size
    """Its number of outputs."""
    bias: bool = True
    """Whether it has one."""
    activation: Literal["linear", "tanh", "relu", "gelu", "silu", "sigmoid"] = "linear"
    """It follows the layer."""


class LayerNormConfig(Config):
    kind: Literal["layer_norm"] = "layer_norm"
    """A LayerNorm in a checkpoint's `pooler`."""
    eps: float = 1e-5
    """Its ε."""
    bias: bool = True
    """Whether it has one."""


class NormalizeConfig(Config):
    kind: Literal["normalize"] = "normalize"
    """A layer of a checkpoint's `pooler` that scales a vector to length 1."""


class TruncateConfig(Config):
    kind: Literal["truncate"] = "truncate"
    """A layer of a checkpoint's `pooler` that keeps a Matryoshka embedder's first dimensions."""
    width: Size
    """The number of dimensions that stay."""


PoolerLayer = Annotated[
    DenseConfig | LayerNormConfig | NormalizeConfig | TruncateConfig, Field(discriminator="kind")
]


class Dense(nn.Module):
    def __init__(self, config: DenseConfig, width: int) -> None:
        super().__init__()
        self.linear = Linear(width, config.width, config.bias)
        self.activation = ACTIVATIONS[config.activation]()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.linear(x))


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(x, dim=-1)


class Truncate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return x[..., : self.width]


def build_pooler(layers: list[PoolerLayer], width: int) -> tuple[nn.Sequential, int]:
    """With a module for each of `layers`, and the width of what it gives."""
    pooler = nn.Sequential()
    for layer in layers:
        if isinstance(layer, DenseConfig):
            pooler.append(Dense(layer, width))
            width = layer.width
        elif isinstance(layer, LayerNormConfig):
            pooler.append(nn.LayerNorm(width, layer.eps, bias=layer.bias))
        elif isinstance(layer, TruncateConfig):
            width = min(width, layer.width)
            pooler.append(Truncate(width))
        else:
            pooler.append(Normalize())
    return pooler, width
