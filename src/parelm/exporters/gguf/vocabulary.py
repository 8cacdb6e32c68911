"""Describes a tokenizer in GGUF's terms, or refuses if llama.cpp would split text differently."""

from dataclasses import dataclass, field

import gguf

from parelm.core.errors import UserError
from parelm.data.tokenizers.base import Tokenizer

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_THE_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp has its splitting rules built in, under these names.
_PRE_TOKENIZERS = {
    ("gpt2_rule",): "gpt-2",
    ("single_digits", "gpt2_rule"): "smollm",
    (_WORDS + r"\p{N}" + _THE_REST,): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _THE_REST,): "llama-bpe",
}


@dataclass
class Vocabulary:
    model: str
    tokens: list[str]
    types: list[int]
    pre: str = "default"
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    if tokenizer.lowercases:
        raise _refusal("a tokenizer that lower-cases")
    if tokenizer.definition["model"]["type"] == "BPE":
        if tokenizer.family == "byte_level":
            return _byte_level(tokenizer)
        if tokenizer.family == "sentencepiece" and tokenizer.definition["model"]["byte_fallback"]:
            return _sentencepiece(tokenizer)
        if tokenizer.family == "char" and not tokenizer.definition["model"]["merges"]:
            return _characters(tokenizer)
    raise _refusal(f"a {tokenizer.definition['model']['type']} tokenizer of this kind")


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    vocabulary = vocabulary_of(tokenizer)
    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.pre)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.types)
    if vocabulary.merges:
        writer.add_token_merges(vocabulary.merges)
    if vocabulary.scores:
        writer.add_token_scores(vocabulary.scores)
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_bos_token_id(tokenizer.start_id)
    if tokenizer.unknown_id is not None:
        writer.add_unk_token_id(tokenizer.unknown_id)
    writer.add_add_bos_token(tokenizer.bos_id is not None)
    writer.add_add_eos_token(False)
    writer.add_add_space_prefix(tokenizer.decode(tokenizer.encode("a")).startswith(" "))
    writer.add_remove_extra_whitespaces(False)
    if template := tokenizer.settings.get("chat_template"):
        writer.add_chat_template(template)


def _refusal(what: str) -> UserError:
    return UserError(
        f"llama.cpp cannot reproduce {what}, so a GGUF file would misread text. "
        "Export to onnx or hf instead, or train with data.tokenizer.kind=bpe."
    )


def _types(tokenizer: Tokenizer) -> list[int]:
    types = [gguf.TokenType.NORMAL] * tokenizer.vocab_size
    for added in tokenizer.definition["added_tokens"]:
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    if tokenizer.unknown_id is not None and tokenizer.unknown_id != tokenizer.eos_id:
        types[tokenizer.unknown_id] = gguf.TokenType.UNKNOWN
    return types


def _splitting_rules(tokenizer: Tokenizer) -> tuple[str, ...]:
    rules = []
    for step in tokenizer.steps("pre_tokenizer"):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            rules += ["gpt2_rule"] if step["use_regex"] else []
        elif step["type"] == "Digits" and step["individual_digits"]:
            rules.append("single_digits")
        else:
            rules.append(step.get("pattern", {}).get("Regex", step["type"]))
    return tuple(rules)


def _byte_level(tokenizer: Tokenizer) -> Vocabulary:
    pre = _PRE_TOKENIZERS.get(_splitting_rules(tokenizer))
    if pre is None:
        raise _refusal("the rule by which this tokenizer splits words")
    end = tokenizer.tokens[tokenizer.eos_id]
    # llama.cpp insists on a merge, so the byte tokenizer gets one that no text can trigger.
    merges = [" ".join(merge) for merge in tokenizer.merges] or [f"{end} {end}"]
    return Vocabulary("gpt2", tokenizer.tokens, _types(tokenizer), pre, merges)


def _sentencepiece(tokenizer: Tokenizer) -> Vocabulary:
    """llama.cpp merges the pair whose result scores highest, so a token's score is minus its merge's rank."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(tokenizer.merges):
        ranks.setdefault("".join(merge), rank)
    types = _types(tokenizer)
    for index, token in enumerate(tokenizer.tokens):
        if len(token) == len("<0x00>") and token.startswith("<0x") and len(tokenizer.token_bytes[index]) == 1:
            types[index] = gguf.TokenType.BYTE
    scores = [-float(ranks.get(token, 1e9)) for token in tokenizer.tokens]
    return Vocabulary("llama", tokenizer.tokens, types, scores=scores)


def _characters(tokenizer: Tokenizer) -> Vocabulary:
    """A unigram model whose pieces are single characters. It writes a space as ▁."""
    if "▁" in tokenizer.tokens:
        raise _refusal("a character tokenizer that tells ▁ from a space")
    tokens = [token.replace(" ", "▁") for token in tokenizer.tokens]
    return Vocabulary("t5", tokens, _types(tokenizer), scores=[-1.0] * len(tokens))
