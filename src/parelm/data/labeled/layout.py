"""A layout is the path of a labeled task's data: from files to examples, to rows of ids, to batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from parelm.core.errors import UserError
from parelm.data.labeled.batches import LabeledBatches
from parelm.data.labeled.encoding import Encoded, LabeledEncoder
from parelm.data.labeled.scheme import NO_LABEL, Example, Scheme
from parelm.data.readers.options import ReadOptions


class Item(NamedTuple):
    """One record of a file: its examples, and its text once they have been given other labels."""

    place: str
    examples: list[Any]  # Of the layout's `example_type`.
    written: Callable[[Sequence[Example]], str]
    header: str = ""  # Of its table.
    unanswered: Sequence[dict[str, Any]] = ()  # Keeps the place of a row with no text among the predictions.
    record: Mapping[str, Any] = MappingProxyType({})  # A row's fields.
    is_chat: bool = False  # Whether those are a conversation.


class Layout(ABC):
    suffixes: tuple[
        tuple[str, ...], ...
    ]  # The kinds of file that a folder is searched for, until one is found.
    example_type: type[Any] = Example  # A named tuple, which a store keeps as JSON.
    token_columns = "x"  # The columns of a store that hold text, a letter each.
    batches = LabeledBatches
    inputs: frozenset[str] = frozenset()  # The keys of `data.inputs` that it has a use for.
    reads_rows = False  # Whether a text or a pair is labeled as a whole, and not word by word.
    retrieves = False  # Whether an example is a query with a passage.
    has_classes = False  # Whether its labels are a closed set of names for whole texts.
    takes_plain_text = False  # Whether texts without labels will do, for a model to label.
    # Whether a model that was trained here reads a text as a tagger reads a word, with a space before it.
    leads_with_space = False

    @abstractmethod
    def read(self, path: Path, options: ReadOptions, labelled: bool | None) -> Iterator[Item]:
        """Unless `labelled`, the file needs no labels. If that is None, they are read where it has them."""

    def read_to_predict(self, files: Mapping[Path, ReadOptions]) -> Iterator[Item]:
        """Every record of every file. Written end to end, they make one file."""
        return (item for path, options in files.items() for item in self.read(path, options, labelled=False))

    @abstractmethod
    def encode(self, encoder: LabeledEncoder, examples: Sequence[Any]) -> list[Encoded]: ...

    def matched(self, examples: list[Any], scheme: Scheme) -> list[Any]:
        """A whole split's examples, in the terms of the model whose scheme that is."""
        return examples

    def label_names(self, examples: Sequence[Any]) -> list[str]:
        """Those that a store numbers."""
        return sorted({label for example in examples for label in example.labels} - {NO_LABEL})

    def output_names(self, examples: Sequence[Any], scheme: Scheme) -> list[str]:
        """The labels that a model needs to learn these examples."""
        return self.label_names(examples)

    def model_labels(self, scheme: Scheme, found: Collection[str]) -> list[str]:
        """New labels follow those of a trained model."""
        return [*scheme.labels, *sorted(set(found) - set(scheme.labels))]

    def segments(self, scheme: Scheme) -> int:
        """The kinds of mark that a token may bear, such as a predicate's or a speaker's."""
        return 0


def require_several(labels: list[str]) -> list[str]:
    if len(labels) == 1:
        raise UserError(f"Every label in the training data is '{labels[0]}'. Give examples of another.")
    return labels
