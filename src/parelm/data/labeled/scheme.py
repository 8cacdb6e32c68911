"""Labelled examples, and the scheme by which a task model reads them. The scheme is kept with the tokenizer."""

from collections.abc import Collection, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field, PositiveInt

from parelm.core.config import Config
from parelm.core.errors import UserError, suggest
from parelm.data.task_spec import is_labeled, labeled_tasks, layout_for
from parelm.data.tokenizers.base import Tokenizer

_SETTING = "annotation"  # Stored tokenizers keep the scheme under this key.

# Universal Dependencies' parts of speech.
_UPOS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X"
UPOS = _UPOS.split()
SPEAKERS = ("system", "user")
NO_LABEL = ""  # Stands for the empty set, among a multi-label classifier's labels.
RELEVANT = 0.5  # The least relevance, from 0 to 1, of a passage that answers its query.
_PASSAGE_PROMPTS = ("document", "passage", "corpus")


class Example(NamedTuple):
    """A sentence with a label for each word, or one text or two with theirs. Numbers are written as labels too.

    Labels that are yet to be predicted are empty.
    """

    place: str
    words: Sequence[str]
    labels: Sequence[str] = ()
    predicate: Sequence[int] = ()  # 1 at its words.
    heads: Sequence[int] = ()  # Counted from 1, with 0 for the root.
    tags: Sequence[str] = ()  # Parts of speech.
    text: str = ""  # The running text that a sentence's words were found in.
    prompt: str | None = None  # What an embedder reads before one text, if not its default.


def word_starts(example: Example) -> tuple[str, list[int]]:
    """A sentence's text, and the character at which each word begins."""
    text, starts, end = example.text or " ".join(example.words), [], 0
    for word in example.words:
        starts.append(text.index(word, end))
        end = starts[-1] + len(word)
    return text, starts


class Dialogue(NamedTuple):
    place: str
    id: str
    domain: str
    turns: Sequence[str]
    speakers: Sequence[int]  # Indices in SPEAKERS.


class InputsConfig(Config):
    words: Literal["forms", "tags", "both"] | None = None
    """What a parser reads: the forms, the UPOS column or both. By default as trained, or `forms`."""
    history: PositiveInt | None = None
    """The turns before a reply. By default as trained, or 5."""
    turns: int | None = Field(None, ge=2)
    """A dialogue's later turns are not learned or scored."""
    speaker: Literal["user", "system", "both"] | None = None
    """Whose turns are replies. By default as trained, or `both`."""
    candidates: int | None = Field(None, ge=2, le=1 << 10)
    """The true reply and its distractors. By default as trained, or 2."""


def _check_task(name: str) -> str:
    if not is_labeled(name):
        raise ValueError(f"unknown task '{name}'. {suggest(name, labeled_tasks())}")
    return name


class Scheme(Config):
    layout: Annotated[str, AfterValidator(_check_task)]
    labels: list[str] = Field(default_factory=list)
    words: Literal["forms", "tags", "both"] = "forms"
    history: int = 5
    turns: int | None = None
    speaker: Literal["user", "system", "both"] = "both"
    candidates: int = 2
    fields: dict[str, str] = Field(default_factory=dict)  # A classifier's `text_field` and `label_field`.
    # The rest is what a fine-tuned checkpoint says of itself. It tokenizes whole texts, as transformers does.
    from_checkpoint: bool = False
    token_types: bool = False
    prompts: dict[str, str] = Field(default_factory=dict)
    default_prompt: str | None = None  # A key of `prompts`.
    pools_prompt: bool = True
    similarity: Literal["cosine", "dot", "euclidean", "manhattan"] = "cosine"
    activation: Literal["sigmoid", "linear"] = "sigmoid"  # Of a reranker's score.

    def prompt_for(self, role: Literal["query", "passage"] | None = None) -> str:
        names = {"query": ("query",), "passage": _PASSAGE_PROMPTS, None: (self.default_prompt or "",)}[role]
        return next(filter(None, map(self.prompts.get, names)), "")

    @property
    def segments(self) -> int:
        return layout_for(self.layout).segments(self)

    def replies_in(self, dialogue: Dialogue) -> list[int]:
        turns = range(1, len(dialogue.turns[: self.turns]))
        return [turn for turn in turns if self.speaker in ("both", SPEAKERS[dialogue.speakers[turn]])]


def scheme_of(tokenizer: Tokenizer) -> Scheme:
    return Scheme.model_validate(tokenizer.settings[_SETTING])


def has_scheme(tokenizer: Tokenizer, layout: str) -> bool:
    return bool(tokenizer.settings.get(_SETTING, {}).get("layout") == layout)


def comes_from_checkpoint(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.settings.get(_SETTING, {}).get("from_checkpoint"))


def under_scheme(tokenizer: Tokenizer, scheme: Scheme | None) -> Tokenizer:
    settings = {key: value for key, value in tokenizer.settings.items() if key != _SETTING}
    return Tokenizer(
        tokenizer.backend, settings | ({} if scheme is None else {_SETTING: scheme.model_dump()})
    )


def with_scheme(
    tokenizer: Tokenizer,
    layout: str,
    inputs: InputsConfig,
    labels: Collection[str],
    inherited: Scheme | None = None,
    fields: dict[str, str] | None = None,
) -> Tokenizer:
    """`labels` are the data's, and `inherited` is the scheme of a trained model."""
    chosen = inputs.model_dump(exclude_none=True)
    if meaningless := chosen.keys() - layout_for(layout).inputs:
        raise UserError(f"data.inputs.{min(meaningless)} has no meaning for {layout}. Drop it.")
    scheme = inherited or Scheme(layout=layout)
    if chosen.get("words", scheme.words) != scheme.words and inherited is not None:
        raise UserError(f"The model was trained to read {scheme.words}. Drop data.inputs.words.")
    listed = layout_for(layout).model_labels(scheme, labels)
    return under_scheme(
        tokenizer, scheme.model_copy(update=chosen | {"labels": listed, "fields": fields or {}})
    )
