"""Opens whatever a user calls a model: a model folder, a run folder, a Hugging Face model or an adapter."""

import os
from contextlib import suppress
from pathlib import Path

from parelm.core.errors import UserError
from parelm.core.files import StrPath, read_json
from parelm.data.batch import TaskName
from parelm.data.labeled.scheme import comes_from_checkpoint, scheme_of
from parelm.data.tokenizers.base import Tokenizer
from parelm.models.base import MODELS
from parelm.models.hf import (
    HuggingFaceModel,
    task_of,
)
from parelm.models.io.adapter_folder import (
    adapter_in,
    base_of,
    check_base,
    header_of,
    lies_beside_weights,
    own_tokenizer,
    say_it_is_applied,
)
from parelm.models.io.fine_tuned.adapted import adapted_checkpoint
from parelm.models.io.fine_tuned.checkpoint import (
    Checkpoint,
    checkpoint_of,
    checkpoint_tokenizer,
    load_checkpoint,
)
from parelm.models.io.folder import MODEL_FORMAT, WEIGHTS_FILE, Bundle, read_folder
from parelm.models.io.hub import HUB_NAME, pretrained_settings, weight_files
from parelm.models.io.peft_folder import ADAPTER_CONFIG, read_adapter, weights_file
from parelm.models.io.pretrained import Holding, load_pretrained
from parelm.models.io.pretrained_tokenizer import pretrained_tokenizer
from parelm.models.io.weight_store import read_whole
from parelm.models.record import record_of, tuning_of
from parelm.models.surgery.adapters import apply_adapter, can_be_held, rows_needed, under_names_of
from parelm.models.surgery.vocabulary import grow_vocabulary
from parelm.models.weights import count_parameters

LAZY_ABOVE = 1e9  # Bytes. A smaller model is held whole, as it then decodes several times faster.


def load_bundle(source: StrPath, as_body: bool = False, fine_tuned: bool = True) -> Bundle:
    """The body of a task model needs no head of its own. An adapter is merged into its base.

    A checkpoint with the head of some task is loaded with that, unless it is `as_body` or not `fine_tuned`.
    """
    fine_tuned = fine_tuned and not as_body
    if (adapter := adapter_in(source)) is None:
        return _load_plain(source, as_body, fine_tuned=fine_tuned)
    with base_of(adapter) as base:
        if fine_tuned and (checkpoint := _checkpoint_of(base, adapter)) is not None:
            return load_checkpoint(base, checkpoint)
        return _with_adapter(_load_plain(base, as_body), adapter, base, merge=True)


def load_for_run(source: StrPath, tokenizer: Tokenizer, as_body: bool = False) -> Bundle:
    """A run whose `tokenizer` is for another task than a checkpoint's gets its language model, or its body."""
    if comes_from_checkpoint(tokenizer) and load_task(source) == scheme_of(tokenizer).layout:
        return load_bundle(source)
    return load_bundle(source, as_body, fine_tuned=False)


def load_frozen(source: StrPath, loaded_base: Bundle | None = None) -> Bundle:
    """For a model that only runs, or gets adapters: in its stored precision, and with its own adapter unmerged.

    `loaded_base` is what this gave for the adapter's base, and is changed.
    """
    if (adapter := adapter_in(source)) is None:
        bundle = _load_plain(source, holding="frozen")
        record = record_of(bundle.model)
        if isinstance(bundle.model, HuggingFaceModel) and not (record.masks or record.quantized):
            tuning_of(bundle.model).base = os.fspath(source)
        return bundle
    if lies_beside_weights(adapter):
        return load_bundle(source, fine_tuned=False)
    with base_of(adapter) as base:
        bundle = loaded_base or load_frozen(base)
        if not (
            isinstance(bundle.model, HuggingFaceModel)
            and can_be_held(under_names_of(bundle.model, read_adapter(adapter), adapter), bundle.model)
        ):
            return load_bundle(source, fine_tuned=False)
        return _with_adapter(bundle, adapter, base, merge=False)


def load_lazily(source: StrPath, fine_tuned: bool = True, will_run: bool = True) -> Bundle:
    """For a model that only runs, or is quantized a block at a time. Its matrices stay in their files.

    An adapter, and any model but a causal one that transformers has a class for, is loaded as `load_bundle` does.
    Unless it `will_run`, the checks that read every weight are left out.
    """
    if adapter_in(source) is not None:
        return load_bundle(source, fine_tuned=fine_tuned)
    return _load_plain(source, holding="lazy", fine_tuned=fine_tuned, will_run=will_run)


def load_to_read(source: StrPath, room: float | None = None, fine_tuned: bool = True) -> Bundle:
    """For a model that will not change: lazily if as float32 it takes more bytes than `room`."""
    bundle = load_lazily(source, fine_tuned)
    fits = 4 * count_parameters(bundle.model) <= (LAZY_ABOVE if room is None else room)
    if fits:
        read_whole(bundle.model)
    return bundle


def _load_plain(
    source: StrPath,
    as_body: bool = False,
    holding: Holding = "float32",
    fine_tuned: bool = False,
    will_run: bool = True,
) -> Bundle:
    folder = own_folder(source)
    if fine_tuned and (checkpoint := _checkpoint_of(source)) is not None:
        return load_checkpoint(os.fspath(source), checkpoint)
    if folder is None:
        return load_pretrained(os.fspath(source), as_body, holding, will_run)
    return read_folder(folder, lazily=holding == "lazy")


def _with_adapter(bundle: Bundle, source: str, base: str, merge: bool) -> Bundle:
    model, header = bundle.model, header_of(source)
    if not isinstance(model, HuggingFaceModel) or record_of(model).masks or record_of(model).quantized:
        raise UserError(
            f"The base of {source} is {base}, which is no plain Hugging Face model. Name the original."
        )
    tokenizer = own_tokenizer(source, base) or bundle.tokenizer
    adapter = under_names_of(model, read_adapter(source), source)
    rows = rows_needed(adapter, model, tokenizer, bundle.tokenizer, source)
    if rows != len(model.input_table().weight):
        grow_vocabulary(model, tokenizer.vocab_size, rows)
    model.vocab_size = tokenizer.vocab_size
    check_base(model, list(adapter.factors), source, base)
    apply_adapter(adapter, model, source, merge)
    tuning_of(model).adapter = source
    say_it_is_applied(source, base)
    context = header.get("context")
    return Bundle(model, tokenizer, context if isinstance(context, int) else bundle.context)


def load_tokenizer(source: StrPath, task: TaskName | None = None) -> Tokenizer:
    """That of a checkpoint which is fine-tuned for `task` comes with its scheme."""
    if (adapter := adapter_in(source)) is not None:
        with base_of(adapter) as base:
            checkpoint = None if task is None else _supported_checkpoint(base, adapter)
            if checkpoint is not None and checkpoint.task == task:
                return checkpoint_tokenizer(base, checkpoint)
            return own_tokenizer(adapter, base) or load_tokenizer(base)
    folder = own_folder(source)
    if folder is not None:
        return Tokenizer.load(folder)
    checkpoint = None if task is None else _supported_checkpoint(source)
    if checkpoint is not None and checkpoint.task == task:
        return checkpoint_tokenizer(os.fspath(source), checkpoint)
    return pretrained_tokenizer(os.fspath(source))


def _checkpoint_of(source: StrPath, adapter: str | None = None) -> Checkpoint | None:
    """With an `adapter`, `source` is its base."""
    if own_folder(source) is not None:
        return None
    return (
        checkpoint_of(os.fspath(source))
        if adapter is None
        else adapted_checkpoint(adapter, os.fspath(source))
    )


def _supported_checkpoint(source: StrPath, adapter: str | None = None) -> Checkpoint | None:
    """Any other may still be a recipe's language model or body. Opening it by itself says what is wrong."""
    with suppress(UserError):
        return _checkpoint_of(source, adapter)
    return None


def load_task(source: StrPath, fine_tuned: bool = True) -> TaskName:
    """Without loading any weights."""
    if (adapter := adapter_in(source)) is not None:
        with base_of(adapter) as base:
            checkpoint = _supported_checkpoint(base, adapter) if fine_tuned else None
            return load_task(base, fine_tuned=False) if checkpoint is None else checkpoint.task
    folder = own_folder(source)
    if folder is None:
        checkpoint = _supported_checkpoint(source) if fine_tuned else None
        return task_of(pretrained_settings(os.fspath(source))) if checkpoint is None else checkpoint.task
    try:
        return MODELS.parse_stored(MODEL_FORMAT.read(folder / "config.json")["model"]).task()
    except (KeyError, ValueError):
        return read_folder(folder).model.task  # Which says what is wrong.


def weight_bytes(source: StrPath) -> int:
    """The size of a model's weight files, at whatever precision they are stored. An adapter needs its base's too."""
    if (adapter := adapter_in(source)) is not None:
        with base_of(adapter) as base:
            return weight_bytes(base) + weights_file(adapter).stat().st_size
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
    if (path / ADAPTER_CONFIG).is_file():
        return None
    if not (path / "config.json").is_file():
        raise UserError(f"{path} has no config.json. Give a model folder, a run folder or a hub name.")
    return path if read_json(path / "config.json").get("format") == MODEL_FORMAT.name else None
