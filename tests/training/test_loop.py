import copy

import pytest
import torch
from torch.nn import functional

from parelm.compression.base import Method
from parelm.core.errors import RunError
from parelm.models.base import MODELS
from parelm.objectives.base import Result, Term
from parelm.objectives.cross_entropy import Labels
from parelm.training.precision import Precision
from parelm.training.update import Backpropagation

from support import examples, tiny, training


class Overflowing(Labels):
    def __init__(self, calls):
        super().__init__()
        self.bad_calls, self.calls = calls, 0

    def __call__(self, model, batch, state):
        self.calls += 1
        result = super().__call__(model, batch, state)
        factor = torch.inf if self.calls in self.bad_calls else 1
        return Result({"label_loss": Term(result.terms["label_loss"].total * factor)}, result.output)


def test_the_loop_equals_a_plain_pytorch_one():
    model = tiny.model()
    reference = copy.deepcopy(model)
    settings = {"kind": "adamw", "lr": 0.01, "weight_decay": 0}
    loop = training.trainer(
        model, optimizer=settings, schedule={"kind": "linear", "warmup": 2}, clip=0.5, steps=6
    )
    stream, optimizer = (
        copy.deepcopy(loop._stream),
        torch.optim.AdamW(reference.parameters(), 0, (0.9, 0.95), weight_decay=0),
    )
    for step, factor in zip(loop.steps(), [0.5, 1, 1, 0.75, 0.5, 0.25], strict=True):
        batch = next(stream)
        loss = functional.cross_entropy(reference.head(reference(batch.inputs).hidden).mT, batch.targets)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = 0.01 * factor
        optimizer.step()
        optimizer.zero_grad()
        assert torch.allclose(
            torch.stack([step.values["loss"], step.values["gradient_norm"]]),
            torch.stack([loss, norm]),
            atol=1e-4,
        )
    assert all(
        torch.allclose(a, b, atol=1e-3)
        for a, b in zip(model.parameters(), reference.parameters(), strict=True)
    )


def test_a_penalty_is_added_once_however_many_batches():
    model = tiny.model()
    gain = model.final_norm.weight

    class Penalty(Method):
        def penalty(self):
            return gain.sum()

    def gradient(method):
        model.zero_grad()
        Backpropagation(model, Labels(), method, Precision("fp32", training.CPU))(
            [tiny.batch(seed=n) for n in range(3)]
        )
        return gain.grad

    assert torch.allclose(gradient(Penalty()) - gradient(Method()), torch.ones_like(gain))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_overflow_skips_its_update(precision):
    model = tiny.model()
    loop = training.trainer(model, Overflowing({3}), precision, methods=[{"kind": "qat"}], steps=5)
    history = [(step.skipped, copy.deepcopy(model.state_dict())) for step in loop.steps()]
    assert [skipped for skipped, _ in history] == [False, False, True, False, False]
    assert tiny.same_tensors(history[1][1], history[2][1])
    assert not tiny.same_tensors(history[2][1], history[3][1])
    assert loop.precision.loss_scale == (2**15 if precision == "fp16" else 1)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_repeated_overflows_fail_the_run(precision):
    loop = training.trainer(tiny.model(), Overflowing(range(3, 99)), precision, steps=20)
    with pytest.raises(RunError, match="5 steps in a row, up to step 7"):
        list(loop.steps())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_float32(precision):
    def history(name):
        steps = training.trainer(tiny.model(), None, name, optimizer="adamw").steps()
        return torch.tensor([[step.values["loss"], step.values["gradient_norm"]] for step in steps])

    exact, mixed = history("fp32"), history(precision)
    assert not torch.equal(exact, mixed)
    assert torch.allclose(exact, mixed, rtol=0.03)


def _is_causal(stage):
    return MODELS.parse(stage.get("model", tiny.MODEL)).task() == "causal" and "head" not in stage


@pytest.mark.parametrize(
    "part",
    [name for name, part in examples.every_part().items() if name.startswith("m") and _is_causal(part)],
)
def test_every_causal_model_and_method_trains_in_bfloat16(part):
    settings = dict(examples.every_part()[part])
    model = MODELS.parse(settings.pop("model", tiny.MODEL)).build(50)
    steps = list(training.trainer(model, None, "bf16", **settings | {"steps": 30}).steps())
    assert not any(step.skipped for step in steps)
    assert steps[-1].values["loss"] < steps[0].values["loss"]
