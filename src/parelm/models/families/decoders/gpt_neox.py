"""GPT-NeoX and Pythia: partial RoPE, and two branches that may both read the block's input."""

from dataclasses import replace

from parelm.models.families.base import Attention, Family
from parelm.models.families.decoders import gpt2, llama
from parelm.models.families.gguf import Architecture, Feature, Gguf

_GPT_NEOX = Architecture(
    name="gptneox",
    features=(Feature.OWN_HEAD, Feature.PARTIAL_ROPE),
    biases=gpt2.BIASES,
    fused=True,
    needs_head=True,
)
FAMILY = Family(
    title="GPT-NeoX, Pythia",
    model_types=("gpt_neox",),
    embedding="gpt_neox.embed_in",
    blocks="gpt_neox.layers",
    final_norm="gpt_neox.final_layer_norm",
    attention=Attention(
        module="attention",
        inputs=("attention.query_key_value",),
        output="attention.dense",
        norm_before="input_layernorm",
        fused_by_head=True,
    ),
    ffn=replace(llama.FFN, inputs=("mlp.dense_h_to_4h",), output="mlp.dense_4h_to_h"),
    gguf=Gguf(
        architectures=(_GPT_NEOX,),
        requires={
            "hidden_act": ["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"],
            "attention_bias": [True],
        },
        norm_eps_key="layer_norm_eps",
        rms_norm=False,
        flags={"use_parallel_residual": "use_parallel_residual"},
    ),
)
