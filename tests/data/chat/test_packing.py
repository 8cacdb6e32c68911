"""A packed batch gives each chat the states and gradients that it has alone."""

import pytest
import torch

import parelm
from parelm.data.batch import IGNORED, Batch, padded
from parelm.data.chat.packing import in_passes
from parelm.models.blocks import blocks_of, outputs_of
from parelm.models.packed_attention import plain_attention
from parelm.objectives.cross_entropy import label_loss

from support import families

ROWS = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 7], [5, 6, 7, 20, 21], [5, 6, 30, 31, 32, 33]]


def batch_of(rows):
    inputs, present = padded(rows, 0)
    return Batch(inputs, padded([[*row[1:], 1] for row in rows], IGNORED)[0], present=present, packable=True)


def loss_and_gradient(model, batches):
    loss = sum(label_loss(model, model.read(batch), batch.targets) for batch in batches)
    return loss, torch.autograd.grad(loss, model.input_table().weight)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", families.DECODERS)
def test_chats_do_not_see_each_other_in_any_family(model_type, tmp_path):
    model = parelm.load(families.checkpoint(tmp_path, model_type)[0]).model
    for rows in (ROWS, [row * 3 for row in ROWS]):  # The second passes any sliding window.
        alone = loss_and_gradient(model, [batch_of([row]) for row in rows])
        torch.testing.assert_close(loss_and_gradient(model, [batch_of(rows)]), alone, atol=2e-3, rtol=2e-3)
    with outputs_of(blocks_of(model)[:1]) as states:
        model.read(batch_of(ROWS))
    # Gemma 2 caps its attention scores, which SDPA cannot.
    packs = model.family.recurrence is None and model_type != "gemma2"
    assert states[0].shape[:2] == ((1, 15) if packs else (4, 7))


def test_passes_hold_every_row_once_and_keep_to_their_size():
    parts = list(in_passes(batch_of(ROWS), tokens=7))
    rows = [
        [row[real].tolist() for row, real in zip(part.inputs, part.present, strict=True)] for part in parts
    ]
    assert rows == [[ROWS[1], ROWS[2]], [ROWS[3]], [ROWS[0]]]
    assert sum(part.scored_tokens for part in parts) == batch_of(ROWS).scored_tokens


def test_plain_attention_with_groups_is_pytorchs():
    query, key, value = torch.randn(2, 6, 5, 4), torch.randn(2, 2, 5, 4), torch.randn(2, 2, 5, 4)
    wanted = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(plain_attention(query, key, value, None), wanted.transpose(1, 2))
