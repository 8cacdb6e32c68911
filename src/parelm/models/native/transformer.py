"""Our own Transformer. By default it is Llama-shaped, so that llama.cpp and transformers both run it."""

from typing import Any

import torch
from torch import Tensor, nn

from parelm.core.errors import UserError
from parelm.data.batch import TaskName
from parelm.layers.attention.multi_head import Surroundings
from parelm.layers.attention.positions import Relative, rotary_angles, sinusoids
from parelm.layers.linear import Linear
from parelm.layers.spatial_gate import SpatialGate
from parelm.models.base import MODELS, HuggingFaceLayout, LanguageModel, LinearHead, Output
from parelm.models.native.transformer_blocks import Block, GatedMlpBlock, make_norm
from parelm.models.native.transformer_shape import TransformerShape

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
class TransformerConfig(TransformerShape):
    kind: str = "transformer"
    """A causal Transformer. With its defaults it is a Llama, and exports to GGUF, ONNX and `hf`."""

    def build(self, vocab_size: int) -> "Transformer":
        return Transformer(self, vocab_size)


@MODELS.register
class EncoderConfig(TransformerConfig):
    kind: str = "encoder"
    """A bidirectional Transformer, which learns by masking."""

    def task(self) -> TaskName:
        return "masked"


class Transformer(LanguageModel):
    config: TransformerShape

    def __init__(self, config: TransformerShape, vocab_size: int, headless: bool = False) -> None:
        super().__init__(config, vocab_size, config.width)
        self.max_context = config.chosen_max_length
        self.skips_parameters = config.layer_drop > 0
        causal, reads_source = self.task in ("causal", "seq2seq"), self.task == "seq2seq"
        self.embedding = nn.Embedding(vocab_size, config.width)
        self.position_table = None
        if config.positions.added == "learned":
            self.position_table = nn.Embedding(config.chosen_max_length or 0, config.width)
            nn.init.normal_(self.position_table.weight, std=0.02)
        self.blocks = nn.ModuleList(
            GatedMlpBlock(config, causal)
            if config.block == "gmlp"
            else Block(config, layer, causal, reads_source)
            for layer in range(config.layers)
        )
        self.final_norm = nn.Identity() if config.norm_placement == "post" else make_norm(config)
        self.head = None if headless else Linear(config.width, vocab_size, config.head_bias)
        nn.init.normal_(self.embedding.weight, std=0.02)
        if self.head is not None and config.tie:
            self.head.weight = self.embedding.weight

    def forward(
        self, ids: Tensor, state: Any = None, *, remember: bool = False, present: Tensor | None = None
    ) -> Output:
        return self.read_embedded(self.looked_up(ids), present, state, remember)

    def input_table(self) -> nn.Embedding:
        return self.embedding

    def read_embedded(
        self, x: Tensor, present: Tensor | None, state: Any = None, remember: bool = False
    ) -> Output:
        return self.through_blocks(x, state, remember, Surroundings(present=present))

    def drop_head(self) -> None:
        self.head = None

    def looked_up(self, ids: Tensor) -> Tensor:
        return self.embedding(ids)

    def through_blocks(self, x: Tensor, past: Any, remember: bool, around: Surroundings) -> Output:
        config, length, device = self.config, x.shape[1], x.device
        start = past[0][0].shape[2] if past else 0
        angles = None
        if config.positions.kind == "rotary":
            angles = rotary_angles(start, length, config.chosen_head_size, config.rope_base, device)
        elif config.positions.added == "sinusoidal":
            positions = torch.arange(start, start + length, device=device)
            x = x * config.width**0.5 + sinusoids(positions, config.width)
        elif self.position_table is not None:
            x = x + self.position_table(torch.arange(start, start + length, device=device))
        around, cache = around._replace(start=start, angles=angles), []
        drops = self.training and config.layer_drop > 0 and not remember
        for index, block in enumerate(self.blocks):
            if not (drops and torch.rand(()) < config.layer_drop):
                x, cached = block(x, around, past[index] if past else None)
                if remember:
                    cache.append(cached)
        return Output(self.final_norm(x), cache or None)

    def linear_head(self) -> LinearHead | None:
        return None if self.head is None else LinearHead(self.head.weight, self.head.bias)

    def position_tables(self) -> list[nn.Parameter]:
        holders: list[nn.Module] = [
            module for module in self.modules() if isinstance(module, Relative | SpatialGate)
        ]
        stacks = [module for module in self.modules() if isinstance(module, Transformer)]
        holders += [stack.position_table for stack in stacks if stack.position_table is not None]
        return [parameter for holder in holders for parameter in holder.parameters(recurse=False)]

    def huggingface_layout(self) -> HuggingFaceLayout:
        config = self.config
        if self.task != "causal":
            return super().huggingface_layout()
        if config.unlike_llama is not None:
            raise UserError(
                f"This model's '{config.unlike_llama}' is not Llama's, so transformers and llama.cpp cannot "
                "run it."
            )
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
            "rms_norm_eps": config.norm_eps,
            "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_base},
            "rope_theta": config.rope_base,  # Where transformers 4 and other converters look.
            "tie_word_embeddings": config.tie,
        }
        return HuggingFaceLayout(settings, {name: _llama_name(name) for name, _ in self.named_parameters()})


def _llama_name(name: str) -> str:
    for ours, theirs in _LLAMA_NAMES.items():
        name = name.replace(ours, theirs)
    return name
