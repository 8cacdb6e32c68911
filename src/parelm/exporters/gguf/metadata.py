"""The model families that GGUF export supports, and their settings in llama.cpp's terms."""

from dataclasses import dataclass
from typing import Any

import gguf

from parelm.core.errors import UserError
from parelm.exporters.settings import PLAIN_SETTINGS, require_settings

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
    if kind not in ("gpt2", *_ROTARY_FAMILIES):
        raise UserError(
            f"GGUF export supports gpt2, {', '.join(_ROTARY_FAMILIES)}, not {kind}. Export to hf."
        )
    require_settings(config, PLAIN_SETTINGS, "GGUF")
    if kind == "gpt2":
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
    require_settings(config["rope_parameters"], {"rope_type": ["default"]}, "GGUF")
    width, heads = config["hidden_size"], config["num_attention_heads"]
    if kind == "qwen2":  # llama.cpp takes its queries to be as wide as the model.
        require_settings(config, {"head_dim": [width // heads]}, "GGUF")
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
