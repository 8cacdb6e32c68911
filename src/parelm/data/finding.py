"""Which files `--data` means, and which split each one's name puts it in."""

import glob
import logging
import re
from pathlib import Path

from parelm.core.errors import UserError
from parelm.data.decoding import content_suffix
from parelm.data.documents import RECORD_SUFFIXES, TABLE_SUFFIXES

log = logging.getLogger(__name__)

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".xml", ".raw", ".tokens")
_DATA_SUFFIXES = (*_TEXT_SUFFIXES, *RECORD_SUFFIXES, *TABLE_SUFFIXES)
_PAPERWORK = re.compile(r"(readme|licen[cs]e)\b", re.IGNORECASE)
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    "test": "test",
}


def list_files(data: str) -> list[Path]:
    path = Path(data).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return _data_files_in(path)
    matched = [Path(name) for name in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if found := _outside_runs([file for file in matched if file.is_file()]):
        return found
    raise UserError(f"No data at {data}. Give a file, a folder or a quoted glob.")


def _is_run_header(path: Path) -> bool:
    return path.is_file() and b'"parelm-run"' in path.read_bytes()[:100]


def _outside_runs(files: list[Path]) -> list[Path]:
    """A run folder may lie among the data, and its logs are no text to learn from."""
    folders = {folder for file in files for folder in file.parents}
    runs = {folder for folder in folders if _is_run_header(folder / "run.json")}
    return [file for file in files if runs.isdisjoint(file.parents)]


def _data_files_in(folder: Path) -> list[Path]:
    def is_visible(file: Path) -> bool:
        return file.is_file() and not any(part.startswith(".") for part in file.relative_to(folder).parts)

    files = _outside_runs(sorted(filter(is_visible, folder.rglob("*"))))
    found = [
        file for file in files if content_suffix(file) in _DATA_SUFFIXES and not _PAPERWORK.match(file.name)
    ]
    if not found:
        raise UserError(
            f"{folder} holds no file that ends in {', '.join(_DATA_SUFFIXES)}. "
            f"To read other files as text, give a glob such as '{folder}/**/*.py'."
        )
    if skipped := sorted(set(files) - set(found)):
        log.warning("Not reading %d file(s) in %s, such as %s", len(skipped), folder, skipped[0].name)
    return found


def _words_of(file: Path) -> tuple[str, ...]:
    """The name without its extension and its shard numbers."""
    stem = re.sub(r"\.[a-z]+(\.(gz|bz2|xz))?$", "", file.name.lower())
    return tuple(re.findall(r"[^\W\d_]+", re.sub(r"\d+-of-\d+", "", stem)))


def _split_named_by(file: Path, root: Path, all_names: set[tuple[str, ...]]) -> str:
    """By a folder, by the name's last word, or by a word in which it differs from a file of another split."""
    folders = file.relative_to(root).parts[:-1] if file.is_relative_to(root) else ()
    words = _words_of(file)
    for word in (*map(str.lower, folders), *words[-1:]):
        if word in _SPLIT_WORDS:
            return _SPLIT_WORDS[word]
    for at, word in enumerate(words):
        if word in _SPLIT_WORDS:
            if any(
                (*words[:at], other, *words[at + 1 :]) in all_names for other in _SPLIT_WORDS if other != word
            ):
                return _SPLIT_WORDS[word]
            if _SPLIT_WORDS[word] != "train":
                log.warning("%s counts as training text. If it is not, name it with --valid or --test", file)
    return "train"


def files_by_split(data: str) -> dict[str, list[Path]]:
    files, root = list_files(data), Path(data).expanduser()
    if root.is_file():
        return {"train": files}
    while glob.has_magic(str(root)) and not root.is_dir():
        root = root.parent
    names, groups = set(map(_words_of, files)), dict[str, list[Path]]()
    for file in files:
        groups.setdefault(_split_named_by(file, root, names), []).append(file)
    return groups
