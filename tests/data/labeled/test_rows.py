"""Pairs, sets of labels, numbers, queries and running text, as people save them."""

import json

import pytest

from parelm.core.errors import UserError
from parelm.data.labeled.matching import matched
from parelm.data.labeled.queries import Bm25, by_query
from parelm.data.labeled.scheme import Example, Scheme
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.records import read_items

SQUAD = {
    "version": "1",
    "data": [{"title": "t", "paragraphs": [{"context": "p", "qas": [{"question": "q"}]}]}],
}
WITH_NEGATIVES = [(["q", "p"], ["1"]), (["q", "m"], ["0"]), (["q", "it's"], ["0"])]


def read(folder, name, content, layout, labelled=True, **options):
    (folder / name).write_text(content, "utf-8")
    items = read_items(folder / name, ReadOptions(layout=layout, **options), labelled)
    return [(list(example.words), list(example.labels)) for item in items for example in item.examples]


@pytest.mark.parametrize(
    ("name", "content", "layout", "wanted"),
    [
        ("a.csv", "Premise,Hypothesis,label\na,b,yes\n", "classes", [(["a", "b"], ["yes"])]),
        ("a.tsv", "id\tsentence1\tsentence2\tscore\n1\ta\tb\t2.5\n", "numbers", [(["a", "b"], ["2.5"])]),
        ("a.csv", 'text,label\na,"[1, 2]"\n', "numbers", [(["a"], ["1.0", "2.0"])]),
        ("a.csv", "text,labels\na,x; y\nb,\n", "label_sets", [(["a"], ["x", "y"]), (["b"], [""])]),
        ("a.csv", "text,tags\na,\"['x', 'y']\"\n", "label_sets", [(["a"], ["x", "y"])]),
        ("a.csv", "text,tags\na,\"['x, z' 'y']\"\n", "label_sets", [(["a"], ["x, z", "y"])]),
        ("a.csv", "query,pos,neg\nq,[p],[]\n", "rankings", [(["q", "[p]"], ["1"])]),
        *(
            ("a.tsv", f"query\tpos\tneg\nq\t['p']\t{cell}\n", "rankings", WITH_NEGATIVES)
            for cell in ('["m", "it\'s"]', "['m', \"it's\"]", "['m' \"it's\"]")
        ),
        ("a.csv", "question,answer\nq,p\n", "embeddings", [(["q", "p"], ["1"])]),
        ("a.csv", "query,passage,label\nq,p,FALSE\n", "rankings", [(["q", "p"], ["0.0"])]),
        ("a.json", json.dumps(SQUAD, indent=1), "rankings", [(["q", "p"], ["1"])]),
        (
            "a.jsonl",
            '{"query": "q", "pos": ["p"], "neg": ["m", "n"]}',
            "rankings",
            [(["q", "p"], ["1"]), (["q", "m"], ["0"]), (["q", "n"], ["0"])],
        ),
    ],
)
def test_rows_are_read(name, content, layout, wanted, tmp_path):
    assert read(tmp_path, name, content, layout) == wanted


@pytest.mark.parametrize(
    ("name", "content", "layout", "cause"),
    [
        ("a.csv", 'text,score\na,"2,5"\n', "numbers", "line 2.*a number, with a point"),
        ("a.csv", "text,score\na,nan\n", "numbers", "a number"),
        ("a.csv", "query,passage\nq,\n", "rankings", "line 2 has no text"),
        ("a.csv", "left,right\nq,p\n", "rankings", "--pair-field"),
        ("a.txt", "a passage\n", "embeddings", "a query and a passage"),
        (
            "a.jsonl",
            '{"query": "q", "passage": "p"}\n{"query": "q"}',
            "rankings",
            "line 2 has no field 'passage'",
        ),
        ("a.json", json.dumps(SQUAD)[:-9], "rankings", "SQuAD"),
    ],
)
def test_a_fault_is_named(name, content, layout, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, name, content, layout)


def test_a_text_field_that_is_named_is_read_alone_and_labels_may_be_missing(tmp_path):
    content = "query,passage,body\nq,p,b\n"
    assert read(tmp_path, "a.csv", content, "embeddings", None, text_field="passage") == [(["p"], [])]
    assert read(tmp_path, "a.csv", content, "embeddings", None, pair_field="body") == [(["q", "b"], ["1"])]
    assert read(tmp_path, "a.csv", "text,source\na,web\n", "classes", None) == [(["a"], [])]


@pytest.mark.parametrize(
    ("name", "content", "words", "tags"),
    [
        ("a.txt", "Zoë's cat.\nIt sleeps\n", [["Zoë", "'", "s", "cat", "."], ["It", "sleeps"]], []),
        (
            "a.txt",
            "The cat\n\nIt sleeps\n\nSo there\n",
            [["The", "cat"], ["It", "sleeps"], ["So", "there"]],
            [],
        ),
        (
            "a.txt",
            "# A title\n我爱北京和上海的秋天。\n",
            [["#", "A", "title"], [*"我爱北京和上海的秋天。"]],
            [],
        ),
        ("a.jsonl", '{"text": "The cat"}', [["The", "cat"]], []),
        ("a.tsv", "id\ttext\n1\tThe cat\n", [["The", "cat"]], []),
        ("a.txt", "The\ncat\n\nIt\n", [["The", "cat"], ["It"]], []),
        ("a.txt", "Zoë\n\nРека\nтечёт\n", [["Zoë"], ["Река", "течёт"]], []),
        ("a.txt", "The DT\ncat NN\nsat VB\n\nIt PR\nis VB\n", [["The", "cat", "sat"], ["It", "is"]], []),
        ("a.txt", "The O\ncat B-X\n", [["The", "cat"]], ["O", "B-X"]),
    ],
)
def test_a_taggers_file_is_running_text_or_a_word_to_a_line(name, content, words, tags, tmp_path):
    found = read(tmp_path, name, content, "tags", None)
    assert ([sentence for sentence, _ in found], found[0][1]) == (words, tags)


PASSAGES = [
    f"The {animal} sleeps by the {place}" for animal in ("cat", "dog", "hen") for place in ("mill", "inn")
]


def test_bm25_puts_rare_words_first():
    assert Bm25(PASSAGES).ranked("the DOG at an inn")[:2] == [PASSAGES[3], PASSAGES[2]]


def test_lone_passages_get_queries_and_queries_get_wrong_passages():
    made = by_query(matched([Example("", [passage]) for passage in PASSAGES], Scheme(layout="rankings")))
    assert all(
        len(group) >= 2 and set(group[0].words[0].split()) <= set(group[0].words[1].split()) for group in made
    )
    pairs = [
        Example("", [f"Who is at {at}, {passage[-4:]}?", passage], ["4.0"])
        for at, passage in enumerate(PASSAGES)
    ]
    first, *_ = by_query(matched(pairs, Scheme(layout="rankings")))
    assert [pair.labels for pair in first] == [["1.0"], *[["0.0"]] * 4]
    assert first[1].words[1].endswith("mill")
