"""Gemma 3: Gemma 2 with norms on queries and keys, and a RoPE of their own in the sliding layers."""

from dataclasses import replace

from parelm.models.families.base import Family
from parelm.models.families.decoders import gemma2, qwen3
from parelm.models.families.gguf import Architecture, Feature, Gguf

_GEMMA3 = Architecture(
    name="gemma3",
    features=(Feature.OWN_HEAD, Feature.WINDOW, Feature.FREE_HEAD_SIZE),
    window_period=6,
    depth_with_wide_scale=62,
)
FAMILY = Family(
    title="Gemma 3",
    model_types=("gemma3_text",),
    attention=replace(gemma2.ATTENTION, qk_norms=qwen3.ATTENTION.qk_norms),
    ffn=gemma2.FFN,
    gain_offset=1.0,
    logits=gemma2.LOGITS,
    gguf=Gguf(
        architectures=(_GEMMA3,),
        requires=gemma2.REQUIRES,
        score_divisor_key="query_pre_attn_scalar",
        floats={"final_logit_softcapping": "final_logit_softcapping"},
    ),
)
