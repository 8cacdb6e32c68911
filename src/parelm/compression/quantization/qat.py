"""Quantization-aware training on the exact grids of GGUF."""

from typing import ClassVar

from torch import nn

from parelm.compression.base import METHODS, MethodSetting
from parelm.compression.quantization.fake_quantize import FakeQuantize
from parelm.compression.quantization.targets import GgufTargetsConfig


@METHODS.register
class QatConfig(GgufTargetsConfig):
    acts_at_once: ClassVar[bool] = True
    kind: str = "qat"
    """Quantization-aware training in GGUF's types, with scales that follow the weights."""

    def works_sharded(self) -> bool:
        return True

    def build(self, model: nn.Module, setting: MethodSetting) -> FakeQuantize:
        return FakeQuantize(model, dict(self.formats(model)))
