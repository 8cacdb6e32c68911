"""run.json: what a run began with, and whether a later command is the same one."""

import json
from pathlib import Path
from typing import Any

from parelm import __version__
from parelm.core.errors import UserError
from parelm.core.files import StoredFormat, shell_line
from parelm.data.readers.options import READING_RULES
from parelm.models.io.fingerprint import Fingerprint
from parelm.recipes.loading import load_recipe
from parelm.recipes.schema import Recipe
from parelm.runner import changes
from parelm.runner.changes import Typed

RUN_FORMAT = StoredFormat("parelm-run", 2)
INPUTS, OWN_TEXT, REPLAY_TEXT = "inputs", "written.jsonl", "replay.jsonl"  # What a run reads from itself.
TEACHER_FOLDER = "teacher"
_REMEDY = "Restore it from a copy, or give a new --out."


class ChangedInputError(UserError):
    """The data or a model is not what the run began with."""


class RunRecord:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._header = path / "run.json"
        self._recipe = path / "recipe.yaml"

    def command(self, *overrides: str) -> str:
        """The one that resumes this run, whichever began it."""
        return shell_line("parelm", "train", self._recipe, *overrides, "--out", self.path)

    def _read_header(self) -> dict[str, Any]:
        """Empty unless a run has begun."""
        if not self._header.is_file():
            return {}
        with RUN_FORMAT.reading(self._header, _REMEDY) as header:
            if (inputs := header["inputs"]) is None:
                return {}
            # Converting each part shows any damage here, where it is explained.
            for sort in ("text", "model"):
                inputs[sort] = dict(inputs[sort].items())
            if "files" in inputs:
                inputs["files"] = {name: dict(files.items()) for name, files in inputs["files"].items()}
            for key, kind in (("typed", dict), ("recipe", dict), ("reading_rules", int), ("folder", str)):
                if header.get(key) is not None:
                    header[key] = kind(header[key])
            return self._relocated(header, header.get("folder"))

    def _relocated(self, values: dict[str, Any], earlier: str | None) -> dict[str, Any]:
        """A run that has been moved finds the inputs that it holds in its new place."""
        if earlier in (None, str(here := self.path.resolve())):
            return values
        text = json.dumps(values)
        for name in (INPUTS, OWN_TEXT, REPLAY_TEXT):
            old, new = (json.dumps(str(Path(folder, name)))[:-1] for folder in (str(earlier), here))
            text = text.replace(old, new)
        return json.loads(text)

    @property
    def begun(self) -> bool:
        return bool(self._read_header())

    @property
    def reading_rules(self) -> int:
        """A run goes on finding and splitting its data as it began to."""
        if not (header := self._read_header()):
            return READING_RULES
        return header.get("reading_rules") or int("begun_by" in header)

    @property
    def file_fingerprints(self) -> dict[str, Fingerprint] | None:
        """Of the models and files that the recipe names. A run from before 0.8 has `weight_fingerprints` instead."""
        return self._read_header()["inputs"].get("files")

    @property
    def weight_fingerprints(self) -> dict[str, str]:
        return self._read_header()["inputs"]["model"]

    def stored_recipe(self) -> Recipe | None:
        """That of the run which has begun here, if one has. recipe.yaml is the user's copy, and may be edited."""
        header = self._read_header()
        return load_recipe(header.get("recipe") or self._recipe) if header else None

    def repeated(self, recipe: Recipe, typed: Typed | None) -> Recipe:
        """The stored recipe if the command that began the run is typed again, whatever defaults have changed since.

        What is free to change comes from `recipe`.
        """
        stored, header = self.stored_recipe(), self._read_header()
        if stored is None or typed is None:
            return recipe
        values = recipe.model_dump(mode="json")
        if (moved := self._relocated(values, header.get("folder"))) != values:
            recipe = load_recipe(moved)
        if "typed" in header:
            is_same = header["typed"] == changes.recorded(typed)
        else:
            is_same = changes.states_the_same(stored, recipe, typed)
        return changes.with_free_keys(stored, recipe) if is_same else recipe

    def check_recipe(self, recipe: Recipe, typed: Typed | None) -> None:
        # The stored one is parsed again, so that keys added by later releases take their defaults on both sides.
        stored, before = self.stored_recipe(), self._read_header().get("typed")
        if stored is not None and (found := changes.recipe_changes(stored, recipe)):
            flags = changes.typed_changes(before, typed) if before and typed else []
            raise UserError(
                f"{self.path} holds a run of another recipe: {'; '.join((flags or found)[:3])}. "
                f"Give a new --out, or resume that run with: {self.command()}"
            )

    def check_text(self, recipe: Recipe, fingerprints: dict[str, str]) -> None:
        known, stored = self._read_header()["inputs"]["text"], self.stored_recipe()
        assert stored is not None
        for name in sorted(known.keys() | fingerprints.keys()):
            if known.get(name) != fingerprints.get(name):
                raise self.changed(f"The text '{name}'", *changes.data_changes(stored, recipe))

    def changed(self, subject: str, *flags: str) -> ChangedInputError:
        details = f": {'; '.join(flags)}" if flags else ""
        return ChangedInputError(
            f"{subject} has changed since the run in {self.path} began{details}. Restore it, or give a new --out."
        )

    def _record_no_run(self) -> None:
        RUN_FORMAT.write(self._header, {"inputs": None})

    def _record_beginning(
        self, recipe: dict[str, Any], text: dict[str, str], files: dict[str, Fingerprint], typed: Typed | None
    ) -> None:
        """A run that has begun keeps the fingerprints that it has."""
        first = {
            "begun_by": __version__,
            "reading_rules": READING_RULES,
            "typed": typed and changes.recorded(typed),
            "inputs": {"text": text, "model": {}, "files": files},
        }
        self._record({"recipe": recipe} if self.begun else first | {"recipe": recipe})

    def _record(self, entries: dict[str, Any]) -> None:
        RUN_FORMAT.write(self._header, self._read_header() | entries | {"folder": str(self.path.resolve())})
