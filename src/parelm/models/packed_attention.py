"""Attention over packed chats in transformers' models. Only attention sees rows, and no other layer sees padding."""

import functools
from typing import Any

import torch
from torch import Tensor

from parelm.data.chat.packing import Packing

_NAME = "parelm_sdpa"
# Up to this length, plain products train in bf16 two to five times as fast as the CPU's flash attention.
_LONGEST_PLAIN_ROW = 256


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    packing: Packing | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [rows, heads, length, size], and gives [rows, length, heads, size]."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if packing is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    query, key, value = (
        packing.unpacked(part.transpose(1, 2)).transpose(1, 2) for part in (query, key, value)
    )
    trains_in_bf16 = value.is_cpu and value.dtype == torch.bfloat16 and value.requires_grad
    if trains_in_bf16 and query.shape[2] <= _LONGEST_PLAIN_ROW and not options.get("dropout"):
        return packing.packed(plain_attention(query, key, value, options.get("scaling"))), None
    return packing.packed(sdpa_attention_forward(module, query, key, value, None, **options)[0]), None


def plain_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Causal, with the shapes of `_attend`. The queries that share a key head go through one product."""
    rows, heads, length, size = query.shape
    groups = rows * key.shape[1]
    future = value.new_full((length, length), -torch.inf).triu(1).repeat(heads // key.shape[1], 1)
    query, key, value = (
        part.to(value.dtype).reshape(groups, -1, part.shape[3]) for part in (query, key, value)
    )
    weights = torch.baddbmm(future, query, key.mT, alpha=scale or size**-0.5).softmax(-1)
    return (weights @ value).view(rows, heads, length, -1).transpose(1, 2)


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])


def can_attend_packed(config: Any) -> bool:
    return config._attn_implementation in ("sdpa", _NAME)


def attend_packed(config: Any) -> None:
    """For good, as activation checkpointing runs a block again later. Given no `packing`, it is plain SDPA."""
    _register()
    config._attn_implementation = _NAME
