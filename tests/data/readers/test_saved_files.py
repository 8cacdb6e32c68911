"""Every reader gives the same for a file however it was saved, and refuses what it cannot read."""

import bz2
import csv
import functools
import gzip
import io
import json
import lzma
import zipfile

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from parelm.core.errors import UserError
from parelm.core.yaml_text import parse_yaml
from parelm.data.readers import decoding
from parelm.data.readers.documents import read_pieces
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.records import read_records
from parelm.data.readers.rows import read_rows
from parelm.data.sources.splits import find_splits
from parelm.data.tokenizers.training import TokenizerConfig, train_tokenizer

from support import labelled, tiny

PAIRS = [("Zoë’s café", 'A "quoted", word;\nand a line'), ("Grüße", "€5")]


def table(header, delimiter=",", title=""):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *PAIRS])
    return title + text.getvalue()


SAMPLES = {
    "lines.txt": "Zoë’s café\nA second line\n",
    "pairs.tsv": "Zoë’s café\tDas Café\nGreetings\tGrüße\n",
    "classes.csv": table(("text", "label")),
    "classes.jsonl": "".join(
        json.dumps({"text": a, "label": b}, ensure_ascii=False) + "\n" for a, b in PAIRS
    ),
    **{
        f"{layout}{labelled.SUFFIXES[layout]}": labelled.text(layout, 6)
        for layout in list(labelled.HEADS)[1:]
    },
}
SAVINGS = {
    "mark": ("", lambda text: text.encode("utf-8-sig")),
    "utf-16": ("", lambda text: text.replace("\n", "\r\n").encode("utf-16")),
    "unmarked utf-16": ("", lambda text: text.encode("utf-16-le")),
    "windows": ("", lambda text: text.replace("\n", "\r\n").encode("cp1252")),
    "cr": ("", lambda text: text.replace("\n", "\r").encode()),
    "no last line end": ("", lambda text: text.rstrip("\n").encode()),
    "blank lines": ("", lambda text: f"\n \n{text}\n\n".encode()),
    "gzip": (".GZ", lambda text: gzip.compress(text.encode())),
    "bz2": (".bz2", lambda text: bz2.compress(text.encode())),
    "xz": (".xz", lambda text: lzma.compress(text.encode())),
    "zstd": (".zst", lambda text: decoding.zstd.compress(text.encode())),
}


def records(path, content, layout):
    path.write_bytes(content)
    found = [record[1:] for record in read_records(path, ReadOptions(layout=layout))]
    return [
        [item[1:] for item in source] if isinstance(source, list) else (source, target)
        for source, target in found
    ]


@pytest.mark.parametrize("name", SAMPLES)
def test_every_layout_reads_the_same_however_its_file_was_saved(name, tmp_path):
    layout, text = name.partition(".")[0], SAMPLES[name]
    expected = records(tmp_path / name, text.encode(), layout)
    for saving, (suffix, encode) in SAVINGS.items():
        assert records(tmp_path / f"Mes Données {name.upper()}{suffix}", encode(text), layout) == expected, (
            saving
        )


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "title", ["", "Our data\n\n", "Our data{0}\n{0}\n", "Sent{0} in May{0} 2026\nBy Zoë\n", "sep={0}\n"]
)
def test_a_table_may_have_any_delimiter_a_title_and_capitals(delimiter, title, tmp_path, caplog):
    def saved(*header):
        return table(header, delimiter, title.format(delimiter)).encode()

    assert records(tmp_path / "a.csv", saved("Source", "TARGET "), "pairs") == PAIRS
    assert [record[0][:2] for record in records(tmp_path / "b.csv", saved("Text", "Label"), "classes")] == [
        ([a], [b]) for a, b in PAIRS
    ]
    assert [piece.text for piece in read_pieces([tmp_path / "b.csv"], ReadOptions(text_field="label"))] == [
        b for _, b in PAIRS
    ]
    assert ("taken for a title" in caplog.text) == bool(title)


def test_one_column_may_hold_bare_commas_and_a_row_is_never_taken_for_the_header(tmp_path):
    assert records(tmp_path / "a.csv", b"Notes\ntext\nwell, no\n", "lines") == [("well, no", None)]
    assert records(tmp_path / "b.tsv", b"one\teins\nsource\tQuelle\n", "pairs") == [
        ("one", "eins"),
        ("source", "Quelle"),
    ]


@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text() | st.floats(allow_nan=False) | st.booleans())),
    st.sampled_from([None, 2]),
)
def test_a_json_array_round_trips_wherever_its_blocks_end(tmp_path_factory, rows, indent):
    path = tmp_path_factory.mktemp("array") / "a.json"
    path.write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "BLOCK_SIZE", 7)
        assert [row.content for row in read_rows(path, ReadOptions())] == rows


def test_chat_messages_are_text_or_a_history_and_its_reply(tmp_path):
    chat = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": "Hello"},
    ]
    content = json.dumps([{"messages": chat}]).encode()
    assert records(tmp_path / "a.json", content, "pairs") == [("User: Hi", "Hello")]
    assert [piece.text for piece in read_pieces([tmp_path / "a.json"], ReadOptions())] == [
        "User: Hi\nAssistant: Hello"
    ]


CODE_PAGES = {
    "cp1254": "Kartımı kaybettim, yenisini gönderir misiniz? Şubeye uğrayamıyorum.",
    "cp1250": "Zażółć gęślą jaźń, moja karta nie działa",
    "cp1251": "Привет, мир! Как у тебя дела сегодня?",
    "cp1252": "Não consigo entrar, e o cartão não chegou",
    "shift_jis": "カードをなくしました。再発行をお願いします。",
    "gbk": "我的银行卡丢了，请帮我挂失",
}


@pytest.mark.parametrize("encoding", CODE_PAGES)
@pytest.mark.parametrize("plain_lines", [0, 20_000])
def test_a_code_page_is_found_wherever_it_first_shows(encoding, plain_lines, tmp_path, caplog):
    content = b"Where is my card?\n" * plain_lines + CODE_PAGES[encoding].encode(encoding)
    assert records(tmp_path / "a.txt", content, "lines")[-1] == (CODE_PAGES[encoding], None)
    assert "--encoding" in caplog.text


def test_utf8_is_not_misled_by_what_its_text_says(tmp_path):
    lines = ['<meta charset="koi8-r">', "~{<:Ky~} and +AGEAYg-", *["Plain words."] * 9000, "Zoë"]
    assert records(tmp_path / "a.txt", "\n".join(lines).encode(), "lines") == [(line, None) for line in lines]


def test_a_byte_that_the_encoding_lacks_is_refused_with_its_offset(tmp_path):
    with pytest.raises(UserError, match=r"a\.txt is not UTF-8.*offset 150003"):
        records(tmp_path / "a.txt", "Zoë\n".encode() * 30_000 + b"caf\xe9 au lait", "lines")


def test_utf16_needs_no_mark_whatever_its_script(tmp_path):
    text = "Привет, мир! Как у тебя дела сегодня?"
    assert records(tmp_path / "a.txt", text.encode("utf-16-le"), "lines") == [(text, None)]


def test_windows_1252_may_first_show_far_into_a_line(tmp_path):
    text = "We had a look at the menu, and " * 4000 + "took the soupe à la crème in Zoë’s café."
    assert records(tmp_path / "a.txt", text.encode("cp1252"), "lines") == [(text, None)]


costs = st.lists(
    st.tuples(
        st.integers(0, 400),
        st.integers(0, 4),
        st.sampled_from([b"", *(bytes([byte]) for byte in b'\t\n ,"#[]{}:0-._\x00\xe9')]),
    ),
    max_size=4,
)


def damaged(content, changes):
    for at, length, new in changes:
        content = content[: at % (len(content) + 1)] + new + content[at % (len(content) + 1) + length :]
    return content


FUZZED = {name: text.encode() for name, text in SAMPLES.items()} | {
    "classes.json": json.dumps([{"text": a, "label": b} for a, b in PAIRS], indent=1).encode(),
    "roles.conllu": "".join(
        f"{n}\tw\t_\t_\t_\t_\t_\t_\t_\t_\t{rest}\n" for n, rest in ((1, "_\tARG0"), (2, "go.01\tV"))
    ).encode(),
}


@pytest.mark.parametrize("name", FUZZED)
@given(changes=costs)
def test_a_damaged_file_is_read_or_refused_by_name(name, changes, tmp_path_factory):
    path, message = tmp_path_factory.getbasetemp() / name, name
    try:
        records(path, damaged(FUZZED[name], changes), name.partition(".")[0])
    except UserError as error:
        message = str(error)
    assert name in message


@given(costs, st.sampled_from(["", "!!int ", "!!timestamp ", "!!bool ", "!!set ", "? [a]: "]))
def test_damaged_yaml_is_read_or_refused_by_name(changes, tag):
    text, message = (
        damaged(f"a: &x {{b: [1e-3, 50%]}}\nc: {tag}x\nd: {{<<: *x}}\n".encode(), changes),
        "recipe",
    )
    try:
        parse_yaml(text.decode("latin-1"), "recipe")
    except UserError as error:
        message = str(error)
    assert message.startswith("recipe")


@pytest.mark.parametrize("title", ["Export,2024\n", "Sentiment\n", "Text,\n"])
def test_a_title_that_looks_like_a_row_or_a_header_is_still_a_title(title, tmp_path):
    assert records(tmp_path / "a.csv", f"{title}text,label\nHi,a\n".encode(), "classes")[0][0][:2] == (
        ["Hi"],
        ["a"],
    )
    assert [piece.text for piece in read_pieces([tmp_path / "a.csv"], ReadOptions())] == ["Hi"]


def test_a_space_after_each_comma_and_an_empty_last_column_are_no_data(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, "Well" she said\n2, Yes\n')
    assert [piece.text for piece in read_pieces([tmp_path / "a.csv"], ReadOptions())] == [
        '"Well" she said',
        "Yes",
    ]
    assert records(tmp_path / "a.tsv", b"Yes\tJa\t\nNo\tNein\t\n", "pairs") == [("Yes", "Ja"), ("No", "Nein")]
    with pytest.raises(UserError, match="3 column"):
        records(tmp_path / "b.tsv", b"Yes\tJa\t\nNo\tNein\tNon\n", "pairs")


@pytest.mark.parametrize(("rest", "warns"), [(b"Go on.\tWeiter.", True), (b"dog\tHund", False)])
def test_a_first_pair_that_may_be_a_header_is_remarked_on(rest, warns, tmp_path, caplog):
    assert len(records(tmp_path / "a.tsv", b"English\tGerman\n" + rest, "pairs")) == 2
    assert ("set data.source_field=English" in caplog.text) == warns


def test_a_known_name_between_commas_makes_no_header_of_a_pair(tmp_path):
    for pairs in (
        [("x, please", "bitte x"), ("Well, no", "Nein")],
        [("Hello", "Hallo"), ("x, y and z", "x und y")],
    ):
        assert records(tmp_path / "a.tsv", "\n".join(map("\t".join, pairs)).encode(), "pairs") == pairs


def test_a_capital_accent_before_a_quote_is_still_windows_1252(tmp_path):
    assert (
        records(tmp_path / "a.txt", "She said “CAFÉ” twice.".encode("cp1252"), "lines")[0][0]
        == "She said “CAFÉ” twice."
    )


@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
@given(changes=costs)
def test_a_damaged_zip_is_read_or_refused_by_name(method, changes, tmp_path_factory):
    content, path, message = io.BytesIO(), tmp_path_factory.mktemp("zip") / "a.zip", "a.zip"
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(zipfile.ZipInfo("a.txt"), SAMPLES["tags.conll"], method)
    path.write_bytes(damaged(content.getvalue(), changes))
    try:
        find_splits(str(path))
    except UserError as error:
        message = str(error)
    assert "a.zip" in message


@functools.cache
def tokenizer_files():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.story(30).splitlines()),
        model_writer=model,
        vocab_size=45,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return {
        "codes": b"l o 9\nlo w</w> 4\n",
        "pieces": b"low 9\nlo@@ 4\nw 2\n",
        "wordpiece": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\nlow\n##er\n",
        "sentencepiece": model.getvalue(),
    }


@pytest.mark.parametrize("name", ["codes", "pieces", "wordpiece", "sentencepiece"])
@settings(max_examples=150)
@given(changes=costs)
def test_a_damaged_tokenizer_file_works_or_is_refused_by_name(name, changes, tmp_path_factory):
    folder, message = tmp_path_factory.getbasetemp(), name
    for file_name, content in tokenizer_files().items():
        (folder / file_name).write_bytes(damaged(content, changes * (file_name == name)))
    config = {"kind": name, "source": str(folder / name)}
    if name in ("codes", "pieces"):
        config = {"kind": "fastbpe", "source": str(folder / "codes"), "vocabulary": str(folder / "pieces")}
    try:
        tokenizer = train_tokenizer(TokenizerConfig(**config), [])
        tokenizer.decode(tokenizer.encode("The cat is lower.\n"))
    except UserError as error:
        message = str(error)
    assert name in message
