"""A fine-tuned checkpoint is loaded as what it is, and gives what transformers and sentence-transformers give."""

import json

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

import parelm
from parelm.core.errors import UserError

from support import encoders, labelled, tiny

every_family = pytest.mark.parametrize("family", encoders.FAMILIES)
PROMPTS = {"query": "Who asks: ", "document": "The cat: "}


def predicted(model, path, **options):
    return [example for item in parelm.predict(model, path, **options) for example in item.examples]


def of_texts(model, folder, **options):
    return predicted(model, encoders.write_lines(folder / "texts.txt", encoders.texts()), **options)


def of_pairs(model, folder, names=("text", "text_pair")):
    rows = (dict(zip(names, pair, strict=True)) for pair in encoders.pairs())
    return predicted(model, encoders.write_rows(folder / "pairs.jsonl", rows))


def column(rows, key):
    return [row[key] for row in rows]


def edit_config(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


@pytest.mark.parametrize("family", [*encoders.FAMILIES, *encoders.DECODERS])
def test_a_classifier_labels_texts_and_pairs_as_the_pipeline_does(family, tmp_path):
    source = encoders.checkpoint(tmp_path / "model", "classes", family)
    bundle, pipeline = parelm.load(source), transformers.pipeline("text-classification", str(source))
    pairs = [{"text": first, "text_pair": second} for first, second in encoders.pairs()]
    assert bundle.context == encoders.LONGEST
    for ours, inputs in ((of_texts(bundle, tmp_path), encoders.texts()), (of_pairs(bundle, tmp_path), pairs)):
        theirs = pipeline(inputs, truncation=True)
        assert column(ours, "label") == column(theirs, "label")
        assert column(ours, "probability") == pytest.approx(column(theirs, "score"), abs=1e-4)
    assert of_pairs(bundle.save(tmp_path / "saved"), tmp_path) == of_pairs(bundle, tmp_path)


@every_family
def test_a_tagger_gives_each_word_the_tag_that_the_pipeline_gives_its_first_token(family, tmp_path):
    source = encoders.checkpoint(tmp_path / "model", "tags", family)
    theirs = transformers.pipeline("token-classification", str(source), ignore_labels=[])(encoders.texts())
    ours = of_texts(source, tmp_path)
    for sentence, tokens in zip(ours[:-1], theirs[:-1], strict=True):  # The last is read in windows.
        end = 0
        for word, tag in zip(sentence["words"], sentence["labels"], strict=True):
            start = sentence["text"].index(word, end)
            end = start + len(word)
            assert tag == next(token["entity"] for token in tokens if token["end"] > start)
        assert all(
            sentence["text"][span["start"] : span["end"]] == span["text"] for span in sentence["entities"]
        )
    assert len({tag for sentence in ours for tag in sentence["labels"]}) > 1


def test_several_labels_and_numbers_are_those_of_the_pipeline(tmp_path):
    source = encoders.checkpoint(tmp_path / "sets", "label_sets", "roberta")
    theirs = transformers.pipeline("text-classification", str(source), top_k=None)(
        encoders.texts(), truncation=True
    )
    for ours, scores in zip(of_texts(source, tmp_path), theirs, strict=True):
        assert ours["probabilities"] == pytest.approx(
            {row["label"]: row["score"] for row in scores}, abs=1e-4
        )
        assert set(ours["labels"]) == {row["label"] for row in scores if row["score"] > 0.5}
    source = encoders.checkpoint(tmp_path / "numbers", "numbers", "distilbert")
    theirs = transformers.pipeline("text-classification", str(source))(encoders.texts(), truncation=True)
    assert column(of_texts(source, tmp_path), "score") == pytest.approx(column(theirs, "score"), abs=1e-4)


@pytest.mark.parametrize("saved", ["by transformers", "with the old key", "by sentence-transformers"])
def test_a_reranker_scores_as_a_cross_encoder_does(saved, tmp_path):
    source = encoders.checkpoint(tmp_path / "model", "rankings")
    if saved != "by transformers":
        edit_config(source, sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    if saved == "by sentence-transformers":
        CrossEncoder(str(source)).save(str(source := tmp_path / "again"), create_model_card=False)
    theirs = CrossEncoder(str(source)).predict(encoders.pairs())
    assert column(of_pairs(source, tmp_path, ("query", "passage")), "score") == pytest.approx(
        theirs, abs=1e-4
    )
    with pytest.raises(UserError, match="scores a query with a passage"):
        of_texts(source, tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in encoders.FAMILIES),
        (
            "bert",
            {"pooling": "cls", "layers": ("Dense", "Dropout", "LayerNorm"), "similarity_fn_name": "dot"},
        ),
        ("roberta", {"pooling": ["lasttoken", "max", "weightedmean"], "layers": ("Dense", "Normalize")}),
        (
            "bert",
            {"pooling": "mean_sqrt_len_tokens", "include_prompt": False, "layers": (), "prompts": PROMPTS},
        ),
        ("bert", {"truncate_dim": 16}),
        ("qwen3", {"pooling": "lasttoken", "prompts": PROMPTS, "truncate_dim": 48}),
        ("gpt2", {"pooling": "weightedmean"}),
        ("qwen3", {"include_prompt": False, "prompts": PROMPTS}),
        ("gemma3_text", {"layers": ("Up", "Down"), "body": {"use_bidirectional_attention": True}}),
        ("mpnet", {"prompts": PROMPTS, "default_prompt_name": "document", "similarity_fn_name": "euclidean"}),
    ],
)
def test_an_embedder_gives_the_vectors_of_sentence_transformers(family, settings, tmp_path):
    source = encoders.embedder(tmp_path / "model", family, **settings)
    bundle, theirs = parelm.load(source), SentenceTransformer(str(source))
    for name in (None, "query") if "prompts" in settings else (None,):
        ours = column(of_texts(bundle, tmp_path, prompt_name=name), "embedding")
        np.testing.assert_allclose(ours, theirs.encode(encoders.texts(), prompt_name=name), atol=1e-4)
    queries, passages = map(list, zip(*encoders.pairs(), strict=True))
    wanted = theirs.similarity_pairwise(theirs.encode_query(queries), theirs.encode_document(passages))
    assert column(of_pairs(bundle, tmp_path, ("query", "passage")), "score") == pytest.approx(
        wanted, abs=1e-3
    )
    assert of_texts(bundle.save(tmp_path / "saved"), tmp_path) == of_texts(bundle, tmp_path)


def test_an_embedder_whose_config_names_a_language_model_is_an_embedder(tmp_path, caplog):
    source = encoders.embedder(tmp_path / "model", "qwen3", "lasttoken")
    edit_config(source, architectures=["Qwen3ForCausalLM"])
    edit_config(source, "tokenizer_config.json", padding_side="left", chat_template="{{ messages }}")
    wanted = SentenceTransformer(str(source)).encode(encoders.texts())
    np.testing.assert_allclose(column(of_texts(source, tmp_path), "embedding"), wanted, atol=1e-4)
    assert "left out" not in caplog.text


@pytest.mark.parametrize(("loader", "is_bare"), [("AutoModel", True), ("AutoModelForCausalLM", False)])
def test_a_decoder_with_neither_a_head_nor_a_pooling_is_said_to_generate(loader, is_bare, tmp_path, caplog):
    assert parelm.load(encoders.checkpoint(tmp_path, None, "gpt2", loader)).model.task == "causal"
    assert ("taken for a text generator" in caplog.text) == is_bare


def test_a_decoder_whose_last_token_transformers_passes_over_is_refused(tmp_path):
    source = encoders.checkpoint(tmp_path / "model", "classes", "llama")
    edit_config(source, pad_token_id=2)
    with pytest.raises(UserError, match="ends each text with its padding token"):
        parelm.load(source)


@pytest.mark.slow
def test_a_run_keeps_an_older_embedders_lowercasing(tmp_path):
    source = encoders.embedder(tmp_path / "model", "roberta")
    (source / "sentence_bert_config.json").write_text('{"max_seq_length": 24, "do_lower_case": true}')
    data = encoders.write_lines(tmp_path / "texts.txt", encoders.sentences())
    run = parelm.shrink(source, data=data, size="1MB", out=tmp_path / "run")
    found = encoders.predicted(run.folder / "dist/onnx/model.onnx", tmp_path, "embedding")
    assert (found * SentenceTransformer(str(source)).encode(encoders.texts())).sum(1).min() > 0.99


def test_an_older_embedders_length_and_lowercasing_carry_over(tmp_path):
    source = encoders.embedder(tmp_path / "model", "roberta")
    (source / "sentence_bert_config.json").write_text('{"max_seq_length": 7, "do_lower_case": true}')
    wanted = SentenceTransformer(str(source)).encode(encoders.texts())
    np.testing.assert_allclose(column(of_texts(source, tmp_path), "embedding"), wanted, atol=1e-4)
    assert parelm.load(source).context == 7


@pytest.mark.parametrize(
    ("family", "loader", "name"),
    [
        ("bert", "AutoModelForQuestionAnswering", "BertForQuestionAnswering"),
        ("roberta", "AutoModelForMultipleChoice", "RobertaForMultipleChoice"),
        ("gpt2", None, "GPT2ForTokenClassification"),
        ("albert", None, "AlbertForSequenceClassification"),
    ],
)
def test_a_head_that_is_not_supported_is_refused_by_name(family, loader, name, tmp_path):
    source = encoders.checkpoint(tmp_path / "model", "classes", family if loader else "roberta", loader)
    edit_config(source, model_type=family, architectures=[name])
    with pytest.raises(UserError, match=name):
        parelm.export(source, tmp_path / "a.onnx", format="onnx")


def test_a_module_that_is_not_supported_and_a_head_without_weights_are_refused(tmp_path):
    source = encoders.embedder(tmp_path / "embedder")
    modules = json.loads((source / "modules.json").read_text())
    modules[2]["type"] = "sentence_transformers.models.LSTM"
    (source / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(UserError, match="the module LSTM"):
        parelm.load(source)
    source = encoders.checkpoint(tmp_path / "classifier", "classes")
    tensors = load_file(source / "model.safetensors")
    save_file(
        {name: tensors[name] for name in tensors if "classifier" not in name}, source / "model.safetensors"
    )
    with pytest.raises(UserError, match=r"no weights for classifier\.bias"):
        parelm.load(source)


@pytest.mark.parametrize("written", [str.upper, lambda label: str(encoders.CLASSES.index(label))])
def test_labels_by_number_or_in_another_case_are_the_models(written, tmp_path):
    bundle = parelm.load(encoders.checkpoint(tmp_path / "model", "classes"))
    rows = ({"text": row["text"], "label": written(row["label"])} for row in of_texts(bundle, tmp_path))
    assert parelm.evaluate(bundle, encoders.write_rows(tmp_path / "rows.jsonl", rows)).accuracy == 1


BRIEF = {"data.context": 24, "report.speed": False, "report.max_tokens": 400}
RECIPES = {
    "classes": "classify",
    "tags": "tag",
    "label_sets": "multi-label",
    "numbers": "regress",
    "embeddings": "embed",
    "rankings": "rerank",
}


@pytest.mark.sweep
@pytest.mark.parametrize("task", encoders.TASKS)
def test_training_goes_on_from_the_checkpoints_own_head(task, tmp_path):
    source, data = encoders.checkpoint(tmp_path / "model", task), labelled.write(task, tmp_path / "data", 64)
    settings = BRIEF | {"data.context": 20, "optimizer.lr": 1e-3, "batch_size": 8, "schedule.warmup": 0}
    run = parelm.train(RECIPES[task], settings, model=source, data=data, out=tmp_path / "run", steps=25)
    before, after = parelm.load(source).model, parelm.load(run).model
    assert (after.config.head, after.config.pooler) == (before.config.head, before.config.pooler)
    assert after.config.labels[: len(before.config.labels)] == before.config.labels
    assert [row["task"] for row in run.report["originals"]] == [task]
    assert parelm.load(run).context == encoders.LONGEST
    assert parelm.evaluate(run, data).loss < parelm.evaluate(source, data).loss


def test_a_recipe_for_another_task_takes_the_encoder_and_says_what_it_leaves(text, tmp_path, caplog):
    source = encoders.checkpoint(tmp_path / "model", "classes", loader="AutoModelForQuestionAnswering")
    data = labelled.write("tags", tmp_path, 20)
    assert (
        parelm.load(
            parelm.train("tag", BRIEF, model=source, data=data, out=tmp_path / "a", steps=1)
        ).model.task
        == "tags"
    )
    assert "qa_outputs" in caplog.text
    source = encoders.embedder(tmp_path / "embedder")
    run = parelm.train("mlm", BRIEF, model=source, data=text, out=tmp_path / "b", steps=1)
    assert [row["task"] for row in (*run.report["originals"], *run.report["stages"])] == ["masked"] * 2
    assert "gets a new one" in caplog.text


def test_a_stage_with_no_objective_gets_the_checkpoints_and_may_train_adapters(tmp_path):
    source, data = encoders.checkpoint(tmp_path / "model", "classes"), labelled.write("classes", tmp_path, 20)
    recipe = {"stages": [{"model": str(source), "steps": 2, "methods": [{"kind": "lora", "rank": 2}]}]}
    run = parelm.train(recipe, BRIEF, data=data, out=tmp_path / "run")
    assert "accuracy" in run.report["stages"][0]["valid"]
    assert tiny.metrics(run.folder)[0]["label_loss"] > 0
