"""Qwen2 and 2.5: a Llama with biases on its queries, keys and values."""

from dataclasses import replace

from parelm.models.families.base import Family
from parelm.models.families.decoders import llama
from parelm.models.families.gguf import LLAMA, Architecture, Gguf

_QWEN2 = Architecture(name="qwen2", biases=("attn_q", "attn_k", "attn_v"))
FAMILY = Family(
    title="Qwen2, Qwen2.5",
    model_types=("qwen2",),
    attention=replace(llama.ATTENTION, slides=True),
    ffn=llama.FFN,
    gguf=Gguf(architectures=(_QWEN2, LLAMA)),
    onnx="llama",
)
