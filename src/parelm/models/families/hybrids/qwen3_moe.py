"""Qwen3-MoE: Qwen3 with experts in place of its FFN."""

from dataclasses import replace

from parelm.models.families.base import Experts, Family
from parelm.models.families.decoders import llama, qwen3
from parelm.models.families.gguf import Feature, Gguf

FAMILY = Family(
    title="Qwen3-MoE",
    model_types=("qwen3_moe",),
    attention=qwen3.ATTENTION,
    ffn=replace(llama.FFN, module="mlp.down_proj"),  # Only a dense block has that.
    experts=Experts(module="mlp.experts", router="mlp.gate", count_key="num_local_experts"),
    can_be_plain=False,
    gguf=Gguf(
        architectures=(
            replace(
                qwen3.ARCHITECTURE, name="qwen3moe", features=(*qwen3.ARCHITECTURE.features, Feature.EXPERTS)
            ),
        ),
        requires={
            "hidden_act": ["silu"],
            "norm_topk_prob": [True],
            "mlp_only_layers": [[]],
            "decoder_sparse_step": [1],
        },
        integers={
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": "moe_intermediate_size",
        },
    ),
)
