"""Published fine-tuned encoders give what their own libraries give, in PyTorch and as files."""

import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import parelm
from parelm.core.errors import UserError

from support import encoders

pytestmark = pytest.mark.hub
TEXTS = ["Angela Merkel didn't visit New York.", "A dull, plodding film.", "What a joy! " * 150]


def predicted(name, folder, rows, key):
    """By the model, and by its float file."""
    path, bundle = encoders.write_rows(folder / "rows.jsonl", rows), parelm.load(name)
    file = parelm.export(bundle, folder / "a.onnx", format="onnx").path
    return [[item.examples[0][key] for item in parelm.predict(model, path)] for model in (bundle, file)]


def test_a_classifier(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    wanted = [
        row["label"] for row in transformers.pipeline("text-classification", name)(TEXTS, truncation=True)
    ]
    assert predicted(name, tmp_path, [{"text": text} for text in TEXTS], "label") == [wanted] * 2


def test_a_tagger(tmp_path):
    spans = transformers.pipeline("ner", "dslim/bert-base-NER", aggregation_strategy="first")(TEXTS[0])
    for (found,) in predicted("dslim/bert-base-NER", tmp_path, [{"text": TEXTS[0]}], "entities"):
        assert [(span["label"], span["start"], span["end"]) for span in found] == [
            (span["entity_group"], span["start"], span["end"]) for span in spans
        ]


@pytest.mark.parametrize(
    "name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2", "paraphrase-multilingual-MiniLM-L12-v2"]
)
def test_an_embedder(name, tmp_path):
    wanted = SentenceTransformer(f"sentence-transformers/{name}").encode(TEXTS)
    for found in predicted(
        f"sentence-transformers/{name}", tmp_path, [{"text": text} for text in TEXTS], "embedding"
    ):
        np.testing.assert_allclose(found, wanted, atol=5e-3)


def test_a_reranker(tmp_path):
    name, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", [("Who visited?", text) for text in TEXTS]
    rows = [{"query": query, "passage": passage} for query, passage in pairs]
    for found in predicted(name, tmp_path, rows, "score"):
        assert found == pytest.approx(CrossEncoder(name).predict(pairs), abs=0.02)


def test_a_head_for_questions_is_refused():
    with pytest.raises(UserError, match="DistilBertForQuestionAnswering"):
        parelm.load("distilbert/distilbert-base-cased-distilled-squad")
