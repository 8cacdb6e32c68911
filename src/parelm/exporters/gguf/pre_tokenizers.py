"""llama.cpp has its rules for splitting words built in, each under a name. This finds a tokenizer's."""

from typing import Any

from parelm.data.tokenizers.base import Tokenizer

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _rule(*alternatives: str) -> tuple[str, ...]:
    return ("|".join([*alternatives, r"\s*[\r\n]+|\s+(?!\S)|\s+"]),)


# A name also decides whether a word that is in the vocabulary skips the merges: see IGNORING_MERGES.
_NAMES = {
    (_GPT2,): ("gpt-2",),
    (_DIGIT, _GPT2): ("smollm",),
    _rule(_CONTRACTIONS, _LEAD + r"\p{L}+", _DIGIT, _SIGNS): ("qwen2",),
    _rule(_CONTRACTIONS, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"): ("qwen35",),
    _rule(_CONTRACTIONS, _LEAD + r"\p{L}+", _DIGITS, _SIGNS): ("dbrx", "llama-bpe"),
    _rule(*_CASED_WORDS, _DIGIT, _SIGNS_AND_SLASHES): ("tekken",),
    _rule(*(f"{word}{_CONTRACTIONS}?" for word in _CASED_WORDS), _DIGITS, _SIGNS_AND_SLASHES): (
        "gpt-4o",
        "inkling2",
    ),
}
# llama-bpe and tekken also add a begin token by default, which the file's own key overrides.
IGNORING_MERGES = ("llama-bpe", "tekken", "inkling2")
_SYNONYMS = {
    "\r": r"\r",
    "\n": r"\n",
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _CONTRACTIONS,
    "'(?i:[sdmt]|ll|ve|re)": _CONTRACTIONS,
    r"\p{N}{1}": _DIGIT,
}


def pre_tokenizer_of(tokenizer: Tokenizer) -> str | None:
    """For a byte-level BPE. None if llama.cpp has no such rule."""
    patterns = tuple(pattern for step in tokenizer.steps("pre_tokenizer") for pattern in _patterns(step))
    if (names := _NAMES.get(patterns)) is None:
        return None
    if not tokenizer.definition["model"]["ignore_merges"]:
        return names[0]
    # Only recent builds know inkling2, so it is kept for the vocabularies that need it.
    return names[0] if names[-1] == "inkling2" and not words_without_merges(tokenizer) else names[-1]


def words_without_merges(tokenizer: Tokenizer) -> list[str]:
    """The text of tokens that only ignore_merges can give: whole words that the merges do not build."""
    words = []
    for token in tokenizer.unbuilt_tokens:
        text = tokenizer.decode([tokenizer.definition["model"]["vocab"][token]])
        if [piece for piece, _ in tokenizer.backend.pre_tokenizer.pre_tokenize_str(text)] == [token]:
            words.append(text)
    return words


def _patterns(step: dict[str, Any]) -> list[str]:
    """The expressions whose matches a step makes into words, or else its type."""
    if step["type"] == "ByteLevel":
        return [_GPT2] if step["use_regex"] else []
    if step["type"] == "Digits" and step["individual_digits"]:
        return [_DIGIT]
    pattern = step.get("pattern", {}).get("Regex")
    if pattern is None:
        return [step["type"]]
    for written, usual in _SYNONYMS.items():
        pattern = pattern.replace(written, usual)
    # Each rule for words matches all of a text, so it is the same to remove what lies between its matches.
    keeps_matches = step["behavior"] == "Removed" and step["invert"] and pattern != _DIGIT
    return [pattern if step["behavior"] == "Isolated" or keeps_matches else step["type"]]
