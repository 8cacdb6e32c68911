"""Tells from a run's data whose answers it is scored against, so that agreement is never called accuracy."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError
from parelm.core.files import StoredFormat
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.rows import PLAIN_ROW_SUFFIXES, read_rows

TEACHER_FORMAT = StoredFormat("parelm-teacher", 1)
HEADER, ANSWERS = "job.json", "answers.jsonl"
LABELER = "model_labeled_by"  # The field of a row that names the teacher, or is null for the user's own.


def provenance(train: str | None, held_out: dict[str, str | None], options: ReadOptions) -> dict[str, Any]:
    """A report's `teacher` and `model_labeled`. A split with no file of its own was held out from `train`."""
    labeler = labeler_of(train, options)
    labelers = {name: labeler_of(path, options) if path else labeler for name, path in held_out.items()}
    if (name := labeler or next(filter(None, labelers.values()), None)) is None:
        return {}
    teacher, folder = {"name": name}, Path(train or "").parent
    with suppress(UserError, KeyError):
        summary = TEACHER_FORMAT.read(folder / HEADER)["summary"]
        # Its score is of no use beside a score on other examples.
        same = [name for name, path in held_out.items() if path and Path(path) == folder / f"{name}.jsonl"]
        teacher |= {key: summary[key] for key in ("answered", "written", "left_out", *same) if key in summary}
    return {"teacher": teacher, "model_labeled": {split: name for split, name in labelers.items() if name}}


def labeler_of(path: str | None, options: ReadOptions) -> str | None:
    if path is None or not Path(path).is_file() or Path(path).suffix.lower() not in PLAIN_ROW_SUFFIXES:
        return None
    with suppress(UserError):  # A finished run no longer needs its data.
        for _, row in read_rows(Path(path), ReadOptions(encoding=options.encoding), ("text", LABELER)):
            if not isinstance(row, dict) or LABELER not in row:
                break
            if row[LABELER]:
                return str(row[LABELER])
    return None
