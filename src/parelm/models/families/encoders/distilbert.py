"""DistilBERT: BERT's blocks under other names."""

from parelm.models.families.base import Attention, Family, FeedForward, TaskHead
from parelm.models.families.encoders import bert

FAMILY = Family(
    title="DistilBERT",
    model_types=("distilbert",),
    embedding="distilbert.embeddings.word_embeddings",
    blocks="distilbert.transformer.layer",
    final_norm=None,
    before_head=("vocab_transform", "vocab_layer_norm"),
    head="vocab_projector",
    attention=Attention(
        module="attention",
        inputs=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        output="attention.out_lin",
        norm_of_sum="sa_layer_norm",
    ),
    ffn=FeedForward(
        module="ffn",
        inputs=("ffn.lin1",),
        output="ffn.lin2",
        norm_of_sum="output_layer_norm",
        width_key="hidden_dim",
    ),
    sequence_head=TaskHead(pooling="first", dense="pre_classifier", activation="relu"),
    token_head=TaskHead(),
    gguf=bert.gguf_of("distilbert", ("sa_layer_norm", "output_layer_norm")),
    onnx="bert",
)
