"""Replaying other text keeps a tuned model from forgetting it."""

import json

import pytest

import parelm
from parelm.core.errors import UserError
from parelm.recipes.loading import load_recipe
from parelm.runner.corpus import Sources

from support import chats, killing, tiny


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    """Unlike the story that `trained` knows."""
    path = tmp_path_factory.mktemp("numbers") / "numbers.txt"
    path.write_text(" ".join(str(number * 7 % 100) for number in range(3000)), encoding="utf-8")
    return path


def tuning(model, replay, **stage):
    recipe = tiny.recipe(model=str(model.folder), **stage)
    return recipe | {"data": {"context": 16, "replay": replay and str(replay), "replay_share": "25%"}}


def test_it_keeps_most_of_what_plain_tuning_forgets(trained, text, numbers, tmp_path):
    plain, replayed = (
        parelm.train(tuning(trained, replay, steps=60), data=numbers, out=tmp_path / name)
        for name, replay in (("plain", None), ("replayed", text))
    )
    before, forgotten, kept = (
        parelm.evaluate(run, text, max_tokens=1000).loss for run in (trained, plain, replayed)
    )
    assert kept - before < 0.3 * (forgotten - before)
    before, best, learned = (
        parelm.evaluate(run, numbers, max_tokens=1000).loss for run in (trained, plain, replayed)
    )
    assert before - learned > 0.5 * (before - best) > 0
    assert "replay" not in replayed.report["stages"][0]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights_unless_that_text_has_changed(trained, numbers, tmp_path):
    (replay := tmp_path / "replay.txt").write_text(tiny.story(45), encoding="utf-8")
    recipe = tuning(trained, replay, steps=30) | {"checkpoint": {"every": 3}}
    assert killing.train_until(None, recipe, numbers, tmp_path / "unbroken")
    assert not killing.train_until(45, recipe, numbers, tmp_path / "killed")
    assert list(tmp_path.glob("killed/checkpoints/stage-*"))
    (other := tmp_path / "other.txt").write_text(tiny.story(46), encoding="utf-8")
    with pytest.raises(UserError, match="'replay' has changed"):
        parelm.train(recipe, {"data.replay": str(other)}, data=numbers, out=tmp_path / "killed")
    parelm.train(recipe, data=numbers, out=tmp_path / "killed")
    assert tiny.same_tensors(*(tiny.stored_weights(tmp_path / name) for name in ("killed", "unbroken")))


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"sampling": "contiguous"}, "cannot work with contiguous sampling"),
        ({"model": {"kind": "encoder"}}, "is for a causal model"),
        ({}, "data.replay: .* too few for one window"),
    ],
)
def test_what_cannot_replay_is_refused_before_training(stage, message, text, tmp_path):
    (replay := tmp_path / "replay.txt").write_text("Short.", encoding="utf-8")
    with pytest.raises(UserError, match=message):
        parelm.train(tiny.recipe(**stage), {"data.replay": str(replay)}, data=text, out=tmp_path / "run")
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.slow
def test_conversations_take_turns_with_it(text, tmp_path):
    source = chats.checkpoint(tmp_path / "source")
    data, losses = chats.write(tmp_path / "chats.jsonl", chats.records(40)), []
    for replay in (None, text):
        recipe = tiny.recipe(
            model=str(source),
            steps=12,
            optimizer={"kind": "adamw", "lr": 1e-2},
            validation={"keep_best": False},
        )
        recipe["data"] = {"context": 128, "replay": replay and str(replay), "replay_share": 0.5}
        run = parelm.train(recipe, data=data, out=tmp_path / str(len(losses)))
        losses.append(parelm.evaluate(run, text, max_tokens=500).loss)
    assert losses[1] < losses[0] - 0.1


@pytest.mark.slow
def test_shrink_has_the_original_write_it_and_resumes_without_writing_again(text, tmp_path):
    source = chats.checkpoint(tmp_path / "source", max_position_embeddings=256)
    options = {"data": text, "specialize": True, "minutes": 0.01, "device": "cpu", "out": tmp_path / "run"}
    run = parelm.shrink(source, replay="30%", **options)
    written = (run.folder / "replay.jsonl").read_text("utf-8")
    assert all(json.loads(line)["text"] for line in written.split("\n")[:-1])
    assert (run.folder / "data/replay/tokens.bin").stat().st_size > 2048
    (run.folder / "report.json").unlink()
    parelm.shrink(source, replay=0.3, **options)
    assert (run.folder / "replay.jsonl").read_text("utf-8") == written
    with pytest.raises(UserError, match=r"--replay was 0\.3 and is now not given"):
        parelm.shrink(source, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"replay": "20%"}, "Add --specialize"), ({"replay": "100%", "specialize": True}, "less than 1")],
)
def test_shrink_refuses_a_replay_that_it_cannot_use(options, message, trained, text):
    with pytest.raises(UserError, match=message):
        parelm.shrink(trained, data=text, dry_run=True, **options)


def test_a_dry_runs_recipe_is_not_trained_without_the_text_that_it_would_write(trained, text, tmp_path):
    plan = parelm.shrink(trained, data=text, specialize=True, replay="20%", minutes=0.1, dry_run=True)
    with pytest.raises(UserError, match=r"Give some as data\.replay"):
        parelm.train(plan.recipe, out=tmp_path)


def replayed_text(text, **data):
    recipe = load_recipe(
        tiny.recipe(), [("data.path", str(text)), *((f"data.{key}", value) for key, value in data.items())]
    )
    return [piece.text for piece in Sources(recipe).splits["replay"].pieces()]


def test_it_is_read_with_the_datas_field_and_encoding(tmp_path):
    for name in ("data.csv", "other.csv"):
        (tmp_path / name).write_bytes("text,body\nTitle,Grüße für Müller\n".encode("mac_roman"))
    options = {"replay": str(tmp_path / "other.csv"), "text_field": "body", "encoding": "mac_roman"}
    assert replayed_text(tmp_path / "data.csv", **options) == ["Grüße für Müller"]


def test_no_held_out_text_is_replayed(text, tmp_path):
    for name in ("train", "valid", "test"):
        (tmp_path / f"{name}.txt").write_text(name, encoding="utf-8")
    assert replayed_text(text, replay=str(tmp_path)) == ["train"]
    with pytest.raises(UserError, match="which the run is scored on"):
        replayed_text(text, replay=str(text))


@pytest.mark.slow
def test_a_search_for_the_least_size_replays_too(trained, text, tmp_path):
    options = {"specialize": True, "replay": "20%", "max_loss": "50%", "minutes": 0.01, "device": "cpu"}
    run = parelm.shrink(trained, data=text, out=tmp_path, **options)
    assert load_recipe(run.folder / "recipe.yaml").data.replay == str(tmp_path / "replay.jsonl")
