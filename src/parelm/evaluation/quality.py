"""The one score by which the models of each task are compared."""

from typing import NamedTuple


class Quality(NamedTuple):
    key: str
    name: str
    better: str


QUALITY = {
    "causal": Quality("bits_per_byte", "bits/byte", "lower"),
    "masked": Quality("loss", "masked loss", "lower"),
    "replaced": Quality("auc", "AUC", "higher"),
    "seq2seq": Quality("bleu", "BLEU", "higher"),
    "classes": Quality("accuracy", "accuracy", "higher"),
    "tags": Quality("f1", "F1", "higher"),
    "roles": Quality("f1", "F1", "higher"),
    "trees": Quality("las", "LAS", "higher"),
    "dialogues": Quality("perplexity", "reply perplexity", "lower"),
}
SCORED_AS_A_SHARE = ("classes", "tags", "roles", "trees")
