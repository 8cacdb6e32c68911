import copy
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import parelm
from parelm.core.errors import UserError
from parelm.layers.factorized import FactorizedLinear
from parelm.layers.gates import Gate, Gateable, HardConcreteGate
from parelm.models.weights import count_parameters

from support import tiny, training

GRADUAL = {"kind": "gradual_gates", "sparsity": 0.6}
HARD = {"kind": "hard_concrete", "sparsity": 0.6}
PUBLISHED = {"end": "50%", "fix": "100%", "floor": 0, "initial_drop": 0.5}
both = pytest.mark.parametrize("method", [GRADUAL, HARD], ids=["gradual", "hard"])


def log_probs(model):
    return model.log_probs(model.eval()(tiny.batch().inputs).hidden)


def gates(model):
    return [module for module in model.modules() if isinstance(module, Gate)]


def test_a_neutral_gate_is_shut_and_open_a_twelfth_of_the_time():
    gate = HardConcreteGate(200_000)
    gate.logits.data.zero_()
    z = gate()
    assert [(z == 0).float().mean(), (z == 1).float().mean()] == pytest.approx([1 / 12] * 2, abs=0.002)
    assert gate.expected_live().item() == pytest.approx(200_000 * 11 / 12, rel=1e-5)
    assert torch.equal(gate(redraw=False), z)
    assert not torch.equal(gate(), z)


def test_in_evaluation_the_expected_number_of_gates_is_shut():
    gate = HardConcreteGate(4).eval()
    gate.logits.data = torch.tensor([5.0, -9.0, 1.0, -3.0])  # 2.3 are expected to live.
    assert gate().tolist() == pytest.approx([1 / (1 + math.exp(-4)), 0, 1 / (1 + math.exp(-0.8)), 0])


@pytest.mark.parametrize("family", ["own", "gpt2", "micronet"])
@pytest.mark.parametrize("method", [GRADUAL, HARD | {"initial_drop": 0.01}], ids=["gradual", "hard"])
def test_factorizing_a_trained_model_keeps_what_it_computes(family, method):
    model = tiny.model(family)
    before = log_probs(model)
    parelm.attach(model, [method | {"rank": "full"}], steps=100)
    assert sum(isinstance(module, FactorizedLinear) for module in model.modules()) == (
        14 if family == "own" else 8
    )
    assert torch.allclose(log_probs(model), before, atol=1e-3)


def test_the_default_rank_is_the_best_approximation_of_the_same_size():
    model = nn.Sequential(nn.Linear(20, 30))
    matrix = model[0].weight.detach()
    parelm.attach(model, [GRADUAL], steps=100)
    error = model[0].second.weight @ model[0].first.weight - matrix
    assert model[0].components == 12
    assert torch.allclose(error.norm(), torch.linalg.svdvals(matrix)[12:].norm())


@pytest.mark.sweep
@both
@pytest.mark.parametrize(
    ("family", "options"), [("sru", {}), ("micronet", {}), ("gpt2", {}), ("own", {"factorize": False})]
)
def test_compacting_and_reloading_keep_the_output_at_the_counted_size(method, family, options, tmp_path):
    bundle = tiny.bundle(family)
    dense = count_parameters(bundle.model)
    loop = training.trainer(bundle.model, methods=[method | options], steps=60)
    # Even before any evaluation.
    assert loop.methods.metrics()[f"{method['kind']}/actual_size_of_layers"] > 0
    list(loop.steps())
    gated, counted = log_probs(bundle.model), loop.methods.metrics()[f"{method['kind']}/actual_size_of_model"]
    loop.methods.finalize()
    loaded = parelm.load(bundle.save(tmp_path / "model")).model
    assert torch.allclose(log_probs(bundle.model), gated, atol=1e-4)
    assert torch.equal(log_probs(loaded), log_probs(bundle.model))
    assert count_parameters(loaded) == counted < 0.85 * dense
    assert not gates(bundle.model)


def test_the_parts_of_an_adaptive_vocabulary_are_counted_apart():
    sizes = parelm.attach(tiny.model("micronet"), [GRADUAL], steps=100).metrics()
    assert sizes["gradual_gates/expected_size_of_embedding"] == 8 * (20 + 16) + 4 * (20 + 16)
    assert sizes["gradual_gates/expected_size_of_output"] == (8 + 4) * 16


def test_the_embedding_and_the_softmax_share_one_draw():
    model = tiny.model("sru")
    parelm.attach(model, [HARD], steps=9)
    draws = []
    model.vocabulary.parts[1].gate.register_forward_hook(lambda *arguments: draws.append(arguments[-1]))
    model.log_probs(model.train()(tiny.batch().inputs).hidden)
    assert torch.equal(*draws)


@pytest.mark.parametrize("family", ["sru", "micronet", "own"])
def test_a_model_with_no_live_component_still_runs_and_reloads(family, tmp_path):
    bundle = tiny.bundle(family)
    attached = parelm.attach(bundle.model, [GRADUAL], steps=9)
    for gate in gates(bundle.model):
        gate.logits.data.zero_()
    before = log_probs(bundle.model)
    attached.finalize()
    assert torch.allclose(log_probs(parelm.load(bundle.save(tmp_path / "model")).model), before, atol=1e-5)
    training.compress(bundle.model, {"kind": "range_qat"})


def test_a_layer_with_no_live_component_returns_its_bias():
    layer = FactorizedLinear.from_matrix(torch.randn(3, 5), torch.tensor([1.0, 2.0, 3.0]), rank=2)
    layer.fold(torch.zeros(2))
    assert layer(torch.randn(2, 5)).tolist() == [[1, 2, 3]] * 2


def test_every_layer_ends_with_its_share_of_components_and_loses_the_weakest_first():
    model = tiny.model()
    matrix = model.blocks[0].ffn.up.weight.detach()
    ranks = {
        name: layer.components
        for name, layer in parelm.attach(
            copy.deepcopy(model), [GRADUAL | {"sparsity": 0, "factorize": True}], steps=0
        )
        .finalize()
        .named_modules()
        if isinstance(layer, Gateable)
    }
    training.compress(model, GRADUAL, steps=0)
    assert {name: model.get_submodule(name).components for name in ranks} == {
        name: r - math.floor(0.6 * r) for name, r in ranks.items()
    }
    up = model.blocks[0].ffn.up
    assert torch.allclose(up.component_norms(), torch.linalg.svdvals(matrix)[: up.components], atol=1e-4)


def test_a_new_mask_is_in_force_for_the_very_next_step():
    model = tiny.model("sru")
    loop = training.trainer(model, methods=[GRADUAL | {"start": 2, "end": 2}], steps=3)
    assert [int(model.blocks[0].projection.gate().count_nonzero()) for _ in loop.steps()] == [10, 4, 4]


def test_lambda_rises_while_too_sparse_and_the_target_is_reached():
    model = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 40))
    inputs = torch.randn(256, 40)
    wanted = model(inputs).detach()
    attached = parelm.attach(model, [HARD | PUBLISHED | {"rank": "full"}], steps=400)
    optimizer, history = torch.optim.Adam(attached.parameters(), 1e-3), []
    for _ in range(400):
        ((model(inputs) - wanted).square().mean() + attached.penalty()).backward()
        attached.step(optimizer)
        history.append({name.split("/")[1]: value for name, value in attached.metrics().items()})
    assert history[0]["expected_sparsity"] > history[0]["target_sparsity"]
    assert 0 < history[0]["lambda_1"] < history[1]["lambda_1"]
    assert history[99]["target_sparsity"] == pytest.approx(0.3)
    assert [history[-2]["expected_sparsity"], history[-2]["actual_sparsity"]] == pytest.approx(
        [0.6] * 2, abs=0.02
    )


def test_gates_that_miss_their_target_are_pruned_to_it():
    model = training.compress(tiny.model("sru", rank=50), HARD | {"embeddings": False}, steps=2)
    assert sum(block.projection.components for block in model.blocks) == 40


def test_after_the_end_the_model_trains_in_its_final_shape():
    model = tiny.model("sru", rank=50)
    loop = training.trainer(model, methods=[HARD | {"embeddings": False, "end": 4}], steps=7)
    gate = model.blocks[0].projection.gate
    history = [("penalty" in step.values, gate().detach()) for step in loop.steps()]
    assert [penalized for penalized, _ in history] == [True] * 4 + [False] * 3
    assert all(torch.equal(values, gate.eval()()) for _, values in history[3:])
    loop.methods.finalize()
    assert model.blocks[0].projection.components == history[-1][1].count_nonzero()


@pytest.mark.parametrize(("floor", "least"), [(0, 0), (0.5, 10), (0.75, 15)])
def test_the_floor_keeps_a_layer_from_starving(floor, least):
    model = tiny.model("sru", rank=50)
    attached = parelm.attach(model, [HARD | {"embeddings": False, "floor": floor}], steps=9)
    model.blocks[1].projection.gate.logits.data -= 20
    attached.step(torch.optim.SGD(attached.parameters(), 0))
    attached.finalize()
    assert [block.projection.components for block in model.blocks] == [40 - least, least]


@both
def test_each_parameter_has_one_optimizer_and_gates_their_own_learning_rate(method):
    model = tiny.model("sru")
    settings = {"optimizer": {"lr": 0.25}, "schedule": {"kind": "constant", "warmup": 0}}
    loop = training.trainer(model, methods=[method | settings], optimizer={"lr": 0.001}, steps=2)
    list(loop.steps())
    owned = [id(parameter) for group in loop.groups.values() for parameter in group.parameters.values()]
    assert all(owned.count(id(parameter)) == 1 for parameter in model.parameters())
    assert loop.groups[f"{method['kind']}/gates"].lr == 0.25


def test_the_gates_schedule_starts_with_pruning_whatever_the_accumulation():
    method = HARD | {"start": 3, "optimizer": {"lr": 3}, "schedule": {"kind": "noam", "warmup": 4}}
    loop = training.trainer(tiny.model("sru"), methods=[method], accumulation=3, steps=5)
    lrs = [loop.groups["hard_concrete/gates"].lr for _ in loop.steps()]
    assert lrs == pytest.approx([0, 0, 0, 3 / 4 / 8, 3 / 4 / 4])


def test_the_freeze_period_trains_gates_and_then_weights():
    model = tiny.model("sru")
    loop = training.trainer(
        model,
        methods=[GRADUAL | {"sparsity": 0, "start": 2, "freeze": True}],
        steps=4,
        optimizer={"lr": 0.5},
        schedule={"kind": "constant", "warmup": 2},
    )
    watched = (
        model.blocks[0].projection.gate.logits,
        model.blocks[0].projection.first.weight,
        model.vocabulary.parts[0].table.weight,
    )
    moved, lrs, before = [], [], copy.deepcopy(watched)
    for _ in loop.steps():
        lrs.append(sorted({optimizer.param_groups[0]["lr"] for optimizer in loop.groups["model"].optimizers}))
        moved.append([not torch.equal(a, b) for a, b in zip(watched, before, strict=True)])
        before = copy.deepcopy(watched)
    assert moved == [[True, False, True]] * 2 + [[False, True, True]] * 2
    assert lrs == [[0, 0.25], [0, 0.5], [0.25, 0.5], [0.5]]  # The thawed weights warm up afresh.


def test_the_l1_penalty_lasts_until_the_sparsity_is_reached():
    loop = training.trainer(tiny.model("sru"), methods=[GRADUAL | {"l1": 0.5, "end": 3}], steps=4)
    penalties = [step.values.get("penalty") for step in loop.steps()]
    assert (penalties[0], penalties[2:]) == (0.5 * (10 + 10 + 8 + 4), [None, None])


def test_a_compacted_model_can_be_gated_again_then_pruned_and_quantized(tmp_path):
    bundle = tiny.bundle("gpt2")
    for methods in (
        [GRADUAL],
        [GRADUAL],
        [{"kind": "gradual_magnitude", "sparsity": 0.5}, {"kind": "range_qat", "activation_bits": 8}],
    ):
        training.compress(bundle.model, *methods)
    assert torch.equal(log_probs(parelm.load(bundle.save(tmp_path / "model")).model), log_probs(bundle.model))
    with pytest.raises(UserError, match="is factorized"):
        parelm.export(bundle, tmp_path / "a.gguf")


def test_orders_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(UserError, match="must go in a later stage"):
        training.compress(tiny.model(), GRADUAL, {"kind": "qat"})
    with pytest.raises(UserError, match="in a later stage"):
        training.compress(tiny.model(), GRADUAL, HARD)
    with pytest.raises(UserError, match="already pruned"):
        training.compress(
            training.compress(tiny.model(), {"kind": "gradual_magnitude", "sparsity": 0.5}), HARD
        )
    bundle = tiny.bundle()
    parelm.attach(bundle.model, [HARD], steps=5)
    with pytest.raises(UserError, match="Call finalize"):
        bundle.save(tmp_path / "model")


@both
def test_gates_before_gguf_formats_need_a_multiple_and_say_so_early(method, text, tmp_path):
    def recipe(**settings):
        gated = {
            "name": "gated",
            "steps": 2,
            "methods": [method | {"rank": "full", "sparsity": 0.4, **settings}],
        }
        return tiny.recipe(
            gated,
            {"steps": 1, "methods": ["qat"]},
            model=tiny.MODEL | {"width": 96, "kv_heads": 2, "ffn_width": 96},
        )

    with pytest.raises(UserError, match="by their key `multiple`"):
        parelm.train(recipe(), data=text, out=tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()
    model = parelm.load(parelm.train(recipe(multiple=32), data=text, out=tmp_path)).model
    ranks = {module.components for module in model.modules() if isinstance(module, Gateable)}
    assert 64 in ranks
    assert ranks <= {32, 64, 96}


def test_layers_that_cannot_be_replaced_are_left_with_a_warning(caplog):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    kept = [Doubling(8, 8), nn.Linear(8, 8).requires_grad_(False), nn.TransformerEncoderLayer(8, 2, 16)]
    model = nn.Sequential(*kept, nn.Linear(8, 8))
    parelm.attach(model, [GRADUAL], steps=9)
    assert (list(model)[:3], len(gates(model))) == (kept, 1)
    assert "leaves 3 layer(s) whole" in caplog.text


def test_sizes_and_gates_reach_tensorboard(text, tmp_path):
    recipe = tiny.recipe(model=tiny.STATEFUL["micronet"] | {"cache": {}}, methods=[HARD]) | {"logging": {}}
    parelm.train(recipe, data=text, out=tmp_path)
    tags = EventAccumulator(str(tmp_path / "tensorboard/base")).Reload().Tags()
    sizes = {
        f"hard_concrete/{how}_size_of_{part}"
        for how in ("expected", "actual")
        for part in ("layers", "embedding", "output")
    }
    assert sizes | {"cache/theta", "cache/lambda"} <= set(tags["scalars"])
    assert {"hard_concrete/vocabulary.clusters.1", "hard_concrete/blocks.0.ffn.up"} <= set(tags["histograms"])


def test_gates_neither_train_nor_are_penalized_before_their_start():
    method = {"kind": "gradual_gates", "sparsity": 0.5, "l1": 1.0, "start": 3}
    loop = training.trainer(tiny.model(), methods=[method])
    gates = list(loop.groups["gradual_gates/gates"].parameters.values())
    history = [
        ("penalty" in step.values, all((gate[gate != 0] == 1).all() for gate in gates))
        for step in loop.steps()
    ]
    assert history[:4] == [(False, True)] * 3 + [(True, False)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gradual_gates", "hard_concrete"])
def test_on_a_trained_model_gates_lose_nothing_until_they_close(kind, trained, text, tmp_path):
    def change(name, **settings):
        recipe = tiny.recipe(model=str(trained.folder), steps=0, methods=[{"kind": kind, **settings}])
        report = parelm.train(recipe, data=text, out=tmp_path / name).report
        before, after = report["originals"][0], report["stages"][0]
        return after["valid"]["loss"] / before["valid"]["loss"], after["parameters"] / before["parameters"]

    assert change("open", sparsity=0.001) == pytest.approx((1, 1), abs=0.003)
    assert change("factorized", sparsity=0.001, factorize=True)[0] > 1.01
    assert change("closed", sparsity=0.5)[1] < 0.7


def test_a_run_that_began_with_factorized_gates_by_default_still_resumes(trained, text, tmp_path):
    def run(**settings):
        recipe = tiny.recipe(steps=2, methods=[{"kind": "hard_concrete", "sparsity": 0.5, **settings}])
        return parelm.train(recipe, model=trained, data=text, out=tmp_path).report["stages"][0]["parameters"]

    size = run(factorize=True, initial_drop=0.5)  # As a release's recipe.yaml spells out its defaults.
    with pytest.raises(UserError, match="factorize was True"):
        run()
    tiny.as_if_begun_before_0_7(tmp_path)
    (tmp_path / "report.json").unlink()
    assert parelm.train(tmp_path / "recipe.yaml", out=tmp_path).report["stages"][0]["parameters"] == size
    with pytest.raises(UserError, match="another recipe"):
        run(multiple=2)
