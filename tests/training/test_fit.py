import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import parelm
from parelm.report.summary import findings_of

from support import examples, killing, tiny


@pytest.fixture
def overfitting(tmp_path):
    """Validation text of another kind, on which the model gets worse as it trains."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.txt").write_text(tiny.story(), "utf-8")
    (tmp_path / "data/valid.txt").write_text("XQJ#W%K+V=" * 30)
    return tmp_path / "data"


def test_patience_stops_and_the_best_model_is_kept_across_a_resume(overfitting, tmp_path):
    recipe = tiny.recipe(steps=100, validation={"every": 2, "patience": 4}) | {"checkpoint": {"every": 1}}
    assert not killing.train_until(60, recipe, overfitting, tmp_path / "run")
    assert 2 < tiny.metrics(tmp_path / "run")[-1]["step"] < 10
    stage = parelm.train(recipe, data=overfitting, out=tmp_path / "run").report["stages"][0]
    losses = {row["step"]: row["loss"] for row in tiny.metrics(tmp_path / "run", "valid")}
    best = min(losses, key=losses.get)
    assert (stage["training"]["kept_step"], stage["training"]["steps"]) == (best, best + 8)
    assert stage["valid"]["loss"] == pytest.approx(losses[best])


def test_a_model_that_training_only_harms_is_kept_as_it_came(overfitting, tmp_path):
    harm = {"steps": 8, "optimizer": {"lr": 0.02}, "validation": {"every": 4, "at_start": True}}
    base, harmed = parelm.train(tiny.recipe(harm), data=overfitting, out=tmp_path / "run").report["stages"]
    assert (harmed["training"]["kept_step"], harmed["valid"]) == (0, base["valid"])


def test_a_model_partway_through_its_sparsity_schedule_is_never_the_best(overfitting, tmp_path):
    recipe = tiny.recipe(steps=20, methods=[examples.PRUNE], validation={"every": 1, "patience": 2})
    stage = parelm.train(recipe, data=overfitting, out=tmp_path / "run").report["stages"][0]
    assert stage["training"]["kept_step"] >= 15
    assert stage["valid"]["loss"] == pytest.approx(
        tiny.metrics(tmp_path / "run", "valid")[stage["training"]["kept_step"] - 1]["loss"]
    )


def test_validation_and_test_text_never_steer_training(text, overfitting, tmp_path):
    def weights(name, validation, test):
        recipe = tiny.recipe(
            model=tiny.MODEL | {"dropout": 0.3}, validation=validation | {"keep_best": False}
        )
        run = parelm.train(recipe, data=text, test=test, out=tmp_path / name)
        return tiny.stored_weights(run.folder)

    often = weights("often", {"every": 1, "context": 7, "batch_size": 3}, overfitting / "valid.txt")
    assert tiny.same_tensors(often, weights("once", {"every": "100%"}, None))


def test_metrics_reach_the_log_and_tensorboard(text, tmp_path):
    stage = {
        "name": "small",
        "steps": 4,
        "objective": {"kind": "distill", "teacher": "base"},
        "methods": [examples.PRUNE],
    }
    parelm.train(tiny.recipe(stage) | {"logging": {"every": 2, "histograms": True}}, data=text, out=tmp_path)
    row = tiny.metrics(tmp_path)[-1]
    board = EventAccumulator(str(tmp_path / "tensorboard/small")).Reload()
    for name in (
        "loss",
        "teacher_loss",
        "teacher_weight",
        "lr",
        "gradient_norm",
        "parameter_norm",
        "sparsity",
        "peak_memory_bytes",
    ):
        events = board.Scalars(f"train/{name}")
        assert ([event.step for event in events], events[-1].value) == ([2, 4], pytest.approx(row[name]))
        assert row[name] > 0
    assert board.Scalars("gradual_magnitude/sparsity")[-1].value == pytest.approx(0.6, abs=0.01)
    assert "weights/embedding.weight" in board.Tags()["histograms"]


def test_the_histograms_of_gradients_add_up_to_their_logged_norm(text, tmp_path):
    parelm.train(
        tiny.recipe(clip=1e6) | {"logging": {"every": 1, "histograms": True}}, data=text, out=tmp_path
    )
    board = EventAccumulator(str(tmp_path / "tensorboard/base"), {"histograms": 0}).Reload()
    names = [name for name in board.Tags()["histograms"] if name.startswith("gradients/")]
    squares = sum(board.Histograms(name)[-1].histogram_value.sum_squares for name in names)
    assert squares**0.5 == pytest.approx(tiny.metrics(tmp_path)[-1]["gradient_norm"], rel=1e-4)


def test_a_short_run_of_a_builtin_recipe_scores_little_and_says_so(tmp_path):
    (tmp_path / "a.txt").write_text(tiny.story(3000), "utf-8")
    small = {"model.layers": 1, "model.width": 32, "report.speed": False, "export": []}
    places = {"data": tmp_path / "a.txt", "valid": shutil.copy(tmp_path / "a.txt", tmp_path / "b.txt")}
    short = parelm.train("lm", small, steps=2, out=tmp_path / "run", **places).report
    whole = parelm.train(
        "lm", small | {"report.quick": False}, steps=2, out=tmp_path / "run", **places
    ).report
    assert short["stages"][0]["valid"]["tokens"] < 4096 < whole["stages"][0]["valid"]["tokens"]
    assert ["cut to match" in " ".join(findings_of(report)) for report in (short, whole)] == [True, False]
