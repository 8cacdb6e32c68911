"""Granite 3: a Llama with multipliers on its embedding, scores, branches and logits."""

from dataclasses import replace

from parelm.models.families.base import Family, Logits
from parelm.models.families.decoders import llama
from parelm.models.families.gguf import LLAMA, Feature, Gguf

ARCHITECTURE = replace(LLAMA, name="granite", features=(*LLAMA.features, Feature.NO_ROPE))
MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
FAMILY = Family(
    title="Granite 3",
    model_types=("granite",),
    attention=llama.ATTENTION,
    ffn=llama.FFN,
    branch_scale_key="residual_multiplier",
    logits=Logits(divisor="logits_scaling"),
    gguf=Gguf(architectures=(ARCHITECTURE,), floats=MULTIPLIERS),
)
