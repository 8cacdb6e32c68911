"""Attention of any kind as plain ONNX operators, over [rows, heads, length, size]."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from parelm.exporters.onnx.graph import Value
from parelm.exporters.onnx.layers import HIDDEN, LayerWriter, output_width
from parelm.layers.attention.positions import t5_buckets

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": lambda x: x("Relu"),
    "gelu": lambda x: x("Gelu"),
    "gelu_new": lambda x: x("Gelu", approximate="tanh"),
    "silu": lambda x: x * x("Sigmoid"),
}


class View(NamedTuple):
    """How some queries see some keys."""

    offsets: Value  # [queries, keys]: each key's position less its query's.
    barrier: Value  # Added to the scores.

    @classmethod
    def of(cls, writer: LayerWriter, queries: Value, keys: Value, mask: Value | None) -> "View":
        """From the queries' positions and the count of keys. Without a mask of the keys, it is causal."""
        offsets = writer.positions(0, keys) - queries("Unsqueeze", [1])
        visible = offsets("LessOrEqual", 0) if mask is None else mask("Greater", 0)("Unsqueeze", [1, 2])
        return cls(offsets, visible("Where", 0.0, HIDDEN))


class Cache:
    """The `past.*` inputs and `present.*` outputs of a decoder."""

    def __init__(self, writer: LayerWriter, rows: int | str) -> None:
        self._writer, self._rows = writer, rows
        self._pasts: dict[str, Value] = {}

    def _shape(self, name: str, heads: int, size: int) -> list[int | str]:
        return [self._rows, heads, "source_seen" if "source" in name else "seen", size]

    def past(self, name: str, heads: int, size: int) -> Value:
        if name not in self._pasts:
            self._pasts[name] = self._writer.state(name, self._shape(name, heads, size))
        return self._pasts[name]

    def extended(self, name: str, new: Value, heads: int, size: int) -> Value:
        known = self.past(name, heads, size)("Concat", new, axis=2)
        self._writer.carry(name, known, self._shape(name, heads, size))
        return known


def projected(writer: LayerWriter, layer: Any, x: Value, size: int) -> tuple[Value, int]:
    """The layer's output by head, and the count of heads."""
    heads = output_width(layer) // size
    return writer.linear(layer, x)("Reshape", [0, 0, heads, size])("Transpose", perm=[0, 2, 1, 3]), heads


def joined(x: Value, width: int) -> Value:
    return x("Transpose", perm=[0, 2, 1, 3])("Reshape", [0, 0, width])


def products(query: Value, key: Value) -> Value:
    return query @ key("Transpose", perm=[0, 1, 3, 2])


def bucket_bias(table: Value, offsets: Value, buckets: int, max_distance: int, two_way: bool) -> Value:
    """`table` is [buckets, heads]. Every offset past `max_distance` is in the last bucket."""
    by_offset = t5_buckets(torch.arange(-max_distance, max_distance + 1), buckets, max_distance, two_way)
    places = offsets("Clip", -max_distance, max_distance) + max_distance
    return table("Gather", by_offset)("Gather", places)("Transpose", perm=[2, 0, 1])
