"""How files are to be read, and the way in for a user's own reader."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny

from parelm.core.config import Config
from parelm.core.errors import UserError, suggest
from parelm.core.registry import PartConfig, Registry
from parelm.data.batch import TaskName
from parelm.data.chat.tools import check_tools
from parelm.data.task_spec import is_labeled, labeled_tasks, reads_rows, spec_of, takes_plain_text

# Running text; a sequence to a line; a source and a target to a record; or each line cut in two to make those.
# Then conversations. Each labeled task has a layout too, under its own name.
TEXT_LAYOUTS = ("text", "lines", "pairs", "halves", "chats")
# The edition of the rules by which files are found, read and split: 0 before 0.7, 1 before 0.8, and 2 before 0.9.
READING_RULES = 3
FieldName = Annotated[str, Field(coerce_numbers_to_str=True)]  # Or a column's number.


class ReaderConfig(PartConfig):
    """Reads a format of your own."""

    suffixes: ClassVar[tuple[str, ...]] = ()  # Of its files in a folder. With none, it is given them all.

    def read(self, path: Path) -> Iterable[str | tuple[str, str]]:
        """One file's documents, or its pairs of source and target, or of text and label."""
        raise NotImplementedError


READERS = Registry("reader", ReaderConfig, package="parelm.data.readers", group="parelm.data")
AnyReader = Annotated[SerializeAsAny[ReaderConfig], BeforeValidator(READERS.parse)]


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"'{name}' is no encoding. Give one such as cp1251, latin-1 or shift_jis") from None
    return name


def _check_layout(name: str) -> str:
    if name not in TEXT_LAYOUTS and not is_labeled(name):
        raise ValueError(f"unknown layout '{name}'. {suggest(name, [*TEXT_LAYOUTS, *labeled_tasks()])}")
    return name


LayoutName = Annotated[str, AfterValidator(_check_layout)]


class ReadOptions(Config):
    layout: LayoutName | None = None
    """What one example is. By default, the one that the model and the files show."""
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    """That of text files that are not Unicode. By default it is detected."""
    text_field: str | None = None
    """The field or column of the text, if it has no usual name."""
    source_field: FieldName | None = None
    """The field of a pair's source, or a conversation's prompt. It may be nested one level, or be a column's number
    from 1."""
    target_field: FieldName | None = None
    """The field of a pair's target, or a conversation's response."""
    label_field: str | None = None
    """The field of the label."""
    pair_field: str | None = None
    """The field of a second text, such as a query's passage."""
    labeled_by: str | None = None
    """A model that labels a held-out split with no labels, and the unlabeled rows of partly labeled training data.
    With no training labels at all, use a teacher with `weight: 1`."""
    ignore_labels: bool = False
    """Whether `labeled_by` also replaces the data's own labels."""
    reader: AnyReader | None = None
    """Your own, for another format."""
    tools: Annotated[list[dict[str, Any]], AfterValidator(check_tools)] | None = None
    """The tools' JSON schemas, which order the arguments of calls. By default a conversation's own, or a
    `tools.json` beside the data."""
    _rules: int = READING_RULES  # It is private, so that no recipe can set it or store it.

    @property
    def rules(self) -> int:
        return self._rules

    def under_rules(self, rules: int) -> Self:
        """A run must find and split its data as it did when it began, or it could not resume."""
        # Before 0.8 that was the only code page which needed no name.
        options = self.model_copy(update={"encoding": self.encoding or "cp1252"} if rules < 2 else {})
        options._rules = rules
        return options

    @property
    def lenient(self) -> bool:
        """Whether a repeated header counts as a row, and records under an unknown suffix as prose."""
        return self.rules < 1

    @property
    def before_0_8(self) -> bool:
        return self.rules < 2

    @property
    def orders_arguments(self) -> bool:
        return self.rules >= 3

    @property
    def is_paired(self) -> bool:
        return self.layout in ("pairs", "halves")

    @property
    def wants_labels(self) -> bool | None:
        """None if they are read where a file has them."""
        return False if self.ignore_labels else True if self.labeled_by is None else None

    def for_task(self, task: TaskName | None) -> "ReadOptions":
        """Only the keys of this class, with the layout filled in."""
        if is_labeled(task) and self.layout not in (None, task):
            raise UserError(f"This model reads {task}, and the layout is given as {self.layout}. Drop that.")
        if self.label_field is not None and not reads_rows(task):
            raise UserError(
                "A label field is for a classifier, or another model that labels rows. Leave it out."
            )
        if self.pair_field is not None and not reads_rows(task):
            raise UserError("A pair field is for a classifier, an embedder or a reranker. Leave it out.")
        if self.labeled_by is not None and not takes_plain_text(task):
            raise UserError(
                "data.labeled_by is for a classifier, a tagger, an embedder or a reranker. Drop it."
            )
        if self.ignore_labels and self.labeled_by is None:
            raise UserError("data.ignore_labels needs a model to label the examples. Give data.labeled_by.")
        usual = "text" if task is None else spec_of(task).usual_layout
        values = {key: getattr(self, key) for key in ReadOptions.model_fields}
        return ReadOptions(**values | {"layout": self.layout or usual}).under_rules(self.rules)
