"""MicroNet, the SRU and Transformer-XL as ONNX graphs, with their adaptive vocabulary and neural cache."""

from collections.abc import Callable
from typing import Any

from parelm.exporters.onnx.attention import Heads, dot_products, split_heads
from parelm.exporters.onnx.graph import FLOAT, INT64, Value
from parelm.exporters.onnx.layers import LayerWriter
from parelm.layers.adaptive import AdaptiveVocabulary, Cluster
from parelm.layers.attention.positions import frequencies
from parelm.layers.cache import NeuralCache
from parelm.models.native.adaptive import AdaptiveModel
from parelm.models.native.micronet import MicroNet
from parelm.models.native.sru import SRU
from parelm.models.native.transformer_xl import TransformerXL


def _remembering(
    writer: LayerWriter, name: str, new: Value, keep: int, width: int | None, kind: int = FLOAT
) -> Value:
    """`new` [1, length, ...] after what the state holds, which goes on with the last `keep` of them."""
    shape: list[int | str] = [1, f"{name.rpartition('.')[2]}_seen", *([] if width is None else [width])]
    known = writer.state(name, shape, kind)("Concat", new, axis=1)
    writer.carry(name, known.sliced(1, -keep), shape, kind)
    return known


def _at_distances(by_distance: Value, distances: Value, heads: int) -> Value:
    """[1, heads, queries, distance] to [1, heads, queries, keys]. Distances out of range must be hidden."""
    index = distances("Clip", 0, by_distance.size(3)("Squeeze") - 1)("Expand", [1, heads, 1, 1])
    return by_distance("GatherElements", index, axis=3)


def _feed_forward(writer: LayerWriter, ffn: Any, x: Value) -> Value:
    inner = writer.quantized_output(ffn.after_relu, writer.linear(ffn.up, x)("Relu"))
    return writer.quantized_output(ffn.after_down, writer.linear(ffn.down, inner))


def _window_attention(writer: LayerWriter, config: Any, index: int, attention: Any, x: Value) -> Value:
    size, width = config.head_size, config.heads * config.head_size
    query, new = writer.quantized_output(attention.after_qkv, writer.linear(attention.qkv, x)).split(
        [width, 2 * width]
    )
    known = _remembering(writer, f"{index}.window", new, config.window, 2 * width)
    heads = Heads.split((query * size**-0.5, *known.split([width] * 2)), config.heads, size)
    distances = writer.distances(x.size(1), known.size(1))
    by_distance = _at_distances(heads.query @ attention.distances.T, distances, config.heads)
    mixed = heads.attend(
        writer.causal_bias(distances, 0, config.window),
        on_scores=lambda scores: scores + by_distance,
        on_weights=lambda weights: writer.quantized_output(attention.after_softmax, weights),
    )
    return writer.linear(attention.out, writer.quantized_output(attention.after_mixing, mixed))


def _micronet(writer: LayerWriter, model: Any, x: Value) -> Value:
    for index, block in enumerate(model.blocks):
        read = writer.quantized_output(block.after_attention_norm, writer.norm(block.attention_norm, x))
        x = x + _window_attention(writer, model.config, index, block.attention, read)
        x = x + _feed_forward(
            writer, block.ffn, writer.quantized_output(block.after_ffn_norm, writer.norm(block.ffn_norm, x))
        )
    return writer.quantized_output(model.after_blocks, x)


def _relative_attention(writer: LayerWriter, model: Any, attention: Any, seen: Value, length: Value) -> Value:
    """The last `length` states of `seen` ask, and all of them answer."""
    count, width = model.config.heads, model.width
    size = width // count
    angles = writer.positions(0, seen.size(1))("Cast", to=FLOAT)("Reshape", [1, -1, 1]) * frequencies(width)
    sinusoids = writer.linear(attention.position, angles("Sin")("Concat", angles("Cos"), axis=2))
    query = writer.linear(attention.query, seen.sliced(1, length("Neg")))
    key, value = writer.linear(attention.key_value, seen).split([width] * 2)
    distances = writer.distances(length, seen.size(1))
    products = dot_products(
        split_heads(query + attention.position_bias, count, size), split_heads(sinusoids, count, size)
    )
    by_distance = _at_distances(products, distances, count)
    mixed = Heads.split((query + attention.content_bias, key, value), count, size).attend(
        writer.causal_bias(distances), on_scores=lambda scores: (scores + by_distance) * size**-0.5
    )
    return writer.linear(attention.out, mixed)


def _transformer_xl(writer: LayerWriter, model: Any, x: Value) -> Value:
    length = x.size(1)
    for index, block in enumerate(model.blocks):
        seen = _remembering(writer, f"{index}.memory", x, model.config.memory, model.width)
        read = writer.norm(block.attention_norm, seen) if block.pre_norm else seen
        x = x + _relative_attention(writer, model, block.attention, read, length)
        if block.pre_norm:
            x = x + _feed_forward(writer, block.ffn, writer.norm(block.ffn_norm, x))
        else:
            x = writer.norm(block.attention_norm, x)
            x = writer.norm(block.ffn_norm, x + _feed_forward(writer, block.ffn, x))
    return writer.norm(model.final_norm, x)


def _sru(writer: LayerWriter, model: Any, x: Value) -> Value:
    """Only c is computed step by step. The reset gate and the output follow from it for all steps at once."""
    width = model.width
    for index, block in enumerate(model.blocks):
        (forget_weight, reset_weight), (forget_bias, reset_bias) = (
            block.state_weights.chunk(2),
            block.bias.chunk(2),
        )
        fresh, forget, reset = writer.linear(block.projection, writer.norm(block.norm, x)).split([width] * 3)
        body = writer.graph.subgraph()
        c, fresh_now, forget_now = (body.input(None, [1, width]) for _ in range(3))
        c = fresh_now + (forget_now + c * forget_weight)("Sigmoid") * (c - fresh_now)
        for _ in ("state", "output"):
            body.output(None, c, [1, width])
        first = writer.state(f"{index}.cell", [1, width])
        axes = {"num_scan_inputs": 2, "scan_input_axes": [1, 1], "scan_output_axes": [1]}
        last, cells = writer.graph.node(
            "Scan", first, fresh, forget + forget_bias, outputs=2, body=body.proto("step"), **axes
        )
        writer.carry(f"{index}.cell", last, [1, width])
        before = first("Unsqueeze", [1])("Concat", cells.sliced(1, 0, -1), axis=1)
        skip = x * block.skip_scale
        x = skip + (reset + before * reset_weight + reset_bias)("Sigmoid") * (
            (cells("Tanh") if block.tanh else cells) - skip
        )
    return x


ENCODERS: dict[type, Callable[[LayerWriter, Any, Value], Value]] = {
    MicroNet: _micronet,
    TransformerXL: _transformer_xl,
    SRU: _sru,
}


def _embed(writer: LayerWriter, vocabulary: AdaptiveVocabulary, ids: Value) -> Value:
    parts = []
    for cluster in vocabulary.parts:
        inside = ids("Clip", cluster.start, cluster.stop - 1)
        rows = writer.lookup(cluster.table.weight, inside - cluster.start)
        embedded = rows if cluster.widen is None else writer.linear(cluster.widen, rows)
        parts.append(embedded * inside("Equal", ids)("Cast", to=FLOAT)("Unsqueeze", [2]))
    return parts[0]("Sum", *parts[1:]) * vocabulary.width**0.5


def _cluster_logits(writer: LayerWriter, cluster: Cluster, hidden: Value) -> Value:
    if cluster.narrow is not None:
        hidden = writer.linear(cluster.narrow, hidden)
    elif cluster.widen is not None:
        hidden = hidden @ writer.as_floats(cluster.widen.weight)
    return writer.product(hidden, cluster.table.weight, cluster.bias)


def _log_probs(writer: LayerWriter, vocabulary: AdaptiveVocabulary, hidden: Value) -> Value:
    head, *tails = (_cluster_logits(writer, cluster, hidden) for cluster in vocabulary.parts)
    if vocabulary.chooser is None:
        return head("LogSoftmax")
    chosen = head("Concat", writer.linear(vocabulary.chooser, hidden), axis=2)("LogSoftmax")
    words, *choices = chosen.split([vocabulary.parts[0].stop] + [1] * len(tails))
    return words(
        "Concat",
        *(tail("LogSoftmax") + choice for tail, choice in zip(tails, choices[::-1], strict=True)),
        axis=2,
    )


def _mix_cache(
    writer: LayerWriter, cache: NeuralCache, asking: Value, known: list[Value], log_probs: Value
) -> Value:
    hiddens, ids = known
    distances = writer.distances(asking.size(1), ids.size(1))
    scores = (asking * cache.theta.item()) @ hiddens("Transpose", perm=[0, 2, 1])
    weights = (scores + writer.causal_bias(distances, 1, int(cache.size)))("Softmax")
    followers = ids.sliced(1, 1)("Concat", [[0]], axis=1)("Expand", weights("Shape"))
    share = cache.share.item()
    mixed = (log_probs("Exp") * (1 - share))(
        "ScatterElements", followers, weights * share, axis=2, reduction="add"
    )
    cache_is_empty = distances.sliced(1, 0, 1)("Equal", 0)
    return cache_is_empty("Where", log_probs, mixed("Max", 1e-37)("Log"))


def stateful_log_probs(
    writer: LayerWriter, model: AdaptiveModel, ids: Value, last: Callable[[Value], Value]
) -> Value:
    hidden = ENCODERS[type(model)](writer, model, _embed(writer, model.vocabulary, ids))
    log_probs = _log_probs(writer, model.vocabulary, last(hidden))
    if model.cache is None:
        return log_probs
    size = int(model.cache.size)
    known = [
        _remembering(writer, "hidden.cache", hidden, size, model.width),
        _remembering(writer, "ids.cache", ids, size, None, INT64),
    ]
    return _mix_cache(writer, model.cache, last(hidden), known, log_probs)
