"""An encoder of LSTM layers."""

from typing import Any, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.config import Count, ProperFraction, Size
from parelm.data.batch import TaskName
from parelm.layers.linear import Linear
from parelm.layers.lstm import Lstm, reversal
from parelm.models.base import MODELS, LanguageModel, LinearHead, ModelConfig, Output


@MODELS.register
class BiLstmConfig(ModelConfig):
    kind: str = "bilstm"
    """A bidirectional LSTM encoder."""
    layers: Count = 2
    """The number of layers."""
    units: Size = 128
    """In each direction."""
    embedding_width: Size = 128
    """The embedding's size."""
    alternating: bool = False
    """Whether each layer reads in one direction, the other way from the last."""
    highway: bool = False
    """Whether a gate lets each layer's input pass it by."""
    dropout: ProperFraction = 0.0
    """The dropout rate."""

    @model_validator(mode="after")
    def _check_directions(self) -> Self:
        if self.alternating and self.layers < 2:
            raise ValueError("alternating layers read both ways only if there are 2 or more")
        return self

    @property
    def width(self) -> int:
        return self.units * (1 if self.alternating else 2)

    def task(self) -> TaskName:
        return "masked"

    def build(self, vocab_size: int) -> "BiLstm":
        return BiLstm(self, vocab_size)


class LstmBlock(nn.Module):
    def __init__(self, config: BiLstmConfig, layer: int) -> None:
        super().__init__()
        inputs = config.width if layer else config.embedding_width
        self.dropout = config.dropout
        self.ahead = None if config.alternating and layer % 2 else Lstm(inputs, config.units, backward=False)
        self.back = (
            None if config.alternating and not layer % 2 else Lstm(inputs, config.units, backward=True)
        )
        self.gate = Linear(inputs, config.width) if config.highway and inputs == config.width else None

    @property
    def directions(self) -> list[Lstm]:
        return [direction for direction in (self.ahead, self.back) if direction is not None]

    def forward(self, x: Tensor, turned: Tensor) -> Tensor:
        read = functional.dropout(x, self.dropout, self.training)
        y = torch.cat([direction(read, turned) for direction in self.directions], -1)
        return y if self.gate is None else x + self.gate(read).sigmoid() * (y - x)


class BiLstm(LanguageModel):
    def __init__(self, config: BiLstmConfig, vocab_size: int) -> None:
        super().__init__(config, vocab_size, config.width)
        self.embedding = nn.Embedding(vocab_size, config.embedding_width)
        self.blocks = nn.ModuleList(LstmBlock(config, layer) for layer in range(config.layers))
        self.head: Linear | None = Linear(config.width, vocab_size)
        nn.init.normal_(self.embedding.weight, std=0.5)

    def forward(
        self, ids: Tensor, state: Any = None, *, remember: bool = False, present: Tensor | None = None
    ) -> Output:
        return self.read_embedded(self.embedding(ids), present)

    def input_table(self) -> nn.Embedding:
        return self.embedding

    def read_embedded(
        self, x: Tensor, present: Tensor | None, state: Any = None, remember: bool = False
    ) -> Output:
        turned = reversal(present, x)
        for block in self.blocks:
            x = block(x, turned)
        return Output(x)

    def drop_head(self) -> None:
        self.head = None

    def linear_head(self) -> LinearHead | None:
        return None if self.head is None else LinearHead(self.head.weight, self.head.bias)
