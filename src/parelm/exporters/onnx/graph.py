"""A small way to write ONNX graphs as expressions."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, external_data_helper, helper, numpy_helper
from torch import Tensor

FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
INT8, UINT8 = TensorProto.INT8, TensorProto.UINT8
SMALLEST_EXTERNAL = 1024  # Bytes. Shapes and axes must be in the graph.
_ALIGNMENT = 32  # The runtime maps each tensor where it lies.
END = 1 << 62  # As the end of a slice.


@dataclass(frozen=True)
class Value:
    graph: "Graph"
    name: str

    def __call__(self, operator: str, *others: Any, **attributes: Any) -> "Value":
        """The operator's result, with this as its first input."""
        return self.graph.node(operator, self, *others, **attributes)[0]

    def __add__(self, other: Any) -> "Value":
        return self("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self("Mul", other)

    def __matmul__(self, other: Any) -> "Value":
        return self("MatMul", other)

    def sliced(self, axis: int, start: Any, stop: Any = END) -> "Value":
        bounds = ([bound] if isinstance(bound, int) else bound for bound in (start, stop))
        return self("Slice", *bounds, [axis])

    def split(self, sizes: Sequence[int], axis: int = -1) -> list["Value"]:
        return self.graph.node("Split", self, list(sizes), axis=axis, outputs=len(sizes))

    def size(self, axis: int) -> "Value":
        """Of shape [1]."""
        return self("Shape", start=axis, end=axis + 1)


@dataclass(frozen=True)
class ExternalData:
    """A file of weights beside a graph, which as one protobuf could hold only 2 GB."""

    file: BinaryIO
    name: str

    def take(self, tensor: TensorProto) -> TensorProto:
        """Writes its values, and gives a tensor that points to them."""
        if (length := len(values := tensor.raw_data)) < SMALLEST_EXTERNAL:
            return tensor
        self.file.write(bytes(-self.file.tell() % _ALIGNMENT))
        external_data_helper.set_external_data(tensor, self.name, self.file.tell(), length)
        self.file.write(values)
        tensor.ClearField("raw_data")
        return TensorProto.FromString(tensor.SerializeToString())  # The first keeps the memory that it had.


class Graph:
    """Inputs of an operator may be values, tensors, floats (float32), integers (int64), lists of them, or None."""

    def __init__(self, numbers: Iterator[int] | None = None, external: ExternalData | None = None) -> None:
        self.external = external
        self._numbers = numbers or itertools.count()
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[TensorProto] = []
        self._literals: dict[str, Value] = {}
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def subgraph(self) -> "Graph":
        return Graph(self._numbers, self.external)

    def _fresh(self) -> Value:
        return Value(self, f"v{next(self._numbers)}")

    def input(self, name: str | None, shape: Sequence[int | str], kind: int = FLOAT) -> Value:
        value = self._fresh() if name is None else Value(self, name)
        self._inputs.append(helper.make_tensor_value_info(value.name, kind, shape))
        return value

    def output(self, name: str | None, value: Value, shape: Sequence[int | str], kind: int = FLOAT) -> None:
        name = name or self._fresh().name
        self._nodes.append(helper.make_node("Identity", [value.name], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, kind, shape))

    def constant(self, content: Any) -> Value:
        if isinstance(content, Value):
            return content
        if isinstance(content, Tensor):
            value = self._fresh()
            tensor = numpy_helper.from_array(content.detach().cpu().numpy(), value.name)
            self._initializers.append(tensor if self.external is None else self.external.take(tensor))
            return value
        if repr(content) not in self._literals:
            value = self._literals[repr(content)] = self._fresh()
            array = np.array(content, np.float32 if np.asarray(content).dtype.kind == "f" else np.int64)
            self._initializers.append(numpy_helper.from_array(array, value.name))
        return self._literals[repr(content)]

    def node(
        self, operator: str, *inputs: Any, outputs: int = 1, unused: Any = (), **attributes: Any
    ) -> list[Value]:
        domain, _, operator = operator.rpartition(".")
        names = ["" if operand is None else self.constant(operand).name for operand in inputs]
        results = [Value(self, "") if index in unused else self._fresh() for index in range(outputs)]
        made = helper.make_node(
            operator, names, [result.name for result in results], domain=domain, **attributes
        )
        self._nodes.append(made)
        return results

    def append(self, node: onnx.NodeProto) -> None:
        self._nodes.append(node)

    def proto(self, name: str) -> onnx.GraphProto:
        return helper.make_graph(self._nodes, name, self._inputs, self._outputs, self._initializers)
