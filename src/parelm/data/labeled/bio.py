"""Tags that mark spans: B-X begins one, I-X goes on with it, and O is outside any."""

import re
from collections.abc import Sequence

_TAG = re.compile(r"O|[BIESLU]-\S+")
PREDICATE = "V"


def is_tag(text: str) -> bool:
    return _TAG.fullmatch(text) is not None


def as_bio(tags: Sequence[str]) -> list[str]:
    """From IOB1, BIOES or BILOU too. An I-X that follows no X begins a span, as the CoNLL scorer has it."""
    found, open_kind = [], None
    for tag in tags:
        prefix, _, kind = tag.partition("-")
        found.append(tag if tag == "O" else f"{'I' if prefix in 'IEL' and kind == open_kind else 'B'}-{kind}")
        open_kind = kind if prefix in "BI" else None
    return found


def as_spans(labels: Sequence[str]) -> list[str]:
    """As `as_bio`, where a label such as NOUN, which marks no span, is a span of its one word."""
    return as_bio([label if is_tag(label) else f"S-{label}" for label in labels])


def spans_of(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Of valid BIO: each span's kind, first word and last word."""
    spans: list[tuple[str, int, int]] = []
    for index, tag in enumerate(tags):
        if tag != "O":
            spans.append((tag[2:], index if tag[0] == "B" else spans.pop()[1], index))
    return set(spans)


def may_follow(before: str | None, tag: str) -> bool:
    return not tag.startswith("I-") or (before is not None and before[2:] == tag[2:])
