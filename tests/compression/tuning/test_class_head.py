import numpy as np
import pytest
import torch
from sklearn.metrics.pairwise import cosine_similarity

import parelm
from parelm.compression.tuning.class_head import best_scaling
from parelm.data.labeled.batches import word_batch
from parelm.data.labeled.encoding import LabeledEncoder
from parelm.data.labeled.scheme import Example, scheme_of

from support import encoders, jobs


def test_class_means_make_a_nearest_mean_classifier(tmp_path):
    rows, body = jobs.label_rows(64), encoders.checkpoint(tmp_path / "body", None, "bert", "AutoModel")
    stage = {"model": str(body), "head": "classifier", "methods": [{"kind": "class_means"}], "steps": 0}
    recipe = {"data": {"context": 24, "hold_out": 0}, "stages": [stage], "report": {"speed": False}}
    bundle = parelm.load(parelm.train(recipe, data=rows, out=tmp_path / "run"))
    encoded = LabeledEncoder(bundle.tokenizer, 24).examples([Example("", [row["text"]]) for row in rows])
    batch = word_batch([row.columns for row in encoded], bundle.tokenizer.pad_id)
    with torch.no_grad():
        states, logits = bundle.model.read(batch).hidden[:, 0], bundle.model.logits(batch)["logits"][:, 0]
    labels = np.array([row["label"] for row in rows])
    means = [states[labels == label].mean(0).numpy() for label in scheme_of(bundle.tokenizer).labels]
    lengths = states.norm(dim=1, keepdim=True)
    assert (logits * lengths.mean() / lengths).numpy() == pytest.approx(
        20 * cosine_similarity(states, means), abs=0.2
    )


@pytest.mark.parametrize("overconfidence", [0.5, 1, 3])
def test_the_temperature_undoes_a_known_overconfidence(overconfidence):
    logits = 2 * torch.randn(5000, 7)
    targets = logits.softmax(1).multinomial(1)[:, 0]
    assert best_scaling(overconfidence * logits, targets)[0] == pytest.approx(1 / overconfidence, rel=0.08)


def test_a_few_right_answers_do_not_ask_for_certainty():
    logits = 4 * torch.eye(2).repeat(4, 1)
    probability = (best_scaling(logits, logits.argmax(1))[0] * logits).softmax(1).max()
    assert probability == pytest.approx(1 - 0.1 / 2, abs=0.01)


def test_a_known_bias_towards_one_label_is_undone():
    logits = 2 * torch.randn(5000, 4)
    targets = logits.softmax(1).multinomial(1)[:, 0]
    assert best_scaling(logits + torch.tensor([0, 0, 1.5, 0]), targets, 2) == pytest.approx(
        (1, -1.5), abs=0.1
    )
