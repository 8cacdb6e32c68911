"""Sizes that follow from a model's shapes: the default, and those of llama.cpp's files."""

import math
from typing import NamedTuple

from parelm.core.errors import UserError
from parelm.exporters.gguf.mixtures import mixture_size
from parelm.exporters.registry import obstacle_to
from parelm.models.io.loading import load_lazily
from parelm.models.io.weight_store import read_whole
from parelm.planner.file_size import CHOICES, FileFormat, choose_format, least_tensor_bytes, overhead_bytes

DEFAULT_BITS = 4.55  # A little over the 4.5 that is some models' least, for their most sensitive matrices.


class Sizes(NamedTuple):
    """Of a model's file, with nothing cut."""

    least: int
    overhead: int
    weights: int  # Those that are quantized.

    def at(self, bits: float) -> int:
        return max(self.least, self.overhead + math.ceil(bits * self.weights / 8))

    def bits(self, size: int) -> float:
        return 8 * (size - self.overhead) / self.weights


def sizes_of(model: str, asked: FileFormat | None) -> Sizes:
    bundle = load_lazily(model)
    file_format = choose_format(bundle, asked)
    if file_format == "onnx":
        read_whole(bundle.model)
    overhead, in_eight_bits = (
        overhead_bytes(bundle, file_format),
        least_tensor_bytes(bundle.model, ["q8_0"]).total,
    )
    least = overhead + least_tensor_bytes(bundle.model, CHOICES[file_format]).total
    return Sizes(least, overhead, round(in_eight_bits * 8 / 8.5))


def llama_cpp_size(model: str, mixture: str) -> int:
    bundle = load_lazily(model)
    if (obstacle := obstacle_to(bundle, "gguf")) is not None:
        raise UserError(
            f"{mixture} is the size of a GGUF file. {obstacle} Give --size in bytes, such as 80MB."
        )
    return mixture_size(bundle, mixture)
