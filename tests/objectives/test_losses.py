from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import parelm
from parelm.compression.base import Method
from parelm.core.clock import Clock
from parelm.data.batch import IGNORED, Batch
from parelm.models import base
from parelm.models.base import LinearHead
from parelm.models.blocks import outputs_of
from parelm.objectives.chunked import chunked_loss, cross_entropy_with_gradient
from parelm.objectives.cross_entropy import Labels
from parelm.objectives.distillation.live import Distill, DistillConfig, divergence_with_gradient
from parelm.training.precision import Precision
from parelm.training.update import Backpropagation

from support import tiny, training

divergences = pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl"])


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(base, "_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(base, "_FEWEST_CHUNK_ROWS", 7)


def distill(teacher=None, clock=None, **settings):
    return Distill(DistillConfig(teacher="t", **settings), teacher or tiny.model(seed=1), clock or Clock(10))


def step(model, objective, *batches):
    model.zero_grad()
    values = Backpropagation(model, objective, Method(), Precision("fp32", training.CPU))(batches)
    return values, training.gradients(model)


def ragged_batch():
    batch = tiny.batch(rows=8)
    for row, length in enumerate([12, 11, 1, 2, 7, 0, 12, 3]):
        batch.targets[row, length:] = IGNORED
    return batch


@pytest.mark.parametrize("cap", [None, 2.0])
def test_chunked_cross_entropy_equals_pytorchs(cap):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((23, 8), (11, 8), (11,))]
    hidden, targets = inputs[0], torch.randint(11, (23,))
    model = SimpleNamespace(linear_head=lambda: LinearHead(*inputs[1:]), logit_cap=cap)
    (ours,) = chunked_loss(hidden, model, lambda x, rows: cross_entropy_with_gradient(x, targets[rows]))
    logits = functional.linear(*inputs)
    theirs = functional.cross_entropy(
        cap * (logits / cap).tanh() if cap else logits, targets, reduction="sum"
    )
    assert torch.allclose(ours, theirs)
    for a, b in zip(
        torch.autograd.grad(3 * ours, inputs), torch.autograd.grad(3 * theirs, inputs), strict=True
    ):
        assert torch.allclose(a, b, atol=1e-5)


@divergences
@pytest.mark.parametrize("temperature", [1.0, 2.5])
@pytest.mark.parametrize("linear_head", [True, False])
def test_distillation_equals_the_textbook_loss(divergence, temperature, linear_head, monkeypatch):
    student, teacher, batch = tiny.model(), tiny.model(seed=1), ragged_batch()
    scored = batch.targets != IGNORED
    ours, theirs = (model.head(model(batch.inputs).hidden)[scored] for model in (student, teacher))
    p, q = (theirs.detach() / temperature).log_softmax(-1), (ours / temperature).log_softmax(-1)
    pair = (q, p) if divergence == "forward_kl" else (p, q)
    soft = functional.kl_div(*pair, log_target=True, reduction="batchmean") * temperature**2
    expected = 0.7 * functional.cross_entropy(ours, batch.targets[scored]) + 0.3 * soft
    expected.backward()
    expected_gradients = training.gradients(student)

    if not linear_head:
        monkeypatch.setattr(student, "log_probs", lambda hidden: student.head(hidden).log_softmax(-1))
        monkeypatch.setattr(student, "linear_head", lambda: None)
    values, gradients = step(
        student, distill(teacher, weight=0.3, temperature=temperature, divergence=divergence), batch
    )
    assert torch.allclose(values["loss"], expected)
    assert torch.allclose(values["teacher_loss"], soft, atol=1e-5)
    assert torch.allclose(gradients, expected_gradients, atol=1e-5)


@pytest.mark.parametrize(
    "objective", [Labels, distill, lambda: distill(tiny.model(layers=3), hidden_weight=1)]
)
def test_accumulating_unequal_batches_changes_nothing(objective):
    model, whole = tiny.model(), ragged_batch()
    parts = [Batch(*pair) for pair in zip(whole.inputs.split(2), whole.targets.split(2), strict=True)]
    (one, expected), (four, actual) = step(model, objective(), whole), step(model, objective(), *parts)
    assert torch.allclose(one["loss"], four["loss"])
    assert torch.allclose(actual, expected, atol=1e-5)


@divergences
def test_a_fully_masked_batch_is_finite(divergence):
    batch = tiny.batch()
    batch.targets.fill_(IGNORED)
    for objective in (Labels(), distill(divergence=divergence)):
        values, gradients = step(tiny.model(), objective, batch)
        assert values["loss"] == 0
        assert not gradients.any()


@divergences
@pytest.mark.parametrize("temperature", [0.5, 1.0, 4.0])
def test_a_teacher_that_rules_tokens_out_gives_finite_results(divergence, temperature):
    teacher = torch.randn(5, 9).index_fill(1, torch.arange(4), -torch.inf).log_softmax(-1)
    loss, gradient = divergence_with_gradient(torch.randn(5, 9), teacher, temperature, divergence)
    assert 0 < loss < torch.inf
    assert gradient.isfinite().all()
    assert gradient[:, :4].sum() > 0


def test_heads_padded_differently_work_together():
    student, teacher = (tiny.bundle("qwen2", padding=rows).model for rows in (64, 192))
    values, _ = step(student, distill(teacher), tiny.batch())
    assert values["teacher_loss"].isfinite()
    assert not student.lm_head.weight.grad[student.vocab_size :].any()
    probabilities = student.next_log_probs(student(tiny.batch().inputs)).exp()
    assert probabilities.shape[1] == student.vocab_size
    assert torch.allclose(probabilities.sum(1), torch.ones(4))


def test_the_teachers_weight_anneals():
    objective = distill(clock=Clock(10, step=5), weight=0.8, final_weight=0.2)
    values, _ = step(tiny.model(), objective, tiny.batch())
    assert objective.metrics() == {"teacher_weight": 0.5}
    assert torch.allclose(values["loss"], (values["label_loss"] + values["teacher_loss"]) / 2)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("distilled", [False, True])
def test_all_logits_are_never_held_at_once(distilled):
    model = tiny.model(vocab_size=1000)
    objective = distill(tiny.model(vocab_size=1000)) if distilled else Labels()
    with LargestTensor() as largest:
        step(model, objective, tiny.batch(rows=8, length=64))
    assert 0 < largest.elements < 8 * 64 * 1000 / 8


@pytest.mark.parametrize("layers", [2, 3])
def test_the_hidden_loss_equals_a_naive_loop(layers):
    model, teacher, batch = tiny.model(), tiny.model(seed=1, layers=layers), ragged_batch()
    values, _ = step(model, distill(teacher, hidden_weight=2), batch)

    def states(network):
        with outputs_of(network.blocks) as found:
            last = network(batch.inputs).hidden
        return [states[batch.targets != IGNORED] for states in (*found, last)]

    ours, theirs = states(model), states(teacher)
    total = 0
    for index, state in enumerate(ours):
        others = theirs[-1:] if index == 2 else theirs[index : index + 1] if layers == 2 else theirs[:-1]
        total += (
            torch.stack([2 - 2 * functional.cosine_similarity(state, other) for other in others])
            .amin(0)
            .mean()
        )
    assert torch.allclose(values["hidden_loss"], total / 3, atol=1e-5)
    assert torch.allclose(values["loss"], values["mixed_loss"] + 2 * values["hidden_loss"])


def test_hidden_states_of_two_widths_are_refused_before_training(text, tmp_path):
    objective = {"kind": "distill", "teacher": "base", "hidden_weight": 1}
    recipe = tiny.recipe({"model": tiny.MODEL | {"width": 64}, "objective": objective, "steps": 1})
    with pytest.raises(parelm.UserError, match="64 and 32 wide"):
        parelm.train(recipe, data=text, out=tmp_path)
