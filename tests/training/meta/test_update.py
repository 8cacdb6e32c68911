"""MAML, first-order MAML, Reptile and the multi-task baseline."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import parelm
from parelm.compression.base import Method
from parelm.core.clock import Clock
from parelm.core.errors import UserError
from parelm.layers import adaptive
from parelm.models.record import record_of
from parelm.objectives.cross_entropy import Labels
from parelm.objectives.distillation.live import Distill, DistillConfig
from parelm.optim.config import OptimizerConfig
from parelm.optim.groups import ParameterGroup
from parelm.optim.inner import InnerOptimizer, InnerOptimizerConfig
from parelm.optim.schedules import ScheduleConfig
from parelm.training.distributed.base import Parallel
from parelm.training.meta.config import MetaConfig
from parelm.training.meta.update import InnerLoop, MetaLearning
from parelm.training.precision import Precision
from parelm.training.update import Backpropagation

from support import examples, tiny, training

RULES = ["maml", "first_order_maml", "reptile", "multitask"]


def step(model, objective, batches, methods=None, **settings):
    config = MetaConfig(**settings)
    inner_loop = InnerLoop(config.inner, model, objective, Precision("fp32", training.CPU))
    model.zero_grad()
    return MetaLearning(config, inner_loop, methods or Method(), Parallel(model), (), Clock(1))(batches)


def episodes(tasks, batches):
    return [
        replace(tiny.batch(2, 6, seed=10 * task + n), task_name=str(task))
        for task in range(tasks)
        for n in range(batches)
    ]


class Point(nn.Module):
    device = training.CPU

    def __init__(self):
        super().__init__()
        self.theta = nn.Parameter(torch.tensor(5.0))


class Bowl(parelm.Objective):
    """½a(θ − c)², with a = 3 and c the task's number."""

    def counts(self, batch):
        return {"tokens": torch.tensor(1)}

    def __call__(self, model, batch, state):
        return parelm.Result({"bowl": parelm.Term(1.5 * (model.theta - int(batch.task_name)) ** 2)}, None)


def test_a_parameter_that_a_method_keeps_outside_the_model_gets_its_gradient():
    factor, method = nn.Parameter(torch.tensor(1.0)), Method()
    method.parameter_groups = lambda: {
        "own": ParameterGroup({"factor": factor}, OptimizerConfig(), ScheduleConfig())
    }

    class Scaled(Bowl):
        def __call__(self, model, batch, state):
            return parelm.Result({"line": parelm.Term(factor * model.theta)}, None)

    step(Point(), Scaled(), episodes(2, 1), method, kind="multitask")
    assert factor.grad.item() == 5


@pytest.mark.parametrize("lr", [0, 0.1])
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_gives_its_closed_form_as_a_mean_over_tasks_and_leaves_the_weights_alone(rule, lr):
    model, shrink = Point(), 1 - 3 * lr
    values = step(model, Bowl(), episodes(3, 2), kind=rule, inner={"kind": "sgd", "lr": lr})
    factor = {"maml": shrink**2, "first_order_maml": shrink, "reptile": (1 + shrink) / 2, "multitask": 1}[
        rule
    ]
    assert (model.theta.item(), model.theta.grad.item()) == pytest.approx((5, 3 * factor * (5 - 1)))
    adapted = 1 if rule == "multitask" else shrink**2
    assert values["task/2/inner_0/bowl"] == pytest.approx(1.5 * 9)
    assert values["loss"] == values["inner_1/loss"] == pytest.approx(1.5 * adapted * (25 + 16 + 9) / 3)


def test_the_inner_adam_is_pytorchs():
    theirs, gradients = nn.Parameter(torch.randn(5)), torch.randn(4, 5)
    ours, inner, optimizer = (
        {"a": theirs.detach().clone()},
        InnerOptimizer(InnerOptimizerConfig(lr=0.1)),
        torch.optim.Adam([theirs], 0.1),
    )
    for theirs.grad in gradients:
        ours = inner.stepped(ours, {"a": theirs.grad})
        optimizer.step()
    assert torch.allclose(ours["a"], theirs, atol=1e-6)


def taught():
    config = DistillConfig(teacher="", temperature=2, divergence="reverse_kl")
    return Distill(config, tiny.model(seed=5).double(), Clock(1))


@pytest.mark.parametrize(
    ("family", "objective", "inner"),
    [
        ("own", Labels, "sgd"),
        ("own", Labels, "adam"),
        ("own", lambda: Labels(0.1), "sgd"),
        ("own", taught, "sgd"),
        ("gpt2", Labels, "sgd"),
    ],
    ids=["sgd", "adam", "smoothed", "distilled", "gpt2"],
)
def test_the_second_order_gradient_matches_finite_differences(family, objective, inner):
    """The loss that is differenced comes from the first-order rule, and so from the fused forms."""
    model, batches, objective = tiny.model(family).double(), episodes(1, 3), objective()
    settings = {"inner": {"kind": inner, "lr": 0.3 if inner == "sgd" else 0.003}}
    direction, size = (
        [torch.randn_like(parameter) for parameter in model.parameters()],
        1e-6 if inner == "sgd" else 1e-9,
    )

    def slope(rule):
        step(model, objective, batches, kind=rule, **settings)
        return sum(
            float((parameter.grad * way).sum())
            for parameter, way in zip(model.parameters(), direction, strict=True)
        )

    def loss_at(distance):
        moved = copy.deepcopy(model)
        for parameter, way in zip(moved.parameters(), direction, strict=True):
            parameter.data += distance * way
        inner_loop = InnerLoop(
            MetaConfig(kind="maml", **settings).inner, moved, objective, Precision("fp32", training.CPU)
        )
        return inner_loop.losses(inner_loop.adapted(batches[:2]), batches[2])["loss"].item()

    expected = (loss_at(size) - loss_at(-size)) / (2 * size)
    assert slope("maml") == pytest.approx(expected, rel=1e-4)
    assert slope("first_order_maml") != pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("family", tiny.STATEFUL)
def test_with_no_inner_learning_rate_the_plain_forms_give_the_fused_gradient(family):
    model, found = tiny.model(family), []
    for rule in ("maml", "first_order_maml"):
        step(model, Labels(), episodes(2, 2), kind=rule, inner={"lr": 0})
        found.append(training.gradients(model))
    assert torch.allclose(*found, atol=1e-5)


@pytest.mark.parametrize("distills", [False, True])
def test_chunks_that_save_memory_see_the_adapted_weights(distills, monkeypatch):
    monkeypatch.setattr(adaptive, "_MOST_HELD_LOGITS", 40)
    model, batches = tiny.model("micronet"), episodes(1, 2)
    objective = Distill(DistillConfig(teacher=""), tiny.model(), Clock(1)) if distills else Labels()
    step(model, objective, batches, kind="first_order_maml", inner={"kind": "sgd", "lr": 0.5})
    moved = copy.deepcopy(model)
    for batch, lr in zip(batches, (0.5, 0), strict=True):
        moved.zero_grad()
        Backpropagation(moved, objective, Method(), Precision("fp32", training.CPU))([batch])
        torch.optim.SGD(moved.parameters(), lr).step()
    assert torch.allclose(training.gradients(model), training.gradients(moved), atol=1e-5)


def test_held_out_text_never_becomes_a_task_to_train_on(domains, tmp_path):
    recipe, inside = tiny.recipe(meta="reptile"), domains[1].rename(domains[0] / "new")
    with pytest.raises(UserError, match="Move it out of --data"):
        parelm.train(
            recipe,
            {"data.tasks": True, "data.held_out_tasks": str(inside)},
            data=domains[0],
            out=tmp_path / "a",
        )
    (domains[0] / "A.txt").rename(domains[0] / "en-test.txt")
    with pytest.raises(UserError, match=r"en-test\.txt is named as a split"):
        parelm.train(recipe, {"data.tasks": True}, data=domains[0], out=tmp_path / "a")


def test_adaptation_revives_no_pruned_weight():
    model = training.compress(tiny.model(), examples.PRUNE, steps=0)
    inner_loop = InnerLoop(InnerOptimizerConfig(), model, Labels(), Precision("fp32", training.CPU))
    weights = inner_loop.adapted(episodes(1, 2))
    for name, mask in record_of(model).masks.items():
        assert torch.equal(weights[name] != model.get_parameter(name), mask)


@pytest.fixture
def domains(tmp_path):
    return tiny.write_tasks(tmp_path / "seen"), tiny.write_tasks(
        tmp_path / "unseen", ["Nobody counts the town"]
    )


@pytest.mark.parametrize("rule", RULES[:3])
def test_a_run_logs_each_task_and_adapts_to_a_held_out_one(rule, domains, tmp_path, caplog):
    meta = {"kind": rule, "tasks": 2, "inner": {"kind": "sgd", "lr": 0.1}}
    overrides = {"data.tasks": True, "data.held_out_tasks": str(domains[1]), "data.tokenizer": "byte"}
    (domains[0] / "scarce").mkdir()
    (domains[0] / "scarce/dev.txt").write_text(tiny.story(20), "utf-8")
    run = parelm.train(tiny.recipe(meta=meta, steps=12), overrides, data=domains[0], out=tmp_path / "run")
    rows = tiny.metrics(run.folder)
    drawn = [frozenset(key.split("/")[1] for key in row if key.startswith("task/")) for row in rows]
    assert ({len(task_batches) for task_batches in drawn}, len(frozenset.union(*drawn))) == ({2}, 4)
    assert sum(row["inner_1/loss"] for row in rows) < sum(row["inner_0/loss"] for row in rows)
    assert "scarce has no training file, so it trains on dev.txt" in caplog.text
    scores = run.report["stages"][0]["held_out_tasks"]["Nobody"]
    assert scores["after"]["loss"] < scores["before"]["loss"] - 0.3
    assert run.report["stages"][0]["valid"]["loss"] == pytest.approx(
        min(row["loss"] for row in tiny.metrics(run.folder, "valid"))
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.tasks": False}, "cannot work with data.tasks: false"),
        ({"meta.batches": 1}, "would be multitask"),
        ({"activation_checkpointing": True}, "cannot work with activation_checkpointing"),
        ({"parallel": {"kind": "fsdp", "processes": 2}}, r"Set parallel\.kind=ddp"),
        ({"data.context": 5000}, "Task 'A': The training text has"),
        ({"data.held_out_tasks": "SEEN"}, "to train on and a held-out one"),
    ],
)
def test_what_cannot_be_meta_learned_is_refused(overrides, message, domains, tmp_path):
    overrides = {key: str(domains[0]) if value == "SEEN" else value for key, value in overrides.items()}
    with pytest.raises(UserError, match=message):
        parelm.train(
            tiny.recipe(meta="maml"), {"data.tasks": True} | overrides, data=domains[0], out=tmp_path / "run"
        )
