"""A user's own model and objective, written against the public names only."""

import pytest
import torch
from torch import nn

import parelm

from support import tiny


class BigramConfig(parelm.ModelConfig):
    def build(self, vocab_size):
        return Bigram(self, vocab_size)


class Bigram(parelm.LanguageModel):
    def __init__(self, config, vocab_size):
        super().__init__(config, vocab_size, width=32)
        self.embedding, self.head = nn.Embedding(vocab_size, 32), nn.Linear(32, vocab_size)

    def forward(self, ids, state=None, *, remember=False):
        return parelm.Output(self.embedding(ids))

    def linear_head(self):
        return parelm.LinearHead(self.head.weight, self.head.bias)


class QuietConfig(parelm.ObjectiveConfig):
    def build(self, setting):
        return Quiet()


class Quiet(parelm.Objective):
    def counts(self, batch):
        return {"tokens": batch.scored_tokens, "rows": torch.tensor(len(batch.inputs))}

    def __call__(self, model, batch, state):
        output = model(batch.inputs)
        labels = parelm.Term(-model.target_log_probs(output, batch.targets).sum())
        activity = parelm.Term(output.hidden[:, 0].square().sum(), per="rows", weight=0.01)
        return parelm.Result({"labels": labels, "activity": activity}, output)


def test_parts_named_by_import_path_train_and_reload(text, tmp_path):
    recipe = tiny.recipe(
        model={"kind": f"{__name__}:BigramConfig"},
        objective=f"{__name__}:QuietConfig",
        methods="qat",
        steps=30,
    )
    run = parelm.train(recipe, data=text, out=tmp_path)
    first, *_, last = tiny.metrics(tmp_path)
    assert last["loss"] == pytest.approx(last["labels"] + 0.01 * last["activity"])
    assert last["labels"] < first["labels"] - 1
    assert isinstance(parelm.load(run).model, Bigram)


def test_an_entry_point_gives_a_part_a_short_name(text, tmp_path, monkeypatch):
    package = tmp_path / "site/bigram-1.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: bigram\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(f"[parelm.models]\nbigram = {__name__}:BigramConfig\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    run = parelm.train(tiny.recipe(model={"kind": "bigram"}), data=text, out=tmp_path / "run")
    assert isinstance(parelm.load(run).model, Bigram)
