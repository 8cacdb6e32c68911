"""Whole runs of models that are not causal."""

import logging

import pytest

import parelm
from parelm.core.errors import UserError
from parelm.models.record import record_of

from support import examples, tiny

QUALITY = {"masked": "loss", "replaced": "auc", "seq2seq": "loss"}


def model_of(family):
    return tiny.OWN.get(family) or {"kind": "huggingface", "config": tiny.BIDIRECTIONAL[family]}


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["encoder", "electra", "encoder_decoder", "bert", "t5"])
def test_a_model_that_is_not_causal_is_distilled_pruned_quantized_and_run_in_onnx(family, text, tmp_path):
    taught = {"objective": {"kind": "distill", "teacher": "base", "hidden_weight": 1}, "batch_size": 8}
    pruning = [
        {"kind": "calibrated_pruning", "sparsity": 0.3, "tokens": 256},
        examples.PRUNE | {"sparsity": 0.4},
    ]
    recipe = tiny.recipe(
        {"name": "student", "model": model_of(family), "steps": 25, **taught},
        {"name": "prune", "methods": pruning, "steps": 3, **taught},
        {
            "name": "round",
            "methods": [{"kind": "gptq", "size": "1MB", "choices": ["q8_0"], "tokens": 256}],
            "steps": 2,
        },
        model=model_of(family),
        steps=25,
        batch_size=8,
    )
    data = tiny.write_pairs(tmp_path / "a.tsv") if family in ("encoder_decoder", "t5") else text
    overrides = {
        "export": "onnx",
        "precision": "bf16",
        "report": {"speed": family == "electra"},
        "validation.every": "100%",
    }
    run = parelm.train(recipe, overrides, data=data, out=tmp_path / "run")
    rows = [row for row in tiny.metrics(run.folder) if row["stage"] == "student"]
    assert sum(row["hidden_loss"] for row in rows[-5:]) < sum(row["hidden_loss"] for row in rows[:5])
    (teacher, *_, last), (file,) = run.report["stages"], run.report["exports"]
    assert file["valid"][QUALITY[last["task"]]] == pytest.approx(
        last["valid"][QUALITY[last["task"]]], rel=0.02
    )
    model = parelm.load(run).model
    spared = sum(
        parameter.nbytes for name, parameter in model.named_parameters() if name.startswith("generator.")
    )
    assert last["bytes"] - spared < 0.4 * (teacher["bytes"] - spared)
    masks = record_of(model).masks
    assert masks.keys() & record_of(model).quantized.keys()
    assert all((model.get_parameter(name) == 0).float().mean() >= 0.39 for name in masks)


def test_an_encoder_fills_a_mask_also_after_a_structured_cut(text, tmp_path):
    cut = {
        "name": "cut",
        "methods": [{"kind": "structured", "heads": 0.5, "ffn": 0.5, "tokens": 512}],
        "steps": 0,
    }
    recipe = tiny.recipe(cut, model=tiny.OWN["encoder"], steps=150, batch_size=16, masking={"rate": 0.3})
    run = parelm.train(recipe, {"data.tokenizer": "word", "export": "onnx"}, data=text, out=tmp_path)
    for model in (tmp_path / "stages/base", tmp_path / "model.onnx"):
        assert parelm.generate(model, "Our [MASK] sees 12 apples.") == "Our teacher sees 12 apples."
    assert run.report["stages"][1]["parameters"] < 0.7 * run.report["stages"][0]["parameters"]


def test_electra_prints_what_was_replaced_and_caught_and_keeps_its_last_model(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("one two three four five six seven eight " * 400)
    # A generator that does not learn keeps its replacements easy.
    model, frozen = tiny.OWN["electra"] | {"share_embeddings": False}, {"match": "generator", "lr": 0}
    recipe = tiny.recipe(model=model, steps=100, batch_size=16, optimizer={"groups": frozen})
    with caplog.at_level(logging.INFO, "parelm"):
        run = parelm.train(recipe, {"data.tokenizer": "word"}, data=tmp_path / "a.txt", out=tmp_path / "run")
    assert ": caught]" in caplog.text
    assert ": caught]" in run.report["sample"]["continuation"]
    (row,) = run.report["stages"]
    assert min(row["valid"]["auc"], 2.5 * row["valid"]["recall"]) > 0.75
    assert row["training"]["kept_step"] == 100
    assert parelm.generate(run, "one two unheard four five") == "one two [<unk>] four five"


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (
            tiny.recipe(model=tiny.OWN["encoder"], objective="causal"),
            "'causal' cannot train. Set objective=masked",
        ),
        (tiny.recipe(model=model_of("roberta")), "Set pad_token_id: 0"),
        (tiny.recipe(objective="masked"), "'masked' cannot train. Set objective=causal"),
        (
            tiny.recipe(
                {
                    "model": tiny.OWN["encoder"],
                    "objective": {"kind": "distill", "teacher": "base"},
                    "steps": 1,
                }
            ),
            "cannot teach a masked",
        ),
        (tiny.recipe(model=tiny.OWN["encoder"], sampling="contiguous"), "for causal models"),
        (tiny.recipe(model=tiny.OWN["encoder_decoder"]), "a source, a tab and a target"),
        (tiny.recipe(model=tiny.MODEL | {"positions": "learned", "max_length": 8}), "only 8 positions"),
        (tiny.recipe(model=tiny.OWN["electra"], methods={"kind": "structured", "ffn": 0.5}), "Use gates"),
    ],
)
def test_a_pairing_that_cannot_work_is_refused_before_the_first_step(recipe, message, text, tmp_path):
    with pytest.raises(UserError, match=message):
        parelm.train(recipe, data=text, out=tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize("family", ["own", "electra", "encoder_decoder", "t5"])
def test_activation_checkpointing_changes_no_weight(family, text, tmp_path):
    model = model_of(family) | ({"dropout": 0.2} if family in tiny.OWN else {})
    recipe, layout = (
        tiny.recipe(model=model, steps=3),
        "halves" if family in ("encoder_decoder", "t5") else None,
    )
    for on in (False, True):
        parelm.train(
            recipe, {"activation_checkpointing": on, "data.layout": layout}, data=text, out=tmp_path / str(on)
        )
    ours, theirs = (tiny.stored_weights(tmp_path / name) for name in ("True", "False"))
    assert all(ours[name].allclose(theirs[name], atol=1e-6) for name in theirs)
