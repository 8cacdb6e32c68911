"""Workbooks, Arrow files and saved data sets read as the clean table does, and what is left out is named."""

import io
import json

import openpyxl
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

from parelm.core.errors import UserError
from parelm.data.labeled.matching import matched
from parelm.data.labeled.scheme import Scheme
from parelm.data.readers.documents import read_pieces
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.rows import read_rows
from parelm.data.sources.finding import list_files
from parelm.data.sources.splits import Split, files_by_split
from parelm.data.stores.writing import items_in

from support import tiny

ROWS = [("Zoë’s café", "1"), ('A "quoted", word;\nand a line', "2"), ("12", "1")]
TABLE = pyarrow.table({"text": [text for text, _ in ROWS], "label": [int(label) for _, label in ROWS]})


def read(data, layout="classes", **options):
    options = ReadOptions(layout=layout, **options)
    split = Split(tuple(list_files(str(data), options)), options)
    if layout != "classes":
        return [record[1:] for record in split.records()]
    return [(item.words[0], item.labels[0]) for item in matched(list(items_in(split)), Scheme(layout=layout))]


def workbook(*sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"Part {number}") if number else book.active
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


def arrow_stream(table):
    content = io.BytesIO()
    with pyarrow.ipc.new_stream(content, table.schema) as stream:
        stream.write_table(table)
    return content.getvalue()


def written_by(write):
    write(TABLE, content := io.BytesIO())
    return content.getvalue()


TYPED = [("Zoë’s café", 1.0), (ROWS[1][0], 2), (12, 1)]
BINARY = {
    "plain.xlsx": workbook([("text", "label"), *ROWS]),
    "typed.XLSX": workbook([(), ("Our data",), (), ("Text", "Label"), TYPED[0], (), *TYPED[1:]]),
    "indented.xlsx": workbook([(None, *row) for row in [("text", "label"), *ROWS]]),
    "second sheet.xlsx": workbook([], [("text", "label"), *ROWS]),
    "stream.arrow": arrow_stream(TABLE),
    "file.feather": written_by(feather.write_feather),
    "table.parquet": written_by(parquet.write_table),
}


@pytest.mark.parametrize("name", BINARY)
def test_each_kind_gives_the_same_rows(name, tmp_path):
    (tmp_path / name).write_bytes(BINARY[name])
    (tmp_path / f"~${name}").write_bytes(b"Excel's lock")
    assert read(tmp_path / name) == read(tmp_path) == ROWS


@pytest.mark.parametrize("name", ["plain.xlsx", "stream.arrow", "file.feather", "table.parquet"])
@given(changes=st.dictionaries(st.integers(0, 9999), st.integers(0, 255), max_size=3))
def test_a_damaged_one_is_read_or_refused_by_name(name, changes, tmp_path_factory):
    content, path, message = bytearray(BINARY[name]), tmp_path_factory.mktemp("damaged") / name, name
    for at, byte in changes.items():
        content[at % len(content)] = byte
    path.write_bytes(content)
    try:
        read(path)
    except UserError as error:
        message = str(error)
    assert name in message


def test_a_workbook_beside_its_export_is_named_and_not_read_twice(tmp_path, caplog):
    (tmp_path / "a.xlsx").write_bytes(BINARY["plain.xlsx"])
    (tmp_path / "a.parquet").write_bytes(BINARY["table.parquet"])
    assert (read(tmp_path), "Not reading a.xlsx" in caplog.text) == (ROWS, True)


def test_other_sheets_are_named_and_a_formula_with_no_value_is_refused(tmp_path, caplog):
    (tmp_path / "a.xlsx").write_bytes(workbook([("text", "label"), *ROWS], [("more",)]))
    assert read(tmp_path / "a.xlsx") == ROWS
    assert "and not ['Part 1']" in caplog.text
    (tmp_path / "b.xlsx").write_bytes(workbook([("text", "label"), ("=A1&B1", "a")]))
    with pytest.raises(UserError, match=r"b\.xlsx, row 2: =A1&B1 has no value"):
        read(tmp_path / "b.xlsx")


@pytest.mark.harness  # Which brings `datasets`.
def test_a_folder_from_save_to_disk_has_its_splits_and_class_names_and_not_its_caches(tmp_path, caplog):
    import datasets

    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    )
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features)
    datasets.DatasetDict(train=rows, validation=rows.select([0])).save_to_disk(tmp_path)
    (tmp_path / "train/cache-1f.arrow").write_bytes(arrow_stream(TABLE))
    assert list(files_by_split(str(tmp_path), ReadOptions(layout="classes"))) == ["train", "valid"]
    assert read(tmp_path / "train") == [("a", "yes"), ("b", "no")]
    assert "Not reading" not in caplog.text
    next((tmp_path / "train").glob("data-*")).unlink()
    with pytest.raises(UserError, match="is missing from the saved data set"):
        read(tmp_path / "train")


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        (b'{"text": "One"}\n{"text": "Two"}\n', r"end its name in \.json"),
        (b'[\n {\n  "text": "One"\n }\n]', r"end its name in \.json"),
        (b"id;Text\n1;One\n2;Two\n", r"end its name in \.csv"),
        (b"one\teins\n" * 6, r"end its name in \.tsv"),
        (BINARY["table.parquet"], r"End its name in \.parquet"),
        (BINARY["plain.xlsx"], "an office document"),
    ],
    ids=range(6),
)
def test_records_under_an_unknown_suffix_are_not_prose(content, remedy, tmp_path):
    (tmp_path / "a.dat").write_bytes(content)
    with pytest.raises(UserError, match=rf"a\.dat.*{remedy}"):
        list(read_pieces([tmp_path / "a.dat"], ReadOptions()))


def test_prose_and_code_are_read_under_any_suffix_and_records_in_a_text_file_are_remarked_on(
    tmp_path, caplog
):
    for text in (tiny.story(50), "def f(a, b):\n\treturn {'a': b}\n" * 9, "Hello, text\nWell, no.\n" * 9):
        (tmp_path / "a.dat").write_text(text, "utf-8")
        assert [piece.text for piece in read_pieces([tmp_path / "a.dat"], ReadOptions())] == [text]
    assert not caplog.text
    (tmp_path / "a.txt").write_text('{"text": "One"}\n')
    assert [piece.text for piece in read_pieces([tmp_path / "a.txt"], ReadOptions())] == ['{"text": "One"}\n']
    assert "seems to hold records" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label\none,a\ntext,label\ntwo,b\n"),
        ("a.csv", "\ufefftext,label\none,a\n\ufeffText,LABEL\ntwo,b\n"),
        ("a.csv", "text,label\none,a\nlabel,text\nb,two\n"),
        (
            "a.jsonl",
            "".join(
                json.dumps({"text": a, "label": b}) + "\n"
                for a, b in [("one", "a"), ("text", "label"), ("two", "b")]
            ),
        ),
    ],
)
def test_a_repeated_header_is_no_example(name, content, tmp_path, caplog):
    (tmp_path / name).write_text(content, "utf-8")
    assert read(tmp_path / name) == [("one", "a"), ("two", "b")]
    assert "repeats its header" in caplog.text


def test_labels_that_differ_only_in_spelling_become_the_commonest_but_codes_and_letters_stay(
    tmp_path, caplog
):
    labels = ["1", "1.0", "1", "lost card", "Lost  Card", "lost card", "1.1", "1.10", "1.000", "A", "a"]
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"word,{label}\n" for label in labels))
    assert [label for _, label in read(tmp_path / "a.csv")] == ["1"] * 3 + ["lost card"] * 3 + labels[6:]
    assert "'1.0' as '1', 'Lost  Card' as 'lost card'" in caplog.text


def test_a_final_period_or_wide_letters_make_no_new_label_but_punctuation_stays_one(tmp_path):
    labels = ["card", "card", "card.", "\uff43\uff41\uff52\uff44", ".", "...", "1.", "1"]
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"word,{label}\n" for label in labels), "utf-8")
    assert [label for _, label in read(tmp_path / "a.csv")] == ["card"] * 4 + labels[4:]


@pytest.mark.parametrize(
    ("layout", "said"),
    [
        ("lines", "taking the field 'text', and not 'body'. To choose, give --text-field"),
        ("classes", "taking the field 'label', and not 'topic'. To choose, give --label-field"),
        ("pairs", "taking the field 'source', and not 'input'. To choose, give data.source_field"),
    ],
)
def test_a_choice_between_two_fields_is_reported_once(layout, said, tmp_path, caplog):
    record = {name: name[::-1] for name in ("body", "text", "topic", "label", "input", "source", "output")}
    (tmp_path / "a.jsonl").write_text((json.dumps(record) + "\n") * 3)
    read(tmp_path / "a.jsonl", layout)
    assert caplog.text.count(said) == 1


def test_whatever_a_folder_or_a_glob_leaves_out_is_named(tmp_path, caplog):
    for name in ("data/a.txt", "data/.b.txt", "data/c.pdf", "data/inner/d.txt", "other/e.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("Some words.")
    (tmp_path / "data/linked").symlink_to(tmp_path / "other")
    (tmp_path / "data/broken.txt").symlink_to(tmp_path / "nothing")
    assert [file.name for file in list_files(str(tmp_path / "data"))] == ["a.txt", "d.txt"]
    assert all(name in caplog.text for name in (".b.txt", "c.pdf", "linked", "broken.txt"))
    list_files(str(tmp_path / "data/*"))
    assert "inner" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1251", "Привет, как дела"), ("shift_jis", "こんにちは世界")]
)
def test_another_encoding_is_read_once_it_is_named(encoding, text, tmp_path):
    (tmp_path / "a.csv").write_bytes(f"text;label\n{text};a\n".encode(encoding))
    (tmp_path / "b.csv").write_bytes(f"text;label\n{text};b\n".encode())
    assert read(tmp_path, encoding=encoding) == [(text, "a"), (text, "b")]
    with pytest.raises(ValueError, match="'klingon' is no encoding"):
        read(tmp_path, encoding="klingon")


@pytest.mark.parametrize(
    ("layout", "name", "content"),
    [
        ("lines", "a.txt", "Привет\n"),
        ("lines", "a.json", '[{"text": "Привет"}]'),
        ("pairs", "a.tsv", "Привет\tHello there\n"),
        ("chats", "a.jsonl", '{"prompt": "Привет", "completion": "Hello"}\n'),
        ("tags", "a.conll", "Привет\tO\n"),
        ("dialogues", "a.jsonl", '{"turns": ["Привет", "Hello"]}\n'),
        (
            "rankings",
            "a.json",
            '{"data": [{"paragraphs": [{"context": "Привет", "qas": [{"question": "Who?"}]}]}]}',
        ),
    ],
)
def test_every_reader_takes_the_encoding_from_the_options(layout, name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode("cp1251"))
    split = Split((tmp_path / name,), ReadOptions(layout=layout, encoding="cp1251"))
    assert "Привет" in repr(list(split.records()))


def test_a_huge_record_comes_in_small_pieces_and_has_the_tokens_of_the_whole(tmp_path, monkeypatch):
    text, tokenizer = tiny.story(8000), tiny.tokenizer()
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}))
    pieces = [piece.text for piece in read_pieces([tmp_path / "a.jsonl"], ReadOptions())]
    assert "".join(pieces) == text
    assert max(map(len, pieces)) < len(text) / 2
    whole = tokenizer.encode(text)
    monkeypatch.setattr("parelm.data.tokenizers.base.LONGEST_AT_ONCE", len(text) // 2)
    assert tokenizer.encode_batch(["The cat", text])[1] == whole


@pytest.mark.parametrize("length", [1, 70_000])
def test_a_list_on_each_line_is_a_record_each(length, tmp_path):
    rows = [[{"role": "user", "content": "a" * length}], [{"role": "user", "content": "b"}]]
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    (tmp_path / "b.json").write_text(json.dumps(rows) + "\n")
    for name in ("a.jsonl", "b.json"):
        assert [row.content for row in read_rows(tmp_path / name)] == rows


@pytest.mark.parametrize("form", ["{}\n", "[{}]"])
def test_a_record_that_is_nested_too_deeply_is_refused_with_its_line(form, tmp_path):
    (tmp_path / "a.json").write_text(form.format('{"a":' * 100 + "1" + "}" * 100))
    assert len(list(read_rows(tmp_path / "a.json"))) == 1
    (tmp_path / "b.json").write_text(form.format('{"a":' * 101 + "1" + "}" * 101))
    with pytest.raises(UserError, match="line 1 is nested too deeply"):
        list(read_rows(tmp_path / "b.json"))


@pytest.mark.parametrize("write", [feather.write_feather, parquet.write_table])
def test_a_cell_past_the_limit_is_refused_and_a_large_dictionary_is_not(write, tmp_path, monkeypatch):
    for module in ("limits", "columnar"):
        monkeypatch.setattr(f"parelm.data.readers.{module}.LONGEST_RECORD", 1000)
    path = tmp_path / ("a.parquet" if write is parquet.write_table else "a.feather")
    texts = [str(number) * 300 for number in range(10)]
    write(pyarrow.table({"text": pyarrow.array(texts).dictionary_encode()}), path)
    assert [row.content["text"] for row in read_rows(path)] == texts
    write(pyarrow.table({"text": [["a"], ["b" * 600] * 2]}), path)
    with pytest.raises(UserError, match="row 2 is over"):
        list(read_rows(path))
