"""Labelled examples, and the scheme by which a task model reads them. The scheme is kept with the tokenizer."""

import logging
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from pydantic import Field, PositiveInt

from parelm.core.config import Config
from parelm.core.errors import UserError
from parelm.data.batch import Annotation
from parelm.data.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

_SETTING = "annotation"

# Universal Dependencies' parts of speech and relations.
_UPOS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X"
UPOS = _UPOS.split()
_RELATIONS = (
    "acl advcl advmod amod appos aux case cc ccomp clf compound conj cop csubj dep det discourse dislocated "
    "expl fixed flat goeswith iobj list mark nmod nsubj nummod obj obl orphan parataxis punct reparandum root "
    "vocative xcomp"
)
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


class Dialogue(NamedTuple):
    place: str
    id: str
    domain: str
    turns: Sequence[str]
    speakers: Sequence[int]  # Indices in SPEAKERS.


class InputsConfig(Config):
    """What a task model reads. Keys that are left out stay as a trained model has them."""

    words: Literal["forms", "tags", "both"] | None = None  # Of a parser. Tags are the UPOS column.
    history: PositiveInt | None = None  # The turns before a reply.
    turns: int | None = Field(None, ge=2)  # A dialogue's later turns are not learned or scored.
    speaker: Literal["user", "system", "both"] | None = None  # Whose turns are replies.
    candidates: int | None = Field(None, ge=2, le=1 << 10)  # The true reply and its distractors.


class Scheme(Config):
    layout: Annotation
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
        """The kinds of mark that a token may bear: a predicate's, a speaker's, or a part of speech."""
        marks = {
            "roles": 2,
            "dialogues": 1 + len(SPEAKERS),
            "trees": (1 + len(UPOS)) * (self.words == "both"),
        }
        return marks.get(self.layout, 0)

    def replies_in(self, dialogue: Dialogue) -> list[int]:
        turns = range(1, len(dialogue.turns[: self.turns]))
        return [turn for turn in turns if self.speaker in ("both", SPEAKERS[dialogue.speakers[turn]])]


def scheme_of(tokenizer: Tokenizer) -> Scheme:
    return Scheme.model_validate(tokenizer.settings[_SETTING])


def has_scheme(tokenizer: Tokenizer, layout: Annotation) -> bool:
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
    layout: Annotation,
    inputs: InputsConfig,
    labels: Collection[str],
    inherited: Scheme | None = None,
    fields: dict[str, str] | None = None,
) -> Tokenizer:
    """New labels follow those of a trained model. Classes with none in common are another task, and replace them."""
    chosen = inputs.model_dump(exclude_none=True)
    allowed = {"trees": {"words"}, "dialogues": InputsConfig.model_fields.keys() - {"words"}}.get(
        layout, set()
    )
    if meaningless := chosen.keys() - allowed:
        raise UserError(f"data.inputs.{min(meaningless)} has no meaning for {layout}. Drop it.")
    scheme = inherited or Scheme(layout=layout)
    if chosen.get("words", scheme.words) != scheme.words and inherited is not None:
        raise UserError(f"The model was trained to read {scheme.words}. Drop data.inputs.words.")
    known = scheme.labels
    if layout in ("classes", "label_sets") and known and len(labels) > 1 and set(labels).isdisjoint(known):
        log.warning("The model knows none of these classes, so they replace its %d", len(known))
        known = []
    found = {*labels, *(_RELATIONS.split() if layout == "trees" else ())}
    if layout in ("tags", "roles") and not scheme.from_checkpoint:
        found.add("O")
    listed = [] if layout == "dialogues" else [*known, *sorted(found - set(known))]
    if len(listed) == 1 and layout in ("classes", "tags", "roles"):
        raise UserError(f"Every label in the training data is '{listed[0]}'. Give examples of another.")
    return under_scheme(
        tokenizer, scheme.model_copy(update=chosen | {"labels": listed, "fields": fields or {}})
    )
