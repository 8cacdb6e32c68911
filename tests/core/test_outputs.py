import pytest

from parelm.core.errors import UserError
from parelm.core.outputs import HASH_COMMENT, Outputs, write_signed


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".outputs.json")
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def write(folder, files):
    with Outputs(folder).writing(folder / "dist") as draft:
        for name, text in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_text(text)


def test_our_files_are_replaced_or_go_and_the_users_stay(tmp_path, caplog):
    write(tmp_path, {"card": "1", "config": "1", "old/graph": "1", "edited": "1"})
    for name in ("card", "edited", "notes", "license"):
        (tmp_path / "dist" / name).write_text("theirs")
    write(tmp_path, {"card": "2", "config": "2", "license": "2"})
    theirs = {f"dist/{name}": "theirs" for name in ("card", "edited", "notes", "license")}
    assert contents(tmp_path) == theirs | {"dist/config": "2"}
    assert not (tmp_path / "dist/old").exists()
    assert "card" in caplog.text
    Outputs(tmp_path).remove(tmp_path / "dist")
    assert contents(tmp_path) == theirs


def test_other_weights_are_refused_before_anything_changes_and_a_cut_copy_is_replaced(tmp_path):
    write(tmp_path, {"a.gguf": "weights", "card": "1"})
    (tmp_path / "dist/a.gguf").write_text("theirs")
    with pytest.raises(UserError, match=r"a\.gguf.*Move it away"):
        write(tmp_path, {"a.gguf": "weights", "card": "2"})
    assert contents(tmp_path) == {"dist/a.gguf": "theirs", "dist/card": "1"}
    (tmp_path / "dist/a.gguf").write_text("wei")
    write(tmp_path, {"a.gguf": "weights"})
    assert contents(tmp_path) == {"dist/a.gguf": "weights"}


def test_a_graphs_data_file_comes_and_goes_with_it_and_outlasts_a_failure(tmp_path):
    def export(*names, fails=False):
        with Outputs(tmp_path).writing(tmp_path / "a.onnx") as draft:
            for name in names:
                draft.with_name(name).write_text(f"{len(names)}{fails}")
            if fails:
                raise KeyboardInterrupt

    export("a.onnx", "a.onnx_data")
    with pytest.raises(KeyboardInterrupt):
        export("a.onnx", "a.onnx_data", fails=True)
    assert contents(tmp_path) == {"a.onnx": "2False", "a.onnx_data": "2False"}
    export("a.onnx")
    assert contents(tmp_path) == {"a.onnx": "1False"}


def test_a_signed_text_is_replaced_only_while_it_is_unedited(tmp_path):
    path = tmp_path / "Modelfile"
    assert write_signed(path, "FROM é\r\n", HASH_COMMENT)
    assert write_signed(path, "FROM b\n", HASH_COMMENT)
    ours = path.read_bytes()
    assert ours.startswith(b"FROM b\n")
    for edited in (ours + b"SYSTEM x\n", b"SYSTEM x\n" + ours, b"\xff", b""):
        path.write_bytes(edited)
        assert not write_signed(path, "FROM c\n", HASH_COMMENT)
        assert path.read_bytes() == edited
