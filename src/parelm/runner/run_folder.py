"""A run folder: who may write to it, what in it is ours, and how far its run has got."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from parelm.core.errors import UserError, torchrun_rank
from parelm.core.files import (
    NewerFormatError,
    atomic,
    checksum,
    clear_abandoned,
    link,
    locked,
    remove,
    size_on_disk,
    with_sidecar,
)
from parelm.core.outputs import DRAFTS, LEDGER, WEIGHT_SUFFIXES, Outputs, files_in
from parelm.data.stores.prepared import HEADER as PREPARED_HEADER
from parelm.exporters.registry import EXPORTERS
from parelm.models.io.fingerprint import Fingerprint
from parelm.recipes.schema import Recipe
from parelm.report.measuring import REPORT_FORMAT
from parelm.runner.changes import Typed
from parelm.runner.run_record import INPUTS, OWN_TEXT, REPLAY_TEXT, TEACHER_FOLDER, RunRecord
from parelm.runtimes.onnx import onnx_bytes

log = logging.getLogger(__name__)

FACTS_FILE = "training.json"  # In a stage's model folder.
_LOCK = ".lock"
_EXPORTS = tuple(exporter.name_in_run for exporter in EXPORTERS.values())
_TRAINED = ("model", "stages", "checkpoints", "metrics.jsonl", "tensorboard")
_WRITTEN = ("recipe.yaml", "report.html", "dist", "Modelfile", *_EXPORTS)  # Through the ledger.
_DATA_HEADERS = ("tokenizer/tokenizer.json", "*/**/tokens.bin", "*/**/*-bounds.bin")
_CHECKPOINTS = ("stage-[0-9]*-step-[0-9]*", ".stage-[0-9]*", "blocks-[0-9][0-9][0-9]")
# What a kill can leave, in this release or an earlier one.
_LEFTOVERS = (
    DRAFTS,
    ".forgotten",
    ".twin-*",
    ".original.gguf",
    ".original.onnx*",
    ".model.onnx_data.earlier",
    "stages/.*.partial",
    "data/.*.partial",
    f"{INPUTS}/.model",
    *(f".{name}.partial" for name in ("model", "dist", *_EXPORTS)),
)


class RunFolder(RunRecord):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.data = path / "data"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.report = path / "report.json"
        self.outputs = Outputs(path)

    def stage(self, name: str) -> Path:
        return self.path / "stages" / name

    def trial(self, name: str) -> "RunFolder":
        return RunFolder(self.path / "trials" / name)

    def trials(self) -> list["RunFolder"]:
        return [RunFolder(header.parent) for header in self.path.glob("trials/*/run.json")]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other processes. It must be new, empty, or a run folder.

        If the block fails before a run has begun, the folder is left without any file of ours.
        """
        self.check_usable()
        with locked(self.path / _LOCK, self.path, "run"):
            if not self._header.exists():
                self._record_no_run()
            clear_abandoned(self.path)
            self._remove(self.path, _LEFTOVERS)
            if not self.begun:
                self._remove_tokenized_data()
            try:
                yield
            except BaseException:
                self._withdraw()
                raise

    @contextmanager
    def withdrawing(self) -> Iterator[None]:
        """As `claimed` clears up after a failure, for a block that holds the folder only now and then."""
        try:
            yield
        except BaseException:
            # Under torchrun only rank zero writes, and the others must not compete for its lock.
            if torchrun_rank() == "0" and self._header.is_file():
                with suppress(UserError), locked(self.path / _LOCK, self.path, "run"):
                    self._withdraw()
            raise

    def _withdraw(self) -> None:
        with suppress(UserError, OSError):  # The first error is the one to tell.
            # Those took long or were paid for, and serve the next command too.
            if self.begun or self.trials() or (self.path / TEACHER_FOLDER).exists():
                return
            self._remove_tokenized_data()
            for name in (INPUTS, OWN_TEXT, REPLAY_TEXT, *_WRITTEN):
                self.outputs.remove(self.path / name)
            for name in (LEDGER, self._header.name, _LOCK):
                remove(self.path / name)
            _remove_empty(self.path / "trials")

    def _remove_tokenized_data(self) -> None:
        """That of a command which ended before its run began. The user's own files and shards there stay."""
        for header in _DATA_HEADERS:
            for path in list(self.data.glob(header)):
                places = path.relative_to(self.data).parents
                if not any((self.data / place / PREPARED_HEADER).exists() for place in places):
                    remove(path.parent)
        _remove_empty(*(self.data / role for role in ("tasks", "supports", "queries")), self.data)

    @staticmethod
    def _remove(folder: Path, patterns: tuple[str, ...]) -> None:
        for path in [path for pattern in patterns for path in folder.glob(pattern)]:
            with suppress(PermissionError):  # Windows cannot delete a file that is still mapped.
                remove(path)

    def check_usable(self) -> None:
        if self.path.is_file() or (not self._header.exists() and self._holds_other_files()):
            raise UserError(
                f"{self.path} holds other files, and is no parelm run. Give a new or empty --out."
            )
        if self._header.exists() and not self.begun:  # A command was killed early, and its header stayed.
            taken = [self.path / name for name in (*_TRAINED, self.report.name, f"data/{PREPARED_HEADER}")]
            written = (file for name in _WRITTEN for file in files_in(self.path / name))
            taken += [file for file in written if not self.outputs.is_ours(file)]
            if (path := next(filter(Path.exists, taken), None)) is not None:
                raise self._in_the_way(path)

    def _in_the_way(self, path: Path) -> UserError:
        return UserError(
            f"{path} was not written by the run in {self.path}, which needs that name. Move it away, or give a "
            "new --out."
        )

    def _holds_other_files(self) -> bool:
        ours = (_LOCK, ".run.json.partial", ".DS_Store")
        return self.path.is_dir() and any(entry.name not in ours for entry in self.path.iterdir())

    @property
    def began_as_text(self) -> bool:
        return self.begun and (self.data / "train/tokens.json").is_file()

    def begin(
        self, recipe: Recipe, text: dict[str, str], files: dict[str, Fingerprint], typed: Typed | None
    ) -> None:
        """Tie the folder to this recipe and these fingerprints."""
        if (stored := self.stored_recipe()) is not None and not (self.path / LEDGER).exists():
            self._adopt_earlier_outputs(stored)
        remove(self.report)
        values = recipe.model_dump(mode="json")
        # Those first.
        values["stages"] = [{"name": None, "model": None} | stage for stage in values["stages"]]
        written = yaml.safe_dump(
            values, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110
        )
        self.outputs.write_text(self._recipe, written)
        self._record_beginning(values, text, files, typed)

    def _adopt_earlier_outputs(self, stored: Recipe) -> None:
        """A run from before 0.8 has no ledger. Its card and settings may have been edited, so they stay the user's."""
        places = [self.path / "dist", *(self.path / EXPORTERS[kind].name_in_run for kind in stored.export)]
        files = [file for place in places for part in with_sidecar(place) for file in files_in(part)]
        weights = [file for file in files if file.suffix in WEIGHT_SUFFIXES and file.stem.endswith("model")]
        with suppress(UserError, KeyError, TypeError):  # A GGUF file of another size is another tool's.
            sizes = [export["bytes"] for export in REPORT_FORMAT.read(self.report)["exports"]]
            weights = [file for file in weights if file.suffix != ".gguf" or file.stat().st_size in sizes]
        self.outputs.adopt([*weights, *files_in(self._recipe), *files_in(self.path / "report.html")])

    def restore_last_stage(self, recipe: Recipe) -> None:
        """From the run's model, so that a stage which was deleted to save room is not trained into another."""
        if self._has_model() and not (stage := self.stage(recipe.stage_names[-1])).is_dir():
            with atomic(stage) as draft:
                shutil.copytree(self.model, draft, copy_function=link)

    def end_training(self, recipe: Recipe) -> None:
        """Makes the last stage the run's model, and deletes what only training needs."""
        if not self._has_model():
            stage = self.stage(recipe.stage_names[-1])
            self._record({"trained": checksum(stage / FACTS_FILE)})
            with atomic(self.model) as draft:
                shutil.copytree(stage, draft, copy_function=link)
        if not recipe.checkpoint.outlast_the_run:
            self._remove(self.checkpoints, _CHECKPOINTS)
            self._remove(self.data, ("teacher-*-top-*",))
            _remove_empty(self.checkpoints)

    def _has_model(self) -> bool:
        """Refuses one that the user has put there, which would be exported as the run's result."""
        if not self.model.exists():
            return False
        header, facts = self._read_header(), self.model / FACTS_FILE
        is_unrecorded = "files" not in header["inputs"]
        if not (facts.is_file() and (is_unrecorded or checksum(facts) == header.get("trained"))):
            raise self._in_the_way(self.model)
        return True

    def forget_run(self) -> None:
        """Removes what an unfinished run has made, so that another can begin."""
        # The header goes last, so a command that is killed here leaves a run that resumes.
        for name in _TRAINED:
            self._discard(self.path / name)
        for name in _EXPORTS:
            self.outputs.remove(self.path / name)
        self._record_no_run()

    def forget_trials(self, trials: list["RunFolder"]) -> None:
        for trial in trials:
            self._discard(trial.path)
        _remove_empty(self.path / "trials")

    def _discard(self, path: Path) -> None:
        """It is gone at once, and whatever a kill leaves of it goes with the next command."""
        with suppress(FileNotFoundError):
            remove(path.rename(self.path / ".forgotten"))

    def has_finished(self, recipe: Recipe) -> bool:
        """Whether the exports and the report are made as this recipe wants them, and are all still there."""
        stored = self.stored_recipe()
        assert stored is not None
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
        expected = [self.model, self._recipe, self.path / "report.html"]
        expected += [self.path / report["dist"] / name for name in report.get("dist_files", ())]
        missing = [path for path in expected if not path.exists()]
        for export in report["exports"]:
            path = self.path / export["path"]
            size = onnx_bytes if export["format"] == "onnx" else size_on_disk
            if not path.exists() or (path.is_file() and size(path) < export["bytes"]):
                missing.insert(0, path)
        return missing


def _remove_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
