import bz2
import csv
import gzip
import json
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parelm.core.errors import UserError
from parelm.data.readers.documents import read_pieces
from parelm.data.readers.options import ReadOptions

TEXT = "Zoë 🙂 reads.\n\nA second line\n"
documents = st.lists(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1).filter(str.strip)
)


def read(path, field=None):
    found = []
    for piece in read_pieces([path], ReadOptions(text_field=field)):
        found = [*found, piece.text] if piece.opens_document else [*found[:-1], found[-1] + piece.text]
    return found


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", TEXT.encode("utf-8-sig")),
        ("a.txt", TEXT.encode("utf-16")),
        ("a.txt", TEXT.encode("utf-32")),
        ("a.txt", TEXT.replace("\n", "\r\n").encode()),
        ("a.txt", TEXT.replace("\n", "\r").encode()),
        ("a.TXT.GZ", gzip.compress(TEXT.encode(), mtime=0)),
        ("a.txt.bz2", bz2.compress(TEXT.encode())),
        ("a.txt.xz", lzma.compress(TEXT.encode())),
    ],
    ids=range(8),
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == [TEXT]


def test_a_long_file_is_read_whole_in_pieces(tmp_path):
    (tmp_path / "a.txt").write_bytes((TEXT * 9000).replace("\n", "\r\n").encode())
    assert len(list(read_pieces([tmp_path / "a.txt"], ReadOptions()))) > 3
    assert read(tmp_path / "a.txt") == [TEXT * 9000]


@given(documents)
def test_jsonl_round_trips(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("jsonl") / "a.jsonl"
    path.write_text(
        "\n".join(json.dumps({"id": 1, "Text": text}, ensure_ascii=False) for text in texts), "utf-8"
    )
    assert read(path) == texts


@given(documents, st.sampled_from(",;\t"))
def test_tables_round_trip(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [("label", "story"), *(("x", text) for text in texts)]
        )
    assert read(path, "story") == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"x" * 70_000 + b"\x81\xff", r"a\.txt.*offset 70000"),
        ("a.txt", b"\x07\x01\x00\x01", "binary"),
        ("a.txt.gz", gzip.compress(b"x" * 999, mtime=0)[:-9], "Cannot read"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"txt": "b"}', "line 2 has no field 'text'"),
        ("a.jsonl", b'{"text": null}', "line 1: the text must be a string"),
        ("a.jsonl", b'{"a": "x", "b": "y"}', "--text-field"),
        ("a.csv", b"text,label\nyes,1\nwell, no,0\n", "line 3: it has 3 fields"),
        ("a.json", b'[{"text": "a"}\n{"text": "b"}]', "line 2 is not JSON .a comma"),
        ("a.csv", b'text,label\n"open,1\n', "line 2"),
    ],
    ids=range(10),
)
def test_a_broken_file_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_quotation_marks_in_an_unquoted_tsv_are_text(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"It opens here,\n2\tand closes here."\n3\t"Hi," he said.\n')
    assert read(tmp_path / "a.tsv") == ['"It opens here,', 'and closes here."', '"Hi," he said.']
