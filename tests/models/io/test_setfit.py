"""A SetFit model stays a classifier, and its pickled head is opened only by a user who trusts it."""

import json
import os

import joblib
import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier

import parelm

from support import encoders

NUMBERS = np.arange(60)


def setfit(folder, head, targets, labels=None, normalize=False):
    """The folder, and the vectors that its head reads for `encoders.texts()`."""
    body = SentenceTransformer(str(encoders.embedder(folder, layers=())))
    if targets is not None:
        head.fit(body.encode(encoders.sentences(), normalize_embeddings=normalize), targets)
    joblib.dump(head, folder / "model_head.pkl")
    (folder / "config_setfit.json").write_text(
        json.dumps({"labels": labels, "normalize_embeddings": normalize})
    )
    return folder, body.encode(encoders.texts(), normalize_embeddings=normalize)


@pytest.mark.parametrize(
    ("targets", "labels", "normalize"),
    [(NUMBERS % 2, ["no", "yes"], True), (np.array(["c", "a", "b"])[NUMBERS % 3], None, False)],
)
def test_it_classifies_as_its_head_does_also_in_onnx(targets, labels, normalize, tmp_path):
    source, vectors = setfit(
        tmp_path / "model", head := LogisticRegression(C=100, max_iter=999), targets, labels, normalize
    )
    with parelm.trust_remote_code():
        bundle = parelm.load(source)
    wanted = [labels[number] if labels else number for number in head.predict(vectors)]
    file = parelm.export(bundle, tmp_path / "a.onnx", format="onnx", weights="f32").path
    for model in (bundle.save(tmp_path / "saved"), file):
        assert encoders.predicted(model, tmp_path, "label") == wanted
        found = encoders.predicted(model, tmp_path, "probability")
        np.testing.assert_allclose(found, head.predict_proba(vectors).max(1), atol=1e-3)


@pytest.mark.parametrize("strategy", [OneVsRestClassifier, MultiOutputClassifier])
def test_a_text_may_have_several_labels(strategy, tmp_path):
    targets = np.stack([NUMBERS % 2, NUMBERS % 3 == 0], 1)
    source, vectors = setfit(
        tmp_path / "model", head := strategy(LogisticRegression()), targets, ["odd", "third"]
    )
    with parelm.trust_remote_code():
        found = encoders.predicted(source, tmp_path, "probabilities")
    for label, estimator in zip(("odd", "third"), head.estimators_, strict=True):
        np.testing.assert_allclose(
            [row[label] for row in found], estimator.predict_proba(vectors)[:, 1], atol=1e-3
        )


def test_a_differentiable_head_keeps_its_temperature(tmp_path):
    head = torch.nn.ModuleDict({"linear": torch.nn.Linear(64, 3)})
    vars(head).update(temperature=0.25, eps=1e-5, multitarget=False)
    source, vectors = setfit(tmp_path / "model", head, None)
    with parelm.trust_remote_code():
        found = encoders.predicted(source, tmp_path, "probability")
    wanted = (4 * head.linear(torch.from_numpy(vectors))).softmax(1).amax(1)
    np.testing.assert_allclose(found, wanted.detach(), atol=1e-3)


@pytest.mark.parametrize("head", [KNeighborsClassifier(), SGDClassifier("modified_huber")], ids=str)
def test_another_kind_of_head_is_refused_by_name(head, tmp_path):
    source, _ = setfit(tmp_path / "model", head, NUMBERS % 2)
    with parelm.trust_remote_code(), pytest.raises(parelm.UserError, match=type(head).__name__):
        parelm.load(source)


def test_without_trust_it_is_refused_and_its_pickle_is_not_opened(tmp_path):
    class Marking:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "opened"),)

    source, _ = setfit(tmp_path / "model", Marking(), None)
    data = encoders.write_lines(tmp_path / "texts.txt", encoders.sentences())
    with pytest.raises(parelm.UserError, match=r"SetFit.*model_head\.pkl.*--trust-remote-code"):
        parelm.shrink(source, data=data, out=tmp_path / "run")
    assert not (tmp_path / "opened").exists()
