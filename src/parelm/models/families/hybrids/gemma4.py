"""Gemma 4: an embedding for each layer, keys and values that later blocks reuse, and perhaps experts."""

from dataclasses import replace

from parelm.models.families.base import Experts, Family
from parelm.models.families.decoders import gemma2, qwen3
from parelm.models.families.gguf import Architecture, Feature, Gguf, Stored

_GEMMA4 = Architecture(
    name="gemma4",
    features=(
        Feature.OWN_HEAD,
        Feature.WINDOW,
        Feature.FREE_HEAD_SIZE,
        Feature.ROPE_FACTORS,
        Feature.EXPERTS,
    ),
    sliding_head_size=True,
    needs_merges=True,
)
FAMILY = Family(
    title="Gemma 4",
    model_types=("gemma4_text",),
    per_layer_embedding="model.embed_tokens_per_layer",
    attention=replace(gemma2.ATTENTION, qk_norms=qwen3.ATTENTION.qk_norms),
    ffn=gemma2.FFN,
    experts=Experts(module="experts", router="router.proj", count_key="num_experts"),
    logits=gemma2.LOGITS,
    vocabulary_keys=("vocab_size", "vocab_size_per_layer_input"),
    blocks_share_state=True,
    can_be_plain=False,
    gguf=Gguf(
        architectures=(_GEMMA4,),
        # With `vision`, only the tokens of an image see ahead.
        requires=gemma2.REQUIRES | {"use_bidirectional_attention": [None, "vision"]},
        floats={"final_logit_softcapping": "final_logit_softcapping"},
        integers={
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
            "expert_used_count": "top_k_experts",
            "expert_feed_forward_length": "moe_intermediate_size",
        },
        names={
            "model.embed_tokens_per_layer": "per_layer_token_embd",
            "model.per_layer_model_projection": "per_layer_model_proj",
            "model.per_layer_projection_norm": "per_layer_proj_norm",
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "post_feedforward_layernorm_1": "post_ffw_norm_1",
            "post_feedforward_layernorm_2": "post_ffw_norm_2",
        },
        stored={
            "layer_scalar": Stored("layer_output_scale.weight"),
            "router.scale": Stored("ffn_gate_inp.scale"),
            "router.per_expert_scale": Stored("ffn_down_exps.scale"),
        },
    ),
)
