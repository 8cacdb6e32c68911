"""Shards of ids, pairs, Parquet, and a user's reader."""

import gzip
import json
import struct

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from tensorboard.summary.writer.record_writer import RecordWriter

import parelm
from parelm.core.errors import UserError
from parelm.data.readers.decoding import zstd
from parelm.data.readers.documents import read_pieces
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.records import read_records
from parelm.data.readers.tfrecord import masked_crc, read_tfrecord
from parelm.data.sources.splits import find_splits

from support import shards, tiny

KNOWN = bytes.fromhex("1000000000000000 95fbfe18 0a0e0a0c0a017812071a050a0305ac02 62e15a60")
PAIRS = [("Yes, no, maybe.", "Ja, nein."), ('"Hi," she said.', "„Hallo“"), ("A; b; c", "Zoë")]


def features(path):
    return [content for _, content in read_tfrecord(path)]


def test_a_known_record_and_checksum(tmp_path):
    assert masked_crc(b"123456789") == 0xC78AB0E5
    (tmp_path / "a.tfrecord").write_bytes(KNOWN * 2)
    assert features(tmp_path / "a.tfrecord") == [{"x": [5, 300]}] * 2


@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1), max_size=4), st.booleans())
def test_packed_and_unpacked_lists_are_read(tmp_path_factory, rows, packed):
    path = tmp_path_factory.mktemp("shards") / "a.tfrecord"
    records = [{"x": row, "y": row[::-1]} for row in rows]
    assert features(shards.write_tfrecord(path, records, packed)) == records


def test_every_changed_byte_and_every_cut_is_noticed(tmp_path):
    path = tmp_path / "a.tfrecord"
    changed = [KNOWN[:at] + bytes([KNOWN[at] ^ 4]) + KNOWN[at + 1 :] for at in range(len(KNOWN))]
    for second in (*changed, *(KNOWN[:length] for length in range(1, len(KNOWN)))):
        path.write_bytes(KNOWN + second)
        with pytest.raises(UserError, match=r"a\.tfrecord, record 2 \(at byte 32\)"):
            features(path)


def test_a_huge_length_and_a_payload_of_another_kind_are_refused(tmp_path):
    path, length = tmp_path / "a.tfrecord", struct.pack("<Q", 1 << 60)
    path.write_bytes(length + struct.pack("<I", masked_crc(length)))
    with pytest.raises(UserError, match="over 64 MiB"):
        features(path)
    with path.open("wb") as file:
        RecordWriter(file).write(b"\xff\xff\xff")
    with pytest.raises(UserError, match="no Example"):
        features(path)


def _parquet(path, rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=2)


def _lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


_TABS = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
_NAMED = {"source_field": "en", "target_field": "de"}


@pytest.mark.parametrize(
    ("name", "content", "fields"),
    [
        ("a.tsv", _TABS.encode(), {}),
        ("a.txt", _TABS.replace("\n", "\r\n\r\n").encode("utf-16"), {}),
        ("a.tsv.gz", gzip.compress(f"Source\tTarget\n{_TABS}".encode()), {}),
        ("a.TSV.zst", zstd.compress(f"en\tde\n{_TABS}".encode()), _NAMED),
        (
            "a.tsv",
            "".join(f"7\t{b}\t{a}\n" for a, b in PAIRS).encode(),
            {"source_field": 3, "target_field": "2"},
        ),
        (
            "a.csv",
            'de,en\n"Ja, nein.","Yes, no, maybe."\n„Hallo“,"""Hi,"" she said."\nZoë,A; b; c'.encode(),
            _NAMED,
        ),
        ("a.jsonl", _lines({"x": a, "y": b} for a, b in PAIRS), {}),
        ("a.parquet", [{"id": 1, "translation": {"de": b, "en": a}} for a, b in PAIRS], _NAMED),
    ],
    ids=["tabs", "utf-16", "header", "named", "numbered", "csv", "jsonl", "parquet"],
)
def test_pairs_are_the_same_in_every_form(name, content, fields, tmp_path):
    path = tmp_path / name
    path.write_bytes(content) if isinstance(content, bytes) else _parquet(path, content)
    assert [record[1:] for record in read_records(path, ReadOptions(layout="pairs", **fields))] == PAIRS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tb\nc\td\te\n", "line 2: it has 3 fields"),
        ("A title\t\na\tb\n", "line 1 has no target"),
        ("just text\n", "1 column"),
        ("a\tb\tc\n", "3 column"),
    ],
)
def test_a_line_that_is_no_pair_is_named(content, message, tmp_path):
    (tmp_path / "a.tsv").write_text(content)
    with pytest.raises(UserError, match=message):
        list(read_records(tmp_path / "a.tsv", ReadOptions(layout="pairs")))


def test_a_line_is_read_whole_or_as_a_pair_of_halves(tmp_path):
    (tmp_path / "a.txt").write_text("one two three\n\n four five \n")
    found = {
        layout: [record[1:] for record in read_records(tmp_path / "a.txt", ReadOptions(layout=layout))]
        for layout in ("lines", "halves")
    }
    assert found["lines"] == [("one two three", None), ("four five", None)]
    assert found["halves"] == [("one", "two three"), ("four", "five")]


def test_parquet_holds_documents_or_ids_and_a_broken_one_is_named(tmp_path):
    path = tmp_path / "a.parquet"
    _parquet(path, [{"text": letter, "ids": [number, 9]} for number, letter in enumerate("abc")])
    assert [piece.text for piece in read_pieces([path], ReadOptions())] == list("abc")
    assert [record.source for record in read_records(path, ReadOptions(source_field="ids"))] == [
        [0, 9],
        [1, 9],
        [2, 9],
    ]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"a\.parquet"):
        list(read_pieces([path], ReadOptions()))


@pytest.mark.parametrize("kind", ["json", "tfrecord"])
def test_a_folder_of_shards_is_counted_by_its_records_with_or_without_its_papers(kind, tmp_path, caplog):
    records = [{"tokens": [number, 4]} for number in range(40)]
    shards.write_folder(tmp_path, kind, records, sizes=(25, 0, 15))
    (tmp_path / "md.yml").write_text("num_samples: 40")
    (tmp_path / f"part-0.{kind}.index").write_text("0 32")
    splits = find_splits(str(tmp_path), options=ReadOptions(source_field="tokens"), hold_out=0.1)
    assert [[record.source[0] for record in split.records()] for split in splits.values()] == [
        list(range(36)),
        [36, 37, 38, 39],
    ]
    assert not caplog.text


class Backwards(parelm.ReaderConfig):
    suffixes = (".rev",)
    paired: bool = False

    def read(self, path):
        lines = path.read_text("utf-8")[::-1].splitlines()
        return [(line, line.upper()) for line in lines] if self.paired else lines


@pytest.mark.parametrize("paired", [False, True])
def test_a_reader_named_by_import_path_feeds_a_run(paired, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.rev").write_text(tiny.story(90).strip()[::-1], "utf-8")
    (tmp_path / "data/ignored.txt").write_text("xylophone " * 900)
    reader = {"kind": f"{__name__}:Backwards", "paired": paired}
    recipe = tiny.recipe(model=tiny.OWN["encoder_decoder" if paired else "own"], steps=1)
    run = parelm.train(recipe, {"data.reader": reader}, data=tmp_path / "data", out=tmp_path / "run")
    tokenizer = parelm.load(run).tokenizer
    assert len(tokenizer.encode(" the")) == 1 < len(tokenizer.encode(" xylophone"))
    assert parelm.evaluate(run, tmp_path / "data", reader=reader, max_tokens=40).tokens > 30
