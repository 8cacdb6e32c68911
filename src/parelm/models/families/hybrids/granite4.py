"""Granite 4: Granite with a fused FFN, and in some models Mamba-2 layers, experts or no RoPE."""

from dataclasses import replace

from parelm.models.families.base import Branch, Experts
from parelm.models.families.decoders import granite, llama
from parelm.models.families.gguf import Architecture, Feature, Gguf, Stored

_HYBRID = Architecture(
    name="granitehybrid",
    features=(
        Feature.OWN_HEAD,
        Feature.FREE_HEAD_SIZE,
        Feature.ROPE_FACTORS,
        Feature.NO_ROPE,
        Feature.EXPERTS,
        Feature.RECURRENCE,
    ),
    biases=("attn_q", "attn_k", "attn_v", "attn_output"),
    adjacent_rope=True,
    shared_expert=True,
)
FAMILY = replace(
    granite.FAMILY,
    title="Granite 4",
    model_types=("granitemoehybrid",),
    recurrence=Branch(
        module="mamba", inputs=("mamba.in_proj",), output="mamba.out_proj", norm_before="input_layernorm"
    ),
    ffn=replace(
        llama.FFN,
        module="shared_mlp",
        inputs=("shared_mlp.input_linear",),
        output="shared_mlp.output_linear",
        fused=True,
        width_key="shared_intermediate_size",
    ),
    experts=Experts(
        module="block_sparse_moe.experts", router="block_sparse_moe.router", count_key="num_local_experts"
    ),
    gguf=Gguf(
        architectures=(granite.ARCHITECTURE, _HYBRID),
        requires={"hidden_act": ["silu"], "mamba_expand": [2]},
        rope_layers_key="position_embedding_type",
        floats=granite.MULTIPLIERS,
        integers={
            "expert_used_count": "num_experts_per_tok",
            "ssm.conv_kernel": "mamba_d_conv",
            "ssm.state_size": "mamba_d_state",
            "ssm.group_count": "mamba_n_groups",
            "ssm.time_step_rank": "mamba_n_heads",
            "ssm.inner_size": ("mamba_expand", "hidden_size"),
        },
        names={"mamba.in_proj": "ssm_in", "mamba.out_proj": "ssm_out"},
        stored={
            "mamba.conv1d.weight": Stored("ssm_conv1d.weight"),
            "mamba.conv1d.bias": Stored("ssm_conv1d.bias"),
            "mamba.dt_bias": Stored("ssm_dt.bias"),
            "mamba.A_log": Stored("ssm_a", shape="column", negative_exp=True),
            "mamba.D": Stored("ssm_d", shape="column"),
            "mamba.norm.weight": Stored("ssm_norm.weight", shape="by_group"),
        },
    ),
)
