"""BERT: a norm follows each sum."""

from parelm.models.families.base import Attention, Family, FeedForward, TaskHead

FAMILY = Family(
    title="BERT",
    model_types=("bert",),
    embedding="bert.embeddings.word_embeddings",
    blocks="bert.encoder.layer",
    final_norm=None,
    before_head=("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"),
    head="cls.predictions.decoder",
    attention=Attention(
        module="attention.self",
        inputs=("attention.self.query", "attention.self.key", "attention.self.value"),
        output="attention.output.dense",
        norm_of_sum="attention.output.LayerNorm",
    ),
    ffn=FeedForward(
        module="intermediate",
        inputs=("intermediate.dense",),
        output="output.dense",
        norm_of_sum="output.LayerNorm",
    ),
    sequence_head=TaskHead(pooling="first", dense="bert.pooler.dense", activation="tanh"),
    token_head=TaskHead(),
    onnx="bert",
)
