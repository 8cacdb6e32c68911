"""A run folder: who may write to it, and whether a command resumes the run in it."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from parelm import __version__
from parelm.core.errors import UserError
from parelm.core.files import (
    NewerFormatError,
    StoredFormat,
    atomic,
    checksum,
    link,
    locked,
    remove,
    shell_line,
    size_on_disk,
    write_text,
)
from parelm.core.outputs import Outputs
from parelm.exporters.registry import EXPORTERS
from parelm.recipes.loading import load_recipe
from parelm.recipes.schema import Recipe
from parelm.report.measuring import REPORT_FORMAT
from parelm.runtimes.onnx import data_file, onnx_bytes

log = logging.getLogger(__name__)

RUN_FORMAT = StoredFormat("parelm-run", 1)
FACTS_FILE = "training.json"  # In a stage's model folder.
_LOCK = ".lock"
_SMALL_FILE = 1 << 20  # Bytes. Weights, which are larger, have a fingerprint of their own.
_DATA_HEADERS = ("tokenizer/tokenizer.json", "*/**/tokens.bin", "*/**/*-bounds.bin")
# These change neither what is trained nor the data that it is trained on.
_FREE_TO_CHANGE: Any = {
    "device": True,
    "parallel": True,
    "activation_checkpointing": True,
    "compile": True,
    "checkpoint": True,
    "logging": True,
    "callbacks": True,
    "export": True,
    "report": True,
    "budget": {"size"},
    "data": {"path", "valid", "test", "replay", "held_out_tasks", "workers"},
}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.data = path / "data"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.report = path / "report.json"
        self.outputs = Outputs(path)
        self._header = path / "run.json"
        self._recipe = path / "recipe.yaml"

    def command(self, *overrides: str) -> str:
        """The one that resumes this run, whichever began it."""
        return shell_line("parelm", "train", self._recipe, *overrides, "--out", self.path)

    def stage(self, name: str) -> Path:
        return self.path / "stages" / name

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other processes. It must be new, empty, or a run folder."""
        self.check_usable()
        with locked(self.path / _LOCK, self.path, "run"):
            if not self._header.exists():
                RUN_FORMAT.write(self._header, {"inputs": None})
            if not self.begun:
                self._remove_tokenized_data()
            yield

    def _remove_tokenized_data(self) -> None:
        """That of a command which was refused before it trained. The user's own files there stay."""
        for header in _DATA_HEADERS:
            for path in list(self.data.glob(header)):
                remove(path.parent)

    def check_usable(self) -> None:
        if self.path.is_file() or (not self._header.exists() and self._holds_other_files()):
            raise UserError(
                f"{self.path} holds other files, and is no parelm run. Give a new or empty --out."
            )

    def _holds_other_files(self) -> bool:
        ours = (_LOCK, ".run.json.partial", ".DS_Store")
        return self.path.is_dir() and any(entry.name not in ours for entry in self.path.iterdir())

    @property
    def begun(self) -> bool:
        return self._inputs() is not None

    def _inputs(self) -> dict[str, dict[str, str]] | None:
        with RUN_FORMAT.reading(self._header, "Restore it from a copy, or give a new --out.") as header:
            inputs = header["inputs"]
            return (
                None if inputs is None else {sort: dict(inputs[sort].items()) for sort in ("text", "model")}
            )

    @property
    def began_as_text(self) -> bool:
        return self._header.is_file() and self.begun and (self.data / "train/tokens.json").is_file()

    @property
    def began_before_0_7(self) -> bool:
        """That release changed how some data is read. Such a run goes on as it began."""
        return self._header.is_file() and self.begun and "begun_by" not in RUN_FORMAT.read(self._header)

    def stored_recipe(self) -> Recipe | None:
        """That of the run which has begun here, if one has."""
        return load_recipe(self._recipe) if self._header.is_file() and self.begun else None

    def repeated(self, recipe: Recipe, typed: dict[str, Any] | None) -> Recipe:
        """The stored recipe if the command that began the run is typed again, whatever defaults have changed since.

        What is free to change comes from `recipe`.
        """
        stored = self.stored_recipe()
        if stored is None or typed is None:
            return recipe
        if "typed" in (header := RUN_FORMAT.read(self._header)):
            is_same = header["typed"] == _recorded(typed)
        else:  # Before 0.8 a run kept no record of that, so what the recipe states stands for it.
            stated = recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE, exclude_unset=True)
            # The default of `choices` is the one that has changed since.
            is_same = _contains(stored.model_dump(mode="json"), stated) and all(
                ".choices" in change.split()[0] for change in _changes(stored, recipe)
            )
        if not is_same:
            return recipe
        changes = {key: getattr(recipe, key) for key, free in _FREE_TO_CHANGE.items() if free is True}
        for key, free in _FREE_TO_CHANGE.items():
            if free is not True and (old := getattr(stored, key)) and (new := getattr(recipe, key)):
                changes[key] = old.model_copy(update={name: getattr(new, name) for name in free})
        return stored.model_copy(update=changes)

    def forget_run(self) -> None:
        """Removes what an unfinished run has made, so that another can begin."""
        stored = self.stored_recipe()
        exports = [self.path / EXPORTERS[kind].name_in_run for kind in stored.export] if stored else []
        # Each is gone at once and the header goes last, so a command that is killed here leaves a run that resumes.
        remove(forgotten := self.path / ".forgotten")
        for path in (self.model, self.path / "stages", self.checkpoints, *exports, *map(data_file, exports)):
            with suppress(FileNotFoundError):
                path.rename(forgotten)
            remove(forgotten)
        RUN_FORMAT.write(self._header, {"inputs": None})

    def begin(
        self, recipe: Recipe, text: dict[str, str], models: dict[str, str], typed: dict[str, Any] | None
    ) -> None:
        """Tie the folder to this recipe, and to the fingerprints of its data and outside models."""
        remove(self.report)
        values = recipe.model_dump(mode="json")
        # Those first.
        values["stages"] = [{"name": None, "model": None} | stage for stage in values["stages"]]
        style: dict[str, Any] = {
            "sort_keys": False,
            "allow_unicode": True,
            "default_flow_style": None,
            "width": 110,
        }
        write_text(self._recipe, yaml.safe_dump(values, **style))
        header = RUN_FORMAT.read(self._header)
        if not self.begun:
            header |= {"begun_by": __version__, "typed": typed and _recorded(typed)}
        RUN_FORMAT.write(self._header, header | {"inputs": {"text": text, "model": models}})

    def restore_last_stage(self, recipe: Recipe) -> None:
        """From the run's model, so that a stage which was deleted to save room is not trained into another."""
        if self.model.is_dir() and not (stage := self.stage(recipe.stage_names[-1])).is_dir():
            with atomic(stage) as draft:
                shutil.copytree(self.model, draft, copy_function=link)

    def check_recipe(self, recipe: Recipe) -> None:
        # Parsed again, so that keys added by later releases take their defaults on both sides.
        if changes := _changes(load_recipe(self._recipe), recipe):
            raise UserError(
                f"{self.path} holds a run of another recipe: {'; '.join(changes[:3])}. "
                f"Give a new --out, or resume that run with: {self.command()}"
            )

    def has_finished(self, recipe: Recipe) -> bool:
        """Whether the exports and the report are made as this recipe wants them, and are all still there."""
        stored = load_recipe(self._recipe)
        if (stored.export, stored.report) != (recipe.export, recipe.report) or not self.report.is_file():
            return False
        try:
            missing = self._missing_outputs(REPORT_FORMAT.read(self.report))
        except NewerFormatError:
            raise
        except (UserError, KeyError, TypeError):
            missing = [self.report]
        if missing:
            log.warning(
                "%s is missing or damaged, so the run's exports and report are made again", missing[0]
            )
        if missing and (lost := [name for name in recipe.stage_names[:-1] if not self.stage(name).is_dir()]):
            log.warning("The stage '%s' is gone too, and is trained again for the report", lost[0])
        return not missing

    def _missing_outputs(self, report: dict[str, Any]) -> list[Path]:
        expected = [self.model, self.path / "report.html"]
        expected += [self.path / report["dist"] / name for name in report.get("dist_files", ())]
        missing = [path for path in expected if not path.exists()]
        for export in report["exports"]:
            path = self.path / export["path"]
            size = onnx_bytes if export["format"] == "onnx" else size_on_disk
            if not path.exists() or (path.is_file() and size(path) < export["bytes"]):
                missing.insert(0, path)
        return missing

    def check_inputs(self, inputs: dict[str, str], of: str) -> None:
        """Compare the fingerprints of one sort of input, `text` or `model`, with those at the beginning."""
        known = (self._inputs() or {})[of]
        for name in sorted(known.keys() | inputs.keys()):
            if known.get(name) != inputs.get(name):
                raise UserError(
                    f"The {of} '{name}' has changed since the run in {self.path} began. "
                    "Restore it, or give a new --out."
                )


def _recorded(typed: dict[str, Any]) -> dict[str, Any]:
    """As JSON values, without the keys that are free to change."""

    def is_free(key: str) -> bool:
        first, second = (*key.split("."), "")[:2]
        free = _FREE_TO_CHANGE.get(first, ())
        return free is True or second in free

    kept = {key: value for key, value in typed.items() if not is_free(key)}
    return _with_checksums(json.loads(json.dumps(kept, default=str)))


def _with_checksums(value: Any) -> Any:
    """A small file that a recipe names, such as a pruning schedule, counts by its content too."""
    if isinstance(value, dict):
        return {key: _with_checksums(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_with_checksums, value))
    with suppress(OSError, ValueError, RuntimeError):
        if isinstance(value, str) and (path := Path(value).expanduser()).is_file():
            return [value, checksum(path) if path.stat().st_size < _SMALL_FILE else None]
    return value


def _contains(whole: Any, part: Any) -> bool:
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(key in whole and _contains(whole[key], value) for key, value in part.items())
    if isinstance(whole, list) and isinstance(part, list):
        return len(whole) == len(part) and all(map(_contains, whole, part))
    return bool(whole == part)


def _changes(old: Recipe, new: Recipe) -> list[str]:
    return list(_differences(*(one.model_dump(mode="json", exclude=_FREE_TO_CHANGE) for one in (old, new))))


def _differences(old: Any, new: Any, place: str = "") -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in old:
            yield from _differences(old[key], new[key], f"{place}.{key}".lstrip("."))
    elif old != new:
        yield f"{place} was {str(old)[:60]} and is now {str(new)[:60]}"
