"""Masked and paired losses, label smoothing, and replaced-token detection."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from parelm.compression.base import Method
from parelm.data.batch import IGNORED, Batch
from parelm.objectives.cross_entropy import Labels, smoothed_with_gradient
from parelm.objectives.electra import ReplacedTokens
from parelm.training.precision import Precision
from parelm.training.update import Backpropagation

from support import tiny, training


def masked_batch(rows=6):
    """Id 49 is the mask. The first position shows a random token in its place, and the second is kept."""
    ids = torch.randint(1, 40, (rows, 10), generator=torch.Generator().manual_seed(0))
    selected = torch.zeros_like(ids, dtype=torch.bool)
    selected[:, :2] = selected[::2, 4] = True
    inputs = ids.masked_fill(selected, 49)
    inputs[:, 0], inputs[:, 1] = 45, ids[:, 1]
    return Batch(inputs, ids.masked_fill(~selected, IGNORED), noise=torch.rand(rows, 10))


def with_padding(batch):
    def wider(tensor, filler):
        return None if tensor is None else functional.pad(tensor, (0, 3), value=filler)

    present = wider(torch.ones_like(batch.inputs, dtype=torch.bool), False)
    parts = {"source": wider(batch.source, 7), "source_present": present} if batch.source is not None else {}
    return Batch(
        wider(batch.inputs, 7),
        wider(batch.targets, IGNORED),
        present=present,
        noise=wider(batch.noise, 0),
        **parts,
    )


def step(model, objective, *batches):
    model.zero_grad()
    values = Backpropagation(model, objective, Method(), Precision("fp32", training.CPU))(batches)
    return {name: float(value) for name, value in values.items()}, training.gradients(model)


def test_the_masked_loss_is_the_mean_over_the_selected_positions():
    model, batch = tiny.model("encoder"), masked_batch()
    expected = functional.cross_entropy(model.head(model(batch.inputs).hidden).mT, batch.targets)
    assert step(model, Labels(), batch)[0]["loss"] == pytest.approx(expected.item())


@pytest.mark.parametrize("family", ["encoder", "electra", "encoder_decoder", "bert", "t5"])
def test_padding_and_splitting_change_neither_the_loss_nor_the_gradient(family):
    model, batch = tiny.model(family), masked_batch()
    objective = ReplacedTokens(Labels()) if family == "electra" else Labels(0.1, pad_id=0)
    if model.task == "seq2seq":
        batch = replace(batch, source=batch.inputs.flip(1))
    values, gradient = step(model, objective, batch)
    for batches in (
        [with_padding(batch)],
        [batch.part(0, 6), *batch.rows()[1:2], batch.part(1, 3), batch.part(2, 3)],
    ):
        other_values, other_gradient = step(model, objective, *batches)
        assert other_values == pytest.approx(values, rel=1e-5)
        assert torch.allclose(other_gradient, gradient, atol=1e-5 * float(gradient.abs().max().clamp_min(1)))


@pytest.mark.parametrize("pad_id", [None, 0])
def test_smoothing_is_the_divergence_from_the_smoothed_target(pad_id):
    logits, targets = (
        torch.randn(5, 9, dtype=torch.float64, requires_grad=True),
        torch.tensor([1, 2, 8, 3, 3]),
    )
    wanted = torch.full((5, 9), 0.2 / (8 if pad_id is None else 7), dtype=torch.float64).scatter(
        1, targets[:, None], 0.8
    )
    if pad_id is not None:
        wanted[:, pad_id] = 0
    expected = functional.kl_div(logits.log_softmax(-1), wanted, reduction="sum")
    sums, gradient = smoothed_with_gradient(logits.detach().clone(), targets, 0.2, pad_id)
    assert sums.tolist() == pytest.approx(
        [expected.item(), functional.cross_entropy(logits, targets, reduction="sum").item()]
    )
    assert torch.allclose(gradient, torch.autograd.grad(expected, logits)[0])
    assert smoothed_with_gradient(wanted.log().clamp_min(-99), targets, 0.2, pad_id)[0][0] == pytest.approx(
        0, abs=1e-9
    )


@pytest.mark.parametrize("family", ["encoder", "electra"])
def test_a_batch_with_nothing_selected_is_finite(family):
    batch = replace(masked_batch(), targets=torch.full((6, 10), IGNORED))
    values, gradient = step(
        tiny.model(family), ReplacedTokens(Labels()) if family == "electra" else Labels(), batch
    )
    assert all(map(math.isfinite, values.values()))
    assert gradient.isfinite().all()


def test_electras_loss_and_recall_equal_a_plain_computation():
    model, batch = tiny.model("electra"), masked_batch()
    values, _ = step(model, ReplacedTokens(Labels()), batch)
    shown = model.replaced(batch)
    logits = model(shown.inputs).hidden @ model.detector + model.detector_bias
    detection = functional.binary_cross_entropy_with_logits(logits, shown.targets.float()).item()
    generation = functional.cross_entropy(
        model.generator.head(model.generator(batch.inputs).hidden).mT, batch.targets
    )
    assert (values["discriminator_loss"], values["generator_loss"]) == pytest.approx(
        (detection, generation.item())
    )
    assert values["loss"] == pytest.approx(generation.item() + 50 * detection)
    assert 0 < values["recall"] == pytest.approx((logits > 0)[shown.targets == 1].float().mean().item())
    assert values["accuracy"] == pytest.approx(((logits > 0) == shown.targets).float().mean().item())


def test_a_new_discriminator_has_the_loss_of_a_coin():
    model = tiny.model("electra").config.build(50)
    assert step(model, ReplacedTokens(Labels()), masked_batch())[0]["discriminator_loss"] == pytest.approx(
        math.log(2)
    )


@pytest.mark.parametrize("shared", [False, True])
def test_the_discriminators_loss_reaches_the_generator_only_through_shared_embeddings(shared):
    model = tiny.model("electra", share_embeddings=shared)
    ReplacedTokens(Labels())(model, masked_batch(), None).terms["discriminator_loss"].total.backward()
    reached = [name for name, parameter in model.generator.named_parameters() if parameter.grad is not None]
    assert reached == (["embedding.weight"] if shared else [])


def always(model, logits):
    model.generator.log_probs = lambda hidden: logits.expand(len(hidden), -1).log_softmax(-1)


def test_a_right_draw_is_original_and_any_other_is_replaced_whatever_was_shown():
    model, batch = tiny.model("electra"), masked_batch()
    selected = batch.targets != IGNORED
    always(model, 1e4 * functional.one_hot(batch.targets[selected], 50).float())  # Too large to exponentiate.
    shown = model.replaced(batch)
    assert not shown.targets.any()
    assert torch.equal(shown.inputs, torch.where(selected, batch.targets, batch.inputs))
    always(model, 1e4 * functional.one_hot(torch.tensor(45), 50).float())
    assert torch.equal(model.replaced(batch).targets, selected.long())


def test_draws_follow_the_generators_distribution():
    model, batch, wanted = (
        tiny.model("electra"),
        masked_batch(rows=2000),
        torch.tensor([0, 0.5, 0.2, 0.3] + [0] * 46),
    )
    always(model, wanted.log())
    drawn = model.replaced(batch).inputs[batch.targets != IGNORED]
    assert torch.allclose(torch.bincount(drawn, minlength=50) / len(drawn), wanted, atol=0.025)
