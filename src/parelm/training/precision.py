"""Mixed precision. Weights and optimizer state are always float32."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from parelm.core.devices import has_fast_bf16
from parelm.core.errors import UserError

PrecisionName = Literal["auto", "fp32", "bf16", "fp16"]


def choose_precision(name: PrecisionName, device: torch.device) -> PrecisionName:
    if name == "auto":
        return "bf16" if has_fast_bf16(device) else "fp32"
    if name == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise UserError("This GPU has no bf16. Set precision=fp16 or precision=fp32.")
    return name


class Precision:
    def __init__(self, name: PrecisionName, device: torch.device) -> None:
        self.name = choose_precision(name, device)
        self._device = device
        self._scaler = torch.amp.GradScaler(device.type, enabled=self.name == "fp16")

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self.name == "fp16" else torch.bfloat16
        return torch.autocast(self._device.type, dtype, enabled=self.name != "fp32")

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def unscale(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """Restore the gradients' true size, and adapt the scale to whether they overflowed."""
        if self._scaler.is_enabled():
            for optimizer in optimizers:
                self._scaler.unscale_(optimizer)
            self._scaler.update()

    @property
    def loss_scale(self) -> float:
        return self._scaler.get_scale()

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._scaler.load_state_dict(state)
