"""Equal texts never lie on both sides of an automatic split."""

import json
import random

import pytest

from parelm.data.readers.options import ReadOptions
from parelm.data.sources.splits import find_splits

RECORDS = {
    "classes": lambda text, n: {"text": text, "label": "ab"[n % 2]},
    "numbers": lambda text, n: {"text": text, "score": n},
    "rankings": lambda text, n: {"query": text, "passage": f"Passage {n}"},
    "chats": lambda text, n: {"prompt": text, "completion": f"Answer {n}"},
    "pairs": lambda text, n: {"source": text, "target": f"Target {n}"},
    "lines": lambda text, n: {"text": text},
    "text": lambda text, n: {"text": text},
    "dialogues": lambda text, n: {"turns": [text, "Yes"]},
}


def split_texts(folder, layout, texts, rules=None, records=None):
    path, options = folder / "a.jsonl", ReadOptions(layout=layout)
    rows = records or [RECORDS[layout](text, number) for number, text in enumerate(texts)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    splits = find_splits(str(path), options=options if rules is None else options.under_rules(rules))

    def texts_of(split):
        if layout == "text":
            return [piece.text for piece in split.pieces()]
        return [texts[int(record.place.rpartition(" ")[2]) - 1] for record in split.records()]

    return texts_of(splits["train"]), texts_of(splits["valid"])


@pytest.mark.parametrize("layout", RECORDS)
def test_all_copies_of_a_text_go_one_way_and_none_is_lost(layout, tmp_path):
    texts = [f"Ticket {number:02}" for number in random.Random(1).choices(range(90), k=500)]
    train, valid = split_texts(tmp_path, layout, texts)
    assert set(train).isdisjoint(valid)
    assert sorted(train + valid) == sorted(texts)
    assert 12 <= len(valid) <= 40


def test_case_and_spacing_make_no_other_text(tmp_path):
    texts = [spelled.format(number) for spelled in ("My card {}", "my  CARD {}") for number in range(50)]
    train, valid = split_texts(tmp_path, "classes", texts)
    assert {text.split()[-1] for text in train}.isdisjoint(text.split()[-1] for text in valid)


@pytest.mark.parametrize("layout", RECORDS)
def test_without_copies_the_split_is_the_one_of_earlier_releases(layout, tmp_path):
    texts = [f"Ticket {number}" for number in range(130)]
    assert split_texts(tmp_path, layout, texts) == split_texts(tmp_path, layout, texts, rules=1)


def test_a_run_of_an_earlier_release_keeps_its_split(tmp_path):
    texts = [f"Ticket {number % 30}" for number in range(100)]
    assert split_texts(tmp_path, "classes", texts, rules=1)[1] == texts[19::20]


def test_a_very_common_text_and_the_only_text_of_a_class_are_trained_on(tmp_path):
    texts = [*(f"Ticket {number}" for number in range(38)), "Rare", *["Thanks"] * 21]
    rows = [{"text": text, "label": "rare" if text == "Rare" else "usual"} for text in texts]
    train, valid = split_texts(tmp_path, "classes", texts, records=rows)
    assert (train.count("Thanks"), train.count("Rare"), len(valid)) == (21, 1, 3)


def test_a_few_texts_that_are_repeated_are_all_learned(tmp_path, caplog):
    texts = ["Who are you?", "Who made you?", "Where are you?"] * 20
    assert split_texts(tmp_path, "chats", texts) == (texts, texts)
    assert "those of the training data" in caplog.text
