"""LFM2: short gated convolutions in most blocks, and attention in the rest."""

from dataclasses import replace

from parelm.models.families.base import Branch, Family, FeedForward
from parelm.models.families.decoders import llama
from parelm.models.families.gguf import Architecture, Feature, Gguf, Stored

FAMILY = Family(
    title="LFM2",
    model_types=("lfm2",),
    final_norm="model.embedding_norm",
    attention=replace(
        llama.ATTENTION,
        output="self_attn.out_proj",
        norm_before="operator_norm",
        qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    ),
    recurrence=Branch(
        module="conv", inputs=("conv.in_proj",), output="conv.out_proj", norm_before="operator_norm"
    ),
    ffn=FeedForward(
        module="feed_forward",
        inputs=("feed_forward.w1", "feed_forward.w3"),
        output="feed_forward.w2",
        norm_before="ffn_norm",
    ),
    can_be_plain=False,
    gguf=Gguf(
        architectures=(Architecture(name="lfm2", features=(Feature.OWN_HEAD, Feature.RECURRENCE)),),
        norm_eps_key="norm_eps",
        integers={"shortconv.l_cache": "conv_L_cache"},
        names={
            "model.embedding_norm": "token_embd_norm",
            "conv.in_proj": "shortconv.in_proj",
            "conv.out_proj": "shortconv.out_proj",
        },
        stored={"conv.conv.weight": Stored("shortconv.conv.weight")},
    ),
)
