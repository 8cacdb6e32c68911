"""How files are to be read, and the way in for a user's own reader."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny

from parelm.core.config import Config
from parelm.core.errors import UserError
from parelm.core.registry import PartConfig, Registry
from parelm.data.batch import Annotation, Task, is_annotation

# Running text; a sequence to a line; a source and a target to a record; or each line cut in two to make those.
# Then conversations. The others are the data of task models.
Layout = Literal["text", "lines", "pairs", "halves", "chats", Annotation]
FieldName = Annotated[str, Field(coerce_numbers_to_str=True)]  # Or a column's number.


class ReaderConfig(PartConfig):
    """Reads a format of your own."""

    suffixes: ClassVar[tuple[str, ...]] = ()  # Of its files in a folder. With none, it is given them all.

    def read(self, path: Path) -> Iterable[str | tuple[str, str]]:
        """One file's documents, or its pairs of source and target, or of text and label."""
        raise NotImplementedError


READERS = Registry("reader", ReaderConfig, package="parelm.data.readers", group="parelm.data")
AnyReader = Annotated[SerializeAsAny[ReaderConfig], BeforeValidator(READERS.parse)]


class ReadOptions(Config):
    layout: Layout | None = None  # By default, the one that the model needs.
    text_field: str | None = None
    source_field: FieldName | None = None
    target_field: FieldName | None = None
    label_field: str | None = None
    reader: AnyReader | None = None

    @property
    def is_paired(self) -> bool:
        return self.layout in ("pairs", "halves")

    def for_task(self, task: Task | None) -> "ReadOptions":
        """Only the keys of this class, with the layout filled in."""
        if is_annotation(task) and self.layout not in (None, task):
            raise UserError(f"This model reads {task}, and the layout is given as {self.layout}. Drop that.")
        if self.label_field is not None and task != "classes":
            raise UserError("A label field is for a classifier. Leave it out.")
        usual = task if is_annotation(task) else "pairs" if task == "seq2seq" else "text"
        return ReadOptions(
            **{key: getattr(self, key) for key in ReadOptions.model_fields} | {"layout": self.layout or usual}
        )
