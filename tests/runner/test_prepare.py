import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import parelm
from parelm.core.errors import UserError
from parelm.data.stores.id_files import IdWriter, open_ids
from parelm.runner.corpus import Sources

from support import shards, tiny


@given(st.lists(st.lists(st.integers(0, 65535), max_size=20), min_size=1), st.integers(2, 30), st.slices(60))
def test_shards_read_as_one_array(tmp_path_factory, writes, size, part):
    folder, dtype, expected = tmp_path_factory.mktemp("ids"), np.dtype("<u2"), np.array(sum(writes, [7]))
    writer = IdWriter(folder, "ids", dtype, size)
    for ids in ([7], *writes):
        writer.write(ids)
    found, positions = open_ids(folder, "ids", dtype, writer.shards), np.arange(len(expected))[::-1, None]
    assert max(file.stat().st_size for file in folder.iterdir()) <= size
    assert np.array_equal(found[part], expected[part])
    assert np.array_equal(found[positions], expected[positions])


@pytest.mark.parametrize("family", ["own", "encoder_decoder"])
def test_a_run_on_prepared_shards_equals_one_on_the_text(family, text, tmp_path):
    recipe = tiny.recipe(model=tiny.OWN[family])
    data = text if family == "own" else tiny.write_pairs(tmp_path / "pairs.tsv")
    prepared = parelm.prepare(recipe, data=data, out=tmp_path / "shards", workers=3, shard_size="1kB")
    assert len(list((tmp_path / "shards/train").glob("*-0*.bin"))) > 2
    direct = parelm.train(recipe, data=data, out=tmp_path / "direct")
    run = parelm.train(recipe, {"data.workers": 2}, data=prepared, out=tmp_path / "run")
    assert tiny.same_tensors(tiny.stored_weights(run.folder), tiny.stored_weights(direct.folder))
    assert parelm.evaluate(run, prepared).loss == pytest.approx(direct.report["stages"][0]["valid"]["loss"])
    assert not (tmp_path / "run/data/train").exists()


def test_memory_does_not_grow_with_the_text_and_workers_change_no_id(tmp_path):
    def peak(copies, workers):
        (path := tmp_path / f"{copies}.txt").write_text(tiny.story() * copies, "utf-8")
        tracemalloc.start()
        out = tmp_path / f"{copies}-{workers}"
        prepared = parelm.prepare("lm", ["data.tokenizer=word"], data=path, out=out, workers=workers)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most, prepared.stores["train"].checksum

    (small, checksum), (large, _) = peak(80, 0), peak(240, 0)
    assert large < 1.3 * small
    assert peak(80, 2)[1] == checksum


def test_prepared_text_serves_a_masked_run_and_what_does_not_fit_is_refused(text, trained, tmp_path):
    prepared = parelm.prepare(
        tiny.recipe(), {"data.tokenizer.vocab_size": 300}, data=text, out=tmp_path / "shards"
    )
    run = parelm.train(tiny.recipe(model=tiny.OWN["encoder"]), data=prepared, out=tmp_path / "run")
    assert parelm.load(run).tokenizer.mask_id == 300
    parelm.train(
        tiny.recipe(model=str(run.folder), objective="masked", steps=1), data=prepared, out=tmp_path / "on"
    )
    with pytest.raises(UserError, match="another tokenizer"):
        parelm.evaluate(trained, prepared)
    with pytest.raises(UserError, match="running text, which an encoder-decoder cannot"):
        parelm.train(tiny.recipe(model=tiny.OWN["encoder_decoder"]), data=prepared, out=tmp_path / "paired")
    with pytest.raises(UserError, match="already exists"):
        parelm.prepare(data=text, out=prepared)
    (tmp_path / "shards/train/tokens.bin").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"tokens\.bin is damaged"):
        parelm.train(tiny.recipe(), data=prepared, out=tmp_path / "again")


def test_a_fault_late_in_the_text_leaves_nothing_behind(tmp_path):
    (tmp_path / "a.jsonl").write_text((json.dumps({"text": tiny.story()}) + "\n") * 40 + "{")
    (tmp_path / "valid.txt").write_text("The end.")
    with pytest.raises(UserError, match="line 41"):
        parelm.prepare("lm", ["data.tokenizer=byte"], data=tmp_path, out=tmp_path / "shards", workers=2)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("kind", "family", "record"),
    [
        ("json", "own", lambda a: {"x": [a, a + 1, a + 2, 0]}),
        ("tfrecord", "encoder", lambda a: {"x": [a, 5, a + 2], "y": [0, a + 1, 0]}),
        ("json", "electra", lambda a: {"x": [a, 5, a + 2], "y": [0, a + 1, 0]}),
        ("tfrecord", "encoder_decoder", lambda a: {"x": [a, 2, 0], "y": [1, a + 1, 2, 0, 0]}),
    ],
)
def test_each_kind_of_model_learns_from_meads_shards(kind, family, record, tmp_path):
    (tmp_path / "codes").write_text("a b 1\n")
    (tmp_path / "vocab").write_text("".join(f"{letter} 1\n" for letter in "abcdefghij"))
    data = shards.write_folder(
        tmp_path / "shards", kind, [record(6 + row % 7) for row in range(99)], (70, 9, 20)
    )
    recipe = tiny.recipe(model=tiny.OWN[family], steps=50, batch_size=14, optimizer={"lr": 0.02})
    with pytest.raises(UserError, match="Name the one that wrote them"):
        parelm.train(recipe, data=data, out=tmp_path / "run")
    words = {"kind": "fastbpe", "source": str(tmp_path / "codes"), "vocabulary": str(tmp_path / "vocab")}
    scores = parelm.train(recipe, {"data.tokenizer": words}, data=data, out=tmp_path / "run").report[
        "stages"
    ][0]["valid"]
    assert scores.get("generator_loss", scores["loss"]) < 1
    assert scores.get("chrf", 100) == 100


def test_what_appears_in_the_folder_meanwhile_stays_and_a_second_command_is_refused(
    text, tmp_path, monkeypatch
):
    out, tokenize = tmp_path / "shards", Sources.tokenize

    def meanwhile(*arguments):
        with pytest.raises(UserError, match="Another command is using"):
            parelm.prepare(tiny.recipe(), data=text, out=out)
        out.mkdir()
        (out / "notes.md").write_text("mine")
        return tokenize(*arguments)

    monkeypatch.setattr(Sources, "tokenize", meanwhile)
    assert len(parelm.prepare(tiny.recipe(), data=text, out=out).stores["train"]) > 1000
    assert (out / "notes.md").read_text() == "mine"
    assert [path.name for path in tmp_path.iterdir()] == ["shards"]
