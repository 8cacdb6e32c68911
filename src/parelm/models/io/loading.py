"""Opens whatever a user calls a model: a model folder, a run folder, or a Hugging Face name or folder."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from parelm.core.errors import UserError
from parelm.core.files import StrPath, read_json
from parelm.core.trust import TRUST_REMEDY, trusts_remote_code
from parelm.data.batch import Task
from parelm.data.tokenizers.base import Tokenizer
from parelm.models.base import MODELS
from parelm.models.hf import (
    HuggingFaceModel,
    auto_class,
    note_the_codes_home,
    quiet_transformers,
    task_of,
)
from parelm.models.io.folder import MODEL_FORMAT, Bundle, read_folder

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LONGEST_DEFAULT_CONTEXT = 1024
_TOKENIZER_SETTINGS = ("eos_token", "bos_token", "unk_token", "pad_token", "mask_token", "chat_template")


def load_bundle(source: StrPath, as_body: bool = False) -> Bundle:
    """The body of a task model needs no head of its own."""
    folder = own_folder(source)
    return _load_pretrained(os.fspath(source), as_body) if folder is None else read_folder(folder)


def load_tokenizer(source: StrPath) -> Tokenizer:
    folder = own_folder(source)
    return _pretrained_tokenizer(os.fspath(source)) if folder is None else Tokenizer.load(folder)


def load_task(source: StrPath) -> Task:
    """Without loading any weights."""
    folder = own_folder(source)
    if folder is None:
        return task_of(_pretrained_settings(os.fspath(source)))
    try:
        return MODELS.parse_stored(MODEL_FORMAT.read(folder / "config.json")["model"]).task()
    except (KeyError, ValueError):
        return read_folder(folder).model.task  # Which says what is wrong.


def weight_bytes(source: StrPath) -> int:
    """The size of a model's weight files, at whatever precision they are stored."""
    folder = own_folder(source)
    if folder is None:
        folder = Path(quiet_transformers().utils.cached_file(os.fspath(source), "config.json")).parent
    files = list(folder.glob("model*.safetensors")) or list(folder.glob("pytorch_model*.bin"))
    return sum(file.stat().st_size for file in files)


def own_folder(source: StrPath) -> Path | None:
    """The parelm model folder that `source` stands for, or None if it is transformers' to load."""
    path = Path(source).expanduser()
    if path.is_file():
        raise UserError(f"{path} is a file, and this needs a model folder, a run folder or a hub name.")
    if not path.is_dir():
        if not _HUB_NAME.fullmatch(os.fspath(source)) or (path.parent != Path() and path.parent.is_dir()):
            raise UserError(f"No model at {source}. Give a model folder, a run folder or a hub name.")
        return None
    if (path / "run.json").is_file():
        if not (path / "model").is_dir():
            raise UserError(f"The run in {path} has not finished. Run its command again to resume it.")
        return path / "model"
    if not (path / "config.json").is_file():
        raise UserError(f"{path} has no config.json. Give a model folder, a run folder or a hub name.")
    return path if read_json(path / "config.json").get("format") == MODEL_FORMAT.name else None


@contextmanager
def _explaining_failures(source: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # The hub client, its HTTP library and transformers each have their own.
        if "trust_remote_code" in str(error):
            raise UserError(f"{source} needs Python code of its own to load. {TRUST_REMEDY}") from None
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        remedy = (
            "Check its files" if Path(source).is_dir() else "Check the name and the network, or give a folder"
        )
        raise UserError(f"Cannot load '{source}' with transformers: {reason}\n{remedy}.") from None


def _pretrained_settings(source: str) -> dict[str, Any]:
    with _explaining_failures(source):
        return (
            quiet_transformers()
            .AutoConfig.from_pretrained(source, trust_remote_code=trusts_remote_code())
            .to_dict()
        )


def _pretrained_tokenizer(source: str) -> Tokenizer:
    with _explaining_failures(source):
        loaded = quiet_transformers().AutoTokenizer.from_pretrained(
            source, trust_remote_code=trusts_remote_code()
        )
    named = {key: getattr(loaded, key, None) for key in _TOKENIZER_SETTINGS}
    if named["eos_token"] is None:  # As in BERT.
        named |= {"eos_token": loaded.sep_token, "bos_token": loaded.cls_token}
    backend = getattr(loaded, "backend_tokenizer", None)
    if backend is None or named["eos_token"] is None or backend.get_vocab_size(with_added_tokens=False) < 3:
        raise UserError(
            f"{source} has no usable tokenizer. It needs a tokenizer.json, and an end-of-text token."
        )
    settings: dict[str, Any] = {key: value for key, value in named.items() if isinstance(value, str)}
    if task_of(config := _pretrained_settings(source)) == "seq2seq":
        start = config.get("decoder_start_token_id") or config.get("pad_token_id") or 0
        usual = {"target_begin": backend.id_to_token(start)}
        settings["pairs"] = usual | loaded.init_kwargs.get("pairs", {})  # An export of ours has its own.
    return Tokenizer(backend, settings)


def _load_pretrained(source: str, as_body: bool) -> Bundle:
    tokenizer, task = _pretrained_tokenizer(source), task_of(_pretrained_settings(source))
    with _explaining_failures(source), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # A head that is missing starts the same each time.
        network, loading = auto_class(task).from_pretrained(
            source, dtype=torch.float32, trust_remote_code=trusts_remote_code(), output_loading_info=True
        )
    if missing := sorted(loading["missing_keys"]):
        if task != "masked" or any(name.startswith(f"{network.base_model_prefix}.") for name in missing):
            raise UserError(f"{source} has no weights for {missing[0]}. Give a complete language model.")
        if not as_body:
            log.warning(
                "%s has no head for masked tokens, so it gets a new one, which needs training", source
            )
    note_the_codes_home(network, str(Path(source).resolve()) if Path(source).is_dir() else source)
    model = HuggingFaceModel(network, tokenizer.vocab_size)
    model.check_against_network(source)
    context = min(model.max_context or _LONGEST_DEFAULT_CONTEXT, _LONGEST_DEFAULT_CONTEXT)
    return Bundle(model.eval(), tokenizer, context)
