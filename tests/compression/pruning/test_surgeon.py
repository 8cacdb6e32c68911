import copy

import pytest
import torch

import parelm
from parelm.compression.base import MethodSetting
from parelm.compression.pruning.surgeon import SurgeonConfig, block_parameters
from parelm.core.clock import Clock
from parelm.core.errors import UserError
from parelm.data.batch import asking_everywhere
from parelm.models.surgery.backbone import Backbone

from support import encoders, tiny


def batch_for(model, seed, rows=64):
    ids = torch.randint(5, model.vocab_size, (rows, 16), generator=torch.Generator().manual_seed(seed))
    return asking_everywhere(model.task, ids)


@torch.no_grad()
def outputs(model):
    return model.logits(batch_for(model, seed=9))["logits"]


def cut(model, **settings):
    setting = MethodSetting(Clock(0), None, lambda _: (batch_for(model, seed) for seed in range(3)))
    SurgeonConfig(**settings).apply(model, setting)
    return model


@pytest.mark.sweep
@pytest.mark.parametrize("family", encoders.FAMILIES)
def test_what_adds_nothing_goes_first_and_the_model_reloads(family, tmp_path):
    bundle = parelm.load(encoders.checkpoint(tmp_path / "model", "tags", family))
    backbone = Backbone(bundle.model)
    first, _, last = backbone.blocks
    backbone.output_projections(first)[1].weight.data[:, ::2] = 0
    backbone.output_projections(last)[0].weight.data[:, :32] *= not backbone.can_remove_heads
    dead = 64 * 64 * (3 if family == "modernbert" else 2) + 4 * 32 * 64 * backbone.can_remove_heads
    before = outputs(bundle.model)
    cut(bundle.model, keep=1 - (dead - 1) / block_parameters(backbone))
    heads = 1 if backbone.can_remove_heads else 2
    assert [backbone.shape(block)[::2] for block in backbone.blocks] == [(2, 64), (2, 128), (heads, 128)]
    assert (outputs(bundle.model) - before).std() < 0.02 * before.std()
    assert torch.equal(outputs(parelm.load(bundle.save(tmp_path / "cut")).model), outputs(bundle.model))


@pytest.mark.sweep
@pytest.mark.parametrize("task", ["classes", "label_sets", "rankings", "embeddings"])
def test_a_channel_that_others_can_stand_in_for_goes_although_it_is_large(task, tmp_path):
    model = parelm.load(encoders.checkpoint(tmp_path / "model", task)).model
    backbone, original = Backbone(model), copy.deepcopy(model)
    for block in (backbone.blocks[1], Backbone(original).blocks[1]):
        up = block.intermediate.dense
        up.weight.data[8:], up.bias.data[8:] = up.weight[:8].repeat(15, 1), up.bias[:8].repeat(15)
    for block in (backbone.blocks[2], Backbone(original).blocks[2]):
        # Else the last block matters too little.
        block.output.dense.weight.data *= 3
    cut(model, keep=1 - (32 * 128 - 1) / block_parameters(backbone), refit=False)
    assert [backbone.shape(block).ffn_width for block in backbone.blocks] == [128, 96, 128]
    assert (outputs(model) - outputs(original)).std() < 0.05 * outputs(original).std(0).mean()


def test_a_block_that_does_little_goes_whole_and_the_share_holds(tmp_path):
    model = parelm.load(encoders.checkpoint(tmp_path / "model", "tags", "modernbert")).model
    backbone = Backbone(model)
    first, idle, last = backbone.blocks
    for layer in backbone.output_projections(idle):
        layer.weight.data *= 1e-3
    whole = block_parameters(backbone)
    cut(model, keep=0.6)
    assert backbone.blocks == [first, last]
    assert 0.5 * whole < block_parameters(backbone) <= 0.6 * whole


def test_too_small_a_share_and_a_language_model_are_refused(tmp_path):
    with pytest.raises(UserError, match="keep must be at least"):
        SurgeonConfig(keep=0.01).rehearse(parelm.load(encoders.checkpoint(tmp_path / "model", "tags")).model)
    with pytest.raises(UserError, match="use structured"):
        SurgeonConfig().rehearse(tiny.model())
