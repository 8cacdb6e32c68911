"""The options of our one Transformer, whether it is a causal model, an encoder or both."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from parelm.core.config import Count, Fraction, Length, ProperFraction, Size
from parelm.layers.attention.multi_head import HeadShape
from parelm.layers.attention.positions import PositionsConfig
from parelm.models.base import ModelConfig

_USUAL_MAX_LENGTH = 512


class TransformerShape(ModelConfig):
    layers: Count = 4
    """The number of blocks."""
    width: Size = 128
    """The hidden size. Quantization needs a multiple of 32."""
    heads: Size = 4
    """The number of attention heads."""
    kv_heads: Size | None = None
    """The number of key and value heads. By default, `heads`."""
    head_size: Size | None = None
    """By default, `width` over `heads`."""
    bare_head: bool = False
    """One head whose values are as wide as the model, with no output projection, as in MEAD."""
    ffn_width: Size | None = None
    """By default 8/3 of `width`, rounded up to 32, or four times `width` without SwiGLU."""
    block: Literal["attention", "gmlp"] = "attention"
    """`gmlp` has a spatial gating unit in place of attention (Liu et al., 2021)."""
    toeplitz: bool = False
    """Whether gMLP's weights across positions depend only on distance."""
    positions: PositionsConfig = PositionsConfig()
    """The position encoding. By default `rotary`, none for gMLP, and for `electra` Shaw's, with the first three
    layers attending no further than 1, 4 and 32 tokens."""
    rope_base: PositiveFloat = 10_000.0
    """The base of RoPE's frequencies."""
    max_length: Length | None = None
    """The limit for learned positions and gMLP. By default, the recipe's longest context."""
    activation: Literal["swiglu", "gelu", "relu"] = "swiglu"
    """The FFN's."""
    norm: Literal["rms", "layer"] = "rms"
    """RMSNorm or LayerNorm."""
    norm_placement: Literal["pre", "post", "normed_residual"] = "pre"
    """x + f(norm(x)); norm(x + f(x)), with no final norm; or MEAD's default, norm(x) + f(norm(x))."""
    norm_eps: float = Field(1e-5, gt=0)
    """The norms' ε."""
    bias: bool = False
    """Whether the blocks' layers have biases."""
    head_bias: bool = False
    """Whether the output layer has one."""
    tie: bool = True
    """Whether the output layer shares the embedding."""
    dropout: ProperFraction = 0.0
    """On what each layer adds to the residual stream."""
    attention_dropout: ProperFraction = 0.0
    """On attention weights."""
    ffn_dropout: ProperFraction = 0.0
    """Inside the FFN."""
    layer_drop: Fraction = 0.0
    """The probability that a batch skips a block, without rescaling."""

    @model_validator(mode="before")
    @classmethod
    def _gmlp_needs_no_positions(cls, values: Any) -> Any:
        is_gmlp = isinstance(values, Mapping) and values.get("block") == "gmlp"
        return {"positions": "none", **values} if is_gmlp else values

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        positions = self.positions
        if positions.added == "sinusoidal" and self.width % 2:
            raise ValueError("sinusoidal positions need an even width")
        if self.block == "gmlp":
            if positions.kind not in ("none", "sinusoidal", "learned") or self.norm_placement != "pre":
                raise ValueError(
                    "a gmlp block has no attention: it takes absolute positions or none, and pre norms"
                )
            if self.chosen_ffn_width % 2:
                raise ValueError("a gmlp block halves its channels, so ffn_width must be even")
            return self
        if self.toeplitz:
            raise ValueError("'toeplitz' is for block: gmlp. Drop it")
        rotary = positions.kind == "rotary"
        if self.head_size is None and self.width % (2 * self.heads if rotary else self.heads):
            twice = "twice " if rotary else ""
            raise ValueError(f"width {self.width} must be a multiple of {twice}the {self.heads} heads")
        if rotary and self.chosen_head_size % 2:
            raise ValueError("rotary positions need an even head_size")
        if self.heads % (self.kv_heads or self.heads):
            raise ValueError(f"kv_heads {self.kv_heads} must divide the {self.heads} heads")
        if self.bare_head and self.heads > 1:
            raise ValueError("'bare_head' is a form of a single head, so set heads: 1")
        if isinstance(positions.k, list) and len(positions.k) != self.layers:
            raise ValueError(
                f"positions.k lists {len(positions.k)} values, for {self.layers} layers. Give one each"
            )
        return self

    @property
    def chosen_head_size(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def head_shape(self) -> HeadShape:
        size = self.chosen_head_size
        value_size = self.width if self.bare_head else size
        return HeadShape(self.heads, self.kv_heads or self.heads, size, value_size, not self.bare_head)

    @property
    def chosen_ffn_width(self) -> int:
        """SwiGLU has three matrices, so it is 8/3 of the width, rounded up to GGUF's block of 32."""
        gated = self.activation == "swiglu" and self.block == "attention"
        return self.ffn_width or (-(-self.width // 12) * 32 if gated else 4 * self.width)

    @property
    def chosen_max_length(self) -> int | None:
        limited = self.block == "gmlp" or self.positions.added == "learned"
        return self.max_length or (_USUAL_MAX_LENGTH if limited else None)

    def for_context(self, context: int) -> Self:
        if self.max_length is not None or self.chosen_max_length is None:
            return self
        return self.model_copy(update={"max_length": context})

    @property
    def unlike_llama(self) -> str | None:
        """The first key that departs from Llama's architecture."""
        keys = (
            "block",
            "positions",
            "activation",
            "norm",
            "norm_placement",
            "bias",
            "head_bias",
            "bare_head",
        )
        return next(
            (key for key in keys if getattr(self, key) != TransformerShape.model_fields[key].default), None
        )
