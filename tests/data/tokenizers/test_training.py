import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parelm.data.sources.splits import Split
from parelm.data.stores.tokens import write_store
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.training import TokenizerConfig, train_tokenizer

from support import tiny

LOSSLESS = {kind: tiny.tokenizer(kind) for kind in ("bpe", "byte")}


@given(st.text(st.characters(codec="utf-8")), st.sampled_from(sorted(LOSSLESS)))
def test_any_text_round_trips(text, kind):
    assert LOSSLESS[kind].decode(LOSSLESS[kind].encode(text)) == text


def test_byte_ids_are_the_bytes():
    assert LOSSLESS["byte"].encode("é\n🙂") == list("é\n🙂".encode())


def test_words_are_numbered_by_falling_frequency_with_an_end_per_line():
    words = train_tokenizer(TokenizerConfig(kind="word"), ["b a b\nb b c a a\n"] * 3)
    assert words.tokens == ["b", "a", "<eos>", "c", "<unk>"]
    assert words.encode("a new\nb") == [1, 4, 2, 0]


def test_an_unseen_character_is_unknown():
    characters = tiny.tokenizer("char", "aab \n")
    assert characters.decode(characters.encode("b a\nz")) == "b a\n\ufffd"


@pytest.mark.parametrize("kind", ["bpe", "byte", "char", "word"])
def test_a_store_written_in_pieces_equals_one_pass_by_the_library(tmp_path, kind):
    text = tiny.story(7000).replace("bread. ", "bread.   \n\n ")
    (tmp_path / "a.txt").write_text(text, "utf-8")
    tiny.tokenizer(kind, text).save(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    store = write_store(tmp_path / "store", Split((tmp_path / "a.txt",)), tokenizer)
    assert isinstance(store.ids, np.memmap)
    assert store.ids.tolist() == tokenizer.backend.encode(text).ids


def test_documents_are_parted_by_the_end_of_text(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in ("ab", "", "c")))
    store = write_store(tmp_path / "store", Split((tmp_path / "a.jsonl",)), LOSSLESS["byte"])
    assert store.ids.tolist() == [97, 98, 256, 99]


@pytest.mark.data
def test_wikitext_has_its_published_counts(real_data, tmp_path):
    words = tiny.tokenizer("word", (real_data / "wikitext-2/train.txt").read_text("utf-8"))
    store = write_store(tmp_path / "store", Split((real_data / "wikitext-2/valid.txt",)), words)
    assert (words.vocab_size, len(store)) == (33_278, 217_646)
