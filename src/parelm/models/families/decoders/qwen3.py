"""Qwen3: a Llama with a norm on each head's queries and keys."""

from dataclasses import replace

from parelm.models.families.base import Family
from parelm.models.families.decoders import llama
from parelm.models.families.gguf import Architecture, Feature, Gguf

ATTENTION = replace(llama.ATTENTION, qk_norms=("self_attn.q_norm", "self_attn.k_norm"), slides=True)
ARCHITECTURE = Architecture(
    name="qwen3", features=(Feature.OWN_HEAD, Feature.FREE_HEAD_SIZE), biases=("attn_q", "attn_k", "attn_v")
)
FAMILY = Family(
    title="Qwen3",
    model_types=("qwen3",),
    attention=ATTENTION,
    ffn=llama.FFN,
    gguf=Gguf(architectures=(ARCHITECTURE,)),
    onnx="llama",
)
