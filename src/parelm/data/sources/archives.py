"""A zip as a folder of data. It is unpacked once, into a temporary folder that lasts as long as the process."""

import functools
import lzma
import shutil
import zipfile
import zlib
from collections import Counter
from pathlib import Path

from parelm.core.errors import UserError
from parelm.core.files import lasting_scratch
from parelm.core.units import format_bytes
from parelm.data.readers.fields import SPLIT_WORDS
from parelm.data.readers.limits import check_expansion

_MOST_MEMBERS = 1_000_000


def data_root(data: str) -> Path:
    """What `--data` names. Of a zip that holds one folder it is that, and of MetaLWOz it is `dialogues`."""
    path = Path(data).expanduser()
    if path.suffix.lower() == ".zip" and path.is_file():
        path = _unpacked(path.resolve(), path.stat().st_mtime_ns)
        entries = list(path.iterdir())
        path = (
            entries[0]
            if len(entries) == 1 and entries[0].is_dir() and entries[0].name.lower() not in SPLIT_WORDS
            else path
        )
    is_metalwoz = (path / "dialogues").is_dir() and (path / "tasks.txt").is_file()
    return path / "dialogues" if is_metalwoz else path


@functools.cache
def _unpacked(path: Path, _changed: int) -> Path:
    folder = lasting_scratch() / path.name  # So that messages still name the zip.
    folder.mkdir()
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.filename.startswith("__MACOSX/")]
            _check(path, members, folder)
            archive.extractall(folder, members)
    except (
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
        OSError,
        EOFError,
        RuntimeError,
        ValueError,
    ) as error:
        raise UserError(f"Cannot unpack {path}: {error}. Copy it again, or unpack it yourself.") from None
    return folder


def _check(path: Path, members: list[zipfile.ZipInfo], folder: Path) -> None:
    """zipfile stops at the size that a member declares, and writes a link as a plain file."""
    if len(members) > _MOST_MEMBERS:
        raise UserError(f"{path} holds over {_MOST_MEMBERS:,} files. Unpack it yourself, if you trust it.")
    for name, count in Counter(member.filename for member in members if not member.is_dir()).most_common(1):
        if count > 1:
            raise UserError(f"{path} holds '{name}' twice. Make the zip again.")
    for member in members:
        if not (folder / member.filename.replace("\\", "/")).resolve().is_relative_to(folder):
            raise UserError(f"{path} holds '{member.filename}', which lies outside it. Make the zip again.")
    size = sum(member.file_size for member in members)
    check_expansion(path, size)
    if size > shutil.disk_usage(folder).free:
        raise UserError(f"{path} needs {format_bytes(size)} in {folder.parents[1]}. Unpack it elsewhere.")
