"""A Hugging Face export of an encoder is to transformers and sentence-transformers what its source was."""

import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import parelm

from support import encoders


def exported(source):
    return parelm.export(source, source.with_name("export"), format="hf").path


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("bert", "classes"),
        ("modernbert", "label_sets"),
        ("electra", "numbers"),
        ("xlm-roberta", "tags"),
        ("deberta-v2", "classes"),
        ("llama", "classes"),
    ],
)
def test_the_pipeline_gives_the_same(family, task, tmp_path):
    source = encoders.checkpoint(tmp_path / "model", task, family)
    kind, options = (
        ("token-classification", {}) if task == "tags" else ("text-classification", {"truncation": True})
    )
    ours, theirs = (
        transformers.pipeline(kind, str(folder))(encoders.texts(), **options)
        for folder in (exported(source), source)
    )
    assert ours == theirs


def test_a_cross_encoder_gives_the_same(tmp_path):
    source = encoders.checkpoint(tmp_path / "model", "rankings")
    ours, theirs = (
        CrossEncoder(str(folder)).predict(encoders.pairs()) for folder in (exported(source), source)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "pooling", "width"),
    [("mpnet", "mean", None), ("mpnet", ["mean", "cls"], None), ("qwen3", "lasttoken", 8)],
)
def test_sentence_transformers_gives_the_same(family, pooling, width, tmp_path):
    settings = {"prompts": {"query": "Who asks: "}, "include_prompt": False, "similarity_fn_name": "dot"}
    source = encoders.embedder(
        tmp_path / "model",
        family,
        pooling,
        truncate_dim=width,
        layers=("Dense", "LayerNorm", "Normalize"),
        **settings,
    )
    ours, theirs = (SentenceTransformer(str(folder)) for folder in (exported(source), source))
    np.testing.assert_allclose(*(model.encode_query(encoders.texts()) for model in (ours, theirs)), atol=1e-6)
    assert (ours.similarity_fn_name, ours.max_seq_length) == ("dot", encoders.LONGEST)
