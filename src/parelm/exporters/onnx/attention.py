"""Attention of any kind as plain ONNX operators, over [rows, heads, length, size]."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from parelm.exporters.onnx.graph import Value
from parelm.exporters.onnx.layers import MASKED, LayerWriter, output_width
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
    mask_bias: Value  # Added to the scores.

    @classmethod
    def of(cls, writer: LayerWriter, queries: Value, keys: Value, mask: Value | None) -> "View":
        """From the queries' positions and the count of keys. Without a mask of the keys, it is causal."""
        offsets = writer.positions(0, keys) - queries("Unsqueeze", [1])
        visible = offsets("LessOrEqual", 0) if mask is None else mask("Greater", 0)("Unsqueeze", [1, 2])
        return cls(offsets, visible("Where", 0.0, MASKED))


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

    def present(self, name: str, value: Value, heads: int, size: int) -> None:
        self._writer.carry(name, value, self._shape(name, heads, size))

    def extended(self, name: str, new: Value, heads: int, size: int) -> Value:
        known = self.past(name, heads, size)("Concat", new, axis=2)
        self.present(name, known, heads, size)
        return known


def split_heads(x: Value, heads: int, size: int) -> Value:
    """From [rows, length, heads × size]."""
    return x("Reshape", [0, 0, heads, size])("Transpose", perm=[0, 2, 1, 3])


def dot_products(query: Value, key: Value) -> Value:
    return query @ key("Transpose", perm=[0, 1, 3, 2])


def _unchanged(x: Value) -> Value:
    return x


class Heads(NamedTuple):
    """The queries, keys and values of one attention layer, split by head."""

    query: Value
    key: Value
    value: Value
    query_heads: int
    kv_heads: int
    key_size: int
    value_size: int

    @classmethod
    def split(cls, qkv: Sequence[Value], heads: int, size: int) -> "Heads":
        query, key, value = (split_heads(x, heads, size) for x in qkv)
        return cls(query, key, value, heads, heads, size, size)

    @classmethod
    def projected(
        cls,
        writer: LayerWriter,
        layers: Sequence[Any],
        x: Value,
        source: Value,
        key_size: int,
        value_size: int,
    ) -> "Heads":
        """`layers` make the queries from `x`, and the keys and the values from `source`."""
        to_query, to_key, to_value = layers
        heads, kv_heads = output_width(to_query) // key_size, output_width(to_key) // key_size
        query = split_heads(writer.linear(to_query, x), heads, key_size)
        key = split_heads(writer.linear(to_key, source), kv_heads, key_size)
        value = split_heads(writer.linear(to_value, source), kv_heads, value_size)
        return cls(query, key, value, heads, kv_heads, key_size, value_size)

    def cached(self, cache: Cache, prefix: str) -> "Heads":
        """With the past's keys and values before the new ones."""
        key = cache.extended(f"{prefix}key", self.key, self.kv_heads, self.key_size)
        value = cache.extended(f"{prefix}value", self.value, self.kv_heads, self.value_size)
        return self._replace(key=key, value=value)

    def attend(
        self,
        bias: Value,
        on_scores: Callable[[Value], Value] = _unchanged,
        on_weights: Callable[[Value], Value] = _unchanged,
        offset_values: Value | None = None,
    ) -> Value:
        """softmax(on_scores(q·kᵀ) + bias)·v, as [rows, length, heads × value size]. Nothing is scaled here.

        `offset_values`, of [queries, keys, value size], are added to the values that each query sees.
        """
        key, value = self.key, self.value
        if self.query_heads != self.kv_heads:
            owners = torch.arange(self.query_heads) // (self.query_heads // self.kv_heads)
            key, value = key("Gather", owners, axis=1), value("Gather", owners, axis=1)
        weights = on_weights((on_scores(dot_products(self.query, key)) + bias)("Softmax"))
        mixed = weights @ value
        if offset_values is not None:
            mixed += (weights("Unsqueeze", [3]) @ offset_values)("Squeeze", [3])
        return mixed("Transpose", perm=[0, 2, 1, 3])("Reshape", [0, 0, self.query_heads * self.value_size])


def bucket_bias(biases: Value, offsets: Value, buckets: int, max_distance: int, bidirectional: bool) -> Value:
    """`biases` is [buckets, heads]. Every offset past `max_distance` is in the last bucket."""
    by_offset = t5_buckets(
        torch.arange(-max_distance, max_distance + 1), buckets, max_distance, bidirectional
    )
    places = offsets("Clip", -max_distance, max_distance) + max_distance
    return biases("Gather", by_offset)("Gather", places)("Transpose", perm=[2, 0, 1])
