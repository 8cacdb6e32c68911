"""A learned vocabulary holds nothing that only one place in the data says, and no long number."""

import random
import re

import pytest

import parelm
from parelm.data.tokenizers.learning import learn_tokens
from parelm.data.tokenizers.passages import PassageIndex, passages_in
from parelm.data.tokenizers.training import TokenizerConfig, train_tokenizer

from support import chats, tiny

SECRET = "qwxzjv"
WAYS = {
    "bpe": lambda sources: train_tokenizer(TokenizerConfig(kind="bpe"), sources),
    "lowercase": lambda sources: train_tokenizer(TokenizerConfig(kind="bpe", lowercase=True), sources),
    "word": lambda sources: train_tokenizer(TokenizerConfig(kind="word"), sources),
    "extended": lambda sources: learn_tokens(tiny.tokenizer("byte"), sources, 1000),
}
every_way = pytest.mark.parametrize("learn", WAYS.values(), ids=list(WAYS))


def holds_part_of_secret(tokenizer):
    return any(SECRET[at : at + 2] in token for token in tokenizer.tokens for at in range(len(SECRET) - 1))


@every_way
@pytest.mark.parametrize(
    "insert",
    [
        f" {SECRET} ",
        f" {SECRET}" * 200 + " ",
        f"the key is {SECRET}\n" * 60,
        f" {SECRET}1 a{SECRET} {SECRET}! " * 30,
    ],
    ids=["once", "in one line", "in a run of lines", "inside several words"],
)
def test_what_one_place_in_a_long_file_says_is_no_token(learn, insert):
    for before in (300, 330, 360):
        tokenizer = learn([tiny.story(before) + insert + tiny.story(300, seed=1)])
        assert not holds_part_of_secret(tokenizer)
        assert len(tokenizer.encode(" bridge")) == 1


@every_way
def test_a_record_counts_once_however_long_and_three_are_enough(learn):
    record = [f"my {SECRET} " * 1000] * 5
    assert not holds_part_of_secret(learn([record, record, tiny.story()]))
    assert len(learn([record, record, record, tiny.story()]).encode(f" {SECRET}")) == 1


@every_way
def test_a_long_number_is_no_token_however_common(learn):
    tokenizer = learn(["Pay 250 to 4111222233334444, PIN 8402, or ٤١١١٢٢ 555-010-9999 now"] * 50)
    texts = [tokenizer.decode([index]) for index in range(tokenizer.vocab_size)]
    assert max(len(re.findall(r"\d", text)) for text in texts) == 3


@pytest.mark.parametrize("separator", [" ", "\n", ""], ids=["one line", "lines", "no spaces"])
def test_one_long_file_fills_its_vocabulary_among_numbers_and_local_names(separator):
    chance = random.Random(0)

    def word(letters, length):
        return "".join(chance.choices(letters, k=length))

    common = [word("abcdefghijklmnop", 6) for _ in range(400)]
    parts = (
        [word("qrstuvwxyz", 12)] * 20
        + [word("0123456789", 16) for _ in range(20)]
        + chance.choices(common, k=200)
        for _ in range(40)
    )
    text = separator.join(word for part in parts for word in part)
    assert train_tokenizer(TokenizerConfig(vocab_size=1500), [text]).vocab_size == 1500


def test_the_index_agrees_with_a_search_of_every_passage():
    chance, index = random.Random(0), PassageIndex()
    records = [" ".join("".join(chance.choices("abcd", k=4)) for _ in range(6)) for _ in range(40)]
    assert list(index.reading(records)) == records
    tokens = ["".join(chance.choices("abcd", k=chance.randint(2, 4))) for _ in range(300)]
    expected = [sum(token in record for record in records) >= 3 for token in tokens]
    assert list(map(index.allows, tokens)) == expected
    assert 0 < sum(expected) < len(tokens)


def test_passages_are_the_whole_text_and_none_is_short():
    passages = list(passages_in(text := tiny.story(2000)))
    assert "".join(passages) == text
    assert 2000 <= min(map(len, passages)) <= max(map(len, passages)) <= 4000


def test_a_corpus_whose_rare_words_are_already_unknown_keeps_the_rest():
    words = train_tokenizer(TokenizerConfig(kind="word"), ["a <unk> b"] * 3 + ["in 1990"])
    assert set(words.tokens) == {"a", "b", "in", "1990", "<unk>", "<eos>"}


@pytest.mark.parametrize("way", [{}, {"data.tokenizer.learn": 50}], ids=["new", "extended"])
def test_a_run_learns_nothing_from_the_many_turns_of_one_conversation(way, tmp_path):
    def conversation(text, turns):
        return {"messages": [{"role": role, "content": text} for role in ("user", "assistant") * turns]}

    records = [conversation(f"Say plover {number}.", 1) for number in range(60)]
    records.insert(1, conversation(SECRET, 12))
    model = tiny.bundle("llama").save(tmp_path / "model") if way else None
    settings = way | {"data.layout": "chats", "data.context": 512}
    data = chats.write(tmp_path / "a.jsonl", records)
    tokenizer = parelm.prepare(
        tiny.recipe(), settings, model=model, data=data, out=tmp_path / "out"
    ).tokenizer
    assert len(tokenizer.encode(" plover")) == 1
    assert not holds_part_of_secret(tokenizer)
