"""Packs a batch of chats into one sequence with no padding, and with their common opening only once."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from parelm.data.batch import Batch, real_tokens

# On a CPU a longer pass is no faster, and only holds more activations.
CPU_PASS_TOKENS = 512


def shared_opening(batch: Batch) -> int:
    """The tokens with which all rows begin, such as a system prompt. Their states are the same in every row."""
    alike = (batch.inputs == batch.inputs[:1]) & real_tokens(batch.inputs, batch.present)
    return int(alike.all(0).long().cumprod(0).sum())


class Packing:
    """Maps between [rows, length, ...] and [1, packed tokens, ...]."""

    def __init__(self, batch: Batch) -> None:
        shared, kept = shared_opening(batch), real_tokens(batch.inputs, batch.present).clone()
        kept[1:, :shared] = False
        self._kept = kept.flatten().nonzero()[:, 0]
        # Padding points at its row's last token. Attention is causal, so nothing reads it.
        self._places = kept.flatten().cumsum(0).view_as(kept) - 1
        self._places[:, :shared] = self._places[0, :shared].clone()
        self.positions = (self._kept % kept.shape[1])[None]

    def packed(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1).index_select(0, self._kept)[None]

    def unpacked(self, sequence: Tensor) -> Tensor:
        return sequence.squeeze(0).index_select(0, self._places.flatten()).unflatten(0, self._places.shape)


def in_rows(hidden: Tensor, batch: Batch) -> Tensor:
    """A block's states for this batch as [rows, length, width], whether or not the model packed it."""
    return hidden if len(hidden) >= len(batch.inputs) else Packing(batch).unpacked(hidden)


def in_passes(batch: Batch, tokens: int = CPU_PASS_TOKENS) -> Iterator[Batch]:
    """Its rows in groups of like length, each of about so many packed tokens at most."""
    lengths, order = real_tokens(batch.inputs, batch.present).sum(1).sort(stable=True)
    shared = shared_opening(batch)
    groups: list[list[int]] = [[]]
    held = shared
    for row, length in zip(order.tolist(), lengths.tolist(), strict=True):
        if groups[-1] and held + length - shared > tokens:
            groups.append([])
            held = shared
        groups[-1].append(row)
        held += length - shared
    for group in groups:
        present = real_tokens(batch.inputs, batch.present)[group]
        rows, longest = torch.tensor(group), int(present.sum(1).max())
        yield replace(
            batch,
            inputs=batch.inputs[rows, :longest],
            targets=batch.targets[rows, :longest],
            present=present[:, :longest],
        )
