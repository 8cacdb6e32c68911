"""Transformers with a key-value cache as ONNX graphs: ours if Llama-shaped, the Llama families and GPT-2."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from parelm.core.errors import UserError
from parelm.exporters.onnx.attention import Cache
from parelm.exporters.onnx.graph import FLOAT, INT32, Value
from parelm.exporters.onnx.layers import LayerWriter, output_width
from parelm.exporters.settings import PLAIN_SETTINGS, require_settings
from parelm.layers.attention.positions import frequencies as rotary_frequencies
from parelm.models.hf import HuggingFaceModel
from parelm.models.native.transformer import Transformer

_ROTARY_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_FUSED_HEAD_MULTIPLE = 16


def check_transformer(model: HuggingFaceModel) -> None:
    config = model.config.config
    if config["model_type"] not in ("gpt2", *_ROTARY_FAMILIES):
        raise UserError(
            f"ONNX export supports gpt2, {', '.join(_ROTARY_FAMILIES)}, not {config['model_type']}."
        )
    require_settings(config, PLAIN_SETTINGS, "ONNX")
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


def _llama_parts(model: Any) -> tuple[Any, list[list[Any]], Any, int, torch.Tensor]:
    """The embedding, each block's layers in one order, the final norm, the head size and the frequencies."""
    if isinstance(model, Transformer):
        names = [f"attention.{name}" for name in ("query", "key", "value", "out")]
        names = ["attention_norm", *names, "ffn_norm", "ffn.gate", "ffn.up", "ffn.down"]
        size = model.config.chosen_head_size
        frequencies = rotary_frequencies(size, model.config.rope_base)
        blocks = [[*map(block.get_submodule, names), None, None] for block in model.blocks]
        return model.embedding, blocks, model.final_norm, size, frequencies
    base, blocks = model.model, []
    for block in base.layers:
        attention, mlp = block.self_attn, block.mlp
        projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
        ffn = block.post_attention_layernorm, mlp.gate_proj, mlp.up_proj, mlp.down_proj
        blocks.append(
            [
                block.input_layernorm,
                *projections,
                *ffn,
                *(getattr(attention, name, None) for name in ("q_norm", "k_norm")),
            ]
        )
    return base.embed_tokens, blocks, base.norm, base.layers[0].self_attn.head_dim, base.rotary_emb.inv_freq


def _rotary_hidden(writer: LayerWriter, model: Any, ids: Value) -> Value:
    embedding, blocks, final_norm, head_size, frequencies = _llama_parts(model)
    attend = _CachedAttention(writer, ids, head_size, output_width(blocks[0][2]))
    norms_heads = blocks[0][-1] is not None
    fused = head_size % _FUSED_HEAD_MULTIPLE == 0 and not norms_heads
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

    x = writer.lookup(embedding.weight, ids)
    read, next_norms = writer.norm(blocks[0][0], x), [*(block[0] for block in blocks[1:]), final_norm]
    for index, (_, query, key, value, out, ffn_norm, gate, up, down, query_norm, key_norm) in enumerate(
        blocks
    ):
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
        x, read = writer.sum_and_rms_norm(next_norms[index], x, added)
    return read


def _gpt2_hidden(writer: LayerWriter, model: Any, ids: Value) -> Value:
    base = model.transformer
    attend = _CachedAttention(writer, ids, base.h[0].attn.head_dim, base.h[0].attn.split_size)
    x = writer.lookup(base.wte.weight, ids) + writer.lookup(base.wpe.weight, attend.positions)
    for index, block in enumerate(base.h):
        width = block.attn.split_size
        qkv = writer.linear(block.attn.c_attn, writer.norm(block.ln_1, x)).split([width] * 3)
        x = x + writer.linear(block.attn.c_proj, attend(index, qkv, width, width))
        inner = writer.linear(block.mlp.c_fc, writer.norm(block.ln_2, x))("Gelu", approximate="tanh")
        x = x + writer.linear(block.mlp.c_proj, inner)
    return writer.norm(base.ln_f, x)


def transformer_logits(
    writer: LayerWriter, model: Transformer | HuggingFaceModel, ids: Value, last: Callable[[Value], Value]
) -> Value:
    is_gpt2 = isinstance(model, HuggingFaceModel) and model.config.config["model_type"] == "gpt2"
    hidden = (_gpt2_hidden if is_gpt2 else _rotary_hidden)(writer, model, ids)
    head: Any = model.head if isinstance(model, Transformer) else model.lm_head
    return writer.product(last(hidden), head.weight, head.bias)
