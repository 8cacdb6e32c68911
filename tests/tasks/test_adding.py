"""A labeled task is one module in `parelm.tasks`."""

import json
import sys
from pathlib import Path

import pytest

import parelm
import parelm.tasks
from parelm.core.errors import UserError
from parelm.data.task_spec import task_specs
from parelm.objectives.base import OBJECTIVES
from parelm.recipes.loading import load_recipe

from support import labelled


@pytest.fixture
def _with_added_task(monkeypatch):
    monkeypatch.setattr(OBJECTIVES, "_classes", OBJECTIVES.classes())
    monkeypatch.setattr(
        parelm.tasks, "__path__", [*parelm.tasks.__path__, str(Path(__file__).with_name("added"))]
    )
    task_specs.cache_clear()
    yield
    task_specs.cache_clear()
    del sys.modules["parelm.tasks.pointing"]


def write_rows(path, count, seed):
    rows = [
        {"text": " ".join([*a, verb, *b]), "answer": verb} for a, verb, b in labelled.clauses(count, seed)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return [row["answer"] for row in rows]


@pytest.mark.usefixtures("_with_added_task")
def test_a_task_in_one_new_module_is_trained_scored_and_predicted(tmp_path):
    write_rows(tmp_path / "a.jsonl", 100, seed=0)
    answers = write_rows(tmp_path / "b.jsonl", 20, seed=1)
    recipe = labelled.recipe("tags", head="pointer", steps=40, batch_size=8)
    run = parelm.train(recipe, data=tmp_path / "a.jsonl", out=tmp_path / "run")
    assert load_recipe(run.folder / "recipe.yaml").stages[0].objective.kind == "point"
    assert "right words" in (run.folder / "report.html").read_text("utf-8")
    assert parelm.evaluate(run.folder, tmp_path / "b.jsonl").accuracy == 1
    predictions = parelm.predict(run.folder, tmp_path / "b.jsonl")
    assert [json.loads(prediction.text)["answer"] for prediction in predictions] == answers
    with pytest.raises(UserError, match="This is a pointer"):
        parelm.generate(run.folder, "The cat")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (("head", "taggr"), "unknown head 'taggr'.*tagger"),
        (("data.layout", "tres"), "unknown layout 'tres'.*trees"),
    ],
)
def test_a_name_that_no_task_declares_is_refused(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("tag", [override])


@pytest.mark.parametrize("name", task_specs())
def test_a_tasks_head_and_objective_lead_back_to_it(name):
    spec = task_specs()[name]
    assert name in OBJECTIVES.parse(spec.objective).tasks
    assert (spec.head is None) == (spec.layout is None)
    assert spec.head is None or spec.head().task == name
