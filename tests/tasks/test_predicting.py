"""`predict` answers every row of every file, in order, and replaces nothing."""

import csv
import io
import json
import pickle

import pytest

import parelm
from parelm.core.errors import UserError

from support import encoders

TEXTS = encoders.sentences(4)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return parelm.load(encoders.checkpoint(tmp_path_factory.mktemp("classifier"), "classes"))


@pytest.fixture(scope="module")
def answers(classifier):
    return [parelm.generate(classifier, text) for text in TEXTS]


def printed(model, folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content, "utf-8")
    return "".join(prediction.text for prediction in parelm.predict(model, folder))


def table(text, **options):
    return list(csv.reader(io.StringIO(text), **options))


def test_tables_with_other_columns_make_one_whatever_their_names(classifier, answers, tmp_path):
    files = {
        "a.csv": f"id,text\n1,{TEXTS[0]}\n2,\n",
        "b-test.tsv": f"Text\tnote\n{TEXTS[1]}\tlate\n",
        "c.txt": f"{TEXTS[2]}\n",
        "valid/d.csv": f"text;id\n{TEXTS[3]};4\n",
    }
    assert table(printed(classifier, tmp_path, files)) == [
        ["id", "text", "note", "label"],
        ["1", TEXTS[0], "", answers[0]],
        ["2", "", "", ""],
        ["", TEXTS[1], "late", answers[1]],
        ["", TEXTS[2], "", answers[2]],
        ["4", TEXTS[3], "", answers[3]],
    ]
    labels = [example["label"] for row in parelm.predict(classifier, tmp_path) for example in row.examples]
    assert labels == [answers[0], None, *answers[1:]]


def test_tables_beside_records_become_json_lines(classifier, answers, tmp_path):
    files = {"a.csv": f"text\n{TEXTS[0]}\n", "b.json": json.dumps([{"text": None}, TEXTS[1]])}
    assert list(map(json.loads, printed(classifier, tmp_path, files).splitlines())) == [
        {"text": TEXTS[0], "label": answers[0]},
        {"text": None, "label": ""},
        {"text": TEXTS[1], "label": answers[1]},
    ]


@pytest.mark.parametrize(
    ("header", "cells", "added"),
    [
        ("text,label", ",mine", ["predicted_label"]),
        ("text,Category,predicted_Category", ",mine,old", ["predicted_Category_2"]),
        ("text,label", ",", []),
    ],
)
def test_a_column_that_holds_anything_is_kept(header, cells, added, classifier, answers, tmp_path):
    blank = "," * cells.count(",")
    names, _, last = table(
        printed(classifier, tmp_path, {"a.csv": f"{header}\nHi{blank}\n{TEXTS[0]}{cells}\n"})
    )
    assert names == [*header.split(","), *added]
    assert last == [TEXTS[0], *filter(None, cells.split(",")), answers[0]]


def test_a_fault_in_a_later_file_shows_before_any_prediction(classifier, tmp_path):
    (tmp_path / "a.csv").write_text("text\n" + "Hello\n" * 2000)
    (tmp_path / "b.csv").write_text("name,place\nZoë,Oslo\n", "utf-8")
    with pytest.raises(UserError, match=r"b\.csv.*cannot tell"):
        next(parelm.predict(classifier, tmp_path))


def test_lines_with_tabs_and_quotes_stay_one_cell_each(classifier, tmp_path):
    lines = ["left\t=1+1", '"An open quote', "", "plain"]
    found = table(printed(classifier, tmp_path, {"a.txt": "\n".join(lines)}), delimiter="\t")
    assert [row[:-1] for row in found] == [[line] if line else [] for line in lines]


def test_a_conversation_is_answered_with_or_without_an_answer_of_its_own(classifier, answers, tmp_path):
    asked = [{"role": "system", "content": "Name the verb."}, {"role": "user", "content": TEXTS[0]}]
    rows = [
        {"messages": asked},
        {"messages": [*asked, {"role": "assistant", "content": "mine"}]},
        {"prompt": TEXTS[1]},
        {"instruction": TEXTS[2], "output": ""},
    ]
    found = printed(classifier, tmp_path, {"a.jsonl": "\n".join(map(json.dumps, rows))})
    wanted = [row | {"label": answer} for row, answer in zip(rows, [answers[0], *answers], strict=False)]
    assert list(map(json.loads, found.splitlines())) == wanted


def test_a_prediction_can_go_to_another_process(classifier):
    (prediction,) = parelm.predict(classifier, TEXTS[:1])
    assert pickle.loads(pickle.dumps(prediction)).examples[0]["text"] == TEXTS[0]
