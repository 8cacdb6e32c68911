"""Our own Transformer, whose exports are those of a Llama."""

from dataclasses import replace

from parelm.models.families.base import Attention, Family, FeedForward

FAMILY = Family(
    title="Our Transformer",
    model_types=(),
    embedding="embedding",
    blocks="blocks",
    final_norm="final_norm",
    head="head",
    attention=Attention(
        module="attention",
        inputs=("attention.query", "attention.key", "attention.value"),
        output="attention.out",
        norm_before="attention_norm",
    ),
    ffn=FeedForward(module="ffn", inputs=("ffn.gate", "ffn.up"), output="ffn.down", norm_before="ffn_norm"),
)
UNGATED = replace(FAMILY, ffn=replace(FAMILY.ffn, inputs=("ffn.up",)))
