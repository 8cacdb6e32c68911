"""Task models from end to end: train, eval, predict, adapt, compress, export and shrink."""

import csv
import io
import json

import conllu
import onnx
import pytest
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn
from typer.testing import CliRunner
from udtools import Validator, udeval

import parelm
from parelm.cli.main import app
from parelm.core.errors import UserError
from parelm.models.record import record_of
from parelm.tasks.registry import task_named

from support import labelled, tiny

LAYOUTS = list(labelled.HEADS)[:4]
CUT = {"kind": "structured", "layers": 0.5, "heads": 0.5, "ffn": 0.5, "tokens": 512}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each layout, a run that has learned its data."""
    made = {}

    def run_of(layout):
        if layout not in made:
            folder = tmp_path_factory.mktemp(layout)
            recipe = labelled.recipe(layout, steps=60, batch_size=8) | {"export": "onnx"}
            made[layout] = parelm.train(recipe, data=labelled.write(layout, folder, 200), out=folder / "run")
        return made[layout]

    return run_of


def predicted(model, path):
    return "".join(prediction.text for prediction in parelm.predict(model, path))


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_task_is_learned_and_predicted_in_its_own_format_by_the_folder_and_the_file(
    layout, runs, tmp_path
):
    run, path = runs(layout), labelled.write(layout, tmp_path, 20, seed=1)
    for model in (run.folder, run.folder / "model.onnx"):
        assert getattr(parelm.evaluate(model, path), task_named(layout).quality.key) == 1
        result = CliRunner().invoke(app, ["predict", str(model), "--data", str(path)])
        assert result.stdout == labelled.with_right_answers(layout, path.read_text("utf-8"))
    shown = json.loads(
        CliRunner().invoke(app, ["predict", str(run.folder), "--data", str(path), "--json"]).stdout
    )
    assert [0.5 < prediction["probability"] <= 1 for prediction in shown["predictions"]] == [True] * 20
    assert task_named(layout).quality.name in (run.folder / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("layout", "name", "content", "expected"),
    [
        ("classes", "a.tsv", "id\ttext\n7\tZoë sees bread\n", "id\ttext\tlabel\n7\tZoë sees bread\tsees\n"),
        ("classes", "a.jsonl", '{"text": "Zoë sees bread"}', '{"text": "Zoë sees bread", "label": "sees"}\n'),
        ("classes", "a.txt", "Zoë sees bread\n", "Zoë sees bread\tsees\n"),
        ("tags", "a.txt", "Zoë\nsees\nbread\n.", "Zoë\tB-who\nsees\tO\nbread\tB-what\n.\tO\n\n"),
        (
            "roles",
            "a.txt",
            "Zoë 0\nsees 1\nbread 0\n. 0",
            "Zoë 0 B-ARG0\nsees 1 B-V\nbread 0 B-ARG1\n. 0 O\n\n",
        ),
    ],
)
def test_input_without_labels_gains_them(layout, name, content, expected, runs, tmp_path):
    (tmp_path / name).write_text(content, "utf-8")
    assert predicted(runs(layout), tmp_path / name) == expected


def test_class_scores_are_scikit_learns_and_a_label_never_seen_is_a_mistake(tmp_path):
    bundle, _ = labelled.untrained("classes", tmp_path)
    (path := tmp_path / "a.csv").write_text(labelled.text("classes") + "Zoë sings,sings\n", "utf-8")
    rows = list(csv.DictReader(io.StringIO(predicted(bundle, path))))
    gold, found = ([row[name] for row in rows] for name in ("label", "predicted_label"))
    scores = parelm.evaluate(bundle, path)
    assert scores.accuracy == pytest.approx(sklearn.accuracy_score(gold, found))
    assert scores.macro_f1 == pytest.approx(sklearn.f1_score(gold, found, average="macro"))
    assert scores.examples == 61


@pytest.mark.parametrize("layout", ["tags", "roles"])
def test_span_scores_are_seqevals_without_the_predicate(layout, tmp_path):
    bundle, _ = labelled.untrained(layout, tmp_path)
    path = labelled.write(layout, tmp_path)
    gold, found = (
        [
            ["O" if line.endswith("-V") else line.split()[-1] for line in block.splitlines()]
            for block in text.strip().split("\n\n")
        ]
        for text in (path.read_text("utf-8"), predicted(bundle, path))
    )
    scores = parelm.evaluate(bundle, path, batch_size=7)
    expected = [
        score(gold, found) for score in (seqeval.f1_score, seqeval.precision_score, seqeval.recall_score)
    ]
    assert [scores.f1, scores.precision, scores.recall] == pytest.approx(expected)
    assert 0 < scores.f1 < 1


def test_even_an_untrained_parser_writes_valid_conllu_that_the_official_scorer_scores_alike(tmp_path):
    bundle, _ = labelled.untrained("trees", tmp_path, head={"predicts_tags": True}, inputs={"words": "both"})
    gold, found = labelled.write("trees", tmp_path, 200), tmp_path / "found.conllu"
    found.write_text(predicted(bundle, gold), "utf-8")
    assert all(
        sentence.to_tree().token["deprel"] == "root" for sentence in conllu.parse(found.read_text("utf-8"))
    )
    assert Validator(lang="ud", level=2, output=None).validate_files([str(found)]).passed()
    official = udeval.evaluate(udeval.load_conllu_file(str(gold)), udeval.load_conllu_file(str(found)))
    scores = parelm.evaluate(bundle, gold)
    assert [scores.las, scores.uas, scores.tag_accuracy] == pytest.approx(
        [official[metric].f1 for metric in ("LAS", "UAS", "UPOS")]
    )
    assert scores.las < scores.uas < 1


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("layout", "family", "head", "settings"),
    [
        ("classes", "distilbert", {"pooling": "first"}, {}),
        ("classes", "electra", {"bottleneck": labelled.BOTTLENECK}, {}),
        ("tags", "roberta", {}, {}),
        ("roles", "bert", {}, {}),
        ("roles", "bilstm", {"pair_width": None}, {"alternating": True, "highway": True}),
        ("trees", "bilstm", {"predicts_tags": True, "bottleneck": labelled.BOTTLENECK}, {}),
    ],
)
def test_every_body_reloads_and_exports_as_floats_and_integers(layout, family, head, settings, tmp_path):
    bundle, _ = labelled.untrained(layout, tmp_path, family, head, **settings)
    path = labelled.write(layout, tmp_path)
    expected = parelm.evaluate(bundle, path).loss
    assert parelm.evaluate(bundle.save(tmp_path / "model"), path).loss == expected
    for weights, tolerance in (("f32", 1e-5), ("q8_0", 0.02)):
        file = parelm.export(
            tmp_path / "model", tmp_path / f"{weights}.onnx", format="onnx", weights=weights
        ).path
        assert parelm.evaluate(file, path).loss == pytest.approx(expected, rel=tolerance)
    with pytest.raises(UserError, match="Export to onnx"):
        parelm.export(bundle, tmp_path / "a.gguf")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "family"), [("classes", "bert"), ("trees", "distilbert"), ("roles", "roberta")]
)
def test_a_hub_encoder_is_cut_taught_pruned_and_quantized(layout, family, tmp_path):
    later = (
        {
            "name": "cut",
            "methods": [CUT],
            "objective": {"kind": "distill", "teacher": "base", "hidden_weight": 1},
            "steps": 30,
        },
        {
            "name": "small",
            "methods": [
                {"kind": "calibrated_pruning", "sparsity": 0.3, "tokens": 256},
                {"kind": "gptq", "size": "1MB", "tokens": 256},
            ],
            "steps": 0,
        },
    )
    config = tiny.BIDIRECTIONAL[family] | {"pad_token_id": 0}
    recipe = labelled.recipe(
        layout, *later, model={"kind": "huggingface", "config": config}, steps=70, batch_size=8
    )
    run = parelm.train(
        recipe | {"export": "onnx"},
        {"optimizer.lr": 5e-3, "optimizer.kind": "muon"},
        data=labelled.write(layout, tmp_path, 100),
        valid=labelled.write(layout, tmp_path / "held", 40, seed=1),  # A twentieth would be one text.
        out=tmp_path / "run",
    )
    base, _, small = run.report["stages"]
    assert small["parameters"] < 0.9 * base["parameters"]
    assert small["sparsity"] > 0
    assert run.report["exports"][0]["valid"][task_named(layout).quality.key] >= 0.8


def test_a_compressed_encoder_takes_a_head_and_stays_compressed(text, tmp_path):
    methods = [{"kind": "gradual_magnitude", "sparsity": 0.5}, {"kind": "qat", "bits": 4}]
    encoder = parelm.train(
        tiny.recipe(model=tiny.OWN["encoder"], methods=methods), data=text, out=tmp_path / "mlm"
    )
    run = parelm.train(
        "tag",
        ["report.speed=false"],
        model=encoder,
        data=labelled.write("tags", tmp_path),
        out=tmp_path / "tag",
        steps=3,
    )
    before, after = (record_of(parelm.load(source).model) for source in (encoder, run))
    assert tiny.same_tensors({f"body.{name}": mask for name, mask in before.masks.items()}, after.masks)
    assert after.quantized.keys() == {f"body.{name}" for name in before.quantized}
    assert run.report["originals"] == []


def test_adapt_teaches_a_compressed_classifier_a_new_label_and_keeps_its_zeros_and_bits(runs, tmp_path):
    methods = [{"kind": "gradual_magnitude", "sparsity": 0.5}, {"kind": "qat", "bits": 4}]
    recipe = labelled.recipe("classes", methods=methods, head=None)
    small = parelm.train(
        recipe,
        {"objective": "classify"},
        model=runs("classes"),
        data=labelled.write("classes", tmp_path),
        out=tmp_path / "small",
    )
    (few := tmp_path / "few.csv").write_text(
        labelled.text("classes", 12) + "Nobody counts,counts\n" * 4, "utf-8"
    )
    adapted = parelm.adapt(small, ["report.speed=false"], data=few, out=tmp_path / "adapted")
    assert (parelm.generate(adapted, "Nobody counts"), parelm.evaluate(adapted, few).accuracy) == (
        "counts",
        1,
    )
    assert adapted.report["originals"][0]["valid"]["accuracy"] <= 12 / 16
    before, after = parelm.load(small).model, parelm.load(adapted).model
    assert record_of(after).quantized.keys() == record_of(before).quantized.keys()
    assert all(not after.get_parameter(name)[~mask].any() for name, mask in record_of(before).masks.items())


@pytest.mark.slow
@pytest.mark.parametrize("specialize", [False, True])
def test_shrink_takes_a_task_model_to_an_onnx_file_of_the_size(specialize, tmp_path):
    data = labelled.write("classes", tmp_path, 100)
    (tmp_path / "vocab.txt").write_text(
        "\n".join(
            ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "sees", "carries", "forgets", *(f"w{n}" for n in range(600))]
        )
    )
    model = {
        "kind": "huggingface",
        "config": tiny.BIDIRECTIONAL["bert"] | {"hidden_size": 64, "intermediate_size": 512},
    }
    words = {"data.tokenizer": {"kind": "wordpiece", "source": str(tmp_path / "vocab.txt")}}
    original = parelm.train(
        labelled.recipe("classes", model=model, steps=30), words, data=data, out=tmp_path / "a"
    )
    run = parelm.shrink(
        original, data=data, size="120kB", out=tmp_path / "b", specialize=specialize, minutes=0.4
    )
    (first,), (file,) = run.report["originals"], run.report["exports"]
    assert (run.folder / "model.onnx").stat().st_size <= 120_000
    assert file["parameters"] < first["parameters"]
    assert file["valid"]["accuracy"] == first["valid"]["accuracy"] == 1
    assert (parelm.load(run).tokenizer.vocab_size < 20) == specialize


def test_a_meta_trained_parser_logs_each_task_and_is_scored_on_a_held_out_one(tmp_path):
    meta = {
        "kind": "first_order_maml",
        "inner": {"lr": 0.01},
        "adversary": {"every": 1},
        "adaptation_steps": 15,
    }
    recipe = labelled.recipe("trees", head=labelled.PARSER | {"predicts_tags": True}, meta=meta, steps=3)
    recipe["data"] |= {"tasks": True, "held_out_tasks": ["river"], "support": 10}
    run = parelm.train(recipe, data=labelled.write_tasks("trees", tmp_path / "data"), out=tmp_path / "run")
    logged = tiny.metrics(run.folder)[-1]
    assert {
        "task/mill/inner_1/tag_accuracy",
        "discriminator/gradient_norm",
        "discriminator/loss",
    } < logged.keys()
    assert not any("river" in name for name in logged)
    scores = run.report["stages"][0]["held_out_tasks"]["river"]
    assert scores["after"]["las"] > scores["before"]["las"]
    clauses = list(map(str, labelled.clauses(30, seed=1)))
    support = clauses[2::3]
    assert scores["after"]["examples"] == sum(clause not in support for clause in clauses)


def test_the_best_model_is_the_most_accurate_one(tmp_path):
    recipe = labelled.recipe("classes", steps=12, validation={"every": 1}, optimizer={"lr": 0.3})
    run = parelm.train(
        recipe, {"data.hold_out": 0.3}, data=labelled.write("classes", tmp_path), out=tmp_path / "run"
    )
    assert run.report["stages"][0]["valid"]["accuracy"] == max(
        row["accuracy"] for row in tiny.metrics(run.folder, "valid")
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": tiny.MODEL}, "needs an encoder"),
        ({"objective": "parse"}, "Set objective=tag"),
        ({"head": None, "objective": "tag"}, "give the stage a head"),
        ({"data.inputs.history": 2}, "has no meaning for tags"),
        ({"data.label_field": "tag"}, "is for a classifier"),
    ],
)
def test_what_cannot_work_is_refused_before_training(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        parelm.train(
            labelled.recipe("tags"), changes, data=labelled.write("tags", tmp_path), out=tmp_path / "run"
        )
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_tagger_learns_from_sentences_past_its_positions_and_a_role_tagger_refuses_them(tmp_path):
    short = {"model.positions": "learned", "model.max_length": 4, "data.context": 4}
    path = labelled.write("tags", tmp_path, 200)
    run = parelm.train(labelled.recipe("tags", steps=80, batch_size=16), short, data=path, out=tmp_path / "a")
    assert parelm.evaluate(run, path).accuracy > 0.9
    with pytest.raises(UserError, match="only 4 positions"):
        parelm.train(
            labelled.recipe("roles"), short, data=labelled.write("roles", tmp_path), out=tmp_path / "b"
        )


def test_predict_refuses_a_language_model(trained, text):
    with pytest.raises(UserError, match="no chat model"):
        parelm.predict(trained, text)


def test_a_classifier_keeps_to_the_field_that_it_was_trained_on(tmp_path):
    rows = [
        {"text": f"{a[-1]} {verb}", "length": len(verb), "category": a[-1]}
        for a, verb, _ in labelled.clauses(60)
    ]
    (path := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8"
    )
    run = parelm.train(
        labelled.recipe("classes", steps=40), data=path, label_field="length", out=tmp_path / "run"
    )
    assert parelm.evaluate(run, path).accuracy == 1
    answered = list(map(json.loads, predicted(run, path).splitlines()))
    assert answered == [row | {"predicted_length": row["length"]} for row in rows]
    adapted = parelm.adapt(run, ["steps=1", "report.speed=false"], data=path, out=tmp_path / "adapted")
    assert parelm.load(adapted).model.config.labels == ["4", "7"]
    with pytest.raises(UserError, match="none of the model's"):
        parelm.evaluate(run, path, label_field="category")
    with pytest.raises(UserError, match="which the model lacks"):
        parelm.shrink(run, data=path, label_field="category", size="1MB", out=tmp_path / "small")


def test_a_tagger_tags_running_text_and_does_not_learn_from_it(runs, text, tmp_path):
    (tmp_path / "a.txt").write_text("The cat sees\nZoë carries bread\n", "utf-8")
    tagged = [line.split("\t") for line in predicted(runs("tags"), tmp_path / "a.txt").split("\n")]
    assert [cells[0] for cells in tagged] == ["The", "cat", "sees", "", "Zoë", "carries", "bread", "", ""]
    assert tagged[0] == ["The", "B-who"]
    shards = parelm.prepare(tiny.recipe(), data=text, out=tmp_path / "shards")
    with pytest.raises(UserError, match="not prepared for a tagger"):
        parelm.train(labelled.recipe("tags"), data=shards, out=tmp_path / "run")


@pytest.mark.parametrize("weights", ["q4_0", "q8_0"])
def test_a_file_takes_the_fast_kernel_unless_one_channel_dwarfs_the_others(weights, tmp_path):
    def exported(bundle, name):
        file = parelm.export(bundle, tmp_path / name, format="onnx", weights=weights).path
        return file, {node.op_type for node in onnx.load(file).graph.node}

    bundle, _ = labelled.untrained("tags", tmp_path, "bert", hidden_size=64)
    file, operators = exported(bundle, "even.onnx")
    assert "MatMulIntegerToFloat" in operators
    together, alone = (
        parelm.evaluate(file, labelled.write("tags", tmp_path), batch_size=rows).loss for rows in (60, 1)
    )
    assert together == pytest.approx(alone, rel=1e-3)
    for block in bundle.model.body.bert.encoder.layer:
        block.intermediate.dense.bias.data[0] = 1e4
        block.output.dense.weight.data[:, :32] = 0
        block.output.dense.weight.data[:, 32:] *= 5
    assert "MatMulNBits" in exported(bundle, "uneven.onnx")[1]


@pytest.mark.parametrize("layout", labelled.HEADS)
def test_each_task_trains_in_bfloat16(layout, tmp_path):
    body = tiny.MODEL if layout == "dialogues" else tiny.OWN["bilstm"]
    recipe = labelled.recipe(layout, model=body, steps=12) | {
        "precision": "bf16",
        "report": {"max_tokens": 50, "speed": False},
    }
    rows = tiny.metrics(
        parelm.train(recipe, data=labelled.write(layout, tmp_path), out=tmp_path / "run").folder
    )
    assert rows[-1]["skipped_steps"] == 0
    assert rows[-1]["loss"] < rows[0]["loss"]
