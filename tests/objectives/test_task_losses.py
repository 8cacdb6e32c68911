"""The heads of task models, the bottleneck and the adversary."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

from parelm.compression.base import Method
from parelm.core.clock import Clock
from parelm.data.batch import IGNORED
from parelm.objectives.adversary import Adversary, AdversaryConfig
from parelm.objectives.dialogue import ReplyConfig, Replying
from parelm.objectives.labeled import Labelling, Parsing
from parelm.training.distributed.base import Parallel
from parelm.training.meta.config import MetaConfig
from parelm.training.meta.update import InnerLoop, MetaLearning
from parelm.training.precision import Precision

from support import labelled, tiny, training

OBJECTIVES = {"trees": Parsing(), "dialogues": Replying(ReplyConfig(history_weight=1))}
NARROW = {"bottleneck": labelled.BOTTLENECK}


def totals(model, batch, objective=None):
    result = (objective or OBJECTIVES.get(model.task, Labelling()))(model, batch, None)
    return {name: float(term.total.detach()) for name, term in result.terms.items()}


def unpadded(row):
    tokens, words = int(row.present.sum()), int((row.targets != IGNORED).sum())
    lengths = {"inputs": tokens, "segments": tokens, "present": tokens}
    lengths |= (
        {"targets": tokens}
        if row.distractors is not None
        else dict.fromkeys(("targets", "words", "heads", "tags"), words)
    )
    return replace(
        row,
        **{
            name: getattr(row, name)[:, :size]
            for name, size in lengths.items()
            if getattr(row, name) is not None
        },
    )


@pytest.mark.parametrize(
    ("layout", "family"),
    [
        *((layout, body) for layout in list(labelled.HEADS)[:4] for body in ("bilstm", "encoder", "bert")),
        ("dialogues", "gpt2"),
    ],
)
def test_padding_changes_no_term_and_no_divergence(layout, family, tmp_path):
    bundle, batch = labelled.untrained(layout, tmp_path, family, None if layout == "dialogues" else NARROW)
    assert not batch.present.all()
    alone = [totals(bundle.model, unpadded(row)) for row in batch.rows()]
    assert totals(bundle.model, batch) == pytest.approx(
        {name: sum(row_totals[name] for row_totals in alone) for name in alone[0]}, rel=1e-4
    )


def test_word_dropout_hides_its_share_of_the_tokens_and_never_the_first(tmp_path, monkeypatch):
    bundle, batch = labelled.untrained("tags", tmp_path, "bert")
    seen, read, hidden = [], bundle.model.read, int(batch.inputs.max()) - 1
    monkeypatch.setattr(bundle.model, "read", lambda given: seen.append(given.inputs) or read(given))
    torch.manual_seed(0)
    for _ in range(50):
        totals(bundle.model, batch, Labelling(word_dropout=(0.25, hidden)))
    changed = torch.stack(seen) != batch.inputs
    assert not changed[:, :, 0].any()
    assert set(torch.stack(seen)[changed].tolist()) == {hidden}
    assert changed[:, :, 1:][:, batch.inputs[:, 1:] != hidden].float().mean() == pytest.approx(0.25, abs=0.03)


def test_without_dropout_the_loss_is_that_of_evaluation(tmp_path):
    bundle, batch = labelled.untrained("tags", tmp_path, "bert")
    evaluated = totals(bundle.model.eval(), batch)
    assert totals(bundle.model.train(), batch, Labelling(dropout=False)) == evaluated
    assert totals(bundle.model, batch) != evaluated


def test_a_role_taggers_loss_is_smoothed_and_averaged_within_sentences_and_reads_the_predicate(tmp_path):
    bundle, batch = labelled.untrained("roles", tmp_path)
    logits = bundle.model.logits(batch)["logits"].detach()
    means = [
        functional.cross_entropy(*row, label_smoothing=0.2) for row in zip(logits, batch.targets, strict=True)
    ]
    assert totals(bundle.model, batch, Labelling(0.2, by_sentence=True))["label_loss"] == pytest.approx(
        float(sum(means))
    )
    assert not torch.allclose(
        bundle.model.logits(replace(batch, segments=batch.segments.roll(1, 1)))["logits"], logits
    )


@torch.no_grad()
def test_the_parsers_loss_is_the_biaffine_formula_word_by_word(tmp_path):
    bundle, batch = labelled.untrained("trees", tmp_path)
    row, head = unpadded(batch.rows()[0]), bundle.model.head
    states, total = torch.cat([head.root[None], bundle.model.read(row).hidden[0]]), 0
    arc_matrix = torch.cat([head.arcs.weight.T, head.arcs.bias[None]])
    label_matrices = torch.cat([head.labels.weight, head.labels.bias[:, None]], 1).view(-1, 33, 33)

    def with_one(layer, word):
        return torch.cat([functional.elu(layer(states[word])), torch.ones(1)])

    for word, (parent, label) in enumerate(zip(row.heads[0], row.targets[0], strict=True), start=1):
        arcs = with_one(head.arc_dependent, word) @ arc_matrix @ functional.elu(head.arc_head(states)).T
        arcs[word] = -math.inf
        labels = with_one(head.label_head, parent) @ label_matrices @ with_one(head.label_dependent, word)
        total -= arcs.log_softmax(0)[parent] + labels.log_softmax(0)[label]
    found = totals(bundle.model, row)
    assert found["arc_loss"] + found["relation_loss"] == pytest.approx(float(total), rel=1e-5)
    joint = bundle.model.predictions(bundle.model.read(row), row)
    assert -joint.gather(1, (row.heads * len(label_matrices) + row.targets).T).sum() == pytest.approx(
        float(total), rel=1e-5
    )


@torch.no_grad()
def test_candidates_are_scored_apart_and_distractors_leave_the_language_loss_alone(tmp_path):
    bundle, batch = labelled.untrained("dialogues", tmp_path, inputs={"candidates": 4})
    model, hidden = bundle.model, bundle.model.read(batch).hidden
    turned = replace(
        batch, distractors=batch.distractors.flip(1), distractor_ends=batch.distractor_ends.flip(1)
    )
    assert torch.allclose(
        model.choice_logits(turned, hidden), model.choice_logits(batch, hidden)[:, [0, 3, 2, 1]], atol=1e-6
    )
    before, after = totals(model, batch), totals(model, replace(batch, distractors=batch.distractors // 2))
    assert before["label_loss"] == after["label_loss"]
    assert before["choice_loss"] != after["choice_loss"]
    model.head.labels.weight.zero_()
    assert [totals(model, batch)[name] / 6 for name in ("choice_loss", "choice_accuracy")] == pytest.approx(
        [math.log(4), 0]
    )


def test_noise_reaches_the_task_in_training_alone_and_a_task_may_have_its_own_prior(tmp_path):
    head = {"dropout": 0, "bottleneck": labelled.BOTTLENECK | {"tasks": ["mill"]}}
    bundle, batch = labelled.untrained("tags", tmp_path, head=head)
    model, at_rest = bundle.model, totals(bundle.model, batch)
    assert at_rest == totals(model, batch) == totals(model, replace(batch, task_name="unseen"))
    assert at_rest["kl"] != totals(model, replace(batch, task_name="mill"))["kl"]
    first, second = totals(model.train(), batch), totals(model, batch)
    assert first["label_loss"] != second["label_loss"]
    assert first["kl"] == second["kl"] == at_rest["kl"]
    assert first["label_loss"] == pytest.approx(at_rest["label_loss"], rel=0.5)


def test_the_adversarys_weight_rises_from_zero_along_its_schedule():
    assert [AdversaryConfig(weight="ramp").weight_at(progress) for progress in (0, 0.5)] == pytest.approx(
        [0, 0.9866], abs=1e-4
    )


@pytest.mark.parametrize("loss", ["uniform", "reversed"])
def test_each_side_has_gradients_of_its_own_and_the_models_step_confuses_the_discriminator(loss, tmp_path):
    bundle, batch = labelled.untrained("trees", tmp_path)
    model, batch, clock = bundle.model, replace(batch, task_name="b"), Clock(10)

    def backward(step, weight):
        torch.manual_seed(0)
        clock.step, adversary = (
            step,
            Adversary(AdversaryConfig(loss=loss, weight=weight), model, "abc", clock),
        )
        model.zero_grad()
        (found := adversary.losses(batch))["total"].backward()
        sides = model, adversary.discriminator
        return found, [
            any(parameter.grad is not None and parameter.grad.any() for parameter in side.parameters())
            for side in sides
        ]

    assert backward(step=5, weight=0)[1] == [False, True]
    before, learning = backward(step=1, weight=1)
    assert learning == [True, False]
    torch.optim.SGD(model.parameters(), 0.01).step()
    after, _ = backward(step=1, weight=1)
    assert (
        0 < after["confusion"] < before["confusion"] if loss == "uniform" else after["loss"] > before["loss"]
    )


def meta_step(model, batch, rule, adversary=None):
    config = MetaConfig(kind=rule, inner={"kind": "sgd", "lr": 0.1}, adversary=adversary)
    inner_loop = InnerLoop(config.inner, model, Parsing(), Precision("fp32", training.CPU))
    batches = [replace(batch.part(index, 4), task_name="ab"[index // 2]) for index in range(4)]
    model.zero_grad()
    torch.manual_seed(0)
    return MetaLearning(config, inner_loop, Method(), Parallel(model), "ab", Clock(10))(batches), batches


@pytest.mark.parametrize("rule", ["maml", "first_order_maml", "reptile", "multitask"])
def test_the_adversarys_gradient_is_added_to_each_rules_once(rule, tmp_path):
    bundle, batch = labelled.untrained("trees", tmp_path, "bilstm", NARROW)
    model = bundle.model
    values, batches = meta_step(model, batch, rule, {"weight": 3, "model_clip": None})
    torch.manual_seed(0)
    adversary = Adversary(AdversaryConfig(weight=3), model, "ab", Clock(10))
    together = training.gradients(model)
    meta_step(model, batch, rule)
    for real_batch in batches[::2]:
        (3 * adversary.losses(real_batch)["confusion"] / 2).backward()
    assert torch.allclose(together, training.gradients(model), atol=1e-5)
    assert {
        "task/b/inner_1/las",
        "task/a/inner_0/kl",
        "discriminator/accuracy",
        "discriminator/weight_norm",
    } < values.keys()


def test_the_adversarys_gradient_on_the_model_is_clipped_alone_and_logged(tmp_path):
    bundle, batch = labelled.untrained("trees", tmp_path, "bilstm", NARROW)

    def step(adversary):
        values, _ = meta_step(bundle.model, batch, "first_order_maml", adversary)
        return values.get("discriminator/model_gradient_norm"), training.gradients(bundle.model)

    _, rules = step(None)
    norm, whole = step({"weight": 3, "model_clip": None})
    logged, clipped = step({"weight": 3, "model_clip": float(norm) / 4})
    assert [float(norm), float(logged)] == pytest.approx([float((whole - rules).norm())] * 2, rel=1e-3)
    assert (clipped - rules - (whole - rules) / 4).norm() < 0.01 * norm


def test_mamls_gradient_through_an_lstm_and_sampled_codes_matches_finite_differences(tmp_path):
    bundle, batch = labelled.untrained("trees", tmp_path, "bilstm", NARROW)
    model = bundle.model.double().train()
    narrow = model.bottleneck
    for scales in (narrow.coder.down.bias, narrow.type_coder.down.bias, narrow.priors):
        scales.data[..., 32:] = 3  # Near 0 they would make the inner step wild.
    meta_step(model, batch, "maml")
    gradient, start = training.gradients(model), nn.utils.parameters_to_vector(model.parameters()).detach()
    losses = []
    for sign in (1, -1):
        nn.utils.vector_to_parameters(start + sign * 1e-3 * gradient / gradient.norm(), model.parameters())
        losses.append(float(meta_step(model, batch, "maml")[0]["loss"]))
    assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(float(gradient.norm()), rel=5e-3)


def test_the_adversary_clamps_its_own_gradients():
    adversary = Adversary(AdversaryConfig(clip=None, clip_value=0.01), tiny.model(), "ab", Clock(10))
    given = {one: torch.randn_like(one) for one in adversary.discriminator.parameters()}
    for parameter, gradient in given.items():
        parameter.grad = gradient.clone()
    adversary.group.clip_gradients()
    assert all(torch.equal(one.grad, gradient.clamp(-0.01, 0.01)) for one, gradient in given.items())
