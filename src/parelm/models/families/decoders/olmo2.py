"""OLMo 2: norms after each branch and none before, and one across all queries and all keys."""

from dataclasses import replace

from parelm.models.families.base import Family
from parelm.models.families.decoders import llama, qwen3
from parelm.models.families.gguf import Architecture, Gguf

FAMILY = Family(
    title="OLMo 2",
    model_types=("olmo2",),
    attention=replace(
        llama.ATTENTION,
        norm_before=None,
        norm_after="post_attention_layernorm",
        qk_norms=qwen3.ATTENTION.qk_norms,
        norms_span_heads=True,
    ),
    ffn=replace(llama.FFN, norm_before=None, norm_after="post_feedforward_layernorm"),
    gguf=Gguf(
        architectures=(Architecture(name="olmo2", biases=("attn_q", "attn_k", "attn_v"), needs_head=True),)
    ),
)
