"""Describes a tokenizer in GGUF's terms, or refuses if llama.cpp would misread ordinary text."""

from dataclasses import dataclass, field

import gguf

from parelm.core.errors import UserError, warn_once
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.probes import PLAIN_TEXT
from parelm.exporters.gguf import sentencepiece
from parelm.exporters.gguf.differences import known_differences
from parelm.exporters.gguf.pre_tokenizers import pre_tokenizer_of
from parelm.exporters.gguf.sentencepiece import SPACE
from parelm.exporters.gguf.special_tokens import add_special_tokens, unexpressed_ends
from parelm.exporters.gguf.task_vocabulary import encoder_vocabulary, is_for_encoders

# llama.cpp's server parses thoughts and tool calls out of the text, so these must not be hidden from it.
_SHOWN_MARKERS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')


@dataclass
class Vocabulary:
    model: str
    tokens: list[str]
    types: list[int]
    pre: str = "default"
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    prefix: sentencepiece.Prefix = "never"


def vocabulary_of(tokenizer: Tokenizer, needs_merges: bool = False) -> Vocabulary:
    model = tokenizer.definition["model"]
    if is_for_encoders(tokenizer):
        return Vocabulary(**encoder_vocabulary(tokenizer, *_entries(tokenizer)))
    if tokenizer.lowercases:
        raise _refusal("a tokenizer that lower-cases")
    if model["type"] == "BPE" and not (model["continuing_subword_prefix"] or model["end_of_word_suffix"]):
        if tokenizer.family == "byte_level":
            return _byte_level(tokenizer)
        if tokenizer.family == "sentencepiece" and model["byte_fallback"]:
            return _sentencepiece(tokenizer, needs_merges)
        if tokenizer.family == "char" and not model["merges"]:
            return _characters(tokenizer)
    raise _refusal(f"a {model['type']} tokenizer of this kind")


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, needs_merges: bool = False) -> None:
    """Call it after `add_name`: llama.cpp's tokenizer reads the model's name, which may have to change."""
    vocabulary = vocabulary_of(tokenizer, needs_merges)
    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.pre)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.types)
    if vocabulary.merges:
        writer.add_token_merges(vocabulary.merges)
    if vocabulary.scores:
        writer.add_token_scores(vocabulary.scores)
    writer.add_add_space_prefix(vocabulary.prefix == "unconditional")
    if vocabulary.prefix == "first":
        writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", "first")
    writer.add_remove_extra_whitespaces(False)
    writer.add_bool("tokenizer.ggml.clean_spaces", False)
    add_special_tokens(writer, tokenizer)
    for difference in known_differences(tokenizer, vocabulary):
        warn_once(str(difference))
    if ends := unexpressed_ends(tokenizer):
        warn_once(
            f"GGUF has no way to make llama.cpp stop at the end token {', '.join(ends)}. "
            "`parelm generate` stops there; give other programs a stop string",
        )


def _refusal(what: str) -> UserError:
    return UserError(
        f"llama.cpp cannot reproduce {what}, so a GGUF file would misread text. "
        "A new model can be trained with data.tokenizer.kind=bpe."
    )


def _require_plain_text_kept(tokenizer: Tokenizer, prefix: str = "") -> None:
    if (read := tokenizer.decode(tokenizer.encode(PLAIN_TEXT))) != prefix + PLAIN_TEXT:
        at = next(
            (
                at
                for at, pair in enumerate(zip(read, prefix + PLAIN_TEXT, strict=False))
                if len(set(pair)) > 1
            ),
            0,
        )
        part = slice(max(0, at - 10), at + 10)
        raise _refusal(
            f"a normalizer or pre-tokenizer that reads {(prefix + PLAIN_TEXT)[part]!r} as {read[part]!r}"
        )


def _entries(tokenizer: Tokenizer) -> tuple[list[str], list[int]]:
    """Each id's token and type."""
    tokens, types = list(tokenizer.tokens), [gguf.TokenType.NORMAL] * tokenizer.vocab_size
    for index in set(range(len(tokens))) - set(tokenizer.backend.get_vocab().values()):
        tokens[index], types[index] = f"[no token {index}]", gguf.TokenType.UNUSED
    for added in tokenizer.definition["added_tokens"]:
        if added["id"] == tokenizer.unknown_id != tokenizer.eos_id:
            types[added["id"]] = gguf.TokenType.UNKNOWN
        elif added["special"] and added["content"] not in _SHOWN_MARKERS:
            types[added["id"]] = gguf.TokenType.CONTROL
        else:
            types[added["id"]] = gguf.TokenType.USER_DEFINED
    return tokens, types


def _merges(tokenizer: Tokenizer) -> list[str]:
    # Of a merge that is listed twice, llama.cpp takes the first rank and the source the last.
    merges = list(dict.fromkeys(" ".join(merge) for merge in reversed(tokenizer.merges)))[::-1]
    # llama.cpp insists on a merge, so the byte tokenizer gets one that no text can trigger.
    end = tokenizer.tokens[tokenizer.eos_id]
    return merges or [f"{end} {end}"]


def _byte_level(tokenizer: Tokenizer) -> Vocabulary:
    if any(step.get("add_prefix_space") for step in tokenizer.steps("pre_tokenizer")):
        raise _refusal("a byte-level tokenizer that puts a space before each text (add_prefix_space)")
    if (pre := pre_tokenizer_of(tokenizer)) is None:
        raise _refusal("the rule by which this tokenizer splits words")
    _require_plain_text_kept(tokenizer)
    return Vocabulary("gpt2", *_entries(tokenizer), pre, _merges(tokenizer))


def _sentencepiece(tokenizer: Tokenizer, needs_merges: bool) -> Vocabulary:
    """llama.cpp's SentencePiece model is the one that every program reads, so its BPE serves only to be exact."""
    prefix = sentencepiece.prefix_of(tokenizer)
    _require_plain_text_kept(tokenizer, "" if prefix == "never" else " ")
    tokens, types = _sentencepiece_entries(tokenizer)
    if not sentencepiece.merges_across_lines(tokenizer):
        inexact = sentencepiece.joined_without_a_merge(tokenizer) or sentencepiece.missing_bytes(tokenizer)
        if prefix == "never" and (inexact or needs_merges) and tokenizer.bos_id is not None:
            # gemma4 always adds a begin token.
            return Vocabulary("gemma4", tokens, types, "gemma4", _merges(tokenizer))
        if prefix in ("first", "never") and inexact:
            return Vocabulary("gpt2", tokens, types, "sarvam-moe", _merges(tokenizer), prefix=prefix)
    # It joins the pair whose result scores highest, so a token's score is minus its merge's rank.
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(tokenizer.merges):
        ranks.setdefault("".join(merge), rank)
    scores = [-float(ranks.get(token, 1e9)) for token in tokenizer.tokens]
    # It adds a space at the start and after each added token, or nowhere. A chat is then exact only without any.
    adds_none = prefix == "never" or (prefix == "first" and sentencepiece.chats_open_with_a_token(tokenizer))
    merges = _merges(tokenizer) if needs_merges else []
    return Vocabulary(
        "llama", tokens, types, "default", merges, scores, "never" if adds_none else "unconditional"
    )


def _sentencepiece_entries(tokenizer: Tokenizer) -> tuple[list[str], list[int]]:
    tokens, types = _entries(tokenizer)
    ids = {token: index for index, token in enumerate(tokens)}
    for token in ids.keys() & set(map(sentencepiece.byte_token, range(256))):
        types[ids[token]] = gguf.TokenType.BYTE
    # llama.cpp finds and prints a user-defined token as it is written, so there ▁ would not be a space.
    built = set(map("".join, tokenizer.merges))
    replaces_spaces = any(map(sentencepiece.writes_spaces, tokenizer.steps("normalizer")))
    for added in tokenizer.definition["added_tokens"]:
        index, spaced = added["id"], added["content"].replace(SPACE, " ")
        if types[index] != gguf.TokenType.USER_DEFINED or SPACE not in added["content"]:
            continue
        if added["normalized"] and replaces_spaces and spaced not in ids:
            tokens[index] = spaced
        elif added["content"] in built:
            types[index] = gguf.TokenType.NORMAL
    return tokens, types


def _characters(tokenizer: Tokenizer) -> Vocabulary:
    """A unigram model whose pieces are single characters. It writes a space as ▁."""
    if SPACE in tokenizer.tokens:
        raise _refusal("a character tokenizer that tells ▁ from a space")
    tokens, types = _entries(tokenizer)
    return Vocabulary(
        "t5", [token.replace(" ", SPACE) for token in tokens], types, scores=[-1.0] * len(tokens)
    )
