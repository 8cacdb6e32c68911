"""The part of a family's description that says how llama.cpp holds it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal


class Feature(Enum):
    """What only some of llama.cpp's architectures can do. The values are for messages."""

    WINDOW = "a sliding window"
    FREE_HEAD_SIZE = "heads that are together not as wide as the model"
    OWN_HEAD = "a head that is not tied to the embedding"
    ROPE_FACTORS = "this kind of RoPE scaling"
    LONG_ROPE = "LongRoPE"
    PARTIAL_ROPE = "partial RoPE"
    NO_ROPE = "no RoPE"
    ROPE_PATTERN = "this pattern of layers with and without RoPE"
    EXPERTS = "experts"
    RECURRENCE = "recurrent layers"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """One of llama.cpp's graphs, under its `general.architecture`."""

    name: str
    features: tuple[Feature, ...] = (Feature.OWN_HEAD,)
    biases: tuple[str, ...] = ()  # The tensors whose bias it reads.
    adjacent_rope: bool = False  # RoPE turns neighboring rows. In transformers they are half a head apart.
    fused: bool = False  # Fused matrices stay fused.
    needs_head: bool = False  # It does not fall back on the embedding.
    window_period: int | None = None  # Unless told otherwise, all layers but every nth slide.
    rope_period: int | None = None  # Every nth layer has no RoPE.
    rope_sections: bool = False  # It shares RoPE's dimensions out among time, height and width.
    sliding_head_size: bool = False  # Sliding layers have a head size of their own.
    shared_expert: bool = False  # Beside experts, the FFN's tensors are named as a shared expert's.
    sinks: bool = False  # It insists on attention sinks.
    needs_merges: bool = False  # Ollama tokenizes by them, whatever kind of vocabulary the file names.
    # At this depth it scales scores by (width/heads)^-½, and at any other by the head size.
    depth_with_wide_scale: int | None = None
    recurrence_marked_by: Literal["kv_heads", "list"] = "kv_heads"
    constants: Mapping[str, float] = field(default_factory=dict)  # Metadata, where the family gives none.


@dataclass(frozen=True)
class Stored:
    """A tensor that llama.cpp wants otherwise than under a new name."""

    name: str  # With its suffix.
    float32: bool = True
    # A convolution's is always [channels, taps].
    shape: Literal["same", "flat", "column", "by_group"] = "same"
    negative_exp: bool = False
    # Where value heads, which transformers groups by key head, are dealt out in turn. `last_rows` follow the
    # queries' and keys'.
    value_heads: Literal["rows", "last_rows", "columns"] | None = None


@dataclass(frozen=True, kw_only=True)
class Gguf:
    """The first of `architectures` that can hold a model is taken."""

    architectures: tuple[Architecture, ...]
    # Settings that llama.cpp takes for granted, with the values that agree.
    requires: Mapping[str, Sequence[Any]] = field(default_factory=lambda: {"hidden_act": ["silu"]})
    equal: tuple[tuple[str, str], ...] = ()  # Pairs of keys for which it has one setting.
    norm_eps_key: str = "rms_norm_eps"
    rms_norm: bool = True
    score_divisor_key: str | None = None  # Attention scores are divided by its root.
    rope_layers_key: str | None = None  # A list that is true where a layer has RoPE, or one value, "rope".
    # GGUF's keys, each with the config key that has its value, or with several to multiply.
    floats: Mapping[str, str] = field(default_factory=dict)
    integers: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    flags: Mapping[str, str] = field(default_factory=dict)
    # Beyond what the branches name, or in place of it: a module's new name, or how a tensor is stored.
    names: Mapping[str, str] = field(default_factory=dict)
    stored: Mapping[str, Stored] = field(default_factory=dict)


_LLAMA_BIASES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_LLAMA_FEATURES = (Feature.OWN_HEAD, Feature.FREE_HEAD_SIZE, Feature.ROPE_FACTORS, Feature.LONG_ROPE)
LLAMA = Architecture(name="llama", features=_LLAMA_FEATURES, biases=_LLAMA_BIASES, adjacent_rope=True)
# In this graph any layer may lack RoPE. It is Llama's once its sinks and multipliers are neutral.
LLAMA_WITH_PATTERNS = Architecture(
    name="granite_swa",
    features=(*_LLAMA_FEATURES, Feature.WINDOW, Feature.ROPE_PATTERN),
    biases=_LLAMA_BIASES,
    adjacent_rope=True,
    sinks=True,
    constants={"logit_scale": 1.0},
)
