"""Makes a byte-level BPE cut a word the same way with a space before it and without.

A value follows a space in a request and a quote in JSON, where the usual merges make ` restaurant` into
`rest aur ant`. With equal pieces a model has only to copy them, and that carries over to words that it never saw.
"""

import copy
import itertools
import json
from typing import NamedTuple

import tokenizers

from parelm.core.errors import UserError
from parelm.data.tokenizers.base import SOURCE_RULES, Tokenizer
from parelm.data.tokenizers.learning import can_learn_tokens
from parelm.data.tokenizers.trimming import merges_of

_SPACE = "Ġ"  # As a byte-level BPE spells it.


def with_spaces_last(tokenizer: Tokenizer) -> Tokenizer:
    """Each word's first piece takes the space by a last merge. Its twin without one is added, so no id changes."""
    if not can_learn_tokens(tokenizer):
        raise UserError("Only a byte-level BPE can merge its spaces last. Drop data.tokenizer.spaces_last.")
    vocabulary = {token: index for index, token in enumerate(tokenizer.tokens)}
    built = {left + right for left, right in tokenizer.merges}
    words = dict.fromkeys(token for token in tokenizer.tokens if token in built and _is_spaced_word(token))
    unspaced = dict.fromkeys((left, right) for left, right in tokenizer.merges if left + right not in words)
    ranks = {pair: rank for rank, pair in enumerate(unspaced)}

    def is_known(pair: tuple[str, str]) -> bool:
        """A pair that is a token already, or a twin itself, takes no further row."""
        return "".join(pair) in vocabulary or _SPACE + "".join(pair) in vocabulary

    for word in words:
        while len(pieces := merges_of(word[1:], ranks)[-1]) > 1:
            pair = max(itertools.pairwise(pieces), key=is_known)
            ranks[pair] = len(ranks)
            vocabulary.setdefault("".join(pair), len(vocabulary))
    definition = copy.deepcopy(tokenizer.definition)
    merges = [*map(list, ranks), *([_SPACE, word[1:]] for word in words)]
    definition["model"] |= {"vocab": vocabulary, "merges": merges}
    settings = {key: value for key, value in tokenizer.settings.items() if key != SOURCE_RULES}
    return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(definition)), settings)


class Twins(NamedTuple):
    """From the ids of words without their space to those that a parent has for them with it."""

    old: dict[int, int]  # Among the parent's own tokens.
    new: dict[int, int]  # From the ids of the tokenizer whose spaces are merged last.


def twins_in(tokenizer: Tokenizer, parent: Tokenizer) -> Twins:
    """There are none unless it is only the child that merges its spaces last."""
    if not _has_spaces_last(tokenizer) or _has_spaces_last(parent):
        return Twins({}, {})
    spaced = {token[1:]: index for index, token in enumerate(parent.tokens) if _is_spaced_word(token)}
    old = {index: spaced[token] for index, token in enumerate(parent.tokens) if token in spaced}
    own = {token[1:] for token in tokenizer.tokens if _is_spaced_word(token)} & spaced.keys()
    new = {index: spaced[token] for index, token in enumerate(tokenizer.tokens) if token in own}
    return Twins(old, new)


def _has_spaces_last(tokenizer: Tokenizer) -> bool:
    merges = tokenizer.merges if can_learn_tokens(tokenizer) else []
    firsts = [left for left, right in merges if _is_spaced_word(left + right)]
    return bool(firsts) and all(left == _SPACE for left in firsts)


def _is_spaced_word(token: str) -> bool:
    return token.startswith(_SPACE) and token[1:2].isascii() and token[1:2].isalpha()
