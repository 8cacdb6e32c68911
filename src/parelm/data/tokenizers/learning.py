"""Teaches a pretrained BPE the tokens of a domain, by going on with its training on some text."""

import copy
import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from parelm.core.errors import UserError
from parelm.data.tokenizers.base import SOURCE_RULES, Tokenizer
from parelm.data.tokenizers.passages import SPARE_MERGES, PassageIndex, Source, add_merges, all_texts

# Llama 3's rule for splitting words, which llama.cpp has built in. Unlike GPT-2's it lets a token hold a sign
# with the word after it, a sign with the line's end, or three digits.
_WIDER_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FEWEST_USES = 20  # A rarer token could not learn its row, and its pieces already have theirs.
_FIRST_SYMBOL = 0x10000  # Each old token stands as one character for the trainer.


def can_learn_tokens(tokenizer: Tokenizer) -> bool:
    return tokenizer.definition["model"]["type"] == "BPE" and tokenizer.family == "byte_level"


def learn_tokens(
    tokenizer: Tokenizer, sources: Iterable[Source], most: int, guarded: bool = True
) -> Tokenizer:
    """With up to `most` new tokens, whose merges rank after the old ones. No id changes.

    `guarded` is as for `train_tokenizer`.
    """
    if not can_learn_tokens(tokenizer):
        raise UserError("Only a byte-level BPE can learn tokens. Drop data.tokenizer.learn.")
    definition = _with_wider_words(tokenizer)
    widened = tokenizers.Tokenizer.from_str(json.dumps(definition))
    # Added tokens go into the vocabulary too, or the library would number them after the new ones.
    vocabulary = {token: index for index, token in enumerate(tokenizer.tokens)}
    passages = PassageIndex() if guarded else None
    words = _words_in(widened, all_texts(sources) if passages is None else passages.reading(sources))
    pairs = (
        ["".join(tokenizer.tokens[ord(symbol) - _FIRST_SYMBOL] for symbol in side) for side in pair]
        for pair in _next_merges(words, most + SPARE_MERGES if guarded else most)
    )
    ordinary = (pair for pair in pairs if "".join(pair) not in tokenizer.special_tokens)
    merges = [*tokenizer.merges, *add_merges(vocabulary, ordinary, most, passages)]
    definition["model"] |= {"vocab": vocabulary, "merges": merges}
    settings = {key: value for key, value in tokenizer.settings.items() if key != SOURCE_RULES}
    return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(definition)), settings)


def _with_wider_words(tokenizer: Tokenizer) -> dict[str, Any]:
    """Any rule but GPT-2's stays."""
    definition, steps = copy.deepcopy(tokenizer.definition), tokenizer.steps("pre_tokenizer")
    if any(step.get("use_regex") and not step["add_prefix_space"] for step in steps):
        split = {"type": "Split", "pattern": {"Regex": _WIDER_WORDS}, "behavior": "Isolated", "invert": False}
        spelling = next(step for step in steps if step["type"] == "ByteLevel") | {"use_regex": False}
        definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, spelling]}
    return definition


def _words_in(backend: tokenizers.Tokenizer, texts: Iterable[str]) -> Counter[str]:
    """Those that take several tokens."""
    counts: Counter[str] = Counter()
    for text in texts:
        encoding, words = backend.encode(text, add_special_tokens=False), dict[int | None, str]()
        for word, index in zip(encoding.word_ids, encoding.ids, strict=True):
            words[word] = words.get(word, "") + chr(_FIRST_SYMBOL + index)
        counts.update(word for word in words.values() if len(word) > 1)
    return counts


def _next_merges(words: Counter[str], most: int) -> list[list[str]]:
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(set("".join(words))) + most, min_frequency=FEWEST_USES, show_progress=False
    )
    learner.train_from_iterator((f"{word} " * count for word, count in words.items()), trainer)
    return json.loads(learner.to_str())["model"]["merges"][:most]
