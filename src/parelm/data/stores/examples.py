"""Separate examples as ids on disk: sequences, sequences that are already masked, pairs, chats, or a task's."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parelm.core.files import StoredFormat
from parelm.data.chat.conversations import Conversation
from parelm.data.stores.id_files import Ids, open_ids, remedy_for
from parelm.data.stores.tokens import TokenStore
from parelm.data.task_spec import is_labeled, layout_for

EXAMPLES_FORMAT = StoredFormat("parelm-examples", 4)
OFFSET_TYPE = np.dtype("<u8")
AS_WRITTEN = "references.jsonl"


class Column:
    """Rows of ids, end to end, with the place at which each ends."""

    def __init__(self, folder: Path, name: str, dtype: str, shards: list[int], rows: int) -> None:
        self.ids = open_ids(folder, name, np.dtype(dtype), shards)
        self._bounds = open_ids(folder, f"{name}-bounds", OFFSET_TYPE, [rows + 1])

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self._bounds[:]).astype(np.int64)

    def __getitem__(self, row: int) -> NDArray[np.integer]:
        start, stop = self._bounds[row : row + 2].tolist()
        return self.ids[start:stop]


class ExampleStore:
    """Of a masked sequence, y holds the labels, with 0 where there is none. Of a pair, it is the target.

    Of a chat, it is 1 for the tokens of the answers.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with EXAMPLES_FORMAT.reading(folder / "examples.json", remedy_for(folder)) as header:
            # It is `sequences`, `masked`, `pairs`, `chats`, or the name of a labeled task.
            self.content = str(header["content"])
            self.checksum: str = header["checksum"]
            self.count: int = header["examples"]
            self.longest: int = header["longest"]
            self.labels: list[str] = header.get("labels", [])  # What a task's column of labels numbers.
            self.has_labels: bool = header.get("has_labels", True)
            self.is_model_labeled: bool = header.get("model_labeled", False)
            # Of chats: the tokens in them that lie outside the tokenizer's merges, such as a template's.
            self.added_ids: list[int] = header.get("added_ids", [])
            self.named = {
                name: Column(folder, name, header["dtype"], shards, self.count)
                for name, shards in header["shards"].items()
            }
        self.columns = list(self.named.values())
        read = "xy" if self.content == "pairs" else "x"
        if is_labeled(self.content):
            read = layout_for(self.content).token_columns
        self._read_columns = [self.named[name] for name in read if name in self.named]

    def row(self, number: int) -> dict[str, NDArray[np.integer]]:
        return {name: column[number] for name, column in self.named.items()}

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The tokens of each example."""
        return np.sum([column.lengths for column in self._read_columns], axis=0)

    def __len__(self) -> int:
        """In tokens, as for running text."""
        return sum(len(column.ids) for column in self._read_columns)

    def references(self) -> Iterator[Any] | None:
        """The targets as they were written, which a tokenizer may not keep. None if they came as ids."""
        path = self.folder / AS_WRITTEN
        return map(json.loads, path.read_text(encoding="utf-8").split("\n")[:-1]) if path.exists() else None

    def items(self) -> list[Any]:
        """Of a task: the examples, or the dialogues, as they were written. Of chats: each row's conversation."""
        kind = Conversation if self.content == "chats" else layout_for(self.content).example_type
        return [kind(*fields) for fields in self.references() or ()]


Store = TokenStore | ExampleStore


def running_ids(store: Store) -> Ids:
    """Sequences end to end."""
    return store.ids if isinstance(store, TokenStore) else store.columns[0].ids


def open_store(folder: Path) -> Store:
    return ExampleStore(folder) if (folder / "examples.json").is_file() else TokenStore(folder)
