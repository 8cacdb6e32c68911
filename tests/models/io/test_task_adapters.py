"""An adapter for a classifier, a tagger, a reranker or an embedder gives what its own libraries give."""

import numpy as np
import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import parelm

from support import encoders, labelled

pytestmark = pytest.mark.filterwarnings("ignore")


def trained(network):
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
    return network.eval()


def adapter_of(network, folder, **settings):
    adapted = trained(
        peft.get_peft_model(network, peft.LoraConfig(r=4, **{"target_modules": "all-linear"} | settings))
    )
    adapted.save_pretrained(folder)
    return adapted


def classifier_on(base, labels=4):
    loader = transformers.AutoModelForSequenceClassification
    return loader.from_pretrained(base, num_labels=labels, ignore_mismatched_sizes=True)


@torch.no_grad()
def logits_of(network, source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return network(**tokenizer(encoders.texts(), padding=True, truncation=True, return_tensors="pt")).logits


@pytest.mark.parametrize(
    ("family", "base_class"),
    [
        ("bert", "AutoModel"),
        ("bert", "AutoModelForSequenceClassification"),
        ("distilbert", "AutoModelForMaskedLM"),
        ("roberta", "AutoModelForMaskedLM"),
        ("modernbert", "AutoModelForMaskedLM"),
        ("llama", "AutoModelForCausalLM"),
    ],
)
def test_a_classifier_takes_its_head_from_the_adapter(family, base_class, tmp_path):
    base = encoders.checkpoint(tmp_path / "base", None, family, base_class)
    wanted = logits_of(
        adapter_of(classifier_on(base), tmp_path / "adapter", task_type="SEQ_CLS"), base
    ).softmax(1)
    bundle = parelm.load(tmp_path / "adapter")
    assert encoders.predicted(bundle, tmp_path, "label") == [f"LABEL_{index}" for index in wanted.argmax(1)]
    np.testing.assert_allclose(encoders.predicted(bundle, tmp_path, "probability"), wanted.amax(1), atol=1e-4)


def test_the_labels_and_tokens_saved_beside_an_adapter_are_used(tmp_path):
    base, adapter = encoders.checkpoint(tmp_path / "base", None, loader="AutoModel"), tmp_path / "adapter"
    network, tokenizer = classifier_on(base, 2), transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["cat-flap"])
    network.resize_token_embeddings(len(tokenizer))
    network.config.id2label = {0: "calm", 1: "angry"}
    adapted = adapter_of(network, adapter, task_type="SEQ_CLS")
    for part in (tokenizer, network.config):
        part.save_pretrained(adapter)
    wanted = logits_of(adapted, adapter).softmax(1)
    np.testing.assert_allclose(
        encoders.predicted(adapter, tmp_path, "probability"), wanted.amax(1), atol=1e-4
    )
    assert parelm.load(adapter).model.config.labels == ["calm", "angry"]


def test_a_layer_that_neither_the_adapter_nor_its_base_has_is_refused(tmp_path):
    base = encoders.checkpoint(tmp_path / "base", None, "deberta-v2", "AutoModel")
    adapter_of(classifier_on(base), tmp_path / "adapter", task_type="SEQ_CLS")
    with pytest.raises(parelm.UserError, match=r"no weights for pooler\.dense.*modules_to_save"):
        parelm.load(tmp_path / "adapter")


def test_a_tagger_keeps_the_labels_of_its_base(tmp_path):
    base = encoders.checkpoint(tmp_path / "base", "tags")
    network = transformers.AutoModelForTokenClassification.from_pretrained(base)
    wanted = logits_of(
        adapter_of(network, tmp_path / "adapter", task_type="TOKEN_CLS", target_modules=["value"]), base
    )
    merged = parelm.export(tmp_path / "adapter", tmp_path / "merged", format="hf").path
    found = transformers.AutoModelForTokenClassification.from_pretrained(merged)
    torch.testing.assert_close(logits_of(found, base), wanted, atol=1e-4, rtol=0)
    assert list(found.config.id2label.values()) == encoders.TAGS


@pytest.mark.parametrize(("family", "pooling"), [("bert", "cls"), ("qwen3", "lasttoken")])
@pytest.mark.parametrize("saved_by", ["sentence-transformers", "peft"])
def test_an_embedder_keeps_its_modules(family, pooling, saved_by, tmp_path):
    base, adapter = (
        encoders.embedder(tmp_path / "base", family, pooling, layers=("Dense",)),
        tmp_path / "adapter",
    )
    model = SentenceTransformer(str(base))
    if saved_by == "peft":
        adapter_of(model[0].model, adapter, task_type="FEATURE_EXTRACTION")
    else:
        model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules="all-linear"))
        trained(model).save(str(adapter), create_model_card=False)
    wanted = model.encode(encoders.texts())
    for source in (adapter, parelm.load(adapter, base=base)):
        np.testing.assert_allclose(encoders.predicted(source, tmp_path, "embedding"), wanted, atol=1e-4)


def test_a_reranker_scores_as_its_cross_encoder_does(tmp_path):
    model = CrossEncoder(str(encoders.checkpoint(tmp_path / "base", "rankings")))
    model.add_adapter(peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"]))
    trained(model).save(str(tmp_path / "adapter"), create_model_card=False)
    found = encoders.predicted(tmp_path / "adapter", tmp_path, "score", encoders.queries())
    np.testing.assert_allclose(found, model.predict(encoders.pairs()), atol=1e-4)


@pytest.mark.slow
def test_a_classifiers_adapter_is_shrunk_and_can_be_the_body_for_another_task(tmp_path):
    base, adapter = encoders.checkpoint(tmp_path / "base", None, loader="AutoModel"), tmp_path / "adapter"
    wanted = logits_of(adapter_of(classifier_on(base), adapter, task_type="SEQ_CLS"), base).softmax(1)
    data = encoders.write_lines(tmp_path / "texts.txt", encoders.sentences())
    file = parelm.shrink(adapter, data=data, size="1MB", out=tmp_path / "run").folder / "dist/onnx/model.onnx"
    np.testing.assert_allclose(encoders.predicted(file, tmp_path, "probability"), wanted.amax(1), atol=0.05)
    data = labelled.write("tags", tmp_path, 20)
    run = parelm.train(
        "tag", {"report.speed": False}, model=adapter, data=data, out=tmp_path / "tagger", steps=1
    )
    assert parelm.load(run).model.task == "tags"
