"""Mistral: a Llama that may have a sliding window."""

from dataclasses import replace

from parelm.models.families.base import Family
from parelm.models.families.decoders import llama
from parelm.models.families.gguf import LLAMA, Gguf

FAMILY = Family(
    title="Mistral",
    model_types=("mistral", "ministral"),  # transformers reads a config with `layer_types` as the second.
    attention=replace(llama.ATTENTION, slides=True),
    ffn=llama.FFN,
    gguf=Gguf(architectures=(LLAMA,)),
    onnx="llama",
)
