"""Phi-3 and Phi-4-mini: a Llama with fused matrices, and perhaps partial RoPE and LongRoPE."""

from dataclasses import replace

from parelm.models.families.base import Family
from parelm.models.families.decoders import llama
from parelm.models.families.gguf import LLAMA, Architecture, Feature, Gguf

_PHI3 = Architecture(
    name="phi3", features=(Feature.OWN_HEAD, Feature.PARTIAL_ROPE, Feature.LONG_ROPE), fused=True
)
FAMILY = Family(
    title="Phi-3, Phi-4-mini",
    model_types=("phi3",),
    attention=replace(llama.ATTENTION, inputs=("self_attn.qkv_proj",), slides=True, reads_head_count=True),
    ffn=replace(llama.FFN, inputs=("mlp.gate_up_proj",), fused=True),
    gguf=Gguf(architectures=(_PHI3, LLAMA)),
)
