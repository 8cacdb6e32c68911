"""Our layers as ONNX nodes. Each weight is stored once, and as integers where ONNX Runtime has a kernel for it."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parelm.exporters.onnx.graph import FLOAT, INT8, UINT8, Graph, Value
from parelm.formats.base import Quantized
from parelm.formats.bit_packing import pack_bits
from parelm.formats.blocks import BlockFormat
from parelm.formats.gguf import Q4_0
from parelm.formats.ranges import grid_for
from parelm.layers.activation_quantizer import ActivationQuantizer
from parelm.layers.factorized import FactorizedLinear, SelectiveLinear
from parelm.models.base import LanguageModel
from parelm.models.record import record_of
from parelm.models.weights import Weight, weights_of

MASKED = -1e30  # Added to a score that must get no attention.
_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy level for integer products.
_MIDDLE_CODE = torch.tensor(128, dtype=torch.uint8)


class Integers(NamedTuple):
    codes: Value  # [rows, bytes]
    steps: Value  # [rows, groups]
    bits: int
    group: int

    def times(self, x: Value, rows: int, columns: int) -> Value:
        codes = self.codes("Reshape", [rows, columns // self.group, -1])
        sizes = {"K": columns, "N": rows, "bits": self.bits, "block_size": self.group}
        return x("com.microsoft.MatMulNBits", codes, self.steps, accuracy_level=_INT8_ACTIVATIONS, **sizes)

    def times_by_row(self, codes: Value, peak: Value, rows: int, columns: int, seven_bits: bool) -> Value:
        """For many tokens at once, where the kernel above is no faster than floats.

        As it loads, the runtime turns the blocks into bytes with one scale a row. Signed bytes have the fastest
        kernels, and `seven_bits` are the most of those that AVX2 multiplies without overflow.
        """
        levels = self.codes("Cast", to=FLOAT)("Unsqueeze", [2])
        if self.bits == 4:
            high = (levels * (1 / 16))("Floor")
            levels = (levels - high * 16.0)("Concat", high, axis=2)
        groups = (levels - float(1 << (self.bits - 1)))("Reshape", [rows, -1, self.group])
        matrix = (groups * self.steps("Unsqueeze", [2]))("Reshape", [rows, columns])("Transpose")
        scales = matrix("Abs")("ReduceMax", [0], keepdims=0) * (1 / 63 if seven_bits else 1 / 127) + 1e-20
        whole = matrix("Div", scales)("Round")
        stored, zero = (
            (whole("Cast", to=INT8), None)
            if seven_bits
            else ((whole + 128.0)("Cast", to=UINT8), _MIDDLE_CODE)
        )
        return codes("com.microsoft.MatMulIntegerToFloat", stored, 1 / 127, scales, _MIDDLE_CODE, zero) * peak


def has_integer_kernel(quantized: Quantized) -> bool:
    """A format with no offset is a whole number times a step. Only Q4_0's fit in four bits."""
    return isinstance(quantized.format, BlockFormat) and not quantized.format.has_offset


def output_width(layer: Any) -> int:
    if isinstance(layer, FactorizedLinear | SelectiveLinear):
        return (layer.second if isinstance(layer, FactorizedLinear) else layer.layer).out_features
    return getattr(layer, "out_features", None) or layer.nf


def _epsilon(rms_norm: Any) -> float:
    return rms_norm.eps if hasattr(rms_norm, "eps") else rms_norm.variance_epsilon


class LayerWriter:
    """Hidden states are [rows, length, width]."""

    def __init__(
        self, model: LanguageModel, half: bool, packed: bool, by_row: bool = False, seven_bits: bool = False
    ) -> None:
        self.graph = Graph()
        self.unwritten_quantizers: dict[nn.Module, str] = {
            module: name
            for name, module in model.named_modules()
            if isinstance(module, ActivationQuantizer) and module.calibrated
        }
        self._half = half
        self._by_row, self._seven_bits = by_row, seven_bits
        self._quantized_inputs: dict[str, tuple[Value, Value]] = {}
        self._vocab_size = model.vocab_size
        self._weights: dict[Tensor, Weight] = {
            weight.parameter: weight for weight in weights_of(model).values()
        }
        self._quantized = record_of(model).quantized if packed else {}
        self._stored: dict[Tensor, Value | Integers] = {}

    def state(self, name: str, shape: Sequence[int | str], kind: int = FLOAT) -> Value:
        return self.graph.input(f"past.{name}", shape, kind)

    def carry(self, name: str, value: Value, shape: Sequence[int | str], kind: int = FLOAT) -> None:
        shape = [f"next_{size}" if isinstance(size, str) else size for size in shape]
        self.graph.output(f"present.{name}", value, shape, kind)

    def _matrix(self, parameter: Tensor) -> Value | Integers:
        if parameter not in self._stored:
            weight = self._weights[parameter]
            rows = slice(
                self._vocab_size if weight.is_embedding and not weight.is_position_embedding else None
            )
            quantized = self._quantized.get(weight.name)
            if quantized is not None and has_integer_kernel(quantized):
                self._stored[parameter] = self._integers(quantized.take_rows(rows))
            else:
                self._stored[parameter] = self._floats(weight.matrix[rows], self._half)
        return self._stored[parameter]

    def _floats(self, values: Tensor, half: bool) -> Value:
        return self.graph.constant(values.half())("Cast", to=FLOAT) if half else self.graph.constant(values)

    def _integers(self, quantized: Quantized) -> Integers:
        number_format = quantized.format
        assert isinstance(number_format, BlockFormat)
        bits, steps = 4 if number_format.name == Q4_0.name else 8, number_format.grid(quantized.scales).step
        codes = pack_bits(number_format.level(quantized.codes).int() + (1 << (bits - 1)), bits).view(
            len(steps), -1
        )
        stored_steps = self._floats(steps, half=torch.equal(steps.half().float(), steps))
        return Integers(self.graph.constant(codes), stored_steps, bits, number_format.group)

    def product(self, x: Value, parameter: Tensor, bias: Tensor | None = None) -> Value:
        """x·Wᵀ + bias."""
        matrix, weight = self._matrix(parameter), self._weights[parameter]
        rows, columns = weight.matrix.shape
        if weight.is_embedding and not weight.is_position_embedding:
            rows = min(rows, self._vocab_size)
        if isinstance(matrix, Value):
            result = x @ matrix("Transpose")
        elif self._by_row:
            result = matrix.times_by_row(
                *self._in_8_bits(x), rows, columns, matrix.bits == 4 or self._seven_bits
            )
        else:
            result = matrix.times(x, rows, columns)
        return result if bias is None else result + bias[:rows]

    def _in_8_bits(self, x: Value) -> tuple[Value, Value]:
        """Each token's codes and its own peak, so that no result depends on the rest of the batch."""
        if x.name not in self._quantized_inputs:
            peak = x("Abs")("ReduceMax", [-1])  # If it is 0 the codes mean nothing, and the product is 0.
            self._quantized_inputs[x.name] = x("Div", peak)("QuantizeLinear", 1 / 127, _MIDDLE_CODE), peak
        return self._quantized_inputs[x.name]

    def joined(self, layers: Sequence[Any], x: Value) -> list[Value]:
        """The outputs of linear layers. Neighbors of one format take one call of the kernel, and share a value."""

        def kind(layer: Any) -> Any:
            plain = isinstance(layer, nn.Linear) and layer.bias is None and not list(layer.children())
            quantized = self._quantized.get(self._weights[layer.weight].name) if plain else None
            return quantized.format if quantized is not None and has_integer_kernel(quantized) else None

        parts = []
        for number_format, alike in itertools.groupby(layers, kind):
            if number_format is None:
                parts += [self.linear(layer, x) for layer in alike]
            else:
                stored = [self._quantized[self._weights[layer.weight].name] for layer in alike]
                codes, scales = (
                    torch.cat([part.codes for part in stored]),
                    torch.cat([part.scales for part in stored]),
                )
                joined = self._integers(Quantized(number_format, codes, scales))
                parts.append(joined.times(x, len(codes), codes.shape[1] * number_format.vector))
        return parts

    def as_floats(self, parameter: Tensor) -> Value:
        return self.lookup(parameter, self.graph.constant(torch.arange(len(parameter))))

    def lookup(self, embedding: Tensor, ids: Value) -> Value:
        matrix = self._matrix(embedding)
        if isinstance(matrix, Value):
            return matrix("Gather", ids)
        layout = {"bits": matrix.bits, "block_size": matrix.group, "gather_axis": 0, "quantize_axis": 1}
        return matrix.codes("com.microsoft.GatherBlockQuantized", ids, matrix.steps, **layout)

    def linear(self, layer: Any, x: Value) -> Value:
        if isinstance(layer, FactorizedLinear):
            return self.linear(layer.second, self.linear(layer.first, x))
        if isinstance(layer, SelectiveLinear):
            return self.linear(layer.layer, x("Gather", layer.selected, axis=-1))
        return self.quantized_output(layer, self.product(x, layer.weight, layer.bias))

    def norm(self, layer: Any, x: Value) -> Value:
        if isinstance(layer, nn.Identity):
            return x
        if isinstance(layer, nn.LayerNorm):
            return self.quantized_output(
                layer, x("LayerNormalization", layer.weight, layer.bias, epsilon=layer.eps)
            )
        return self.quantized_output(layer, x("RMSNormalization", layer.weight, epsilon=_epsilon(layer)))

    def norm_of_sum(self, layer: Any, x: Value, added: Value) -> Value:
        return self.quantized_output(
            layer,
            x("com.microsoft.SkipLayerNormalization", added, layer.weight, layer.bias, epsilon=layer.eps),
        )

    def sum_and_rms_norm(self, layer: Any, x: Value, added: Value) -> tuple[Value, Value]:
        operator = "com.microsoft.SkipSimplifiedLayerNormalization"
        normed, _, _, total = self.graph.node(
            operator, x, added, layer.weight, outputs=4, unused=(1, 2), epsilon=_epsilon(layer)
        )
        return total, self.quantized_output(layer, normed)

    def quantized_output(self, module: nn.Module, x: Value) -> Value:
        """`x`, after the quantizer on the module's output if it has one."""
        quantizer = getattr(module, "output_quantizer", None)
        if not (isinstance(quantizer, ActivationQuantizer) and quantizer.calibrated):
            return x
        self.unwritten_quantizers.pop(quantizer, None)
        low, high = quantizer.range
        scale, lowest = map(float, grid_for(low, high, quantizer.bits, quantizer.mode))
        codes = (x("Clip", min(0.0, float(low)), max(0.0, float(high))) * scale)("Round")
        return codes("Clip", lowest, lowest + (1 << quantizer.bits) - 1)("Div", scale)

    def positions(self, first: Any, count: Value) -> Value:
        start = self.graph.constant(first)("Reshape", torch.zeros(0, dtype=torch.long))
        return start("Range", start + count("Squeeze"), 1)

    def distances(self, queries: Value, keys: Value) -> Value:
        """[queries, keys]: how far before each query each key lies. The queries are the last of the keys."""
        return self.positions(keys - queries, queries)("Unsqueeze", [1]) - self.positions(0, keys)

    def causal_bias(self, distances: Value, nearest: int = 0, farthest: int | None = None) -> Value:
        visible = distances("GreaterOrEqual", nearest)
        if farthest is not None:
            visible = visible("And", distances("LessOrEqual", farthest))
        return visible("Where", 0.0, MASKED)
