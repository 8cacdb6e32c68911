"""Cuts a vocabulary down to what some text uses. Any other text is still tokenized, in smaller pieces."""

import copy
import itertools
import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

import tokenizers

from parelm.core.errors import UserError
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.generation import GENERATION, listed


def trim_tokenizer(
    tokenizer: Tokenizer, texts: Iterable[str], most: int | None, first: Iterable[str] = ()
) -> Tokenizer:
    """Keeps bytes, special tokens, and the commonest tokens with the merges that build them: `most` in all.

    The tokens of the texts in `first` come before the commonest.
    """
    kind = tokenizer.definition["model"]["type"]
    if kind == "WordPiece":  # It takes the longest piece that fits, so a piece needs no others.
        ranks, merged = {}, {token for token in tokenizer.tokens if len(token.removeprefix("##")) > 1}
    elif kind == "BPE" and tokenizer.family in ("byte_level", "sentencepiece"):
        ranks = {(left, right): rank for rank, (left, right) in reversed(list(enumerate(tokenizer.merges)))}
        merged = {left + right for left, right in ranks}
        if tokenizer.definition["model"]["ignore_merges"]:  # Then a word may be a token that no merge builds.
            merged |= {token for token in tokenizer.unbuilt_tokens if len(token) > 1}
    else:
        raise UserError(
            "Only WordPiece, or a BPE that can fall back on bytes, can be trimmed. Drop data.tokenizer.trim."
        )
    kept = {token for token in tokenizer.backend.get_vocab() if token not in merged}
    kept |= {entry["content"] for entry in tokenizer.definition["added_tokens"]}
    for token in _named_tokens(tokenizer) - kept:
        kept |= {token} | _built_on_the_way_to(token, ranks)
    if most is not None and most < len(kept):
        raise UserError(
            f"This vocabulary needs {len(kept)} tokens for its bytes and special tokens. Keep at least those."
        )
    counts = Counter(itertools.chain.from_iterable(map(tokenizer.encode, texts)))
    commonest = sorted(counts, key=lambda index: (-counts[index], index))
    for index in [*itertools.chain.from_iterable(map(tokenizer.encode, first)), *commonest]:
        if (token := tokenizer.tokens[index]) not in kept:
            needed = ({token} | _built_on_the_way_to(token, ranks)) - kept
            if most is None or len(kept) + len(needed) <= most:
                kept |= needed
    return _restricted(tokenizer, kept)


def _named_tokens(tokenizer: Tokenizer) -> set[str]:
    """Those that settings refer to. An end token, for one, may be an ordinary entry."""
    settings = [*tokenizer.settings.items(), *tokenizer.settings.get(GENERATION, {}).items()]
    named = {
        token for key, value in settings if key.endswith(("_token", "_token_id")) for token in listed(value)
    }
    return set(tokenizer.tokens).intersection([*named, getattr(tokenizer.backend.model, "unk_token", None)])


def _built_on_the_way_to(token: str, ranks: dict[tuple[str, str], int]) -> set[str]:
    parts, built = list(token), set()
    while options := [
        (ranks[pair], at) for at, pair in enumerate(itertools.pairwise(parts)) if pair in ranks
    ]:
        _, at = min(options)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
        built.add(parts[at])
    return built


def _restricted(tokenizer: Tokenizer, kept: set[str]) -> Tokenizer:
    ids = {token: index for index, token in enumerate(token for token in tokenizer.tokens if token in kept)}
    definition = copy.deepcopy(tokenizer.definition)
    # Added tokens go into the vocabulary too, or the library would number them afresh.
    definition["model"]["vocab"] = ids
    if "merges" in definition["model"]:
        definition["model"]["merges"] = [pair for pair in tokenizer.merges if {*pair, "".join(pair)} <= kept]
    for entry in definition["added_tokens"]:
        entry["id"] = ids[entry["content"]]
    processor: dict[str, Any] = definition["post_processor"] or {}
    for step in processor.get("processors", [processor]):
        for key in step.keys() & {"cls", "sep"}:  # RoBERTa's and the older BERTs'.
            step[key] = [step[key][0], ids[step[key][0]]]
        for special in step.get("special_tokens", {}).values():
            special["ids"] = [ids[token] for token in special["tokens"]]
    return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(definition)), tokenizer.settings)
