"""`shrink` on fine-tuned encoders and plain texts, and the folder that it ships."""

import functools
import json
import os
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tokenizers
import transformers
import yaml
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from fastembed.rerank.cross_encoder import TextCrossEncoder
from typer.testing import CliRunner

import parelm
from parelm.cli.main import app
from parelm.core.errors import UserError
from parelm.planner import encoders as planner
from parelm.recipes.loading import load_recipe
from parelm.report.summary import findings_of, table_of

from support import encoders, labelled, tiny

FAMILY_OF = dict(
    zip(encoders.TASKS, ("distilbert", "modernbert", "electra", "bert", "roberta", "bert"), strict=True)
)
SIZES = dict.fromkeys(encoders.TASKS, 112_000) | {"label_sets": 150_000, "embeddings": 104_000}
NODE = Path(__file__).parents[1] / "node"
SHIPPING = Path(__file__).parents[2] / "docs/guides/shipping.md"


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    lines = (" ".join(encoders.sentences(1 + number % 2, number)) for number in range(160))
    return encoders.write_lines(tmp_path_factory.mktemp("texts") / "texts.txt", lines)


@pytest.fixture(scope="module")
def shrunk(texts, tmp_path_factory):
    """For each task, its checkpoint and a run that has cut it."""

    @functools.cache
    def run(task):
        folder = tmp_path_factory.mktemp(task)
        source = encoders.checkpoint(folder / "source", task, FAMILY_OF[task])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(planner, "_MOST_EPOCHS", 3)
            return source, parelm.shrink(source, data=texts, size=SIZES[task], out=folder / "run", minutes=5)

    return run


def planned(source, data, size, **options):
    return load_recipe(
        parelm.shrink(source, data=data, size=size, device="cpu", dry_run=True, **options).recipe
    )


def smallest_size(source, data):
    with pytest.raises(UserError, match="smallest reachable size") as refusal:
        planned(source, data, "10kB")
    return int(re.search(r"\((\d+) bytes", str(refusal.value))[1])


def predictions(model, task, folder, key, inputs=None):
    if task == "rankings":
        rows = [{"query": query, "passage": passage} for query, passage in inputs or encoders.pairs()]
    else:
        rows = [{"text": text} for text in inputs or encoders.texts()]
    return [
        item.examples[0][key]
        for item in parelm.predict(model, encoders.write_rows(folder / "rows.jsonl", rows))
    ]


@pytest.mark.slow
@pytest.mark.parametrize("task", encoders.TASKS)
def test_plain_texts_give_a_cut_file_that_fits_and_a_report_of_agreement(task, shrunk):
    source, run = shrunk(task)
    report, file = run.report, run.folder / "model.onnx"
    (original,), (cut, _), (export,) = report["originals"], report["stages"], report["exports"]
    assert file.stat().st_size <= SIZES[task]
    assert file.samefile(run.folder / "dist/onnx/model.onnx")
    assert export["parameters"] < original["parameters"]
    key = {
        "classes": "accuracy",
        "label_sets": "accuracy",
        "numbers": "pearson",
        "embeddings": "recall_at_1",
        "rankings": "mrr",
    }.get(task, "f1")
    assert original["valid"][key] == pytest.approx(1)
    assert export["valid"][key] > 0.7
    losses = [row["loss"] for row in tiny.metrics(run.folder)]
    assert cut["training"]["steps"] >= 10
    assert losses[-1] < losses[0]
    assert "agreement" in findings_of(report)[0]
    card = (run.folder / "dist/README.md").read_text("utf-8")
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"]
    assert table_of(report)["on disk"][-1] in card
    assert str(source) not in card


def test_the_same_command_finds_the_run_finished_and_another_preference_is_refused(shrunk, texts):
    source, run = shrunk("classes")
    command = [
        "shrink",
        source,
        "--data",
        texts,
        "--size",
        SIZES["classes"],
        "--out",
        run.folder,
        "--minutes",
        5,
    ]
    result = CliRunner().invoke(app, [*map(str, command), "--json"])
    assert json.loads(result.stdout)["exports"] == run.report["exports"]
    assert "same label" in CliRunner().invoke(app, list(map(str, command))).stdout
    with pytest.raises(UserError, match="--prefer was quality and is now speed"):
        parelm.shrink(source, data=texts, size=SIZES["classes"], out=run.folder, minutes=5, prefer="speed")


@pytest.mark.parametrize("task", ["classes", "rankings", "tags"])
def test_the_folder_runs_with_tokenizers_alone_and_cuts_as_the_original(task, shrunk, tmp_path):
    source, run = shrunk(task)
    dist, inputs = run.folder / "dist", encoders.pairs() if task == "rankings" else encoders.texts()
    found = tokenizers.Tokenizer.from_file(str(dist / "tokenizer.json")).encode_batch(inputs)
    given = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    session = onnxruntime.InferenceSession(dist / "onnx/model.onnx")
    batch = {port.name: [getattr(row, given[port.name]) for row in found] for port in session.get_inputs()}
    for folder in (source, dist):
        assert batch == dict(
            transformers.AutoTokenizer.from_pretrained(folder)(inputs, padding=True, truncation=True)
        )
    logits, names = session.run(None, batch)[0], transformers.AutoConfig.from_pretrained(dist).id2label
    assert names == transformers.AutoConfig.from_pretrained(source).id2label
    file = run.folder / "model.onnx"
    if task == "rankings":
        assert 1 / (1 + np.exp(-logits[:, 0])) == pytest.approx(
            predictions(file, task, tmp_path, "score"), abs=0.01
        )
    elif task == "classes":
        assert [names[index] for index in logits.argmax(1)] == predictions(file, task, tmp_path, "label")
    else:
        assert logits.shape == (len(inputs), encoders.LONGEST, len(names))
        assert [names[index] for index in logits[:, 1].argmax(1)] == [
            tags[0] for tags in predictions(file, task, tmp_path, "labels")
        ]


def test_fastembed_runs_the_embedder_and_the_reranker(shrunk, tmp_path):
    dist, where = shrunk("embeddings")[1].folder / "dist", ModelSource(hf="parelm/test")
    TextEmbedding.add_custom_model("parelm/embedder", PoolingType.MEAN, True, where, 64)
    found = list(TextEmbedding("parelm/embedder", specific_model_path=str(dist)).embed(encoders.texts()))
    np.testing.assert_allclose(
        found, predictions(dist / "onnx/model.onnx", "embeddings", tmp_path, "embedding"), atol=0.01
    )
    assert {"modules.json", "1_Pooling"} < {path.name for path in dist.iterdir()}
    dist = shrunk("rankings")[1].folder / "dist"
    TextCrossEncoder.add_custom_model("parelm/reranker", where)
    found = list(
        TextCrossEncoder("parelm/reranker", specific_model_path=str(dist)).rerank_pairs(encoders.pairs())
    )
    wanted = predictions(dist / "onnx/model.onnx", "rankings", tmp_path, "score")
    assert 1 / (1 + np.exp(-np.array(found))) == pytest.approx(wanted, abs=0.01)


@pytest.mark.optimum
@pytest.mark.parametrize(
    ("task", "loader", "method", "key"),
    [
        ("embeddings", "SentenceTransformer", "encode", "embedding"),
        ("rankings", "CrossEncoder", "predict", "score"),
    ],
)
def test_sentence_transformers_runs_the_folder_by_the_manuals_call(
    task, loader, method, key, shrunk, tmp_path
):
    folder, inputs = shrunk(task)[1].folder, encoders.pairs() if task == "rankings" else encoders.texts()
    call = re.search(rf"`({loader}\(.*?\))`", SHIPPING.read_text("utf-8"))[1]
    script = f"from sentence_transformers import {loader}; print({call}.{method}({inputs!r}).tolist())"
    environment = os.environ | {"PYTHONPATH": os.environ["PARELM_OPTIMUM"]}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=environment)
    wanted = predictions(folder / "model.onnx", task, tmp_path, key)
    np.testing.assert_allclose(json.loads(printed), wanted, atol=0.01)


@pytest.mark.node
@pytest.mark.parametrize("task", ["classes", "tags", "embeddings", "rankings"])
def test_transformers_js_runs_the_folder(task, shrunk, tmp_path):
    """With no text past the maximum length, which transformers.js cuts in its own way for any model."""
    folder, inputs = shrunk(task)[1].folder, [*encoders.sentences(3), "bread"]
    inputs = list(zip(inputs, inputs[::-1], strict=True)) if task == "rankings" else inputs
    kind = {"classes": "text-classification", "tags": "token-classification", "rankings": "text-ranking"}
    command = [
        "node",
        NODE / "run.js",
        folder / "dist",
        kind.get(task, "feature-extraction"),
        json.dumps(inputs),
    ]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    wanted = functools.partial(predictions, folder / "model.onnx", task, tmp_path, inputs=inputs)
    if task == "classes":
        assert [row["label"] for row in found] == wanted("label")
        assert [row["score"] for row in found] == pytest.approx(wanted("probability"), abs=0.01)
    elif task == "tags":
        assert [tokens[0]["entity"] for tokens in found] == [tags[0] for tags in wanted("labels")]
    elif task == "embeddings":
        np.testing.assert_allclose(found, wanted("embedding"), atol=0.01)
    else:
        assert 1 / (1 + np.exp(-np.array(found)[:, 0])) == pytest.approx(wanted("score"), abs=0.025)


def test_speed_spends_the_room_on_fewer_weights_of_more_bits(shrunk, texts):
    source = shrunk("classes")[0]
    quality, speed = (
        planned(source, texts, SIZES["classes"], prefer=prefer) for prefer in ("quality", "speed")
    )
    assert speed.stages[0].methods[1].keep < 0.7 * quality.stages[0].methods[1].keep
    assert (speed.stages[1].methods[0].bits, speed.stages[1].methods[0].size) == (8, None)
    assert [stage.name for stage in planned(source, texts, "150kB").stages] == ["quantize"]


def test_the_smallest_size_that_is_named_is_reached(shrunk, texts, tmp_path):
    source = shrunk("classes")[0]
    least = smallest_size(source, texts)
    run = parelm.shrink(source, data=texts, size=least, out=tmp_path, minutes=0.01)
    assert run.report["exports"][0]["bytes"] <= least
    assert len(parelm.load(run).model.body.distilbert.transformer.layer) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "family"), [("classes", "distilbert"), ("tags", "roberta"), ("rankings", "modernbert")]
)
def test_where_the_embedding_would_fill_the_file_the_width_is_cut(task, family, texts, tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "_MOST_EPOCHS", 3)
    source = encoders.checkpoint(tmp_path / "source", task, family, hidden_size=128, num_attention_heads=4)
    with monkeypatch.context() as patch:
        patch.setattr(planner, "_WIDTH_SHARES", ())
        size = smallest_size(source, texts) - 1
    run = parelm.shrink(source, data=texts, size=size, out=tmp_path / "run", minutes=5)
    config = json.loads((run.folder / "dist/config.json").read_text("utf-8"))
    assert config.get("dim", config.get("hidden_size")) == parelm.load(run).model.body.width < 128
    assert (run.folder / "model.onnx").stat().st_size <= size
    losses = [row["loss"] for row in tiny.metrics(run.folder)]
    assert losses[-1] < losses[0]


def test_a_narrowed_head_is_refused_for_transformers_and_freezing_warns(texts, tmp_path, caplog):
    source = str(encoders.checkpoint(tmp_path / "source", "classes"))
    methods = ["freeze", {"kind": "structured", "width": 0.5, "tokens": 400}]
    recipe = {
        "data": {"labeled_by": source, "context": 24},
        "stages": [{"model": source, "methods": methods, "steps": 0}],
    }
    run = parelm.train(recipe, data=texts, out=tmp_path / "run")
    assert "none stays frozen" in caplog.text
    with pytest.raises(UserError, match=r"dense layer is wider.*Export to onnx"):
        parelm.export(run, tmp_path / "hf", format="hf")


def test_the_width_is_cut_no_further_than_all_blocks_need(texts, tmp_path, monkeypatch):
    shape = {"hidden_size": 128, "num_attention_heads": 4, "max_position_embeddings": 20_000}
    source = encoders.checkpoint(tmp_path / "source", "classes", "bert", **shape)
    with monkeypatch.context() as patch:
        patch.setattr(planner, "_WIDTH_SHARES", ())
        size = smallest_size(source, texts) - 1
    (cut,) = planned(source, texts, size).stages[0].methods
    assert cut.width == planner._WIDTH_SHARES[0]


@pytest.mark.parametrize(("prefer", "cut"), [("quality", "structured"), ("speed", "freeze")])
def test_speed_keeps_the_width_while_anything_fits(prefer, cut, texts, tmp_path, monkeypatch):
    source = encoders.checkpoint(
        tmp_path / "source", "classes", "roberta", hidden_size=128, num_attention_heads=4, num_hidden_layers=8
    )
    with monkeypatch.context() as patch:
        patch.setattr(planner, "_WIDTH_SHARES", ())
        size = smallest_size(source, texts)
    assert planned(source, texts, size, prefer=prefer).stages[0].methods[0].kind == cut


@pytest.mark.parametrize(("task", "family"), [("embeddings", "bert"), ("classes", "electra")])
def test_the_width_stays_where_it_is_the_outputs_or_not_the_embeddings(task, family, texts, tmp_path):
    source = encoders.checkpoint(tmp_path / "source", task, family)
    cut = planned(source, texts, smallest_size(source, texts)).stages[0]
    assert [method.kind for method in cut.methods] == ["freeze", "surgeon"]


def test_labels_are_used_unless_they_are_another_tasks(shrunk, tmp_path, caplog):
    source, data = shrunk("classes")[0], labelled.write("classes", tmp_path)
    assert planned(source, data, SIZES["classes"]).stages[0].objective.weight < 1
    run = parelm.shrink(source, data=data, size="1MB", out=tmp_path / "run", minutes=0.01)
    assert "model_labeled" not in run.report
    assert "valid\naccuracy" in table_of(run.report)
    data.write_text(data.read_text("utf-8").replace(",sees", ",weather"), "utf-8")
    recipe = planned(source, data, SIZES["classes"])
    assert (recipe.stages[0].objective.weight, recipe.data.ignore_labels) == (1, True)
    assert "'weather', which the model lacks" in caplog.text


def test_an_objective_that_needs_labels_is_refused_on_plain_texts(shrunk, texts, tmp_path):
    source = str(shrunk("classes")[0])
    recipe = {"data": {"labeled_by": source, "context": 24}, "stages": [{"model": source, "steps": 1}]}
    with pytest.raises(UserError, match="has no labels"):
        parelm.train(recipe, data=texts, out=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["embeddings", "rankings"])
def test_queries_and_their_passages_are_learned_from_and_scored(task, shrunk, tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "_MOST_EPOCHS", 1)
    labelled.write(task, tmp_path / "data", 8, seed=1, name="test")
    labelled.write(task, tmp_path / "data", 60, name="train")
    run = parelm.shrink(
        shrunk(task)[0], data=tmp_path / "data", size=SIZES[task], out=tmp_path / "run", minutes=5
    )
    assert "model_labeled" not in run.report
    assert tiny.metrics(run.folder)[0]["label_loss"] > 0
    assert run.report["exports"][0]["test"] == asdict(
        parelm.evaluate(run.folder / "model.onnx", tmp_path / "data")
    )
    assert parelm.adapt(
        run, ["steps=2", "report.speed=false"], data=tmp_path / "data", out=tmp_path / "more"
    ).report
