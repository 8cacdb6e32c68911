"""Cuts a vocabulary down to what some text uses. Any other text is still tokenized, in smaller pieces."""

import itertools
import json
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import tokenizers

from parelm.core.errors import UserError
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.generation import GENERATION, listed

_FIRST_RARE_SYMBOL = 0x2100  # Before it lie ASCII, Latin-1, general punctuation and the currency signs.
_TEXTS_AT_ONCE = 64
_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"


def can_trim(tokenizer: Tokenizer) -> bool:
    kind = tokenizer.definition["model"]["type"]
    return kind in ("WordPiece", "Unigram") or (
        kind == "BPE" and tokenizer.family in ("byte_level", "sentencepiece")
    )


def trim_tokenizer(
    tokenizer: Tokenizer, texts: Iterable[str], most: int | None, first: Iterable[str] = ()
) -> Tokenizer:
    """Keeps special tokens, what spells any other word, and the commonest tokens: `most` in all.

    The tokens of the texts in `first` come before the commonest.
    """
    if not can_trim(tokenizer):
        raise UserError(
            "Only WordPiece, Unigram, or a BPE that can fall back on bytes, can be trimmed. "
            "Drop data.tokenizer.trim."
        )
    counts = token_counts(tokenizer, texts)
    wanted = [
        *itertools.chain.from_iterable(map(tokenizer.encode, first)),
        *sorted(counts, key=lambda index: (-counts[index], index)),
    ]
    kept, ranks = needed_tokens(tokenizer, counts), _ranks(tokenizer)
    if most is not None and tokenizer.definition["model"]["type"] != "BPE":
        wanted += _in_scripts_of(tokenizer, counts)
    if most is not None and most < len(kept):
        raise UserError(
            f"This vocabulary needs {len(kept)} tokens for its bytes and special tokens. Keep at least those."
        )
    for index in wanted:
        if len(kept) == most:
            break
        if (token := tokenizer.tokens[index]) not in kept:
            needed = ({token} | _built_on_the_way_to(token, ranks)) - kept
            if most is None or len(kept) + len(needed) <= most:
                kept |= needed
    return _restricted(tokenizer, kept)


def _ranks(tokenizer: Tokenizer) -> dict[tuple[str, str], int]:
    """Of a BPE's merges. The other kinds take whichever pieces there are, so a piece needs no others."""
    merges = tokenizer.merges if tokenizer.definition["model"]["type"] == "BPE" else []
    return {(left, right): rank for rank, (left, right) in reversed(list(enumerate(merges)))}


def needed_tokens(tokenizer: Tokenizer, used: Iterable[int]) -> set[str]:
    """The special ones, and the bytes or characters."""
    model, ranks = tokenizer.definition["model"], _ranks(tokenizer)
    if model["type"] == "BPE":
        merged = {left + right for left, right in ranks}
        if model["ignore_merges"]:  # Then a word may be a token that no merge builds.
            merged |= {token for token in tokenizer.unbuilt_tokens if len(token) > 1}
        kept = {token for token in tokenizer.backend.get_vocab() if token not in merged}
    else:
        spelling = (tokenizer.tokens[index] for index in _in_scripts_of(tokenizer, used))
        kept = {token for token in spelling if len(token.removeprefix("##") or token) == 1}
    kept |= {entry["content"] for entry in tokenizer.definition["added_tokens"]}
    for token in _named_tokens(tokenizer) - kept:
        kept |= {token} | _built_on_the_way_to(token, ranks)
    return kept


def token_counts(tokenizer: Tokenizer, texts: Iterable[str]) -> Counter[int]:
    remaining = iter(texts)
    batches = iter(lambda: list(itertools.islice(remaining, _TEXTS_AT_ONCE)), [])
    return Counter(index for batch in batches for ids in tokenizer.encode_batch(batch) for index in ids)


def _script(character: str) -> str:
    """Unicode begins a letter's name with its script. The usual signs count as Latin."""
    is_sign = unicodedata.category(character)[0] not in "LM"
    if character == _SPACE_MARK or ord(character) < (_FIRST_RARE_SYMBOL if is_sign else 0x100):
        return "LATIN"
    return unicodedata.name(character, "").partition(" ")[0]


def _in_scripts_of(tokenizer: Tokenizer, used: Iterable[int]) -> list[int]:
    """The tokens that are written in Latin or in a script of the used ones, the commonest in other text first.

    A multilingual vocabulary has over ten thousand single characters, which would outweigh a small model.
    """
    tokens, model = tokenizer.tokens, tokenizer.definition["model"]
    scripts = {"LATIN", *map(_script, {character for index in used for character in tokens[index]})}
    allowed = {character for character in set("".join(tokens)) if _script(character) in scripts}
    # WordPiece numbers its tokens by their frequency, after BERT's placeholders.
    scores = [score for _, score in model["vocab"]] if model["type"] == "Unigram" else []
    found = [
        index
        for index, token in enumerate(tokens[: len(scores) or None])
        if allowed.issuperset(token) and not token.startswith("[unused")
    ]
    return sorted(found, key=scores.__getitem__, reverse=True) if scores else found


def _named_tokens(tokenizer: Tokenizer) -> set[str]:
    """Those that settings refer to. An end token, for one, may be an ordinary entry."""
    settings = [*tokenizer.settings.items(), *tokenizer.settings.get(GENERATION, {}).items()]
    named = {
        token for key, value in settings if key.endswith(("_token", "_token_id")) for token in listed(value)
    }
    model = tokenizer.definition["model"]
    unknown = model.get("unk_token") if model.get("unk_id") is None else tokenizer.tokens[model["unk_id"]]
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)] if model.get("byte_fallback") else []
    return set(tokenizer.tokens).intersection([*named, unknown, *bytes_])


def merges_of(word: str, ranks: dict[tuple[str, str], int]) -> list[list[str]]:
    """Its pieces at first, and after each merge."""
    steps = [parts := list(word)]
    while options := [
        (ranks[pair], at) for at, pair in enumerate(itertools.pairwise(parts)) if pair in ranks
    ]:
        _, at = min(options)
        steps.append(parts := [*parts[:at], parts[at] + parts[at + 1], *parts[at + 2 :]])
    return steps


def _built_on_the_way_to(token: str, ranks: dict[tuple[str, str], int]) -> set[str]:
    return {part for parts in merges_of(token, ranks) for part in parts if len(part) > 1}


def _restricted(tokenizer: Tokenizer, kept: set[str]) -> Tokenizer:
    ids = {token: index for index, token in enumerate(token for token in tokenizer.tokens if token in kept)}
    definition = json.loads(tokenizer.backend.to_str())
    model = definition["model"]
    # Added tokens go into the vocabulary too, or the library would number them afresh.
    if model["type"] == "Unigram":
        scores = dict(model["vocab"])
        model["vocab"] = [[token, scores.get(token, 0.0)] for token in ids]
        model["unk_id"] = None if model["unk_id"] is None else ids[tokenizer.tokens[model["unk_id"]]]
    else:
        model["vocab"] = ids
    if "merges" in model:
        model["merges"] = [pair for pair in tokenizer.merges if {*pair, "".join(pair)} <= kept]
    for entry in definition["added_tokens"]:
        entry["id"] = ids[entry["content"]]
    processor: dict[str, Any] = definition["post_processor"] or {}
    for step in processor.get("processors", [processor]):
        for key in step.keys() & {"cls", "sep"}:  # RoBERTa's and the older BERTs'.
            step[key] = [step[key][0], ids[step[key][0]]]
        for special in step.get("special_tokens", {}).values():
            special["ids"] = [ids[token] for token in special["tokens"]]
    return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(definition)), tokenizer.settings)
