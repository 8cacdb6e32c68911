"""Transformers with a key-value cache as ONNX graphs: ours if Llama-shaped, the Llama families and GPT-2."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from parelm.core.errors import UserError
from parelm.exporters.onnx.attention import Cache
from parelm.exporters.onnx.graph import FLOAT, INT32, Value
from parelm.exporters.onnx.layers import LayerWriter, output_width
from parelm.exporters.settings import require_settings
from parelm.layers.attention.positions import frequencies as rotary_frequencies
from parelm.models.hf import HuggingFaceModel
from parelm.models.native.transformer import Transformer
from parelm.models.surgery.backbone import Backbone

_FUSED_HEAD_MULTIPLE = 16
_PLAIN_SETTINGS: dict[str, Sequence[Any]] = {
    "hidden_act": ["silu"],
    "activation_function": ["gelu_new", "gelu_pytorch_tanh"],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
}


def check_transformer(model: HuggingFaceModel) -> None:
    config = model.config.config
    if model.family is None or model.family.onnx not in ("llama", "gpt2"):
        raise UserError(f"ONNX export does not know causal {config['model_type']} models.")
    require_settings(config, _PLAIN_SETTINGS, "ONNX")
    if model.family.attention.slides:
        require_settings(config, {"sliding_window": [None]}, "ONNX")
    require_settings(
        config.get("rope_parameters") or {}, {"rope_type": ["default", "linear", "llama3"]}, "ONNX"
    )


class _CachedAttention:
    """Attention by fused kernels, which extend the cache themselves, for each block in turn."""

    def __init__(self, writer: LayerWriter, ids: Value, head_size: int, first_kv_width: int) -> None:
        self._writer, self._head_size = writer, head_size
        self._cache = Cache(writer, rows=1)
        self._length = ids.size(1)
        self._seen = self._cache.past("0.key", first_kv_width // head_size, head_size).size(2)

    @cached_property
    def positions(self) -> Value:
        return self._writer.positions(self._seen, self._length)

    @cached_property
    def total(self) -> Value:
        return self._seen + self._length

    @cached_property
    def _mask_bias(self) -> Value:
        return self._writer.causal_bias(self._writer.distances(self._length, self.total))

    @cached_property
    def _ends(self) -> tuple[Value, Value]:
        return (self.total - 1)("Cast", to=INT32), self.total("Squeeze")("Cast", to=INT32)

    def _pasts(self, index: int, kv_heads: int) -> list[Value]:
        return [self._cache.past(f"{index}.{part}", kv_heads, self._head_size) for part in ("key", "value")]

    def _fused(self, operator: str, index: int, inputs: Sequence[Value | None], **attributes: int) -> Value:
        mixed, *presents = self._writer.graph.node(operator, *inputs, outputs=3, **attributes)
        for part, present in zip(("key", "value"), presents, strict=True):
            self._cache.present(f"{index}.{part}", present, attributes["kv_num_heads"], self._head_size)
        return mixed

    def __call__(self, index: int, qkv: Sequence[Value], width: int, kv_width: int) -> Value:
        heads, kv_heads = width // self._head_size, kv_width // self._head_size
        inputs = *qkv, self._mask_bias, *self._pasts(index, kv_heads)
        return self._fused("Attention", index, inputs, q_num_heads=heads, kv_num_heads=kv_heads)

    def rotating(self, index: int, qkv: Value, turns: Sequence[Value], width: int, kv_width: int) -> Value:
        """One kernel for it all. `turns` holds the cosines and sines of every position so far."""
        heads, kv_heads = width // self._head_size, kv_width // self._head_size
        inputs = qkv, None, None, *self._pasts(index, kv_heads), *self._ends, *turns
        return self._fused(
            "com.microsoft.GroupQueryAttention",
            index,
            inputs,
            do_rotary=1,
            num_heads=heads,
            kv_num_heads=kv_heads,
        )


def _modules(block: Any, *paths: str | None) -> list[Any]:
    return [block.get_submodule(path) for path in paths if path is not None]


def _rotary_hidden(writer: LayerWriter, backbone: Backbone, ids: Value) -> Value:
    family, blocks, head_size = backbone.family, backbone.blocks, backbone.head_size
    attention, ffn = family.attention, family.ffn
    model: Any = backbone.model
    is_ours = isinstance(model, Transformer)
    frequencies = (
        rotary_frequencies(head_size, model.config.rope_base) if is_ours else model.model.rotary_emb.inv_freq
    )
    attend = _CachedAttention(writer, ids, head_size, output_width(backbone.qkv(blocks[0])[1]))
    fused = head_size % _FUSED_HEAD_MULTIPLE == 0 and not attention.qk_norms
    positions, shape = (
        (writer.positions(0, attend.total), [-1, 1]) if fused else (attend.positions, [1, -1, 1])
    )
    angles = positions("Cast", to=FLOAT)("Reshape", shape) * frequencies
    cos, sin = angles("Cos"), angles("Sin")

    def turned(layer: Any, head_norm: Any, x: Value) -> Value:
        x = writer.linear(layer, x)
        if head_norm is not None:
            x = writer.norm(head_norm, x("Reshape", [0, 0, -1, head_size]))("Reshape", [0, 0, -1])
        return x("RotaryEmbedding", cos, sin, num_heads=output_width(layer) // head_size)

    embedding, final_norm = _modules(model, family.embedding, family.final_norm)
    norms = [*(norm for block in blocks for norm in _modules(block, attention.norm_before)), final_norm]
    x = writer.lookup(embedding.weight, ids)
    read = writer.norm(norms[0], x)
    for index, block in enumerate(blocks):
        query, key, value, out = _modules(block, *attention.inputs, attention.output)
        query_norm, key_norm = _modules(block, *attention.qk_norms) or (None, None)
        ffn_norm, gate, up, down = _modules(block, ffn.norm_before, *ffn.inputs, ffn.output)
        widths = output_width(query), output_width(key)
        if fused:
            first, *rest = writer.joined((query, key, value), read)
            mixed = attend.rotating(
                index, first("Concat", *rest, axis=-1) if rest else first, (cos, sin), *widths
            )
        else:
            qkv = turned(query, query_norm, read), turned(key, key_norm, read), writer.linear(value, read)
            mixed = attend(index, qkv, *widths)
        x, read = writer.sum_and_rms_norm(ffn_norm, x, writer.linear(out, mixed))
        parts = writer.joined((gate, up), read)
        gated, carried = parts if parts[1:] else parts[0].split([output_width(gate)] * 2)
        added = writer.linear(down, gated * gated("Sigmoid") * carried)
        x, read = writer.sum_and_rms_norm(norms[index + 1], x, added)
    return read


def _gpt2_hidden(writer: LayerWriter, backbone: Backbone, ids: Value) -> Value:
    family, size = backbone.family, backbone.head_size
    attention, ffn = family.attention, family.ffn
    embedding, final_norm = _modules(backbone.model, family.embedding, family.final_norm)
    (positions,) = backbone.model.position_tables()
    attend = _CachedAttention(writer, ids, size, output_width(backbone.qkv(backbone.blocks[0])[0]) // 3)
    x = writer.lookup(embedding.weight, ids) + writer.lookup(positions, attend.positions)
    for index, block in enumerate(backbone.blocks):
        norm, fused, out = _modules(block, attention.norm_before, *attention.inputs, attention.output)
        width = output_width(fused) // 3
        qkv = writer.linear(fused, writer.norm(norm, x)).split([width] * 3)
        x = x + writer.linear(out, attend(index, qkv, width, width))
        norm, up, down = _modules(block, ffn.norm_before, *ffn.inputs, ffn.output)
        x = x + writer.linear(down, writer.linear(up, writer.norm(norm, x))("Gelu", approximate="tanh"))
    return writer.norm(final_norm, x)


def transformer_logits(
    writer: LayerWriter, model: Transformer | HuggingFaceModel, ids: Value, last: Callable[[Value], Value]
) -> Value:
    backbone = Backbone(model)
    hidden = (_gpt2_hidden if backbone.family.onnx == "gpt2" else _rotary_hidden)(writer, backbone, ids)
    (head,) = _modules(model, backbone.family.head)
    return writer.product(last(hidden), head.weight, head.bias)
