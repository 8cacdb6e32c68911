"""What a family file says: where a model keeps its parts, and what it does beyond the plain shape.

Paths are those of transformers' modules. A branch's are relative to its block. A `key` is one of config.json.
"""

from dataclasses import dataclass
from typing import Literal

from parelm.models.families.gguf import Gguf


@dataclass(frozen=True, kw_only=True)
class Branch:
    """One addition to the residual stream. A block has the branch if it has its `module`."""

    module: str
    inputs: tuple[str, ...]  # The linear layers that read the stream.
    output: str  # The linear layer that writes it.
    norm_before: str | None = None
    norm_after: str | None = None  # Of the branch's output, before it is added, as in Gemma.
    norm_of_sum: str | None = None  # As in BERT.


@dataclass(frozen=True, kw_only=True)
class Attention(Branch):
    """`inputs` are the queries, keys and values, or one layer whose rows hold all three."""

    fused_by_head: bool = False  # Each head's query, key and value rows lie together.
    qk_norms: tuple[str, ...] = ()
    norms_span_heads: bool = False  # Then every head affects the others, and none can be removed.
    # Whether it obeys `sliding_window`, in the layers that `layer_types` names or in all.
    slides: bool = False
    # The config's `head_dim` is free, so that it can state fewer heads than the width would give.
    free_head_size: bool = False
    reads_head_count: bool = False  # From the config, on every call.
    shared_bias: bool = False  # All blocks add one position bias to each head, so no block can lose a head.


@dataclass(frozen=True, kw_only=True)
class FeedForward(Branch):
    """`inputs` are the gate, if there is one, and the up projection."""

    fused: bool = False  # One layer holds the gate's rows and then the up projection's.
    output_gate: str | None = None  # It scales the output, token by token.
    width_key: str = "intermediate_size"


@dataclass(frozen=True, kw_only=True)
class Experts:
    """They join the FFN's branch, or stand in for it."""

    module: str  # It stacks them, as `gate_up_proj` and `down_proj` [experts, outputs, inputs].
    router: str
    count_key: str


@dataclass(frozen=True, kw_only=True)
class Logits:
    """The keys of what is done to the head's output."""

    multiplier: str | None = None
    divisor: str | None = None
    cap: str | None = None  # c·tanh(logits/c).


# What most families call them. Loading checks the outcome, so a family with no file may be tried with these.
USUAL_LOGITS = Logits(multiplier="logit_scale", divisor="logits_scaling", cap="final_logit_softcapping")


@dataclass(frozen=True, kw_only=True)
class TaskHead:
    """The layers that transformers' class for a task puts after an encoder's last block, in order."""

    pooling: Literal["first"] | None = None
    pooling_key: str | None = None
    dense: str | None = None
    activation: str | None = None
    activation_key: str | None = None
    norm: str | None = None
    output: str = "classifier"


@dataclass(frozen=True, kw_only=True)
class Family:
    title: str  # As the manual lists it.
    model_types: tuple[str, ...]
    embedding: str = "model.embed_tokens"
    per_layer_embedding: str | None = None  # A second one with a row for each token.
    blocks: str = "model.layers"
    final_norm: str | None = "model.norm"
    before_head: tuple[str, ...] = ()  # An encoder's dense layer and norm.
    head: str = "lm_head"
    attention: Attention
    recurrence: Branch | None = None  # A recurrent or convolution layer, where a block has no attention.
    ffn: FeedForward
    experts: Experts | None = None
    gain_offset: float = 0.0  # Norms multiply by this plus their weight.
    branch_scale_key: str | None = None  # Each branch is multiplied by it.
    logits: Logits = Logits()
    vocabulary_keys: tuple[str, ...] = ("vocab_size",)
    per_layer_keys: tuple[str, ...] = ("layer_types",)  # Lists with an entry for each block.
    # Whether some of its models have just attention and one FFN, and so can be cut.
    can_be_plain: bool = True
    blocks_share_state: bool = False  # Then a block cannot be refitted or removed by itself.
    first_block_stays: bool = False  # It has other layers than the rest, so none can take its place.
    sequence_head: TaskHead | None = None  # Of `...ForSequenceClassification`.
    token_head: TaskHead | None = None  # Of `...ForTokenClassification`.
    gguf: Gguf | None = None
    onnx: Literal["llama", "gpt2", "bert", "roberta"] | None = None  # The graph that computes it.
