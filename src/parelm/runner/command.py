"""What the command that makes a run knows beyond its recipe."""

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from parelm.core.files import StrPath
from parelm.data.batch import TaskName
from parelm.data.tokenizers.base import Tokenizer
from parelm.exporters.gguf.source import SourceGguf
from parelm.models.io.folder import Bundle
from parelm.models.io.loading import load_lazily, load_tokenizer
from parelm.models.io.weight_store import reads_on_demand
from parelm.report.measuring import Check
from parelm.training.callbacks import Callback


class Originals:
    """Opens each model from outside a run once, if its weights can stay in their files.

    Every caller gets a copy of its own, which takes no memory. Any other model is loaded for each caller, since
    keeping a second would double the memory.
    """

    def __init__(self) -> None:
        self._opened: dict[str, Bundle] = {}
        self._matched: dict[tuple[str, str], SourceGguf] = {}

    def has(self, source: StrPath) -> bool:
        return os.fspath(source) in self._opened

    def tokenizer(self, source: StrPath, task: TaskName | None = None) -> Tokenizer:
        return self._opened[os.fspath(source)].tokenizer if self.has(source) else load_tokenizer(source, task)

    def open(self, source: StrPath, fine_tuned: bool = True) -> Bundle:
        """As `load_lazily`."""
        if not self.has(source):
            bundle = load_lazily(source, fine_tuned)
            if not reads_on_demand(bundle.model):
                return bundle
            self._opened[os.fspath(source)] = bundle
        bundle = self._opened[os.fspath(source)]
        return replace(bundle, model=copy.deepcopy(bundle.model))

    def source_gguf(self, file: str, model: str) -> SourceGguf:
        """Matching it with the model reads both whole, so that too is done once."""
        if (file, model) not in self._matched:
            self._matched[file, model] = SourceGguf.of(Path(file).expanduser(), self.open(model))
        return self._matched[file, model]


@dataclass(frozen=True)
class Command:
    typed: dict[str, Any] | None = None  # What the user gave. With the same again, the stored recipe runs.
    callbacks: Sequence[Callback] = ()
    originals: Originals = field(default_factory=Originals)
    deadline: float | None = None  # By `time.monotonic`.
    check: Check | None = None
    # Is given the report of a model that lost much, and says what to change in this command.
    remedy: Callable[[dict[str, Any]], str] | None = None
