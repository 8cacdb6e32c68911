"""Qwen3.5: gated delta networks in most blocks, gated attention in the rest, and gains of 1 + w."""

from dataclasses import replace

from parelm.models.families.base import Branch, Family
from parelm.models.families.decoders import llama, qwen3
from parelm.models.families.gguf import Architecture, Feature, Gguf, Stored

ARCHITECTURE = Architecture(
    name="qwen35",
    features=(Feature.OWN_HEAD, Feature.FREE_HEAD_SIZE, Feature.PARTIAL_ROPE, Feature.RECURRENCE),
    recurrence_marked_by="list",
    rope_sections=True,
)
GGUF = Gguf(
    architectures=(ARCHITECTURE,),
    equal=(("linear_key_head_dim", "linear_value_head_dim"),),
    integers={
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        "ssm.inner_size": ("linear_num_value_heads", "linear_value_head_dim"),
    },
    names={"post_attention_layernorm": "post_attention_norm"},
    stored={
        "linear_attn.in_proj_qkv.weight": Stored("attn_qkv.weight", float32=False, value_heads="last_rows"),
        "linear_attn.in_proj_z.weight": Stored("attn_gate.weight", float32=False, value_heads="rows"),
        "linear_attn.in_proj_a.weight": Stored("ssm_alpha.weight", float32=False, value_heads="rows"),
        "linear_attn.in_proj_b.weight": Stored("ssm_beta.weight", float32=False, value_heads="rows"),
        "linear_attn.out_proj.weight": Stored("ssm_out.weight", float32=False, value_heads="columns"),
        "linear_attn.conv1d.weight": Stored("ssm_conv1d.weight", value_heads="last_rows"),
        "linear_attn.A_log": Stored("ssm_a", negative_exp=True, value_heads="rows"),
        "linear_attn.dt_bias": Stored("ssm_dt.bias", value_heads="rows"),
        "linear_attn.norm.weight": Stored("ssm_norm.weight"),
    },
)
FAMILY = Family(
    title="Qwen3.5",
    model_types=("qwen3_5_text",),
    attention=replace(qwen3.ATTENTION, slides=False),
    recurrence=Branch(
        module="linear_attn",
        inputs=tuple(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "a", "b")),
        output="linear_attn.out_proj",
        norm_before="input_layernorm",
    ),
    ffn=llama.FFN,
    gain_offset=1.0,
    can_be_plain=False,
    gguf=GGUF,
)
