"""Puts a whole split's examples into the terms of a model, before they are stored."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from parelm.core.errors import UserError, warn_once
from parelm.data.labeled.scheme import NO_LABEL, Dialogue, Example, Scheme
from parelm.data.task_spec import layout_for

_SHOWN = 4
_SLIP_SHARE = 0.1  # A spelling that is used at most this often, beside another, is a slip.
_FEWEST_OF_A_CLASS = 5  # Beside a label of the model's. A small split's counts say little.


def has_labels(items: Sequence[Any]) -> bool:
    return any(isinstance(item, Dialogue) or item.labels for item in items)


def label_names(items: Sequence[Any], layout: str) -> list[str]:
    return layout_for(layout).label_names(items)


def matched(items: list[Any], scheme: Scheme, keep_unlabeled: bool = False) -> list[Any]:
    """With the model's names for the labels, relevance from 0 to 1, and what retrieval needs besides.

    Where only some have labels, the others cannot be scored. With `keep_unlabeled` they come last.
    """
    layout = layout_for(scheme.layout)
    labeled = [item for item in items if has_labels([item])]
    unlabeled = [item for item in items if not has_labels([item])]
    parts = (labeled, unlabeled) if keep_unlabeled or not labeled else (labeled,)
    return [item for part in parts if part for item in layout.matched(part, scheme)]


def _spelled_plainly(label: str) -> str:
    """A spreadsheet writes TRUE where JSON has true."""
    label = re.sub(r"^(-?\d+)[.,]00?$", r"\1", " ".join(unicodedata.normalize("NFKC", label).split()))
    label = re.sub(r"(?<=[^\W\d]{2})\.$", "", label)
    return label.lower() if label.lower() in ("true", "false") else label


def _in_any_case(label: str) -> str:
    """One letter keeps its case, which may be all that tells two classes apart."""
    return label.casefold() if len(label) > 1 else label


def _meant_spellings(counts: Counter[str], known: Collection[str]) -> dict[str, str]:
    """For plain spellings that differ only by case, the one that each stands for."""
    alike: dict[str, list[str]] = {}
    for label in dict.fromkeys((*(label for label, _ in counts.most_common()), *known)):
        alike.setdefault(_in_any_case(label), []).append(label)
    meant = {}
    for labels in alike.values():
        own = next((label for label in labels if label in known), None)
        usual = own or labels[0]
        for label in labels:
            count, usual_count = counts[label], counts[usual]
            is_slip = count <= _SLIP_SHARE * usual_count or (count == 1 and usual_count > 1)
            is_the_models = own is not None and (
                count < _FEWEST_OF_A_CLASS or usual_count <= _SLIP_SHARE * count
            )
            meant[label] = usual if label not in known and (is_slip or is_the_models) else label
            if meant[label] != usual and label not in known:
                warn_once(
                    f"The labels '{usual}' and '{label}' differ only by case. Both are common, so they stay apart"
                )
    return meant


def with_one_spelling(items: list[Example], known: Sequence[str]) -> list[Example]:
    """Labels that are spelled alike become the model's, or else the commonest of them."""
    counts, plain_counts = Counter(label for item in items for label in item.labels), Counter[str]()
    chosen: dict[str, str] = {}
    for label in (*known, *(label for label, _ in counts.most_common())):
        chosen.setdefault(_spelled_plainly(label), label)
    for label, count in counts.items():
        plain_counts[_spelled_plainly(label)] += count
    meant = _meant_spellings(plain_counts, dict.fromkeys(map(_spelled_plainly, known)))
    renamed = {label: chosen[meant[_spelled_plainly(label)]] for label in counts if label not in known}
    if not (changes := [f"'{old}' as '{new}'" for old, new in renamed.items() if old != new]):
        return items
    more = f", and {len(changes) - _SHOWN} more" if len(changes) > _SHOWN else ""
    warn_once(f"Reading the label {', '.join(changes[:_SHOWN])}{more}. If they differ, give them other names")
    return [item._replace(labels=[renamed.get(label, label) for label in item.labels]) for item in items]


def from_indicators(items: list[Example], known: Sequence[str]) -> list[Example]:
    """Rows may hold a 0 or a 1 for every label, in place of the labels that apply."""
    count = len(items[0].labels)
    if count < 2 or not all(len(item.labels) == count and set(item.labels) <= {"0", "1"} for item in items):
        return items
    if known and len(known) != count:
        raise UserError(f"{items[0].place} has {count} 0s and 1s for {len(known)} labels. Give one for each.")
    names = known or list(map(str, range(count)))
    chosen = ([name for name, mark in zip(names, item.labels, strict=True) if mark == "1"] for item in items)
    return [item._replace(labels=labels or [NO_LABEL]) for item, labels in zip(items, chosen, strict=True)]


def names_for(given: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    """Data sets number their classes, or write them in another case, where a checkpoint has names."""
    if not set(given).isdisjoint(known):
        return {}
    by_case = {name.casefold(): name for name in known}
    are_distinct = len(by_case) == len(known) and len({label.casefold() for label in given}) == len(given)
    if are_distinct and all(label.casefold() in by_case for label in given):
        return {label: by_case[label.casefold()] for label in given}
    by_number = {str(number): name for number, name in enumerate(known)}
    if given and by_number.keys() >= set(given):
        shown = ", ".join(f"{label} is {by_number[label]}" for label in given[:4])
        warn_once(f"The data numbers its labels, and they are read in the model's order: {shown}")
        return by_number
    return {}
