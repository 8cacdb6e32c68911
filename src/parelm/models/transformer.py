"""Our own Transformer, Llama-shaped so that llama.cpp and transformers both run it."""

from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from parelm.core.config import ProperFraction
from parelm.layers.attention import Attention, rotary_angles
from parelm.layers.linear import Linear
from parelm.models.base import MODELS, HuggingFaceLayout, LanguageModel, LinearHead, ModelConfig, Output

_NORM_EPS = 1e-5
_LLAMA_NAMES = {
    "embedding.": "model.embed_tokens.",
    "blocks.": "model.layers.",
    "attention_norm.": "input_layernorm.",
    "attention.query.": "self_attn.q_proj.",
    "attention.key.": "self_attn.k_proj.",
    "attention.value.": "self_attn.v_proj.",
    "attention.out.": "self_attn.o_proj.",
    "ffn_norm.": "post_attention_layernorm.",
    "ffn.gate.": "mlp.gate_proj.",
    "ffn.up.": "mlp.up_proj.",
    "ffn.down.": "mlp.down_proj.",
    "final_norm.": "model.norm.",
    "head.": "lm_head.",
}


@MODELS.register
class TransformerConfig(ModelConfig):
    kind: str = "transformer"
    layers: PositiveInt = 4
    width: PositiveInt = 128
    heads: PositiveInt = 4
    kv_heads: PositiveInt | None = None  # As many as heads.
    head_size: PositiveInt | None = Field(None, multiple_of=2)  # The width, shared among the heads.
    ffn_width: PositiveInt | None = None  # 8/3 of the width, rounded up to GGUF's block of 32.
    dropout: ProperFraction = 0.0
    tie: bool = True
    rope_base: PositiveFloat = 10_000.0

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.head_size is None and self.width % (2 * self.heads):
            raise ValueError(f"width {self.width} must be a multiple of twice the {self.heads} heads")
        if self.heads % (self.kv_heads or self.heads):
            raise ValueError(f"kv_heads {self.kv_heads} must divide the {self.heads} heads")
        return self

    @property
    def chosen_head_size(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def chosen_ffn_width(self) -> int:
        return self.ffn_width or -(-self.width // 12) * 32

    def build(self, vocab_size: int) -> "Transformer":
        return Transformer(self, vocab_size)


class SwiGLU(nn.Module):
    def __init__(self, width: int, ffn_width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.gate = Linear(width, ffn_width, bias=False)
        self.up = Linear(width, ffn_width, bias=False)
        self.down = Linear(ffn_width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output = self.down(functional.silu(self.gate(x)) * self.up(x))
        return functional.dropout(output, self.dropout, self.training)


class Block(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.width, _NORM_EPS)
        self.attention = Attention(
            config.width,
            config.heads,
            config.kv_heads or config.heads,
            config.chosen_head_size,
            config.dropout,
        )
        self.ffn_norm = nn.RMSNorm(config.width, _NORM_EPS)
        self.ffn = SwiGLU(config.width, config.chosen_ffn_width, config.dropout)
        # Each block starts as the identity, which lets the first steps take a high rate.
        nn.init.zeros_(self.attention.out.weight)
        nn.init.zeros_(self.ffn.down.weight)

    def forward(self, x: Tensor, angles: Tensor, past: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
        attended, keys_and_values = self.attention(self.attention_norm(x), angles, past)
        x = x + attended
        return x + self.ffn(self.ffn_norm(x)), keys_and_values


class Transformer(LanguageModel):
    config: TransformerConfig

    def __init__(self, config: TransformerConfig, vocab_size: int) -> None:
        super().__init__(config, vocab_size, config.width)
        self.embedding = nn.Embedding(vocab_size, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.final_norm = nn.RMSNorm(config.width, _NORM_EPS)
        self.head = Linear(config.width, vocab_size, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.02)
        if config.tie:
            self.head.weight = self.embedding.weight

    def forward(self, ids: Tensor, state: Any = None, *, remember: bool = False) -> Output:
        config = self.config
        start = state[0][0].shape[2] if state else 0
        angles = rotary_angles(start, ids.shape[1], config.chosen_head_size, config.rope_base, ids.device)
        x = self.embedding(ids)
        cache = []
        for index, block in enumerate(self.blocks):
            x, keys_and_values = block(x, angles, state[index] if state else None)
            if remember:
                cache.append(keys_and_values)
        return Output(self.final_norm(x), cache or None)

    def linear_head(self) -> LinearHead:
        return LinearHead(self.head.weight, None)

    def huggingface_layout(self) -> HuggingFaceLayout:
        config = self.config
        settings = {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": self.vocab_size,
            "hidden_size": config.width,
            "intermediate_size": config.chosen_ffn_width,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "num_key_value_heads": config.kv_heads or config.heads,
            "head_dim": config.chosen_head_size,
            "hidden_act": "silu",
            "rms_norm_eps": _NORM_EPS,
            "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_base},
            "rope_theta": config.rope_base,  # Where transformers 4 and other converters look.
            "tie_word_embeddings": config.tie,
        }
        return HuggingFaceLayout(settings, {name: _llama_name(name) for name, _ in self.named_parameters()})


def _llama_name(name: str) -> str:
    for ours, theirs in _LLAMA_NAMES.items():
        name = name.replace(ours, theirs)
    return name
