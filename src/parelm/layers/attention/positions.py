"""The ways to tell a Transformer where its tokens are. An offset is a key's position less its query's."""

import math
from abc import ABC, abstractmethod
from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor, nn

from parelm.core.config import KindConfig

_KEYS_OF = {"shaw": ("k", "values", "window"), "t5": ("buckets", "max_distance", "two_way")}


class PositionsConfig(KindConfig):
    kind: Literal["rotary", "none", "sinusoidal", "learned", "shaw", "t5", "alibi"] = "rotary"
    """`shaw` has relative key vectors (Shaw et al., 2018), `t5` a bucketed attention bias (Raffel et al., 2020),
    and `alibi` a penalty on distance (Press et al., 2022)."""
    k: NonNegativeInt | list[NonNegativeInt] = 8
    """For `shaw`, the farthest offset with a vector of its own, or one for each layer. 0 is none."""
    values: bool = False
    """For `shaw`, whether vectors are added to the values too."""
    window: bool = False
    """For `shaw`, whether attention ends at `k`."""
    buckets: int = Field(32, ge=4, multiple_of=4)
    """For `t5`, the number of buckets."""
    max_distance: int = 128
    """For `t5`, distances from about here on share the last bucket."""
    two_way: bool | None = None
    """For `t5`, whether half of the buckets are for later keys. By default, only in an encoder."""
    in_source: bool = False
    """Whether cross-attention uses relative positions too."""
    absolute: Literal["learned", "sinusoidal"] | None = None
    """Positions that are added to the embeddings, beside relative ones."""

    @property
    def added(self) -> str | None:
        """The kind that is added to the embeddings, if any is."""
        return self.kind if self.kind in ("learned", "sinusoidal") else self.absolute

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.absolute is not None and self.kind not in ("shaw", "t5", "alibi"):
            raise ValueError("'absolute' goes with shaw, t5 or alibi positions. Alone, give it as the kind")
        for kind, keys in _KEYS_OF.items():
            for key in keys:
                if kind != self.kind and getattr(self, key) != PositionsConfig.model_fields[key].default:
                    raise ValueError(f"'{key}' is a key of {kind} positions, not of {self.kind}. Drop it")
        if self.max_distance <= self.buckets // 2:
            raise ValueError("max_distance must be more than half of the buckets")
        if self.in_source and self.kind not in ("shaw", "t5", "alibi"):
            raise ValueError("'in_source' is for shaw, t5 and alibi positions. Drop it")
        return self

    def relative(self, layer: int, heads: int, sizes: tuple[int, int], causal: bool) -> "Relative | None":
        """`sizes` are those of a head's keys and values."""
        if self.kind == "t5":
            bidirectional = not causal if self.two_way is None else self.two_way
            return BucketBias(heads, self.buckets, self.max_distance, bidirectional)
        if self.kind == "alibi":
            return LinearBias(heads)
        if self.kind == "shaw" and (k := self.k if isinstance(self.k, int) else self.k[layer]):
            return OffsetVectors(k, sizes[0], sizes[1] if self.values else None, self.window)
        return None


def rotary_angles(start: int, length: int, head_size: int, base: float, device: torch.device) -> Tensor:
    """[2, length, head_size]: cosines, then sines with the sign that `rotate` needs."""
    angles = torch.outer(
        torch.arange(start, start + length, device=device).float(), frequencies(head_size, base, device)
    )
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])


def frequencies(size: int, base: float = 10_000.0, device: torch.device | None = None) -> Tensor:
    return 1 / base ** (torch.arange(0, size, 2, device=device).float() / size)


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Turn channel i together with channel i + size/2, as Hugging Face's Llama does."""
    cos, sin = angles.to(heads.dtype)
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), sin)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[length, width]: sines in the even channels and cosines in the odd."""
    angles = torch.outer(positions.float(), frequencies(width, device=positions.device))
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def t5_buckets(offsets: Tensor, buckets: int, max_distance: int, bidirectional: bool) -> Tensor:
    """Near distances have a bucket each, and far ones share buckets that widen geometrically."""
    count = buckets // 2 if bidirectional else buckets
    distances, exact = offsets.abs() if bidirectional else (-offsets).clamp_min(0), count // 2
    far = exact + ((distances.clamp_min(1) / exact).log() / math.log(max_distance / exact) * exact).long()
    found = torch.where(distances < exact, distances, far.clamp_max(count - 1))
    return found + count * (offsets > 0) if bidirectional else found


def alibi_slopes(heads: int) -> list[float]:
    power = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return [2 ** (-4 * step / power) for step in steps]


class Relative(nn.Module, ABC):
    """A scheme that works inside attention. `offsets` is [queries, keys]."""

    reach: int | None = None  # The farthest offset that is attended to.

    @abstractmethod
    def forward(self, query: Tensor, offsets: Tensor) -> Tensor:
        """What to add to the scaled scores, [rows or 1, heads, queries, keys]."""


class BucketBias(Relative):
    """T5's (Raffel et al., 2020): a learned number for each head and bucket."""

    def __init__(self, heads: int, buckets: int, max_distance: int, bidirectional: bool) -> None:
        super().__init__()
        self.max_distance, self.two_way = max_distance, bidirectional
        self.table = nn.Parameter(torch.zeros(heads, buckets))

    def forward(self, query: Tensor, offsets: Tensor) -> Tensor:
        return self.table[None, :, t5_buckets(offsets, self.table.shape[1], self.max_distance, self.two_way)]


class LinearBias(Relative):
    """ALiBi (Press et al., 2022): each head loses interest with distance, at a fixed rate of its own."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.slopes = alibi_slopes(heads)

    def forward(self, query: Tensor, offsets: Tensor) -> Tensor:
        return -torch.tensor(self.slopes, device=query.device).view(1, -1, 1, 1) * offsets.abs()


class OffsetVectors(Relative):
    """Shaw et al., 2018: a learned vector for each offset up to k, added to the keys and perhaps the values."""

    def __init__(self, k: int, key_size: int, value_size: int | None, window: bool) -> None:
        super().__init__()
        self.k, self.reach = k, k if window else None
        self.keys = nn.Parameter(0.02 * torch.randn(2 * k + 1, key_size))
        self.values = None if value_size is None else nn.Parameter(0.02 * torch.randn(2 * k + 1, value_size))

    def rows(self, offsets: Tensor) -> Tensor:
        return offsets.clamp(-self.k, self.k) + self.k

    def forward(self, query: Tensor, offsets: Tensor) -> Tensor:
        by_offset = query @ self.keys.T * query.shape[-1] ** -0.5
        return by_offset.gather(-1, self.rows(offsets).expand(*query.shape[:2], -1, -1))

    def mixed_values(self, weights: Tensor, offsets: Tensor) -> Tensor:
        assert self.values is not None
        totals = weights.new_zeros(*weights.shape[:-1], len(self.values))
        return totals.scatter_add(-1, self.rows(offsets).expand_as(weights), weights) @ self.values
