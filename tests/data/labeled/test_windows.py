"""A tagger reads all of a long text."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as seqeval

import parelm
from parelm.data.labeled.windows import windows

from support import encoders, labelled


@given(st.lists(st.integers(1, 12), min_size=1, max_size=80), st.integers(1, 40))
def test_each_word_is_answered_once_by_a_window_that_fits(counts, room):
    found = windows(counts, room)
    assert [at for window in found for at in range(window.first, window.last)] == list(range(len(counts)))
    for start, stop, first, last in found:
        assert start <= first < last <= stop
        assert sum(counts[start:stop]) <= room or stop == start + 1


def test_neighboring_windows_overlap_and_part_their_answers_in_the_middle():
    assert windows([1] * 20, 8) == [(0, 8, 0, 7), (6, 14, 7, 13), (12, 20, 13, 20)]


def by_transformers(source, words):
    """Each window by itself, from the tokens of the whole text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    network = transformers.AutoModelForTokenClassification.from_pretrained(source).eval()
    whole, tags = tokenizer(" ".join(words), add_special_tokens=False), []
    offsets = itertools.accumulate((len(word) + 1 for word in words[:-1]), initial=0)
    bounds = [*map(whole.char_to_token, offsets), len(whole.input_ids)]
    for start, stop, first, last in windows(np.diff(bounds).tolist(), encoders.LONGEST - 2):
        ids = [tokenizer.cls_token_id, *whole.input_ids[bounds[start] : bounds[stop]], tokenizer.sep_token_id]
        best = network(torch.tensor([ids])).logits[0].argmax(1).tolist()
        tags += [best[1 + at - bounds[start]] for at in bounds[first:last]]
    return [encoders.TAGS[index] for index in tags]


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_long_text_gets_the_tags_of_its_windows_in_each_runtime(family, tmp_path, monkeypatch):
    monkeypatch.setattr("parelm.data.labeled.encoding._CHARACTERS_AT_ONCE", 100)
    source = encoders.checkpoint(tmp_path / "model", "tags", family)
    words = " ".join(encoders.sentences(30)).replace(".", "").split()
    path = encoders.write_lines(tmp_path / "a.txt", ["Zoë sees the cat, or not.", " ".join(words)])
    file = parelm.export(source, tmp_path / "a.onnx", format="onnx", weights="f32").path
    wanted = by_transformers(source, words)
    assert len(set(wanted[-30:])) > 1
    for model in (source, file):
        assert list(parelm.predict(model, path))[1].examples[0]["labels"] == wanted


def test_a_long_sentence_is_scored_whole(tmp_path):
    source = encoders.checkpoint(tmp_path / "model", "tags")
    rows = [line.split("\t") for line in labelled.text("tags", 20).splitlines() if line]
    path = encoders.write_lines(tmp_path / "a.conll", map("\t".join, rows))
    words, gold = map(list, zip(*rows, strict=True))
    scores = parelm.evaluate(source, path)
    assert scores.f1 == pytest.approx(seqeval.f1_score([gold], [by_transformers(source, words)]))
    assert (scores.examples, scores.spans) == (1, 40)


def test_a_very_long_line_takes_memory_in_proportion(tmp_path):
    bundle, words = parelm.load(encoders.checkpoint(tmp_path / "model", "tags", num_hidden_layers=1)), 12_000
    path = encoders.write_lines(tmp_path / "a.txt", ["bread " * words + "x" * 70_000])
    tracemalloc.start()
    (prediction,) = parelm.predict(bundle, path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert prediction.text.count("bread\t") == words
    assert peak < 1000 * words
