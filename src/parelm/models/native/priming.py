"""Starts a new causal Transformer with two things that it would spend its first millions of tokens on.

Its embedding matrix holds which tokens follow which. Its first two blocks hold an induction circuit
(Olsson et al., 2022): one head notes the token before each position, and others find where the present token was
noted, and copy what is there. Only the starting weights differ, so the model is still a Llama.

They are written for a stream of three parts: a constant channel, the token's channels, and those for the note.
"""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from parelm.core.group import ALONE, Group
from parelm.data.neighbors import neighbor_vectors
from parelm.data.stores.id_files import Ids
from parelm.layers.attention.multi_head import Attention
from parelm.layers.attention.positions import frequencies
from parelm.models.base import LanguageModel
from parelm.models.native.transformer import Transformer

_SCALE = 0.4  # Of the embeddings' values. Smaller ones would be overwritten by the first steps.
_NOISE = 0.1  # Parts tokens that have the same neighbors.
_CONSTANT = 0.5  # Relative to the length of a row.
_LOGIT_SPREAD = 1.6
_FARTHEST_COPY = 256  # Tokens. To reach farther would leave too few channels that hardly turn.
_SLOWEST_NOTING = 0.05  # Radians a position.
_NOTING_MARGIN, _MATCHING_MARGIN = 3.5, 5.8  # Attention logits, by which the right position leads.
_NOTE_GAIN = 1.4
_FADED = 0.1  # What is left of the random weights of a head in the circuit.


def can_prime(model: LanguageModel) -> TypeGuard[Transformer]:
    return isinstance(model, Transformer) and model.task == "causal" and model.config.unlike_llama is None


@torch.no_grad()
def prime(model: Transformer, text: Ids, context: int, group: Group = ALONE) -> None:
    config, width, embeddings = model.config, model.width, model.embedding.weight
    turns = frequencies(config.chosen_head_size, config.rope_base)
    still = (
        (turns * min(context, _FARTHEST_COPY) < 1).nonzero()[:, 0].flip(0)[: width // 8 * (config.layers > 1)]
    )
    still = torch.cat([still, still + len(turns)])  # A head's channels that can match tokens at any distance.
    own, note = slice(1, width - len(still)), slice(width - len(still), width)
    # With these as the last norm's gains, a tied head predicts a token's neighbors, and not the token itself.
    signs = 1 - 2 * (torch.arange(width) % 2).float()

    embeddings.normal_(std=_NOISE * _SCALE)
    pairs = (own.stop - own.start) // 2
    leading, following = group.on_rank_zero(lambda: neighbor_vectors(text, model.vocab_size, pairs))
    mixed = torch.stack([leading - following, leading + following], 2).flatten(1)
    embeddings[:, 1 : 1 + 2 * pairs] += mixed * _SCALE * (pairs / 2) ** 0.5
    embeddings[:, 0] = _CONSTANT * _SCALE * width**0.5
    model.final_norm.get_parameter("weight").copy_(signs * _LOGIT_SPREAD / _SCALE / width**0.5)

    attentions: list[Any] = [block.attention for block in model.blocks]
    if len(still):
        sketch = _orthogonal(own.stop - own.start)[: len(still)]  # All that a note says of a token.
        _note_the_token_before(attentions[0], turns, sketch, own, note)
        _copy_what_followed(attentions[1], still, sketch, own, note, signs)
    _spread_over_channels(embeddings, attentions[:2])
    if model.head is not None:
        model.head.weight.copy_(embeddings)


def _orthogonal(size: int) -> Tensor:
    return torch.linalg.qr(torch.randn(size, size)).Q


def _head(attention: Attention, group: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views of the matrices of a key head and the first query head that reads it, with the random scores faded."""
    size, layers = attention.head_size, (attention.query, attention.key, attention.value)
    queries, keys, values = (layer.weight.split(size) for layer in layers)
    head = group * len(queries) // len(keys)
    out = attention.out.get_parameter("weight").split(size, 1)[head]
    return queries[head].mul_(_FADED), keys[group].mul_(_FADED), values[group], out


def _note_the_token_before(
    attention: Attention, turns: Tensor, sketch: Tensor, own: slice, note: slice
) -> None:
    """Its keys are its queries turned one position on, and both read only the constant."""
    query, key, value, out = _head(attention, 0)
    turns, half = turns[turns > _SLOWEST_NOTING], len(turns)
    constant = _CONSTANT * (query.shape[1] / (1 + _CONSTANT**2)) ** 0.5  # Once it is normalized.
    gain = (_NOTING_MARGIN * attention.head_size**0.5 / (1 - turns.cos()).sum()).sqrt() / constant
    query[: len(turns), 0] = gain
    key[: len(turns), 0], key[half : half + len(turns), 0] = gain * turns.cos(), gain * turns.sin()
    value[: len(sketch)] = 0
    value[: len(sketch), own] = sketch
    out[note, : len(sketch)] = torch.eye(len(sketch)) * _NOTE_GAIN * _SCALE


def _copy_what_followed(
    attention: Attention, still: Tensor, sketch: Tensor, own: slice, note: slice, signs: Tensor
) -> None:
    """Half of the heads do it, each for its own run of the token's channels."""
    size = attention.head_size
    gain, groups = (_MATCHING_MARGIN * size**0.5 / len(still)) ** 0.5, attention.key.out_features // size
    for group, channels in enumerate(torch.arange(own.start, own.stop).split(size)[: max(1, groups // 2)]):
        (query, key, value, out), rows = _head(attention, group), torch.arange(len(channels))
        query[still, own], key[still, note] = gain * sketch, gain * torch.eye(len(still))
        value[rows] = 0
        value[rows, channels], out[channels, rows] = 1, signs[channels] * _SCALE


def _spread_over_channels(embeddings: Tensor, attentions: list[Attention]) -> None:
    """A few large channels would quantize badly. Turning those of like sign among themselves changes no output."""
    turn = torch.zeros(embeddings.shape[1], embeddings.shape[1])
    for first in (0, 1):
        turn[first::2, first::2] = _orthogonal(len(turn[first::2]))
    embeddings.copy_(embeddings @ turn)
    for attention in attentions:
        for layer in (attention.query, attention.key, attention.value):
            layer.weight.copy_(layer.weight @ turn)
        out = attention.out.get_parameter("weight")
        out.copy_(turn.T @ out)
