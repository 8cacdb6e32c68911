"""The model families that GGUF export supports, and their settings in llama.cpp's terms."""

from dataclasses import dataclass
from typing import Any

import gguf

from parelm.core.errors import UserError

_ROTARY_FAMILIES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}


@dataclass(frozen=True)
class Architecture:
    family: Any  # A gguf.MODEL_ARCH.
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    norm_eps: float
    rope_base: float | None = None

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(self.layers)
        writer.add_context_length(self.context)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.ffn_width)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        if self.rope_base is None:
            writer.add_layer_norm_eps(self.norm_eps)
            return
        writer.add_layer_norm_rms_eps(self.norm_eps)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self.rope_base)


def architecture_of(config: dict[str, Any]) -> Architecture:
    kind = config["model_type"]
    if kind == "gpt2":
        _require(config, "activation_function", "gelu_new", "gelu_pytorch_tanh")
        _require(config, "scale_attn_weights", True)
        _require(config, "scale_attn_by_inverse_layer_idx", False)
        width, heads = config["n_embd"], config["n_head"]
        return Architecture(
            gguf.MODEL_ARCH.GPT2,
            layers=config["n_layer"],
            width=width,
            ffn_width=config["n_inner"] or 4 * width,
            heads=heads,
            kv_heads=heads,
            head_size=width // heads,
            context=config["n_positions"],
            norm_eps=config["layer_norm_epsilon"],
        )
    if kind not in _ROTARY_FAMILIES:
        raise UserError(
            f"GGUF export supports gpt2, {', '.join(_ROTARY_FAMILIES)}, not {kind}. Export to hf."
        )
    _require(config, "hidden_act", "silu")
    _require(config, "sliding_window", None)
    _require(config["rope_parameters"], "rope_type", "default")
    width, heads = config["hidden_size"], config["num_attention_heads"]
    if kind == "qwen2":  # llama.cpp takes its queries to be as wide as the model.
        _require(config, "head_dim", width // heads)
    return Architecture(
        _ROTARY_FAMILIES[kind],
        layers=config["num_hidden_layers"],
        width=width,
        ffn_width=config["intermediate_size"],
        heads=heads,
        kv_heads=config["num_key_value_heads"],
        head_size=config.get("head_dim") or width // heads,
        context=config["max_position_embeddings"],
        norm_eps=config["rms_norm_eps"],
        rope_base=config["rope_parameters"]["rope_theta"],
    )


def _require(config: dict[str, Any], key: str, *supported: Any) -> None:
    if config.get(key, supported[0]) not in supported:
        raise UserError(f"GGUF export does not support {key} = {config[key]!r}. Export to hf.")
