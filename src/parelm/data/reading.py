"""How files are to be read, and the way in for a user's own reader."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny

from parelm.core.config import Config
from parelm.core.registry import PartConfig, Registry

# Running text; a sequence to a line; a source and a target to a record; or each line cut in two to make those.
Layout = Literal["text", "lines", "pairs", "halves"]
FieldName = Annotated[str, Field(coerce_numbers_to_str=True)]  # Or a column's number.


class ReaderConfig(PartConfig):
    """Reads a format of your own."""

    suffixes: ClassVar[tuple[str, ...]] = ()  # Of its files in a folder. With none, it is given them all.

    def read(self, path: Path) -> Iterable[str | tuple[str, str]]:
        """One file's documents, or its pairs of source and target."""
        raise NotImplementedError


READERS = Registry("reader", ReaderConfig, "parelm.data")
AnyReader = Annotated[SerializeAsAny[ReaderConfig], BeforeValidator(READERS.parse)]


class Reading(Config):
    layout: Layout | None = None  # Pairs for an encoder-decoder, and else text.
    text_field: str | None = None
    source_field: FieldName | None = None
    target_field: FieldName | None = None
    reader: AnyReader | None = None

    @property
    def is_paired(self) -> bool:
        return self.layout in ("pairs", "halves")
