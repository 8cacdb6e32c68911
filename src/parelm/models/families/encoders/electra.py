"""ELECTRA: BERT's blocks, after embeddings that may be narrower."""

from dataclasses import replace

from parelm.models.families.base import TaskHead
from parelm.models.families.encoders import bert

FAMILY = replace(
    bert.FAMILY,
    title="ELECTRA",
    model_types=("electra",),
    embedding="electra.embeddings.word_embeddings",
    blocks="electra.encoder.layer",
    before_head=("generator_predictions.dense", "generator_predictions.LayerNorm"),
    head="generator_lm_head",
    sequence_head=TaskHead(
        pooling="first", dense="classifier.dense", activation="gelu", output="classifier.out_proj"
    ),
    gguf=bert.gguf_of("electra"),
    onnx=None,
)
