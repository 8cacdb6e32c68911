"""Viterbi and spanning trees, against brute force and networkx."""

import itertools

import networkx
import numpy as np
import pytest

from parelm.data.labeled.bio import as_bio
from parelm.inference.structured_decoding import best_tags, best_tree

TAGS = ["B-X", "B-Y", "I-X", "I-Y", "O"]


def is_tree(heads):
    graph = networkx.DiGraph((head, word) for word, head in enumerate(heads, start=1))
    return heads.count(0) == 1 and networkx.is_arborescence(graph)


@pytest.mark.parametrize("words", [1, 2, 3, 4, 5])
def test_tags_and_trees_are_the_best_valid_ones(words):
    paths = itertools.product(range(len(TAGS)), repeat=words)
    valid = [path for path in paths if as_bio(named := [TAGS[each] for each in path]) == named]
    trees = list(filter(is_tree, itertools.product(range(words + 1), repeat=words)))
    generator = np.random.default_rng(words)
    for decode, choices, width in (
        (lambda x: best_tags(x, TAGS), valid, len(TAGS)),
        (best_tree, trees, words + 1),
    ):
        for _ in range(30):
            scores = generator.normal(size=(words, width))
            assert tuple(decode(scores)) == choices[scores[np.arange(words), choices].sum(1).argmax()]


def test_a_long_tree_is_as_good_as_networkxs():
    scores = np.random.default_rng(0).normal(size=(40, 41))
    scores[1:, 0] = -100  # It has no rule of one root.
    graph = networkx.DiGraph()
    graph.add_weighted_edges_from(
        (h, w + 1, scores[w, h]) for w in range(40) for h in range(41) if h != w + 1
    )
    best = networkx.maximum_spanning_arborescence(graph).size("weight")
    assert scores[np.arange(40), best_tree(scores)].sum() == pytest.approx(best)
    assert is_tree(best_tree(np.zeros((30, 31))))
