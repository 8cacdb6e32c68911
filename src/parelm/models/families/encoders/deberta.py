"""DeBERTa-v3: BERT's blocks, whose queries and keys also read one shared table of relative positions."""

from dataclasses import replace

from parelm.models.families.base import TaskHead
from parelm.models.families.encoders import bert

FAMILY = replace(
    bert.FAMILY,
    title="DeBERTa-v3",
    model_types=("deberta-v2",),
    embedding="deberta.embeddings.word_embeddings",
    blocks="deberta.encoder.layer",
    attention=replace(
        bert.FAMILY.attention,
        inputs=("attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj"),
        shared_bias=True,
    ),
    sequence_head=TaskHead(pooling="first", dense="pooler.dense", activation_key="pooler_hidden_act"),
    gguf=None,
    onnx=None,
)
