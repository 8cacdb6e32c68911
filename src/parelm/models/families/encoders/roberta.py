"""RoBERTa and XLM-R: BERT's blocks, with positions that skip padding."""

from dataclasses import replace

from parelm.models.families.base import TaskHead
from parelm.models.families.encoders import bert

FAMILY = replace(
    bert.FAMILY,
    title="RoBERTa, XLM-R",
    model_types=("roberta", "xlm-roberta"),
    embedding="roberta.embeddings.word_embeddings",
    blocks="roberta.encoder.layer",
    before_head=("lm_head.dense", "lm_head.layer_norm"),
    head="lm_head.decoder",
    sequence_head=TaskHead(
        pooling="first", dense="classifier.dense", activation="tanh", output="classifier.out_proj"
    ),
    gguf=bert.gguf_of("roberta"),
    onnx="roberta",
)
