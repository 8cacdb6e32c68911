"""A stack of Simple Recurrent Units, as FLOP prunes it."""

from torch import Tensor, nn
from torch.nn import functional

from parelm.core.config import Count, ProperFraction, Size
from parelm.layers.sru.layer import SRULayer
from parelm.models.base import MODELS
from parelm.models.native.adaptive import AdaptiveConfig, AdaptiveModel


@MODELS.register
class SRUConfig(AdaptiveConfig):
    kind: str = "sru"
    """Simple Recurrent Units (Lei et al., 2018)."""
    layers: Count = 3
    """The number of layers."""
    rank: Size | None = None
    """Factorizes each layer's matrix."""
    dropout: ProperFraction = 0.0
    """The rate of variational dropout."""
    highway_bias: float = -3.0
    """The highway gate's initial bias."""
    layer_norm: bool = True
    """Whether each layer's input is normalized."""
    rescale: bool = False
    """Whether the highway is rescaled, to keep the variance."""
    tanh: bool = False
    """Whether the state passes through tanh."""

    def build(self, vocab_size: int) -> "SRU":
        return SRU(self, vocab_size)


class SRU(AdaptiveModel):
    config: SRUConfig

    def __init__(self, config: SRUConfig, vocab_size: int) -> None:
        super().__init__(config, vocab_size)
        options = config.model_dump(include={"dropout", "highway_bias", "layer_norm", "rescale", "tanh"})
        self.blocks = nn.ModuleList(
            SRULayer(config.width, config.width, config.rank, **options) for _ in range(config.layers)
        )

    def encode(self, x: Tensor, past: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
        x, states = self._dropped(x), []
        for index, block in enumerate(self.blocks):
            x, state = block(x, past[index] if past else None)
            states.append(state)
        return self._dropped(x), states

    def _dropped(self, x: Tensor) -> Tensor:
        """With one mask for all time steps."""
        if not (self.training and self.config.dropout):
            return x
        return x * functional.dropout(x.new_ones(len(x), 1, self.width), self.config.dropout)
