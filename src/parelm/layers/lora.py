"""LoRA's arithmetic (Hu et al., 2021), as hooks. No layer is wrapped, so every parameter keeps its name."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from parelm.layers.widening import looked_up

ADAPTER_PARAMETERS = ("lora_a", "lora_b", "lora_rows")


class Factors(NamedTuple):
    """They add scale·B·A to a layer's matrix [outputs, inputs]."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float

    def delta(self) -> Tensor:
        return (self.scale * self.b) @ self.a

    def added_to(self, output: Tensor, x: Tensor) -> Tensor:
        low = functional.linear(x.reshape(-1, x.shape[-1]), self.a)
        return torch.addmm(output.reshape(len(low), -1), low, self.b.T, alpha=self.scale).view_as(output)

    def after(self, earlier: "Factors | None") -> "Factors":
        """One adapter, of both ranks together, that adds as much as the two."""
        if earlier is None:
            return self
        b = earlier.b * (earlier.scale / self.scale)
        return Factors(torch.cat([earlier.a, self.a]), torch.cat([b, self.b], 1), self.scale)


def hold(layer: nn.Module, factors: Factors) -> None:
    """Apply finished factors beside the layer's matrix. They follow its device, and no state dict has them."""
    if held_factors(layer) is None:
        layer.register_forward_hook(_add_held)
    layer.register_buffer("held_a", factors.a.detach(), persistent=False)
    layer.register_buffer("held_b", factors.b.detach(), persistent=False)
    vars(layer)["held_scale"] = factors.scale


def held_factors(layer: Any) -> Factors | None:
    return Factors(layer.held_a, layer.held_b, layer.held_scale) if "held_scale" in vars(layer) else None


def _add_held(layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return Factors(layer.held_a, layer.held_b, layer.held_scale).added_to(output, arguments[0])


def with_trained_rows(layer: Any) -> Tensor:
    """An embedding's or a head's matrix, with the rows that an adapter is training for new tokens."""
    if "lora_rows" not in layer._parameters:
        return layer.weight
    return layer.weight.float().index_copy(0, layer.lora_tokens, layer.lora_rows)


def look_up_trained_rows(embedding: Any, arguments: tuple[Tensor, ...], _: Tensor) -> Tensor:
    """A forward hook."""
    ids = arguments[0].flatten()
    which = (ids[:, None] == embedding.lora_tokens).float()
    rows = torch.where(which.any(1, keepdim=True), which @ embedding.lora_rows, embedding.weight[ids].float())
    return looked_up(embedding, arguments[0], rows)
