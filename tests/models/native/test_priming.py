"""What a new Transformer knows before its first step."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch

import parelm
from parelm.data import neighbors
from parelm.models.native import priming
from parelm.models.native.transformer import TransformerConfig

from support import tiny

TOKENS = 200


def primed(text, **shape):
    torch.manual_seed(0)
    model = TransformerConfig(**{"layers": 2, "width": 192} | shape).build(TOKENS)
    priming.prime(model, text, 64)
    return model.eval()


def losses(model, ids):
    with torch.no_grad():
        return -model.target_log_probs(model(ids[:, :-1]), ids[:, 1:])


def noise(size=20_000):
    return np.random.default_rng(0).integers(TOKENS, size=size)


@pytest.mark.parametrize("size", [2, 11, 30])
def test_pairs_are_counted_as_a_loop_counts_them(size, monkeypatch):
    monkeypatch.setattr(neighbors, "_RUN_TOKENS", 10)
    text = noise(size) % 3
    pairs, counts = neighbors.pair_counts(text, 3)
    found = dict(zip(map(tuple, pairs.T.tolist()), counts.tolist(), strict=True))
    assert found == Counter(itertools.pairwise(text.tolist()))


def test_a_long_text_is_sampled_from_all_over(monkeypatch):
    monkeypatch.setattr(neighbors, "_RUN_TOKENS", 2)
    pairs, counts = neighbors.pair_counts(np.arange(6400) // 640, 10)
    assert (counts.sum(), pairs[0].unique().tolist()) == (2 * 64, list(range(10)))


def test_vectors_pick_out_the_token_that_follows():
    leading, following = neighbors.neighbor_vectors(np.arange(3000) % 30, 30, 40)
    assert (leading @ following.T).argmax(1).tolist() == [*range(1, 30), 0]


@pytest.mark.parametrize(
    "shape", [{}, {"kv_heads": 2}, {"heads": 2, "tie": False}, {"width": 128, "layers": 3}]
)
def test_it_expects_a_passage_to_repeat(shape):
    passages = torch.stack([torch.randperm(TOKENS)[:24] for _ in range(16)])
    found = losses(primed(noise(), **shape), passages.repeat(1, 2))
    assert found[:, 24:].mean() < found[:, :23].mean() - 1


def test_spreading_the_circuit_changes_no_output_and_leaves_no_large_channel(monkeypatch):
    spread, ids = primed(noise()), tiny.batch().inputs
    monkeypatch.setattr(priming, "_spread_over_channels", lambda *_: None)
    plain = primed(noise())
    torch.testing.assert_close(losses(spread, ids), losses(plain, ids), atol=2e-3, rtol=0)
    peaks = [primed.embedding.weight.abs().mean(0).max() for primed in (spread, plain)]
    assert peaks[0] < peaks[1] / 3


@pytest.mark.parametrize(
    "shape",
    [{"layers": 1}, {"width": 2, "heads": 1}, {"width": 33, "head_size": 2}, {"heads": 1}, {"rope_base": 1}],
)
def test_any_shape_gives_finite_losses(shape):
    assert losses(primed(noise(), **shape), tiny.batch().inputs).isfinite().all()


def test_a_recipe_primes_unless_told_not_to_and_is_the_better_for_it(text, tmp_path):
    def loss(**stage):
        recipe = tiny.recipe(model=tiny.MODEL | {"width": 64}, steps=10, **stage)
        return parelm.train(recipe, data=text, out=tmp_path / str(len(stage))).report["stages"][0]["valid"][
            "loss"
        ]

    assert loss() < 0.8 * loss(prime=False)
