"""Transformers with a key-value cache as ONNX graphs: ours, the Llama families and GPT-2."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from parelm.core.errors import UserError
from parelm.exporters.onnx_graph import FLOAT, Value
from parelm.exporters.onnx_layers import LayerWriter
from parelm.layers.factorized import FactorizedLinear, SelectiveLinear
from parelm.models.huggingface import HuggingFaceModel
from parelm.models.transformer import Transformer

_ROTARY_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_NEEDED_SETTINGS: dict[str, Sequence[Any]] = {
    "hidden_act": ["silu"],
    "sliding_window": [None],
    "activation_function": ["gelu_new", "gelu_pytorch_tanh"],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
}


def check_transformer(model: HuggingFaceModel) -> None:
    config = model.config.config
    if config["model_type"] not in ("gpt2", *_ROTARY_FAMILIES):
        raise UserError(
            f"ONNX export supports gpt2, {', '.join(_ROTARY_FAMILIES)}, not {config['model_type']}."
        )
    for key, supported in _NEEDED_SETTINGS.items():
        if config.get(key, supported[0]) not in supported:
            raise UserError(f"ONNX export does not support {key} = {config[key]!r}. Export to hf.")
    if (config.get("rope_parameters") or {}).get("rope_type", "default") not in (
        "default",
        "linear",
        "llama3",
    ):
        raise UserError("ONNX export does not support this model's rotary scaling. Export to hf.")


def _outputs_of(layer: Any) -> int:
    if isinstance(layer, FactorizedLinear | SelectiveLinear):
        return (layer.second if isinstance(layer, FactorizedLinear) else layer.layer).out_features
    return getattr(layer, "out_features", None) or layer.nf


class _CachedAttention:
    """Attention for each block in turn, with the cache's inputs and outputs."""

    def __init__(self, writer: LayerWriter, ids: Value, head_size: int, first_kv_width: int) -> None:
        self._writer, self._head_size = writer, head_size
        self._first_past = self._past("0.key", first_kv_width)
        length, seen = ids.size(1), self._first_past.size(2)
        self.positions = writer.positions(seen, length)
        self._barrier = writer.barrier(writer.distances(length, seen + length))

    def _shape(self, width: int) -> list[int | str]:
        return [1, width // self._head_size, "seen", self._head_size]

    def _past(self, name: str, width: int) -> Value:
        return self._writer.state(name, self._shape(width))

    def __call__(self, index: int, qkv: Sequence[Value], width: int, kv_width: int) -> Value:
        past_key = self._past(f"{index}.key", kv_width) if index else self._first_past
        inputs = *qkv, self._barrier, past_key, self._past(f"{index}.value", kv_width)
        counts = {"q_num_heads": width // self._head_size, "kv_num_heads": kv_width // self._head_size}
        mixed, *present = self._writer.graph.node("Attention", *inputs, outputs=3, **counts)
        for part, value in zip(("key", "value"), present, strict=True):
            self._writer.carry(f"{index}.{part}", value, self._shape(kv_width))
        return mixed


def _llama_parts(model: Any) -> tuple[Any, list[list[Any]], Any, int, torch.Tensor]:
    """The embedding, each block's layers in one order, the final norm, the head size and the frequencies."""
    if isinstance(model, Transformer):
        names = [f"attention.{name}" for name in ("query", "key", "value", "out")]
        names = ["attention_norm", *names, "ffn_norm", "ffn.gate", "ffn.up", "ffn.down"]
        size = model.config.chosen_head_size
        frequencies = 1 / model.config.rope_base ** (torch.arange(0, size, 2).float() / size)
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
    attend = _CachedAttention(writer, ids, head_size, _outputs_of(blocks[0][2]))
    angles = attend.positions("Cast", to=FLOAT)("Reshape", [1, -1, 1]) * frequencies
    cos, sin = angles("Cos"), angles("Sin")

    def turned(layer: Any, head_norm: Any, x: Value) -> Value:
        x = writer.linear(layer, x)
        if head_norm is not None:
            x = writer.norm(head_norm, x("Reshape", [0, 0, -1, head_size]))("Reshape", [0, 0, -1])
        return x("RotaryEmbedding", cos, sin, num_heads=_outputs_of(layer) // head_size)

    x = writer.lookup(embedding.weight, ids)
    for index, (norm, query, key, value, out, ffn_norm, gate, up, down, query_norm, key_norm) in enumerate(
        blocks
    ):
        read = writer.norm(norm, x)
        qkv = turned(query, query_norm, read), turned(key, key_norm, read), writer.linear(value, read)
        x = x + writer.linear(out, attend(index, qkv, _outputs_of(query), _outputs_of(key)))
        read = writer.norm(ffn_norm, x)
        gated = writer.linear(gate, read)
        x = x + writer.linear(down, gated * gated("Sigmoid") * writer.linear(up, read))
    return writer.norm(final_norm, x)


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
