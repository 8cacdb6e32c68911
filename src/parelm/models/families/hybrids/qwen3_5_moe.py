"""Qwen3.5-MoE: Qwen3.5 with routed experts, and a shared one under a gate."""

from dataclasses import replace

from parelm.models.families.base import Experts
from parelm.models.families.decoders import llama
from parelm.models.families.gguf import Feature, Stored
from parelm.models.families.hybrids import qwen3_5

_ARCHITECTURE = replace(
    qwen3_5.ARCHITECTURE,
    name="qwen35moe",
    features=(*qwen3_5.ARCHITECTURE.features, Feature.EXPERTS),
    shared_expert=True,
)
FAMILY = replace(
    qwen3_5.FAMILY,
    title="Qwen3.5-MoE",
    model_types=("qwen3_5_moe_text",),
    ffn=replace(
        llama.FFN,
        module="mlp.shared_expert",
        inputs=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
        output="mlp.shared_expert.down_proj",
        output_gate="mlp.shared_expert_gate",
    ),
    experts=Experts(module="mlp.experts", router="mlp.gate", count_key="num_experts"),
    gguf=replace(
        qwen3_5.GGUF,
        architectures=(_ARCHITECTURE,),
        integers={
            **qwen3_5.GGUF.integers,
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": "moe_intermediate_size",
        },
        stored={
            **qwen3_5.GGUF.stored,
            "mlp.shared_expert_gate.weight": Stored("ffn_gate_inp_shexp.weight", shape="flat"),
        },
    ),
)
