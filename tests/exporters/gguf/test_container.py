"""Our reader and writer of whole GGUF files agree with llama.cpp's Python library."""

import pytest
import torch

import parelm
from parelm.core.errors import UserError
from parelm.formats.gguf_file import read_gguf, shards_of

from support import gguf_files, tiny


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return parelm.export(tiny.bundle("llama"), tmp_path_factory.mktemp("source") / "a.gguf").path


@pytest.mark.parametrize("options", [{}, {"alignment": 256}, {"split_max_tensors": 8}])
def test_a_file_is_written_again_whole_and_as_one(options, source, tmp_path):
    odd = {"odd": torch.arange(3.0), "stack": torch.randn(2, 3, 32).bfloat16()}
    given = gguf_files.rewritten(source, tmp_path / "given.gguf", lambda tensors: odd | tensors, **options)
    file = read_gguf(shards_of(given)[-1])
    file.write_with(file.entries, again := tmp_path / "again.gguf")
    assert len(shards_of(given)) == (3 if "split_max_tensors" in options else 1)
    assert again.stat().st_size == file.size_with(file.entries)
    wanted = {name: tensor.float() for name, tensor in odd.items()} | gguf_files.values(source)
    assert tiny.same_tensors(gguf_files.values(again), wanted)
    kept = {key: value for key, value in gguf_files.metadata(given).items() if not key.startswith("split.")}
    assert gguf_files.metadata(again) == kept


@pytest.mark.parametrize("kept", [0, 3, 30, 2000, -100])
def test_a_file_that_is_cut_short_is_refused(kept, source, tmp_path):
    cut = gguf_files.rewritten(source, tmp_path / "cut.gguf")
    cut.write_bytes(cut.read_bytes()[:kept])
    with pytest.raises(UserError, match="not a whole GGUF file"):
        read_gguf(cut)


def test_a_split_file_needs_all_its_parts(source, tmp_path):
    first = gguf_files.rewritten(source, tmp_path / "a.gguf", split_max_tensors=8)
    shards_of(first)[1].unlink()
    with pytest.raises(UserError, match=r"No file at .*a-00002-of-00003"):
        read_gguf(first)
    with pytest.raises(UserError, match="part of a split file"):
        read_gguf(first.rename(tmp_path / "renamed.gguf"))
