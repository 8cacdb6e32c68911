import pytest

from parelm.core.errors import UserError
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.finding import files_by_split
from parelm.data.sources.splits import find_scoring_split, find_splits


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"The text of {name}. " * 5)


def names(splits):
    return {split: [file.name for file in found.files] for split, found in splits.items()}


def test_names_give_the_splits(tmp_path):
    make(
        tmp_path,
        "train-01.txt",
        "more.md",
        "wiki.valid.raw",
        "test/a.txt",
        "README.md",
        ".hidden.txt",
        "a.png",
    )
    expected = {"train": ["more.md", "train-01.txt"], "valid": ["wiki.valid.raw"], "test": ["a.txt"]}
    assert names(find_splits(str(tmp_path))) == expected
    assert find_scoring_split(str(tmp_path)).files == (tmp_path / "test/a.txt",)


def test_a_word_that_only_contains_a_split_name_is_training_text(tmp_path):
    make(tmp_path, "contest.txt", "test_driven_design.txt", "dev.txt")
    assert names(find_splits(f"{tmp_path}/*.txt"))["train"] == ["contest.txt", "test_driven_design.txt"]


def test_files_named_outright_are_never_trained_on(tmp_path):
    make(tmp_path, "a.txt", "b.txt", "c.txt")
    splits = find_splits(str(tmp_path), valid=str(tmp_path / "b.txt"), test=str(tmp_path / "c.txt"))
    assert names(splits) == {"train": ["a.txt"], "valid": ["b.txt"], "test": ["c.txt"]}


def test_the_end_is_held_out(tmp_path):
    make(tmp_path, "a.txt", "b.txt")
    whole = (tmp_path / "a.txt").read_text() + (tmp_path / "b.txt").read_text()
    train, valid = (
        "".join(p.text for p in split.pieces()) for split in find_splits(str(tmp_path), hold_out=0.1).values()
    )
    assert (train + valid, len(valid)) == (whole, len(whole) // 10)


def test_a_fingerprint_follows_content_and_not_place(tmp_path):
    for name, content in {"a.txt": "same text", "b.txt": "same text", "c.txt": "some text"}.items():
        (tmp_path / name).write_text(content)
    a, b, c = (find_splits(str(tmp_path / f"{name}.txt"))["train"].fingerprint() for name in "abc")
    assert a == b != c


def test_missing_and_empty_data_are_refused(tmp_path):
    with pytest.raises(UserError, match="No data at"):
        find_splits(str(tmp_path / "nothing"))
    with pytest.raises(UserError, match="holds no shards and no file"):
        find_splits(str(tmp_path))
    (tmp_path / "a.txt").touch()
    with pytest.raises(UserError, match="holds no text"):
        find_splits(str(tmp_path))


def test_a_split_word_counts_anywhere_if_a_sibling_differs_in_it_alone(tmp_path, caplog):
    make(tmp_path, "train_data.en.txt", "dev_data.en.txt", "test_data.en.txt", "test_notes.txt")
    expected = {
        "valid": ["dev_data.en.txt"],
        "test": ["test_data.en.txt"],
        "train": ["test_notes.txt", "train_data.en.txt"],
    }
    assert names(find_splits(str(tmp_path))) == expected
    assert "test_notes.txt counts as training text" in caplog.text


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("eval.csv", "valid"),
        ("Evaluation.jsonl", "valid"),
        ("eval_set/a.csv", "valid"),
        ("eval_tickets_may.csv", "valid"),
        ("tickets-development.txt", "valid"),
        ("holdout.csv", "test"),
        ("Hold-Out.csv", "test"),
        ("held_out/a.txt", "test"),
        ("TestSet.csv", "test"),
        ("test_data.txt", "test"),
        ("testing.txt", "test"),
    ],
)
def test_the_usual_names_of_held_out_files_are_known(name, split, tmp_path):
    make(tmp_path, "train.txt", name)
    assert files_by_split(str(tmp_path)) == {"train": [tmp_path / "train.txt"], split: [tmp_path / name]}


def test_eval_is_the_test_beside_a_validation_file_and_a_title_names_no_split(tmp_path):
    make(tmp_path, "child_development.txt", "dev.txt", "eval.txt")
    expected = {"train": ["child_development.txt"], "valid": ["dev.txt"], "test": ["eval.txt"]}
    assert names(find_splits(str(tmp_path))) == expected
    earlier = find_splits(str(tmp_path), options=ReadOptions().under_rules(1))
    assert names(earlier) == {"train": ["child_development.txt", "eval.txt"], "valid": ["dev.txt"]}
