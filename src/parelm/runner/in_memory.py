"""Models and data that a program holds in memory. They are saved as files, which is all that the rest reads."""

import copy
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError, torchrun_rank
from parelm.core.files import checksum, scratch_folder
from parelm.core.outputs import files_in
from parelm.data.readers.fields import SPLIT_WORDS
from parelm.models.io.adapter_folder import write_rebased
from parelm.models.io.folder import Bundle
from parelm.models.io.hub import HUB_NAME
from parelm.runner.run_folder import RunFolder
from parelm.runner.run_record import INPUTS


def is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def name_of(model: Any) -> str:
    """The last part of its path or hub name."""
    model = model[0] if isinstance(model, tuple) else model
    source = os.fspath(model) if is_path(model) else getattr(model, "name_or_path", "")
    return (source and Path(source).expanduser().resolve().name) or "model"


class Saved:
    """Gives a path for each input. Those that are paths already stay as they are."""

    def __init__(self, run: RunFolder | None, scratch: Path, scope: ExitStack) -> None:
        self._run, self._scratch, self._scope = run, scratch, scope

    def model(self, model: Any, tokenizer: Any = None, name: str = "model") -> Any:
        if isinstance(model, tuple) and len(model) == 2 and tokenizer is None:
            model, tokenizer = model
        if tokenizer is not None and (model is None or is_path(model) or isinstance(model, Bundle)):
            raise UserError("`tokenizer` goes with a transformers or peft model in memory. Leave it out.")
        if model is None or is_path(model):
            return model
        return self._saved(name, lambda folder: _save_model(model, tokenizer, folder))

    def on_base(self, model: Any, base: Any) -> Any:
        """An adapter that names `base`, if one is given."""
        if base is None:
            return model
        if not (is_path(model) and is_path(base)):
            raise UserError("`base` is a folder or a hub name, and goes with an adapter that is one too.")
        rebased = self._saved("adapter", lambda folder: write_rebased(model, os.fspath(base), folder))
        self._scope.enter_context(_spoken_of_as(os.fspath(model), rebased))
        return rebased

    def data(self, data: Any, name: str = "data") -> Any:
        if data is None or is_path(data):
            return data
        if not isinstance(data, Mapping):
            return self._saved(f"{name}.jsonl", lambda file: _save_records(data, name, file))
        if not data or data.keys() - SPLIT_WORDS.keys():
            raise UserError(
                f"`{name}` is a mapping with the keys {list(data)}. Give its rows, or name its splits train, "
                "validation and test."
            )
        return self._saved(name, lambda folder: _save_splits(data, name, folder))

    def _saved(self, name: str, save: Callable[[Path], None]) -> Path:
        """A run keeps its inputs, since it can be resumed only from the same."""
        if (run := self._run) is None:
            save(self._scratch / name)
            return self._scratch / name
        kept = run.path / INPUTS / name
        with run.claimed():
            if not (run.begun and kept.exists()):
                with run.outputs.writing(kept, must_replace=True) as draft:
                    save(draft)
                return kept
            with scratch_folder(run.path) as scratch:
                save(scratch / name)
                if _checksums(scratch / name) != _checksums(kept):
                    raise UserError(
                        f"The {kept.stem} is not what the run in {run.path} began with. Give a new `out`."
                    )
        return kept


@contextmanager
def saving(out: Path | None = None) -> Iterator[Saved]:
    """Into the run folder `out`, or else into a folder that lasts as long as the block.

    If the block fails before a run has begun there, what it saved is deleted.
    """
    # The other ranks are sent rank zero's paths, and must not compete for its folder.
    run = None if out is None or torchrun_rank() != "0" else RunFolder(out)
    with (
        scratch_folder() as scratch,
        nullcontext() if run is None else run.withdrawing(),
        ExitStack() as scope,
    ):
        yield Saved(run, scratch, scope)


@contextmanager
def _spoken_of_as(name: str, stand_in: Path) -> Iterator[None]:
    """Warnings and refusals name what the user gave, and not a copy that they have never seen."""

    def renamed(text: str) -> str:
        return text.replace(str(stand_in.resolve()), name).replace(str(stand_in), name)

    def rename(record: logging.LogRecord) -> bool:
        record.msg, record.args = renamed(record.getMessage()), ()
        return True

    logging.getLogger("parelm").addFilter(rename)
    try:
        yield
    except UserError as error:
        error.args = (renamed(str(error)),)
        raise
    finally:
        logging.getLogger("parelm").removeFilter(rename)


def _checksums(path: Path) -> dict[Path, str]:
    return {file.relative_to(path): checksum(file) for file in files_in(path)}


def _save_splits(data: Mapping[str, Any], name: str, folder: Path) -> None:
    folder.mkdir()
    for split, records in data.items():
        if (file := folder / f"{SPLIT_WORDS[split]}.jsonl").exists():
            raise UserError(
                f"`{name}` has '{split}' and another key for the same split. Join them, or drop one."
            )
        _save_records(records, f"{name}['{split}']", file)


def _save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    if isinstance(model, Bundle):
        model.save(folder)
        return
    if not hasattr(model, "save_pretrained"):
        raise UserError(
            f"A {type(model).__name__} is no model that parelm can read. Give a name, a folder, or a transformers, "
            "peft or sentence-transformers model."
        )
    if hasattr(model, "model_card_data_class"):
        # sentence-transformers brings its tokenizer.
        model.save_pretrained(str(folder), create_model_card=False)
        return
    if not hasattr(tokenizer, "save_pretrained"):
        raise UserError("A model in memory needs its transformers tokenizer. Give it as `tokenizer`.")
    if hasattr(model, "merge_and_unload"):
        model = copy.deepcopy(model).merge_and_unload()
    elif getattr(model, "_hf_peft_config_loaded", False):
        raise UserError(
            "This model has an adapter that would be saved without it. Load it with peft.PeftModel."
        )
    settings = copy.deepcopy(vars(model.config))
    try:
        model.save_pretrained(folder)
    finally:  # Saving writes to the config.
        vars(model.config).clear()
        vars(model.config).update(settings)
    tokenizer.save_pretrained(folder)
    if HUB_NAME.fullmatch(source := model.name_or_path) and not Path(source).exists():
        (folder / "README.md").write_text(f"---\nbase_model: {source}\n---\n", encoding="utf-8")


def _save_records(records: Any, name: str, file: Path) -> None:
    if hasattr(records, "itertuples"):  # A data frame's items are the names of its columns.
        records = records.astype(object).where(records.notna(), None).to_dict("records")
    if not isinstance(records, Iterable) or isinstance(records, bytes | str):
        raise UserError(f"`{name}` is a {type(records).__name__}. Give a path, or some strings or records.")
    features, count = getattr(records, "features", None) or {}, 0
    with file.open("w", encoding="utf-8") as lines:
        for count, item in enumerate(records, start=1):
            record = _record(item, f"Item {count} of `{name}`", is_first=count == 1)
            named = {key: _with_label_names(value, features.get(key)) for key, value in record.items()}
            try:
                lines.write(json.dumps(named, default=lambda value: value.tolist()) + "\n")
            except (AttributeError, TypeError) as error:
                raise UserError(
                    f"Item {count} of `{name}` has a value that is no text or number. Drop its field."
                ) from error
    if not count:
        raise UserError(f"`{name}` is empty. If it is an iterator, it may have been used up.")


def _record(item: Any, place: str, is_first: bool) -> Mapping[str, Any]:
    if isinstance(item, os.PathLike) or (is_first and isinstance(item, str) and os.path.isfile(item)):  # noqa: PTH113
        raise UserError(
            f"{place} is the name of a file, and would be read as a text. Give a folder or a glob."
        )
    if isinstance(item, str):
        return {"text": item}
    if isinstance(item, Mapping):
        return item
    if isinstance(item, list) and item and all(isinstance(message, Mapping) for message in item):
        return {"messages": item}
    raise UserError(
        f"{place} is a {type(item).__name__}. Give a string, a dict of fields or a list of messages."
    )


def _with_label_names(value: Any, feature: Any) -> Any:
    """A `datasets.Dataset` holds classes by number, with -1 for none."""
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_with_label_names(part, feature.feature) for part in value]
    if isinstance(value, int) and hasattr(feature, "int2str"):
        return None if value < 0 else feature.int2str(value)
    return value
