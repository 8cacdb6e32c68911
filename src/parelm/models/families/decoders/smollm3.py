"""SmolLM3: a Llama in which some layers have no RoPE."""

from dataclasses import replace

from parelm.models.families.base import Family
from parelm.models.families.decoders import llama
from parelm.models.families.gguf import LLAMA, LLAMA_WITH_PATTERNS, Architecture, Feature, Gguf

_SMOLLM3 = Architecture(
    name="smollm3",
    features=(Feature.OWN_HEAD, Feature.FREE_HEAD_SIZE),
    biases=("attn_q", "attn_k", "attn_v"),
    adjacent_rope=True,
    rope_period=4,
)
FAMILY = Family(
    title="SmolLM3",
    model_types=("smollm3",),
    attention=replace(llama.ATTENTION, slides=True),
    ffn=llama.FFN,
    per_layer_keys=("layer_types", "no_rope_layers"),
    # Despite its name, that list is true where a layer has RoPE.
    gguf=Gguf(architectures=(_SMOLLM3, LLAMA, LLAMA_WITH_PATTERNS), rope_layers_key="no_rope_layers"),
)
