"""Gemma 2: gains of 1 + w, norms after each branch, soft caps, and a window in every other layer."""

from dataclasses import replace
from typing import Any

from parelm.models.families.base import Family, Logits
from parelm.models.families.decoders import llama
from parelm.models.families.gguf import Architecture, Feature, Gguf

ATTENTION = replace(llama.ATTENTION, norm_after="post_attention_layernorm", slides=True)
FFN = replace(llama.FFN, norm_before="pre_feedforward_layernorm", norm_after="post_feedforward_layernorm")
LOGITS = Logits(cap="final_logit_softcapping")
REQUIRES: dict[str, list[Any]] = {
    "hidden_activation": ["gelu_pytorch_tanh", "gelu_new"],
    "use_bidirectional_attention": [None, False],
}
_NO_CAP = 1e4  # This graph always caps, and a cap so high changes nothing.
_GEMMA2 = Architecture(
    name="gemma2",
    features=(Feature.WINDOW, Feature.FREE_HEAD_SIZE),
    window_period=2,
    depth_with_wide_scale=46,
    constants={"attn_logit_softcapping": _NO_CAP, "final_logit_softcapping": _NO_CAP},
)
FAMILY = Family(
    title="Gemma 2",
    model_types=("gemma2",),
    attention=ATTENTION,
    ffn=FFN,
    gain_offset=1.0,
    logits=LOGITS,
    gguf=Gguf(
        architectures=(_GEMMA2,),
        requires=REQUIRES,
        score_divisor_key="query_pre_attn_scalar",
        floats={
            "attn_logit_softcapping": "attn_logit_softcapping",
            "final_logit_softcapping": "final_logit_softcapping",
        },
    ),
)
