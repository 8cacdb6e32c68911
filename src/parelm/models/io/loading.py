"""Opens whatever a user calls a model: a model folder, a run folder, or a Hugging Face name or folder."""

import os
from pathlib import Path

from parelm.core.errors import UserError
from parelm.core.files import StrPath, read_json
from parelm.data.batch import Task
from parelm.data.tokenizers.base import Tokenizer
from parelm.models.base import MODELS
from parelm.models.hf import (
    task_of,
)
from parelm.models.io.folder import MODEL_FORMAT, WEIGHTS_FILE, Bundle, read_folder
from parelm.models.io.hub import HUB_NAME, pretrained_settings, weight_files
from parelm.models.io.pretrained import load_pretrained, refuse_adapter
from parelm.models.io.pretrained_tokenizer import pretrained_tokenizer


def load_bundle(source: StrPath, as_body: bool = False) -> Bundle:
    """The body of a task model needs no head of its own."""
    folder = own_folder(source)
    return load_pretrained(os.fspath(source), as_body) if folder is None else read_folder(folder)


def load_tokenizer(source: StrPath) -> Tokenizer:
    folder = own_folder(source)
    return pretrained_tokenizer(os.fspath(source)) if folder is None else Tokenizer.load(folder)


def load_task(source: StrPath) -> Task:
    """Without loading any weights."""
    folder = own_folder(source)
    if folder is None:
        return task_of(pretrained_settings(os.fspath(source)))
    try:
        return MODELS.parse_stored(MODEL_FORMAT.read(folder / "config.json")["model"]).task()
    except (KeyError, ValueError):
        return read_folder(folder).model.task  # Which says what is wrong.


def weight_bytes(source: StrPath) -> int:
    """The size of a model's weight files, at whatever precision they are stored."""
    folder = own_folder(source)
    if folder is not None:
        return (folder / WEIGHTS_FILE).stat().st_size
    files = weight_files(os.fspath(source))
    return sum(file.stat().st_size for file in files)


def own_folder(source: StrPath) -> Path | None:
    """The parelm model folder that `source` stands for, or None if it is transformers' to load."""
    path = Path(source).expanduser()
    if path.is_file():
        raise UserError(f"{path} is a file, and this needs a model folder, a run folder or a hub name.")
    if not path.is_dir():
        if not HUB_NAME.fullmatch(os.fspath(source)) or (path.parent != Path() and path.parent.is_dir()):
            raise UserError(f"No model at {source}. Give a model folder, a run folder or a hub name.")
        return None
    if (path / "run.json").is_file():
        if not (path / "model").is_dir():
            raise UserError(f"The run in {path} has not finished. Run its command again to resume it.")
        return path / "model"
    if not (path / "config.json").is_file():
        refuse_adapter(str(path))
        raise UserError(f"{path} has no config.json. Give a model folder, a run folder or a hub name.")
    return path if read_json(path / "config.json").get("format") == MODEL_FORMAT.name else None
