"""Mistral: a Llama that may have a sliding window."""

from dataclasses import replace

from parelm.models.families.base import Family
from parelm.models.families.decoders import llama
from parelm.models.families.gguf import LLAMA, LLAMA_WITH_PATTERNS, Gguf

FAMILY = Family(
    title="Mistral",
    model_types=("mistral",),
    attention=replace(llama.ATTENTION, slides=True),
    ffn=llama.FFN,
    gguf=Gguf(architectures=(LLAMA, LLAMA_WITH_PATTERNS)),
    onnx="llama",
)
