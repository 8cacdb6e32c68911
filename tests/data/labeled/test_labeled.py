"""The readers of classes, tags, roles, trees and dialogues."""

import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

from parelm.core.errors import UserError
from parelm.data.batch import IGNORED
from parelm.data.collate import Collator
from parelm.data.labeled.bio import as_bio, spans_of
from parelm.data.labeled.dialogues import dialogue_in
from parelm.data.labeled.encoding import LabeledEncoder
from parelm.data.labeled.scheme import Example, InputsConfig, scheme_of, with_scheme
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.records import read_items
from parelm.data.sources.splits import Split, find_splits
from parelm.data.sources.tasks import find_tasks
from parelm.data.stores.writing import items_in, write_split
from parelm.data.streams import SeparateDialogues

from support import labelled, tiny

WORDS = tiny.tokenizer()
TREE = (
    "# text = Vámonos ya\n1-2\tVámonos\t_\t_\t_\t_\t_\t_\t_\t_\n1\tVamos\tir\tVERB\t_\t_\t0\troot\t_\t_\n"
    "2\tnos\tyo\tPRON\t_\t_\t1\texpl:pv\t_\t_\n2.1\tir\t_\t_\t_\t_\t_\t_\t_\t_\n"
    "3\tya mismo\t_\tADV\t_\t_\t1\tadvmod\t_\t_\n"
)


def read(tmp_path, name, content, layout, **options):
    (tmp_path / name).write_text(content, "utf-8")
    return list(items_in(Split((tmp_path / name,), ReadOptions(layout=layout, **options))))


@given(st.lists(st.sampled_from(["O", *(f"{a}-{b}" for a in "BIES" for b in ("X", "Y-Z"))]), max_size=10))
def test_spans_are_those_that_seqeval_finds(tags):
    assert spans_of(as_bio(tags)) == set(get_entities(tags))


@pytest.mark.parametrize(
    "content",
    [
        "#tag\tO\nNew\tB-LOC\nYork\tI-LOC\n\t\nHi\tO",
        "-DOCSTART- -X- O O\n\n#tag NN B-NP O\nNew NN I-NP I-LOC\nYork  NN I-NP I-LOC\n \n\nHi UH O O\n",
        "# newdoc\n0 #tag O\n1-2 NewYork _\n1 New B-LOC\n2 York E-LOC\n\n0 Hi O\n",
        "# id = 1\n1\t#tag\tO\t-\n2\tNew\tB-LOC\t-\n3\tYork\tL-LOC\t-\n\n1\tHi\tO\t-\n",
    ],
)
def test_tag_files_of_each_habit_read_alike(content, tmp_path):
    found = [(example.words, example.labels) for example in read(tmp_path, "a.conll", content, "tags")]
    assert found == [(["#tag", "New", "York"], ["O", "B-LOC", "I-LOC"]), (["Hi"], ["O"])]


def test_a_number_in_a_file_without_tags_is_a_word(tmp_path):
    (path := tmp_path / "a.conll").write_text("Up\tRB\tadv\n3.5\tCD\tnum\n1-2\tCD\tnum\n")
    (item,) = read_items(path, ReadOptions(layout="tags"), labelled=False)
    assert item.examples[0].words == ["Up", "3.5", "1-2"]


def test_ranges_and_empty_nodes_are_no_words_and_subtypes_are_dropped(tmp_path):
    (tree,) = read(tmp_path, "a.conllu", TREE, "trees")
    assert tree[1:6] == (
        ["Vamos", "nos", "ya mismo"],
        ["root", "expl", "advmod"],
        (),
        [0, 1, 1],
        ["VERB", "PRON", "ADV"],
    )


def test_each_predicate_is_an_example_in_all_three_formats(tmp_path):
    def row(number, word, *rest):
        return "\t".join([str(number), word, *"________", *rest]) + "\n"

    propositions = (
        row(1, "I", "_", "ARG0", "ARG0")
        + row(2, "try", "try.01", "V", "_")
        + row(3, "it", "it.01", "ARG1", "V")
    )
    unlabelled = "\n# propbank = no-up\n" + row(1, "Go", "go.01", "")
    expected = [(["B-ARG0", "B-V", "B-ARG1"], [0, 1, 0]), (["B-ARG0", "O", "B-V"], [0, 0, 1])]
    for name, content in {
        "a.conllu": propositions + unlabelled,
        "b.bio": "I B-ARG0 B-ARG0\ntry B-V O\nit B-ARG1 B-V\n",
        "c.bio": "I 0 B-ARG0\ntry 1 B-V\nit 0 B-ARG1\n\nI 0 B-ARG0\ntry 0 O\nit 1 B-V\n",
    }.items():
        assert [
            (example.labels, example.predicate) for example in read(tmp_path, name, content, "roles")
        ] == expected


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", 'Category;Text\n1;"Two\nlines"\n', {}),
        ("a.jsonl", '{"sentence": "Two\\nlines", "stars": 1}', {}),
        ("a.tsv", 'id\tq\ta\n7\t"Two\nlines"\t1\n', {"text_field": "q", "label_field": "A"}),
    ],
)
def test_the_text_and_the_label_are_found_or_named(name, content, options, tmp_path):
    assert [example[1:3] for example in read(tmp_path, name, content, "classes", **options)] == [
        (["Two\nlines"], ["1"])
    ]


@pytest.mark.parametrize(
    ("layout", "name", "content", "message"),
    [
        ("tags", "a.conll", "a\tO\nb\tNOUN\n", "line 2: 'NOUN' is no tag"),
        ("tags", "a.conll", "a\tO\nb\n", "line 2 has 1 column"),
        ("roles", "a.bio", "a\tB-ARG0\n", "line 1: the sentence has roles and no predicate"),
        ("trees", "a.conllu", TREE.replace("\t1\tadvmod", "\t4\tadvmod"), "line 6 has the head '4'"),
        ("trees", "a.conllu", TREE + TREE, "line 9 is word 1, where 4 is due"),
        ("trees", "a.conllu", "A title\n" + TREE, "line 1 is not CoNLL-U"),
        ("classes", "a.csv", "a,b,c\n1,2,3\n", "line 2: cannot tell which"),
        ("classes", "a.csv", "id,text\n1,hello\n", "line 2: cannot tell which"),
        (
            "classes",
            "a.jsonl",
            '{"text": "a", "label": 1}\n{"text": "b", "n": 7}',
            "line 2 has no field 'label'",
        ),
        ("classes", "a.jsonl", '{"text": "a", "label": NaN}', "line 1 has the label"),
        ("roles", "a.bio", "I (A0*)\ngo (V*)\n", "roles and no predicate"),
        ("classes", "a.csv", "text,label\nhello,\n", "line 2 has the label"),
        ("classes", "a.jsonl", '{"text": "a", "label": ["x", "y"]}', "line 1 has the label"),
        ("dialogues", "a.jsonl", '{"turns": ["a", 3]}', "line 1, turn 1"),
    ],
)
def test_a_broken_file_is_refused_with_its_line(layout, name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content, layout)


def test_sorted_classes_are_all_held_out_from(tmp_path):
    rows = "".join(f"text {number},{number // 20}\n" for number in range(100))
    (tmp_path / "a.csv").write_text(f"text,label\n{rows}")
    splits = find_splits(str(tmp_path / "a.csv"), options=ReadOptions(layout="classes"))
    train, valid = (list(items_in(splits[name])) for name in ("train", "valid"))
    assert [example.labels for example in valid] == [[label] for label in "01234"]
    assert len({example.words[0] for example in train + valid}) == len(train + valid) == 100


@given(st.lists(st.text("abcé .", min_size=1, max_size=12), min_size=1, max_size=10), st.integers(3, 30))
def test_every_word_keeps_its_first_piece_however_short_the_context(words, context):
    encoder = LabeledEncoder(with_scheme(WORDS, "tags", InputsConfig(), ["B-X"]), context)
    ((columns, shortened, *_),) = encoder.words([Example("", words)])
    pieces = WORDS.encode_batch([f" {word}" for word in words])
    assert [columns["x"][at] for at in columns["words"]] == [word[0] for word in pieces]
    assert len(columns["x"]) <= max(context, len(words))
    assert shortened == (sum(map(len, pieces)) > context)


def test_new_labels_follow_the_known_and_unrelated_classes_replace_them():
    known = scheme_of(with_scheme(WORDS, "classes", InputsConfig(), "zy"))
    for labels, expected in (("az", "yza"), ("ba", "ab")):
        assert scheme_of(with_scheme(WORDS, "classes", InputsConfig(), labels, known)).labels == list(
            expected
        )


def test_dialogues_of_each_habit_read_alike(tmp_path):
    turns = [("assistant", "Hello"), ("USER", "Hi")]
    rows = [
        {"turns": ["Hello", "Hi"]},
        {"turns": [{"speaker": f" {who}: ", "utterance": text} for who, text in turns]},
        {"turns": [{"speaker": who, "utterance": text} for who, text in turns]},
        {"messages": [{"role": who, "content": text} for who, text in turns]},
    ]
    found = read(tmp_path, "Banks.jsonl", "\n".join(map(json.dumps, rows)), "dialogues")
    assert {dialogue[2:] for dialogue in found} == {("Banks", ("Hello", "Hi"), (0, 1))}
    assert (
        dialogue_in("Hello\nHi")[3:]
        == dialogue_in("System: Hello\nuser:Hi")[3:]
        == (["Hello", "Hi", ""], [0, 1, 0])
    )


def test_an_unknown_speaker_is_the_side_that_is_missing(tmp_path, caplog):
    for other, speakers in (("assistant", (1, 0)), ("user", (0, 1))):
        turns = [{"role": "usr", "content": "Hi"}, {"role": other, "content": "Hello"}]
        (tmp_path / "a.jsonl").write_text(json.dumps({"turns": turns}))
        (item,) = read_items(tmp_path / "a.jsonl", ReadOptions(layout="dialogues"), labelled=True)
        assert item.examples[0].speakers == speakers
    assert "'usr' counts as the system" in caplog.text


def test_metalwoz_is_read_from_its_zip_with_a_task_for_each_domain(tmp_path):
    with zipfile.ZipFile(tmp_path / "metalwoz-v1.zip", "w") as archive:
        archive.writestr("tasks.txt", '{"task_id": "a"}')
        for name in ("ALARM_SET", "SKI_BOT"):
            archive.writestr(f"dialogues/{name}.txt", labelled.text("dialogues", 20, domain=name))
    tasks = find_tasks(str(tmp_path / "metalwoz-v1.zip"), ReadOptions(layout="dialogues"), 0.1)
    assert {name: len(list(task_splits["train"].records())) for name, task_splits in tasks.items()} == {
        "ALARM_SET": 18,
        "SKI_BOT": 18,
    }


@pytest.mark.parametrize("name", ["../escaped.txt", "a/../../escaped.txt", "..\\escaped.txt"])
def test_a_zip_cannot_write_outside_its_folder(name, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, "text")
    with pytest.raises(UserError, match="lies outside it"):
        find_splits(str(tmp_path / "a.zip"))


@pytest.fixture
def talks(tmp_path):
    """Each turn names its domain, dialogue and number, so a row shows where its parts came from."""
    rows = [
        {"domain": domain, "turns": [f"{domain} {number} {turn}" for turn in range(6)]}
        for domain in "ab"
        for number in range(10)
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizer = with_scheme(WORDS, "dialogues", InputsConfig(history=2, turns=5, speaker="user"), [])
    store = write_split(
        tmp_path / "s", Split((tmp_path / "a.jsonl",), ReadOptions(layout="dialogues")), tokenizer, 64
    )
    return store, Collator("dialogues", store, tokenizer)


def test_only_the_reply_is_a_target_and_a_distractor_is_the_same_speakers_in_another_dialogue_of_the_domain(
    talks,
):
    store, collator = talks
    assert store.count == 20 * 2
    batch = collator.of_examples(range(store.count), np.random.default_rng(0))
    for row in batch.rows():
        *history, domain, number, turn = WORDS.decode(row.inputs[0].tolist()).split()
        assert WORDS.decode(row.targets[row.targets != IGNORED].tolist()).split() == [domain, number, turn]
        assert history[2::3] == {"1": ["0"], "3": ["1", "2"]}[turn]
        assert row.inputs[0, row.words[0]] == WORDS.eos_id == row.distractors[0, 0, 0, row.distractor_ends[0]]
        *same, its_domain, its_number, its_turn = WORDS.decode(row.distractors[0, 0, 0].tolist()).split()
        assert (same, its_domain, its_number != number, its_turn in "13") == (history, domain, True, True)


def test_no_dialogue_is_in_both_the_support_and_the_target(talks):
    stream = SeparateDialogues(*talks, rows=8, seed=0, batches=2)
    for _ in range(5):
        support, target = (
            {tuple(WORDS.decode(row.tolist()).split()[:2]) for row in next(stream).inputs} for _ in range(2)
        )
        assert len(support | target) == 16


def test_an_episode_may_have_more_batches_than_there_are_dialogues(talks):
    stream = SeparateDialogues(*talks, rows=4, seed=0, batches=200)
    *support, target = (
        {tuple(WORDS.decode(row.tolist()).split()[:2]) for row in next(stream).inputs} for _ in range(200)
    )
    assert {len(batch) for batch in (*support, target)} == {4}
    assert target.isdisjoint(set().union(*support))
