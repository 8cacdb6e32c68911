"""Llama, and the many models that share its `model_type`. Other families are told by how they differ."""

from parelm.models.families.base import Attention, Family, FeedForward
from parelm.models.families.gguf import LLAMA, Gguf

ATTENTION = Attention(
    module="self_attn",
    inputs=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.o_proj",
    norm_before="input_layernorm",
    free_head_size=True,
)
FFN = FeedForward(
    module="mlp",
    inputs=("mlp.gate_proj", "mlp.up_proj"),
    output="mlp.down_proj",
    norm_before="post_attention_layernorm",
)
FAMILY = Family(
    title="Llama 2 to 3.2, SmolLM2",
    model_types=("llama",),
    attention=ATTENTION,
    ffn=FFN,
    gguf=Gguf(architectures=(LLAMA,)),
    onnx="llama",
)
