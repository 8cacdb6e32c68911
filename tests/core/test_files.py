import pytest

from parelm.core.errors import UserError
from parelm.core.files import StoredFormat, atomic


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


def test_a_folder_replaces_a_folder_whole(tmp_path):
    for name in ("first", "second"):
        with atomic(tmp_path / "folder") as draft:
            draft.mkdir()
            (draft / name).touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["folder", "second"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    StoredFormat("thing", 2).write(tmp_path / "a.json", {"x": 1})
    assert StoredFormat("thing", 3).read(tmp_path / "a.json")["x"] == 1
    with pytest.raises(UserError, match=r"thing format 2.*Upgrade"):
        StoredFormat("thing", 1).read(tmp_path / "a.json")
