import copy

import numpy as np
import pytest
import torch
from torch.nn.utils import parametrize

import parelm
from parelm.core.errors import UserError
from parelm.data.batch import Batch
from parelm.models.weights import weights_of
from parelm.training.preconditioning import measure_whitenings

from support import killing, tiny, training


def batches(count=12):
    return [tiny.batch(rows=4, length=16, seed=seed) for seed in range(count)]


def as_matrix(whitening):
    return torch.eye(len(whitening.directions)) - whitening.directions @ whitening.shrinkage


def lopsided(family="own"):
    """As in a trained model, all tokens share a large direction."""
    model = tiny.model(family)
    with torch.no_grad():
        table = model.input_table().weight
        table += 3 * table.std() * torch.randn(table.shape[1], generator=torch.Generator().manual_seed(1))
    return model


def test_the_leading_directions_are_brought_down_to_the_next_and_the_rest_stay():
    model, seen = lopsided(), []
    found = {weight.name: whitening for weight, whitening in measure_whitenings(model, batches(), 3)}
    with model.blocks[1].ffn.up.register_forward_pre_hook(lambda _, x: seen.append(x[0].flatten(0, 1))):
        for batch in batches():
            model.read(batch)
    inputs = torch.cat(seen).detach()
    before, after = (
        np.linalg.svd(x.numpy(), compute_uv=False)
        for x in (inputs, inputs @ as_matrix(found["blocks.1.ffn.up.weight"]))
    )
    assert before[0] > 2 * before[3]
    np.testing.assert_allclose(after, np.minimum(before, before[3]), rtol=0.05)


class Times(torch.nn.Module):
    def __init__(self, matrix, transposed):
        super().__init__()
        self.matrix, self.transposed = matrix, transposed

    def forward(self, weight):
        return self.matrix @ weight if self.transposed else weight @ self.matrix

    def right_inverse(self, weight):
        return Times(self.matrix.inverse(), self.transposed)(weight)


@pytest.mark.parametrize("family", ["own", "gpt2"])
def test_it_equals_training_a_reparametrized_model(family):
    model = lopsided(family)
    twin, optimizer = copy.deepcopy(model), {"kind": "sgd", "lr": 0.5, "weight_decay": 0}
    settings = {"optimizer": optimizer, "steps": 5, "methods": ["freeze"], "clip": 0.1}
    trainer, plain = training.trainer(model, precondition=2, **settings), copy.deepcopy(model)
    for weight, whitening in trainer._preconditioner._layers:
        layer = twin.get_submodule(weight.name.removesuffix(".weight"))
        parametrize.register_parametrization(layer, "weight", Times(as_matrix(whitening), weight.transposed))
    for loop in (trainer, training.trainer(twin, **settings), training.trainer(plain, **settings)):
        torch.manual_seed(0)
        list(loop.steps())
    ours, wanted, unlike = (one.eval()(tiny.batch().inputs).hidden for one in (model, twin, plain))
    assert (ours - wanted).norm() < 0.01 * (ours - unlike).norm()


def test_inputs_of_low_rank_do_not_stop_a_layer():
    one_token = torch.full((4, 16), 7)
    for _, whitening in measure_whitenings(tiny.model(), [Batch(one_token, one_token)], 4):
        assert torch.linalg.svdvals(as_matrix(whitening)).min() > 0.03
        assert torch.linalg.svdvals(as_matrix(whitening)).max() < 1.01


@pytest.mark.parametrize(
    "method",
    [{"kind": "gradual_magnitude", "sparsity": 0.5, "end": 3}, {"kind": "gptq", "bits": 4, "tokens": 500}],
)
def test_masks_and_grids_hold(method):
    model = lopsided()
    trainer = training.trainer(model, precondition=2, methods=[method], steps=8)
    list(trainer.steps())
    matrix = weights_of(model)["blocks.0.ffn.up.weight"].matrix
    if method["kind"] == "gradual_magnitude":
        assert (matrix == 0).float().mean() == pytest.approx(0.5, abs=0.1)
    else:
        assert max(len(row.unique()) for row in matrix) <= 16


def test_measuring_leaves_the_random_numbers_alone():
    model = tiny.model()
    state = torch.get_rng_state()
    measure_whitenings(model, batches(1), 2)
    assert torch.equal(state, torch.get_rng_state())


def test_a_stage_with_no_linear_layer_to_train_is_refused():
    with pytest.raises(UserError, match="there is none"):
        training.trainer(tiny.model(), precondition=2, methods=["lora"])


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(text, tmp_path):
    keys = {"precondition": 2, "short_windows": "75%", "optimizer": {"kind": "adamw", "relative": True}}
    recipe = tiny.recipe(steps=30, **keys) | {"checkpoint": {"every": 3}}
    parelm.train(recipe, data=text, out=tmp_path / "unbroken")
    assert not killing.train_until(45, recipe, text, tmp_path / "killed")
    assert list(tmp_path.glob("killed/checkpoints/stage-*"))
    parelm.train(recipe, data=text, out=tmp_path / "killed")
    assert tiny.same_tensors(*(tiny.stored_weights(tmp_path / name) for name in ("killed", "unbroken")))
