"""MPNet: RoBERTa's shape, with T5's relative position bias."""

from dataclasses import replace

from parelm.models.families.base import Attention
from parelm.models.families.encoders import roberta

FAMILY = replace(
    roberta.FAMILY,
    title="MPNet",
    model_types=("mpnet",),
    embedding="mpnet.embeddings.word_embeddings",
    blocks="mpnet.encoder.layer",
    attention=Attention(
        module="attention.attn",
        inputs=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        norm_of_sum="attention.LayerNorm",
        shared_bias=True,
    ),
    gguf=None,
    onnx=None,
)
