"""ModernBERT: pre norms, RoPE, a gated FFN, and a sliding window in two blocks of three."""

from dataclasses import replace

from parelm.models.families.base import Attention, Family, FeedForward, TaskHead
from parelm.models.families.gguf import Architecture, Feature, Gguf

_HEAD = TaskHead(dense="head.dense", activation_key="classifier_activation", norm="head.norm")

FAMILY = Family(
    title="ModernBERT",
    model_types=("modernbert",),
    embedding="model.embeddings.tok_embeddings",
    final_norm="model.final_norm",
    before_head=("head.dense", "head.norm"),
    head="decoder",
    attention=Attention(
        module="attn", inputs=("attn.Wqkv",), output="attn.Wo", norm_before="attn_norm", slides=True
    ),
    ffn=FeedForward(module="mlp", inputs=("mlp.Wi",), output="mlp.Wo", norm_before="mlp_norm", fused=True),
    first_block_stays=True,
    sequence_head=replace(_HEAD, pooling_key="classifier_pooling"),
    token_head=_HEAD,
    gguf=Gguf(
        architectures=(
            Architecture(name="modern-bert", features=(Feature.WINDOW,), biases=("cls.output",), fused=True),
        ),
        requires={"hidden_activation": ["gelu"]},
        norm_eps_key="layer_norm_eps",
        rms_norm=False,
        names={"model.embeddings.norm": "token_embd_norm"},
    ),
)
