"""Our Transformer with any of its options as an ONNX graph: causal, bidirectional, or reading a source."""

from typing import Any

import torch

from parelm.exporters.onnx.attention import ACTIVATIONS, Cache, Heads, View, bucket_bias
from parelm.exporters.onnx.graph import FLOAT, Value
from parelm.exporters.onnx.layers import MASKED, LayerWriter, output_width
from parelm.layers.attention.positions import BucketBias, LinearBias, OffsetVectors, frequencies
from parelm.models.native.transformer import Transformer


class StackWriter:
    """With a `mask` of the ids the stack is bidirectional. Without one it is causal, and has a cache."""

    def __init__(
        self,
        writer: LayerWriter,
        model: Transformer,
        ids: Value,
        mask: Value | None = None,
        rows: int | str = 1,
    ) -> None:
        self._writer, self._model, self._ids, self._mask = writer, model, ids, mask
        self._cache = Cache(writer, rows) if mask is None else None
        self._seen = (
            writer.graph.constant([0]) if self._cache is None else self._first_past(self._cache).size(2)
        )
        self._total = self._seen + ids.size(1)
        self._positions = writer.positions(self._seen, ids.size(1))
        self._view = View.of(writer, self._positions, self._total, mask)

    def _first_past(self, cache: Cache) -> Value:
        block: Any = self._model.blocks[0]
        if self._model.config.block == "gmlp":
            return cache.past("0.gate", 1, output_width(block.up) // 2)
        size = block.attention.head_size
        return cache.past("0.key", output_width(block.attention.key) // size, size)

    def hidden(
        self, source: Value | None = None, source_mask: Value | None = None, embedded: Value | None = None
    ) -> Value:
        x = self._placed(embedded or self._writer.lookup(self._model.embedding.weight, self._ids))
        of_source = None
        if source_mask is not None:
            of_source = View.of(self._writer, self._positions, source_mask.size(1), source_mask)
        block: Any
        for index, block in enumerate(self._model.blocks):
            if self._model.config.block == "gmlp":
                x = x + self._gated_mlp(index, block, x)
                continue
            x, read = self._entering(block.attention_norm, x)
            x = self._leaving(block.attention_norm, x, self._attended(f"{index}.", block.attention, read))
            if source is not None:
                x, read = self._entering(block.source_norm, x)
                added = self._attended(f"{index}.source_", block.source_attention, read, source, of_source)
                x = self._leaving(block.source_norm, x, added)
            x, read = self._entering(block.ffn_norm, x)
            x = self._leaving(block.ffn_norm, x, self._feed_forward(block.ffn, read))
        return self._writer.norm(self._model.final_norm, x)

    def _angles(self, size: int, base: float) -> Value:
        return self._positions("Cast", to=FLOAT)("Unsqueeze", [1]) * frequencies(size, base)

    def _placed(self, x: Value) -> Value:
        model, width = self._model, self._model.width
        if model.position_table is not None:
            return x + self._writer.lookup(model.position_table.weight, self._positions)
        if model.config.positions.added != "sinusoidal":
            return x
        angles = self._angles(width, 10_000.0)("Unsqueeze", [2])
        return x * width**0.5 + angles("Sin")("Concat", angles("Cos"), axis=2)("Reshape", [0, width])

    def _entering(self, norm: Any, x: Value) -> tuple[Value, Value]:
        placement = self._model.config.norm_placement
        read = x if placement == "post" else self._writer.norm(norm, x)
        return x if placement == "pre" else read, read

    def _leaving(self, norm: Any, x: Value, added: Value) -> Value:
        return (
            self._writer.norm(norm, x + added) if self._model.config.norm_placement == "post" else x + added
        )

    def _feed_forward(self, ffn: Any, x: Value) -> Value:
        inner = self._writer.linear(ffn.up, x)
        if ffn.gate is None:
            return self._writer.linear(ffn.down, ACTIVATIONS[ffn.activation](inner))
        return self._writer.linear(ffn.down, ACTIVATIONS["silu"](self._writer.linear(ffn.gate, x)) * inner)

    def _rotated(self, x: Value, size: int) -> Value:
        angles = self._angles(size, self._model.config.rope_base)
        cos, sin, (first, second) = angles("Cos"), angles("Sin"), x.split([size // 2] * 2)
        return (first * cos - second * sin)("Concat", second * cos + first * sin, axis=-1)

    def _attended(
        self, name: str, attention: Any, x: Value, source: Value | None = None, view: View | None = None
    ) -> Value:
        writer, size, relative = self._writer, attention.head_size, attention.relative
        view = view or self._view
        layers = attention.query, attention.key, attention.value
        heads = Heads.projected(writer, layers, x, source or x, size, attention.value_size)
        if source is None and self._model.config.positions.kind == "rotary":
            heads = heads._replace(query=self._rotated(heads.query, size), key=self._rotated(heads.key, size))
        if self._cache is not None:
            heads = heads.cached(self._cache, name)
        heads = heads._replace(query=heads.query * size**-0.5)
        offset_values = None
        if isinstance(relative, OffsetVectors) and relative.values is not None:
            offset_values = writer.lookup(relative.values, _rows_of(relative, view))
        mixed = heads.attend(
            view.mask_bias,
            on_scores=lambda scores: self._with_offsets(scores, heads.query, relative, view),
            offset_values=offset_values,
        )
        return mixed if self._model.config.bare_head else writer.linear(attention.out, mixed)

    def _with_offsets(self, scores: Value, query: Value, relative: Any, view: View) -> Value:
        if isinstance(relative, LinearBias):
            return scores - view.offsets("Abs")("Cast", to=FLOAT) * torch.tensor(relative.slopes).view(
                -1, 1, 1
            )
        if isinstance(relative, BucketBias):
            biases, buckets = self._writer.as_floats(relative.table)("Transpose"), relative.table.shape[1]
            return scores + bucket_bias(
                biases, view.offsets, buckets, relative.max_distance, relative.two_way
            )
        if isinstance(relative, OffsetVectors):
            by_offset = query @ self._writer.as_floats(relative.keys)("Transpose")
            scores += by_offset("GatherElements", _rows_of(relative, view)("Expand", scores("Shape")), axis=3)
            if relative.reach is not None:
                return scores + view.offsets("Abs")("LessOrEqual", relative.reach)("Where", 0.0, MASKED)
        return scores

    def _gated_mlp(self, index: int, block: Any, x: Value) -> Value:
        writer, spatial, half = self._writer, block.spatial, output_width(block.up) // 2
        gated, gating = writer.linear(block.up, writer.norm(block.norm, x))("Gelu").split([half, half])
        gating, offsets = writer.norm(spatial.norm, gating), self._view.offsets
        if spatial.mixing.ndim == 1:
            matrix = writer.graph.constant(spatial.mixing)("Gather", offsets + (len(spatial.bias) - 1))
        else:
            matrix = writer.lookup(spatial.mixing, self._positions).sliced(1, 0, self._total)
        if self._cache is not None:
            gating = self._cache.extended(f"{index}.gate", gating("Unsqueeze", [1]), 1, half)("Squeeze", [1])
            matrix *= offsets("LessOrEqual", 0)("Cast", to=FLOAT)
        elif self._mask is not None:
            gating *= self._mask("Cast", to=FLOAT)("Unsqueeze", [2])
        bias = writer.graph.constant(spatial.bias[:, None])("Gather", self._positions)
        return writer.linear(block.down, gated * (matrix @ gating + bias))


def _rows_of(relative: OffsetVectors, view: View) -> Value:
    return view.offsets("Clip", -relative.k, relative.k) + relative.k
