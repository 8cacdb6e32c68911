"""A folder that `parelm prepare` wrote: a tokenizer, and each split's shards."""

from dataclasses import dataclass
from pathlib import Path

from parelm.core.errors import UserError
from parelm.core.files import StoredFormat
from parelm.data.stores.examples import Store, open_store
from parelm.data.tokenizers.base import Tokenizer

PREPARED_FORMAT = StoredFormat("parelm-prepared", 1)
HEADER = "prepared.json"


@dataclass(frozen=True)
class Prepared:
    folder: Path
    tokenizer: Tokenizer
    stores: dict[str, Store]

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def tokens(self) -> dict[str, int]:
        return {name: len(store) for name, store in self.stores.items()}


def open_prepared(data: str | Path) -> Prepared | None:
    """None if the path is anything else."""
    folder = Path(data).expanduser().absolute()
    if not (folder / HEADER).is_file():
        return None
    splits = PREPARED_FORMAT.read(folder / HEADER).get("splits")
    if not isinstance(splits, list) or not {"train", "valid"} <= set(map(str, splits)) <= {
        "train",
        "valid",
        "test",
    }:
        raise UserError(f"{folder / HEADER} is damaged. Prepare the data again.")
    stores = {name: open_store(folder / name) for name in splits}
    return Prepared(folder, Tokenizer.load(folder / "tokenizer"), stores)
