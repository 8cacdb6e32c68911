"""Which files `--data` means."""

import glob
import itertools
import os
import re
from pathlib import Path

from parelm.core.errors import UserError, warn_once
from parelm.data.chat.schemas import TOOLS_FILE
from parelm.data.readers.columnar import without_dataset_paperwork
from parelm.data.readers.decoding import content_suffix
from parelm.data.readers.options import ReadOptions
from parelm.data.readers.prose import TEXT_SUFFIXES
from parelm.data.readers.rows import ORIGINAL_SUFFIXES, PLAIN_ROW_SUFFIXES, ROW_SUFFIXES
from parelm.data.sources.archives import data_root
from parelm.data.sources.companions import further_data
from parelm.data.sources.naming import grouped_by_split, names_a_split
from parelm.data.task_spec import is_labeled, layout_for

_DATA_SUFFIXES = (*TEXT_SUFFIXES, *ROW_SUFFIXES)
_SHARD = re.compile(r".*(-\d+\.json|\.tfrecord)(\.\w+)?(?<!\.index)", re.IGNORECASE)
_BESIDE_SHARDS = re.compile(r"md(-\d+)?\.yml|vocabs\.json|.*\.index")
_LITTER = ("._", "~$")  # What macOS and an open Excel leave beside a file.
_SHOWN = 5
_HEADERS = ("run.json", "prepared.json")
_PAPERWORK = re.compile(r"(readme|licen[cs]e)\b", re.IGNORECASE)
_ONLY_PAPERWORK = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)  # Not even worth a warning.


def list_files(data: str, options: ReadOptions | None = None, every_kind: bool = False) -> list[Path]:
    """Of a folder, the kinds of file that the layout prefers, or `every_kind` that it can read."""
    path = data_root(data)
    if path.is_file():
        return [path]
    if path.is_dir():
        return _data_files_in(path, options or ReadOptions(), every_kind)
    matched = [Path(name) for name in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if found := without_dataset_paperwork(_outside_runs([file for file in matched if file.is_file()])):
        entered = {folder for file in matched for folder in file.parents}
        others = [entry for entry in matched if not entry.is_file() and entry not in entered]
        _name_what_is_left_out(others, data, "It takes files alone. For those in folders too, use ** in it")
        return found
    raise UserError(f"No data at {data}. Give a file, a folder or a quoted glob.")


def _name_what_is_left_out(paths: list[Path], place: Path | str, remedy: str) -> None:
    """One of each kind comes first."""
    of_each_kind = {content_suffix(path): path for path in reversed(paths)}
    shown = list(dict.fromkeys([*sorted(of_each_kind.values()), *paths]))[: max(_SHOWN, len(of_each_kind))]
    names = ", ".join(str(path.relative_to(place) if path.is_relative_to(place) else path) for path in shown)
    if paths:
        more = f" and {len(paths) - len(shown):,} more" if len(paths) > len(shown) else ""
        warn_once(f"Not reading {names}{more} in {place}. {remedy}")


def _visible_files(folder: Path) -> list[Path]:
    files, links, hidden = list[Path](), list[Path](), list[Path]()

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Make it readable, or give a glob.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        links += [path for name in folders if (path := Path(parent, name)).is_symlink()]
        for path in (Path(parent, name) for name in names if not name.startswith(_LITTER)):
            (hidden if path.name.startswith(".") else files if path.is_file() else links).append(path)
    _name_what_is_left_out(
        sorted(links), folder, "Links to folders are not followed, and a broken link has no data"
    )
    hidden = sorted(path for path in hidden if content_suffix(path) in _DATA_SUFFIXES)
    _name_what_is_left_out(hidden, folder, "To read a hidden file, take the dot off its name")
    return sorted(files)


def require_data(data: str) -> None:
    """Before a slow model is loaded, which is what tells how the data is to be read."""
    if not Path(data).expanduser().exists():
        list_files(data)


def _is_our_header(path: Path) -> bool:
    return path.is_file() and b'"parelm-' in path.read_bytes()[:100]


def _outside_runs(files: list[Path]) -> list[Path]:
    """A run or prepared shards may lie among the data, and their files are no text to learn from."""
    folders = {folder for file in files for folder in file.parents}
    runs = {folder for folder in folders if any(_is_our_header(folder / name) for name in _HEADERS)}
    return [file for file in files if runs.isdisjoint(file.parents)]


def _shards_or_json(files: list[Path], surely_shards: bool, options: ReadOptions) -> list[Path]:
    """Beside `train.json`, a `part-1.json` is no shard."""
    shards = [file for file in files if _SHARD.fullmatch(file.name)]
    every_json = [file for file in files if content_suffix(file) == ".json"]
    named = any(names_a_split(file, options) for file in every_json if file not in shards)
    return shards if surely_shards or (shards and not named) else every_json


def _preferred_suffixes(layout: str | None) -> tuple[tuple[str, ...], ...]:
    """The kinds of file that a folder is searched for, until one is found."""
    if is_labeled(layout):
        return layout_for(layout).suffixes
    if layout == "chats":
        return PLAIN_ROW_SUFFIXES, ORIGINAL_SUFFIXES, (".json",)
    return (*TEXT_SUFFIXES, *PLAIN_ROW_SUFFIXES), ORIGINAL_SUFFIXES


def _of_first_kind(
    files: list[Path], choices: tuple[tuple[str, ...], ...], options: ReadOptions, every_kind: bool
) -> list[Path]:
    if every_kind:
        sure = tuple(
            suffix for suffix in itertools.chain(*choices) if suffix not in (*ORIGINAL_SUFFIXES, ".json")
        )
        choices = (sure, *choices) if options.reader is None else choices
    for kinds in choices:
        if found := [file for file in files if not kinds or content_suffix(file) in kinds]:
            if options.reader is not None or options.before_0_8 or {".csv", ".xlsx"}.isdisjoint(kinds):
                return found
            return sorted([*found, *further_data(found, sorted(set(files) - set(found)), options)])
    return []


def _data_files_in(folder: Path, options: ReadOptions, every_kind: bool) -> list[Path]:
    files = without_dataset_paperwork(_outside_runs(_visible_files(folder)))
    if options.layout == "chats" and options.orders_arguments and len(files) > 1:
        files = [file for file in files if file.name != TOOLS_FILE]  # The reader of conversations finds it.
    reader, others = options.reader, [file for file in files if not _ONLY_PAPERWORK.fullmatch(file.name)]
    files = [file for file in files if not _PAPERWORK.match(file.name)]
    choices = _preferred_suffixes(options.layout) if reader is None else (reader.suffixes,)
    if options.before_0_8 and reader is None:
        files = [file for file in files if content_suffix(file) != ".jl"]
    found = _of_first_kind(files, choices, options, every_kind)
    surely_shards = any(file.name == "md.yml" or content_suffix(file) == ".tfrecord" for file in files)
    if (surely_shards or not found) and reader is None:
        files = [file for file in files if not _BESIDE_SHARDS.fullmatch(file.name)]
        others = [file for file in others if not _BESIDE_SHARDS.fullmatch(file.name)]
        found = _shards_or_json(files, surely_shards, options) or found
    if not found:
        only = f", only such as {others[0].name}" if others else ""
        raise UserError(
            f"{folder} holds no shards and no file that ends in {', '.join(itertools.chain(*choices))}{only}. "
            f"To read other files as text, give a glob such as '{folder}/**/*.py'."
        )
    skipped = sorted(file for file in set(others) - set(found) if file.name != TOOLS_FILE)
    _name_what_is_left_out(skipped, folder, "To read such files, give a glob that matches them")
    return found


def files_by_split(data: str, options: ReadOptions | None = None) -> dict[str, list[Path]]:
    files, root = list_files(data, options), data_root(data)
    if root.is_file():
        return {"train": files}
    while glob.has_magic(str(root)) and not root.is_dir():
        root = root.parent
    return grouped_by_split(files, root, options or ReadOptions())
