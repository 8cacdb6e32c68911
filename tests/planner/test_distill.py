"""`distill`, from examples to the shipped folder, on tiny encoders."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from sklearn.metrics import accuracy_score
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app
from parelm.core.errors import Interrupted, UserError
from parelm.planner import students
from parelm.recipes.loading import load_recipe
from parelm.training import fit

from support import chats, encoders, jobs

SIZE = 80_000
DATA = {
    "classes": ("rows.jsonl", jobs.label_rows),
    "tags": ("words.conll", jobs.tagged),
    "calls": ("chats.jsonl", jobs.call_chats),
}
# The last is longer than the model's 40 positions.
TEXTS = [
    "weather in New York now",
    "book 17 seats outdoors at Lima",
    "buy rice and green tea please",
    "Zoë's \U0001f600 cat-flap at Oslo (1,200.5km)! 北京",
    "hello " * 30 + "weather in San Jose now and " * 6,
]


@pytest.fixture(scope="module")
def body(tmp_path_factory):
    return encoders.checkpoint(tmp_path_factory.mktemp("body") / "model", None, "bert", "AutoModel")


@pytest.fixture(scope="module")
def distilled(body, tmp_path_factory):
    """For each task, the arguments of a run, and the run."""

    @functools.cache
    def run(task):
        folder, (name, make) = tmp_path_factory.mktemp(task), DATA[task]
        arguments = {
            "data": jobs.write(folder / name, make(320)),
            "test": jobs.write(folder / f"fresh-{name}", make(80, seed=1)),
            "model": body,
            "size": SIZE,
            "out": folder / "run",
        }
        return arguments, parelm.distill(**arguments)

    return run


def predictions(model, data):
    return [example for found in parelm.predict(model, data) for example in found.examples]


def planned(data, body, **options):
    return load_recipe(parelm.distill(data, model=body, dry_run=True, device="cpu", **options).recipe)


@pytest.mark.parametrize(("task", "key"), [("classes", "accuracy"), ("tags", "f1"), ("calls", "exact")])
def test_the_shipped_file_fits_and_does_the_job(task, key, distilled):
    _, run = distilled(task)
    file, report = run.folder / "dist/onnx/model.onnx", run.report
    assert [stage["name"] for stage in report["stages"]] == ["tune", "prune", "quantize"]
    assert 0.9 * SIZE < file.stat().st_size <= SIZE
    assert (report["exports"][0]["task"], report["verdict"]["metric"]) == (task, key)
    assert report["exports"][0]["test"][key] > 0.8
    session = onnxruntime.InferenceSession(file)
    assert {port.name for port in session.get_inputs()} <= {"input_ids", "attention_mask", "token_type_ids"}
    assert session.get_outputs()[0].name == "logits"


def test_an_extractor_gives_calls_with_their_types(distilled):
    arguments, run = distilled("calls")
    found = predictions(run.folder / "model.onnx", arguments["test"])
    # As JSON, so that true is not 1, and 17 is not 17.0.
    right = [
        json.dumps([one["name"], one["arguments"]], sort_keys=True)
        == json.dumps([name, given], sort_keys=True)
        for one, (_, name, given) in zip(found, jobs.requests(80, seed=1), strict=True)
    ]
    assert np.mean(right) == pytest.approx(run.report["exports"][0]["test"]["exact"])
    assert all(any(right[kind::4]) for kind in range(4))


def test_a_classifiers_report_has_a_bag_of_words_and_its_mistakes(distilled):
    arguments, run = distilled("classes")
    (baseline,), scores = run.report["baselines"], run.report["exports"][0]["test"]
    assert (baseline["name"], baseline["test"]) == (
        "TF-IDF + SVM",
        {"accuracy": 1, "macro_f1": 1, "examples": 80},
    )
    found = [one["label"] for one in predictions(run.folder / "model.onnx", arguments["test"])]
    assert scores["accuracy"] == accuracy_score([row["label"] for row in jobs.label_rows(80, seed=1)], found)
    assert [point["answered"] >= 0.5 for point in scores["coverage"]] == [True] * 4
    assert "TF-IDF" in (run.folder / "dist/README.md").read_text("utf-8")


def same_as_parelm(run, command, tmp_path, **options):
    wanted = predictions(
        run.folder / "model.onnx", jobs.write(tmp_path / "texts.jsonl", [{"text": t} for t in TEXTS])
    )
    # A copy elsewhere, run from another folder, shows that the folder is all that it needs.
    script = shutil.copytree(run.folder / "dist", tmp_path / "copy") / command[-1]
    printed = subprocess.run(
        [*command[:-1], script], input="\n".join(TEXTS).encode(), capture_output=True, check=True, **options
    )
    for ours, theirs in zip(map(json.loads, printed.stdout.splitlines()), wanted, strict=True):
        assert ours.pop("probability") == pytest.approx(theirs.pop("probability"), rel=0.05)
        assert ours == theirs


@pytest.mark.parametrize("task", DATA)
def test_the_python_script_gives_what_parelm_gives(task, distilled, tmp_path):
    same_as_parelm(distilled(task)[1], [sys.executable, "predict.py"], tmp_path)
    assert "parelm" not in (tmp_path / "copy/predict.py").read_text("utf-8")


@pytest.mark.node
@pytest.mark.parametrize("task", DATA)
def test_the_node_script_gives_what_parelm_gives(task, distilled, tmp_path):
    packages = {"NODE_PATH": str(Path(__file__).parents[1] / "node/node_modules")}
    same_as_parelm(distilled(task)[1], ["node", "predict.js"], tmp_path, env=os.environ | packages)


@pytest.mark.node
def test_the_manuals_browser_example_gives_what_parelm_gives(distilled, tmp_path):
    """It runs in WebAssembly, and its `fetch` reads the folder."""
    root, run = Path(__file__).parents[2], distilled("classes")[1]
    example = re.search(r"```js\n(.*?)```", (root / "docs/guides/shipping.md").read_text("utf-8"), re.DOTALL)[
        1
    ]
    texts = [row["text"] for row in jobs.label_rows(12, seed=2)]
    (tmp_path / "node_modules").symlink_to(root / "tests/node/node_modules")
    (tmp_path / "page.mjs").write_text(example, "utf-8")
    script = """
import { readFileSync } from "node:fs";
const [folder, ...texts] = process.argv.slice(1);
globalThis.fetch = async (path) => new Response(readFileSync(folder + path));
const { classify } = await import("./page.mjs");
for (const text of texts) console.log(await classify(text));
process.exit();
"""
    command = ["node", "--input-type=module", "--eval", script, run.folder, *texts]
    found = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120).splitlines()
    assert found == [one["label"] for one in predictions(run.folder / "model.onnx", texts)]
    assert len(set(found)) > 1


def test_repeating_the_command_gives_the_run_and_a_changed_one_is_refused(distilled):
    arguments, run = distilled("classes")
    assert parelm.distill(**arguments).report == run.report
    with pytest.raises(UserError, match="--size was 80000 and is now 90000"):
        parelm.distill(**arguments | {"size": 90_000})


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_file(distilled, tmp_path, monkeypatch):
    arguments, run = distilled("classes")
    arguments, save = arguments | {"out": tmp_path}, fit.Checkpoints.save

    def save_and_stop(checkpoints, step, *state):
        save(checkpoints, step, *state)
        if (tmp_path / "stages/tune").is_dir():
            raise Interrupted

    monkeypatch.setattr(fit.Checkpoints, "save", save_and_stop)
    with pytest.raises(Interrupted):
        parelm.distill(**arguments)
    monkeypatch.undo()
    assert (parelm.distill(**arguments).folder / "model.onnx").read_bytes() == (
        run.folder / "model.onnx"
    ).read_bytes()


@pytest.mark.parametrize(("within", "shipped"), [(1.0, "blocks-1"), (None, "whole")])
def test_with_no_size_the_first_student_that_comes_near_is_shipped(
    within, shipped, body, tmp_path, monkeypatch
):
    monkeypatch.setattr(students, "_epochs", lambda *_: 6)
    data = jobs.write(tmp_path / "rows.jsonl", jobs.label_rows(200))
    recipe = parelm.distill(data, model=body, dry_run=True).recipe
    assert [stage["only_if_behind"] for stage in recipe["stages"]] == [None, None, 0.01, 0.01, None]
    for stage in recipe["stages"][1:3] if within is None else ():  # Students that cannot learn.
        stage["optimizer"]["lr"], stage["methods"][-1]["refit"] = 0.3, False
    for stage in recipe["stages"][2:4]:
        stage["only_if_behind"] = within or 0.01
    stages = parelm.train(recipe, out=tmp_path / "run").report["stages"]
    assert (stages[-2]["name"], stages[-2]["parameters"]) == (shipped, stages[-1]["parameters"])
    assert len(stages) == (3 if within else 5)


def test_unlabeled_inputs_are_learned_from_without_their_labels(body, tmp_path, monkeypatch):
    """Their own labels are all wrong, and there are nine times as many of them."""
    monkeypatch.setattr(students, "_epochs", lambda *_: 6)
    wrong = [row | {"label": "buy"} for row in jobs.label_rows(540, seed=2)]
    run = parelm.distill(
        jobs.write(tmp_path / "few.jsonl", jobs.label_rows(60)),
        unlabeled=jobs.write(tmp_path / "more.jsonl", wrong),
        test=jobs.write(tmp_path / "fresh.jsonl", jobs.label_rows(80, seed=1)),
        model=body,
        size=SIZE,
        out=tmp_path / "run",
    )
    tuned, student, _ = run.report["stages"]
    first, second, _ = load_recipe(run.folder / "recipe.yaml").stages
    assert student["training"]["tokens"] / second.epochs > 5 * tuned["training"]["tokens"] / first.epochs
    assert run.report["exports"][0]["test"]["accuracy"] > tuned["test"]["accuracy"] - 0.1 > 0.6


def test_a_larger_size_keeps_more_until_nothing_is_pruned(body, tmp_path):
    data = jobs.write(tmp_path / "rows.jsonl", jobs.label_rows(100))
    plans = [planned(data, body, size=size) for size in (50_000, 80_000, 300_000)]
    assert [recipe.stage_names for recipe in plans] == [["tune", "prune", "quantize"]] * 2 + [
        ["tune", "quantize"]
    ]
    assert plans[0].stages[1].methods[-1].layers > plans[1].stages[1].methods[-1].layers
    with pytest.raises(UserError, match=r"The smallest reachable size is .* \((\d+) bytes\)") as refusal:
        planned(data, body, size=5000)
    least = int(str(refusal.value).partition("(")[2].partition(" ")[0])
    assert planned(data, body, size=least).budget.estimate.size <= least


def test_the_command_shows_its_plan_and_writes_nothing(body, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = jobs.write(tmp_path / "chats.jsonl", jobs.call_chats(100))
    result = CliRunner().invoke(app, ["distill", "--data", data.name, "--model", str(body), "--dry-run"])
    assert (result.exit_code, list(tmp_path.iterdir())) == (0, [data])
    assert "an extractor can express 100.0% of them" in " ".join(result.stdout.split())


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return chats.checkpoint(tmp_path_factory.mktemp("chat") / "model", max_position_embeddings=256)


def test_shrink_suggests_distill_for_answers_that_an_encoder_can_give(chat_model, tmp_path, caplog):
    data = jobs.write(tmp_path / "my chats.jsonl", [jobs.chat(*row.values()) for row in jobs.label_rows(60)])
    parelm.shrink(chat_model, data=data, specialize=True, dry_run=True)
    assert "A classifier could give these answers" in caplog.text
    assert f"parelm distill --data '{data}'" in caplog.text


def test_free_answers_in_a_table_get_a_generative_student_that_resumes(chat_model, tmp_path, caplog):
    rows = [
        {"ask": row["text"], "reply": f"Reply {number}"} for number, row in enumerate(jobs.label_rows(60))
    ]
    options = {
        "text_field": "ask",
        "label_field": "reply",
        "model": chat_model,
        "minutes": 0.4,
        "out": tmp_path / "run",
    }
    run = parelm.distill(data := jobs.write(tmp_path / "rows.jsonl", rows), **options)
    assert (run.report["shipped"], "could give these" in caplog.text) == ("model.gguf", False)
    assert run.report["answers"][0]["reference"].startswith("Reply ")
    assert parelm.distill(data, **options).report == run.report


def test_test_data_may_have_other_fields_and_is_never_taken_as_unlabeled(body, tmp_path):
    data = jobs.write(tmp_path / "rows.jsonl", jobs.label_rows(100))
    test = jobs.write(
        tmp_path / "fresh.jsonl", [jobs.chat(*row.values()) for row in jobs.label_rows(20, seed=1)]
    )
    assert planned(data, body, size=SIZE, test=test).data.label_field is None
    with pytest.raises(UserError, match=r"would train on .*fresh.jsonl, which the run is scored on"):
        planned(data, body, size=SIZE, test=test, unlabeled=test)


def test_a_mild_pruning_trains_only_on_unlabeled_inputs(body, tmp_path):
    data, more = (jobs.write(tmp_path / f"{seed}.jsonl", jobs.label_rows(100, seed)) for seed in (0, 1))
    size = planned(data, body).budget.estimate.size - 5000  # A little under that of all the blocks.
    alone, taught = (planned(data, body, size=size, unlabeled=path).stages[1] for path in (None, more))
    assert (alone.methods[-1].kind, alone.steps, taught.objective.kind) == ("surgeon", 0, "distill_encoder")
