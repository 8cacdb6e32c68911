"""The names by which people know their fields, columns and splits."""

import json
import re
from collections.abc import Sequence
from typing import Any

from parelm.core.errors import UserError, suggest, warn_once

TEXTS = ("text", "content", "body", "document", "sentence")
SHORT_TEXTS = (*TEXTS, "utterance", "query", "question", "review", "message")
LABELS = ("label", "category", "class", "intent", "target", "sentiment", "topic", "label_text")
LABEL_SETS = ("labels", "tags", "categories", "classes", "topics", *LABELS)
NUMBERS = ("label", "score", "value", "rating", "target", "similarity", "labels")
RELEVANCES = ("label", "relevance", "score", "similarity")
# The two texts of a pair.
PAIRS = (
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("query", "passage"),
    *(
        (f"{name}{first}", f"{name}{second}")
        for name in ("text", "sentence", "question")
        for first, second in ("12", ("_1", "_2"), ("_a", "_b"))
    ),
)
QUERIES = ("query", "question", "anchor")
PASSAGES = ("passage", "positive", "pos", "positives", "document", "context", "paragraph", "text", "answer")
NEGATIVES = ("negative", "neg", "negatives")
SOURCES = ("x", "source", "src", "input", "input_ids")
TARGETS = ("y", "target", "tgt", "output", "labels")
CHATS = ("messages", "conversations")
IDS = ("id", "index", "idx", "")
KNOWN_NAMES = frozenset({*SHORT_TEXTS, *LABELS, *SOURCES, *TARGETS, "id"})
SPLIT_WORDS_BEFORE_0_8 = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    "test": "test",
}
SPLIT_WORDS = {
    **SPLIT_WORDS_BEFORE_0_8,
    **dict.fromkeys(("eval", "evals", "evaluation", "validate", "devel", "development"), "valid"),
    **dict.fromkeys(("testing", "holdout", "heldout", "devtest"), "test"),
}


def plain(name: str) -> str:
    return name.strip().lower()


def choose_field(
    fields: Sequence[str], wanted: str | None, usual: Sequence[str], place: str, option: str | None = None
) -> str | None:
    """The field that is asked for, which must be there, or else the first of the usual ones that is.

    `option` names a field outright. With it, a choice between two is reported.
    """
    by_plain_name = {plain(field): field for field in reversed(fields)}
    if wanted is None:
        found = list(dict.fromkeys(by_plain_name[name] for name in usual if name in by_plain_name))
        if option is not None and len(found) > 1:
            others = " or ".join(f"'{name}'" for name in found[1:])
            file = place.rpartition(", ")[0] or place
            warn_once(f"{file}: taking the field '{found[0]}', and not {others}. To choose, give {option}")
        return next(iter(found), None)
    if wanted in fields:
        return wanted
    if plain(wanted) not in by_plain_name:
        raise UserError(f"{place} has no field '{wanted}'. {suggest(wanted, fields)}")
    return by_plain_name[plain(wanted)]


def value_of(content: Any, usual: Sequence[str]) -> Any:
    """None if `content` is no object, or has none of those fields."""
    name = choose_field(list(content), None, usual, "") if isinstance(content, dict) else None
    return None if name is None else content[name]


def checked_text(value: Any, place: str, option: str) -> str:
    if not isinstance(value, str):
        raise UserError(
            f"{place}: the text must be a string, not {json.dumps(value, default=str)[:40]}. "
            f"Correct the record, or name another field with {option}."
        )
    if re.search("[\ud800-\udfff]", value):
        raise UserError(f"{place} escapes half of a surrogate pair. Correct or remove the record.")
    return value


def turns_in(messages: list[Any], place: str) -> list[tuple[str | None, str]]:
    """Who speaks in each of a chat's messages, if it says so, and what they say."""
    found = []
    for number, message in enumerate(messages):
        speaker = value_of(message, ("speaker", "role", "from"))
        text = (
            value_of(message, ("utterance", "content", "text", "value"))
            if isinstance(message, dict)
            else message
        )
        where = f"{place}, turn {number}"
        parts = [value_of(part, ("text",)) for part in text] if isinstance(text, list) else [text]
        if None in parts:
            raise UserError(
                f"{where} has no text, as a tool call or an image has none. Remove it, or give it 'content'."
            )
        said = "".join(checked_text(part, where, "the key 'content'") for part in parts).strip()
        found.append((None if speaker is None else str(speaker), said))
    return found


def chat_lines(messages: list[Any], place: str) -> list[str]:
    return [text if who is None else f"{who.capitalize()}: {text}" for who, text in turns_in(messages, place)]
