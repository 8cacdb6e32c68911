import pytest

from parelm.core.errors import UserError
from parelm.core.files import StoredFormat, atomic, new_output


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


def test_a_newer_format_is_refused_by_name(tmp_path):
    StoredFormat("thing", 2).write(tmp_path / "a.json", {"x": 1})
    assert StoredFormat("thing", 3).read(tmp_path / "a.json")["x"] == 1
    with pytest.raises(UserError, match=r"thing format 2.*Upgrade"):
        StoredFormat("thing", 1).read(tmp_path / "a.json")
