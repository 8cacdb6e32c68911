"""A model's generation_config.json, kept in its tokenizer's settings.

Tokens are stored as strings in place of ids, so that they stay right when a vocabulary is trimmed.
"""

from collections.abc import Callable
from typing import Any

GENERATION = "generation"

_SEQUENCE_KEYS = ("bad_words_ids", "force_words_ids")


def translated(config: dict[str, Any], lookup: Callable[[Any], Any]) -> dict[str, Any]:
    """With each token replaced by its `lookup`. Whatever needs a token that has none is left out."""

    def whole(tokens: Any) -> Any:
        if not isinstance(tokens, list):
            return lookup(tokens)
        found = [whole(token) for token in tokens]
        return None if None in found else found

    result = {}
    for key, value in config.items():
        if value is None:
            continue
        if key == "sequence_bias":
            value = [[found, bias] for tokens, bias in value if (found := whole(tokens)) is not None]
        elif key.endswith(("_token_id", "suppress_tokens")) or key in _SEQUENCE_KEYS:
            if isinstance(value, list):
                value = [found for found in map(whole, value) if found is not None]
            else:
                value = lookup(value)
        if value is not None and value != []:
            result[key] = value
    return result


def listed(value: Any) -> list[Any]:
    """transformers takes one token or several under the same key."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def sampling_of(config: dict[str, Any]) -> dict[str, float]:
    """The numbers that steer sampling. Greedy decoding is a temperature of 0."""
    keys = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    found = {key: config[key] for key in keys if isinstance(config.get(key), int | float)}
    return found | {"temperature": 0.0} if config.get("do_sample") is False else found


def unapplied(config: dict[str, Any]) -> list[str]:
    """The keys that change what transformers generates, and that only transformers obeys."""
    keys = ("stop_strings", "begin_suppress_tokens", "sequence_bias", "no_repeat_ngram_size", *_SEQUENCE_KEYS)
    return [key for key in keys if config.get(key)]
