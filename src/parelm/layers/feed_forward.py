"""The two-layer ReLU network of MicroNet's and Transformer-XL's blocks."""

from torch import Tensor, nn
from torch.nn import functional

from parelm.layers.activation_quantizer import QuantizationPoint
from parelm.layers.linear import Linear


class FeedForward(nn.Module):
    def __init__(self, width: int, ffn_width: int, dropout: float, quantization_points: bool = False) -> None:
        super().__init__()
        point = QuantizationPoint if quantization_points else nn.Identity
        self.dropout = dropout
        self.up = Linear(width, ffn_width)
        self.down = Linear(ffn_width, width)
        self.after_relu = point()
        self.after_down = point()

    def forward(self, x: Tensor) -> Tensor:
        inner = functional.dropout(self.after_relu(self.up(x).relu()), self.dropout, self.training)
        return functional.dropout(self.after_down(self.down(inner)), self.dropout, self.training)
