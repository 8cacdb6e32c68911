"""Attention over packed chats in transformers' models. Only attention sees rows, and no other layer sees padding."""

import functools
from typing import Any

from torch import Tensor

from parelm.data.chat.packing import Packing

_NAME = "parelm_sdpa"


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
    return packing.packed(sdpa_attention_forward(module, query, key, value, None, **options)[0]), None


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
