"""Classifiers, taggers and parsers as ONNX graphs."""

from typing import Any

import torch

from parelm.exporters.onnx.encoders import encoder_hidden
from parelm.exporters.onnx.graph import FLOAT, INT32, INT64, Value
from parelm.exporters.onnx.layers import LayerWriter, output_width
from parelm.exporters.onnx.native import StackWriter
from parelm.layers.lstm import Lstm
from parelm.models.heads import IMPOSSIBLE, Biaffine, PooledConfig, RoleLabeller
from parelm.models.native.bilstm import BiLstm
from parelm.models.native.transformer import Transformer
from parelm.models.task_model import TaskModel

_ONNX_GATES = [0, 3, 1, 2]  # Its order is input, output, forget, cell.

Outputs = dict[str, tuple[Value, list[int | str]]]


def encoded(writer: LayerWriter, model: Any, ids: Value, mask: Value, added: Value | None = None) -> Value:
    """Any bidirectional model's last states. `added` joins the embeddings."""
    x = writer.lookup(model.input_table().weight, ids)
    x = x if added is None else x + added
    if isinstance(model, BiLstm):
        return _lstm_hidden(writer, model, x, mask("ReduceSum", [1], keepdims=0)("Cast", to=INT32))
    if isinstance(model, Transformer):
        return StackWriter(writer, model, ids, mask).hidden(embedded=x)
    return encoder_hidden(writer, model, x, mask)


def _lstm_hidden(writer: LayerWriter, model: BiLstm, x: Value, lengths: Value) -> Value:
    block: Any
    for block in model.blocks:
        first, *others = (_lstm(writer, direction, x, lengths) for direction in block.directions)
        y = first("Concat", *others, axis=2)
        x = y if block.gate is None else x + writer.linear(block.gate, x)("Sigmoid") * (y - x)
    return x


def _lstm(writer: LayerWriter, layer: Lstm, x: Value, lengths: Value) -> Value:
    units = layer.recurrent_weight.shape[1]
    rows = torch.arange(4 * units).view(4, units)[_ONNX_GATES].view(1, -1)
    matrices = [
        writer.lookup(weight, writer.graph.constant(rows))
        for weight in (layer.input_weight, layer.recurrent_weight)
    ]
    bias = torch.cat([layer.bias.detach().cpu()[rows], torch.zeros(rows.shape)], 1)
    direction = "reverse" if layer.backward else "forward"
    y = x("Transpose", perm=[1, 0, 2])(
        "LSTM", *matrices, bias, lengths, hidden_size=units, direction=direction
    )
    return y("Squeeze", [1])("Transpose", perm=[1, 0, 2])


def task_outputs(writer: LayerWriter, model: TaskModel) -> Outputs:
    graph, config = writer.graph, model.config
    ids, mask = (graph.input(name, ["rows", "length"], INT64) for name in ("input_ids", "attention_mask"))
    segments = added = None
    if model.marks is not None:
        segments = graph.input("segment_ids", ["rows", "length"], INT64)
        added = writer.lookup(model.marks.weight, segments)
    states, labels = encoded(writer, model.body, ids, mask, added), len(config.labels) or 1
    if isinstance(config.head, PooledConfig):
        pooled = states.sliced(1, 0, 1) if config.head.pooling == "first" else _mean(states, mask)
        return {
            "logits": (
                writer.linear(model.head.labels, _coded(writer, model, pooled))("Squeeze", [1]),
                ["rows", labels],
            )
        }
    starts, real = (graph.input(name, ["rows", "words"], INT64) for name in ("word_starts", "word_mask"))
    states = _coded(writer, model, states("GatherND", starts("Unsqueeze", [2]), batch_dims=1))
    if isinstance(model.head, Biaffine):
        return _biaffine(writer, model.head, states, real, labels)
    if isinstance(model.head, RoleLabeller):
        assert segments is not None
        predicate = _mean(states, segments("GatherElements", starts, axis=1) * real)
        paired = states("Concat", predicate("Expand", states("Shape")), states * predicate, axis=2)
        states = writer.linear(model.head.pairs, paired)("Gelu")
    return {"logits": (writer.linear(model.head.labels, states), ["rows", "words", labels])}


def _mean(states: Value, mask: Value) -> Value:
    shares = mask("Cast", to=FLOAT)("Unsqueeze", [1])
    return (shares @ states)("Div", shares("ReduceSum", [2])("Max", 1.0))


def _coded(writer: LayerWriter, model: TaskModel, states: Value) -> Value:
    if model.bottleneck is None:
        return states
    coder = model.bottleneck.coder
    return writer.linear(coder.down, writer.linear(coder.up, states)("Elu")).sliced(2, 0, model.width)


def _biaffine(writer: LayerWriter, head: Biaffine, states: Value, real: Value, labels: int) -> Outputs:
    def hidden(layer: Any, x: Value) -> Value:
        return writer.linear(layer, x)("Elu")

    root = writer.graph.constant(head.root)("Expand", states.size(0)("Concat", [1, 1], axis=0))
    rooted, count = root("Concat", states, axis=1), states.size(1)
    arcs = writer.linear(head.arcs, hidden(head.arc_dependent, states))
    arcs = arcs @ hidden(head.arc_head, rooted)("Transpose", perm=[0, 2, 1])
    others = writer.positions(1, count)("Unsqueeze", [1])("Equal", writer.positions(0, count + 1))("Not")
    allowed = real("Pad", [0, 1, 0, 0], 1)("Greater", 0)("Unsqueeze", [1])("And", others)
    as_head = hidden(head.label_head, rooted)("Pad", [0, 0, 0, 0, 0, 1], 1.0)("Unsqueeze", [1])
    as_dependent = writer.linear(head.labels, hidden(head.label_dependent, states))(
        "Reshape", [0, 0, labels, -1]
    )
    found: Outputs = {
        "logits": (
            as_head @ as_dependent("Transpose", perm=[0, 1, 3, 2]),
            ["rows", "words", "heads", labels],
        ),
        "arc_logits": (allowed("Where", arcs, IMPOSSIBLE), ["rows", "words", "heads"]),
    }
    if head.tags is not None:
        found["tag_logits"] = writer.linear(head.tags, states), ["rows", "words", output_width(head.tags)]
    return found
