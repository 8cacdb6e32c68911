import hashlib
import os

import pytest

from parelm.core import files
from parelm.core.errors import UserError
from parelm.core.files import StoredFormat, atomic, kept_checksum, new_output, scratch_folder


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    target = tmp_path / "file"
    target.write_text("old")

    def write_half():
        with atomic(target) as draft:
            draft.write_text("half")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_half()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def write_folder(draft, text="ours"):
    (draft / "part").mkdir(parents=True)
    (draft / "part" / "ids").write_text(text)


def test_a_folder_written_again_keeps_what_others_put_in_it(tmp_path):
    for text in ("first", "second"):
        with atomic(tmp_path / "out") as draft:
            write_folder(draft, text)
        (tmp_path / "out" / "part" / f"note-{text}").write_text("theirs")
    assert contents(tmp_path) == {
        "out/part/ids": "second",
        "out/part/note-first": "theirs",
        "out/part/note-second": "theirs",
    }


def test_a_file_that_appears_in_an_output_folder_stays(tmp_path):
    with new_output(tmp_path / "out") as draft:
        write_folder(draft)
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "notes").write_text("theirs")
    assert contents(tmp_path) == {"out/part/ids": "ours", "out/notes": "theirs"}


@pytest.mark.parametrize("in_the_way", ["out", "out/part"])
def test_an_output_whose_name_was_taken_meanwhile_is_kept_beside_it(in_the_way, tmp_path):
    def write():
        with new_output(tmp_path / "out") as draft:
            write_folder(draft)
            (tmp_path / in_the_way).parent.mkdir(exist_ok=True)
            (tmp_path / in_the_way).write_text("theirs")

    with pytest.raises(UserError, match=r"appeared while.*out-1"):
        write()
    assert contents(tmp_path) == {"out-1/part/ids": "ours", in_the_way: "theirs"}


def test_a_second_writer_is_refused_and_spoils_nothing(tmp_path):
    with new_output(tmp_path / "out") as draft:
        write_folder(draft)
        for _ in range(2):
            with pytest.raises(UserError, match="Another command is using"), new_output(tmp_path / "out"):
                pass
    assert contents(tmp_path) == {"out/part/ids": "ours"}


def die_within(block, write):
    """In a fork, which ends as a kill does: at once, with nothing cleared up."""
    if not (child := os.fork()):
        try:
            with block as draft:
                write(draft)
                os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_the_next_output_in_a_folder_clears_what_killed_commands_left_and_no_more(tmp_path):
    def write_graph(draft):
        (tmp_path / "a.onnx_data").write_text("large")
        draft.write_text("graph")

    theirs = {".other.lock": "7", "b.onnx_data": "theirs", ".b.partial": "theirs"}
    with scratch_folder(tmp_path) as living:
        write_folder(living)
        die_within(new_output(tmp_path / "a.onnx"), write_graph)
        assert (tmp_path / "a.onnx_data").exists()
        die_within(scratch_folder(tmp_path), write_folder)
        assert len(list(tmp_path.glob(".parelm-*/part"))) == 2
        for name, text in theirs.items():
            (tmp_path / name).write_text(text)
        with new_output(tmp_path / "c") as draft:
            draft.write_text("new")
        assert contents(living) == {"part/ids": "ours"}
    with pytest.raises(UserError, match=r"b\.onnx_data already exists"), new_output(tmp_path / "b.onnx"):
        pass
    assert contents(tmp_path) == theirs | {"c": "new"}


def test_a_large_file_is_read_once_until_it_changes_even_behind_its_time(tmp_path, monkeypatch):
    reads, real = [], files.checksum
    monkeypatch.setattr(files, "_REMEMBERED_ABOVE", 0)
    monkeypatch.setattr(files, "_CLOCK_TICK_SECONDS", -1)
    monkeypatch.setattr(files, "checksum", lambda path: reads.append(path) or real(path))
    (path := tmp_path / "weights").write_bytes(b"old")
    assert kept_checksum(path) == kept_checksum(path) == hashlib.sha256(b"old").hexdigest()
    assert len(reads) == 1
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"new")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert kept_checksum(path) == hashlib.sha256(b"new").hexdigest()


def test_a_newer_format_is_refused_by_name(tmp_path):
    StoredFormat("thing", 2).write(tmp_path / "a.json", {"x": 1})
    assert StoredFormat("thing", 3).read(tmp_path / "a.json")["x"] == 1
    with pytest.raises(UserError, match=r"thing format 2.*Upgrade"):
        StoredFormat("thing", 1).read(tmp_path / "a.json")
