"""The tokenizers that only embedders and rerankers bring to GGUF, WordPiece and Unigram, and how a pair is joined."""

import base64
from typing import Any

import gguf

from parelm.core.errors import UserError
from parelm.data.labeled.scheme import has_scheme
from parelm.data.tokenizers.base import Tokenizer
from parelm.exporters.gguf.sentencepiece import SPACE, prefix_of


def _is_pooled(tokenizer: Tokenizer) -> bool:
    return has_scheme(tokenizer, "embeddings") or has_scheme(tokenizer, "rankings")


def is_for_encoders(tokenizer: Tokenizer) -> bool:
    """llama.cpp does not write these back as text, and so can have them only in a model that generates none."""
    return _is_pooled(tokenizer) and tokenizer.definition["model"]["type"] in ("WordPiece", "Unigram")


def closing_id(tokenizer: Tokenizer) -> int:
    """The file's end token. An embedder made from a chat model may close a text with another than its `eos_token`."""
    after = tokenizer.frame[1]
    return after[0] if after and _is_pooled(tokenizer) else tokenizer.eos_id


def check_frame(tokenizer: Tokenizer) -> None:
    """The special tokens around a text count in its vector, so llama.cpp must add the same ones."""
    before, after = tokenizer.frame
    if len(before) > 1 or len(after) > 1:
        raise UserError(
            "llama.cpp puts at most one token before a text and one after, and this tokenizer puts more."
        )
    is_wordpiece = tokenizer.definition["model"]["type"] == "WordPiece"
    if is_wordpiece and not (before and after == [tokenizer.named_id("sep_token")]):
        raise UserError(
            "llama.cpp puts [CLS] and [SEP] around each WordPiece text, and this tokenizer does not."
        )


def encoder_vocabulary(tokenizer: Tokenizer, tokens: list[str], types: list[int]) -> dict[str, Any]:
    """The fields of a `Vocabulary`."""
    model = tokenizer.definition["model"]
    if model["type"] == "Unigram":
        if tokenizer.lowercases or model.get("byte_fallback"):
            raise UserError(
                "llama.cpp cannot reproduce a Unigram tokenizer that lower-cases or falls back on bytes."
            )
        scores = [score for _, score in model["vocab"]]
        scores += [0.0] * (len(tokens) - len(scores))
        types[model["unk_id"]] = gguf.TokenType.UNKNOWN
        prefix = "never" if prefix_of(tokenizer) == "never" else "unconditional"
        return {"model": "t5", "tokens": tokens, "types": types, "scores": scores, "prefix": prefix}
    # llama.cpp marks the pieces that begin a word, where the source marks those that continue one.
    mark = model["continuing_subword_prefix"]
    for index, token in enumerate(tokens):
        if types[index] == gguf.TokenType.NORMAL:
            tokens[index] = token.removeprefix(mark) if token.startswith(mark) else SPACE + token
    return {"model": "bert", "tokens": tokens, "types": types}


def _strips_accents(tokenizer: Tokenizer) -> bool:
    """BERT's normalizer does so whenever it lower-cases, unless it is told otherwise."""
    for step in tokenizer.steps("normalizer"):
        if step["type"] == "BertNormalizer":
            return bool(step["lowercase"] if step["strip_accents"] is None else step["strip_accents"])
    return any(step["type"] == "StripAccents" for step in tokenizer.steps("normalizer"))


def add_text_rules(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    kind, steps = tokenizer.definition["model"]["type"], tokenizer.steps("normalizer")
    if kind == "WordPiece":
        writer.add_bool("tokenizer.ggml.normalizer.lowercase", tokenizer.lowercases)
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", _strips_accents(tokenizer))
    if kind != "Unigram":
        return
    if maps := [step["precompiled_charsmap"] for step in steps if step.get("precompiled_charsmap")]:
        writer.add_precompiled_charsmap(base64.b64decode(maps[0]))
    # Whichever of its steps does it, a run of spaces may count as one.
    del writer.kv_data[0][gguf.Keys.Tokenizer.REMOVE_EXTRA_WS]
    writer.add_remove_extra_whitespaces(tokenizer.encode("a   a") == tokenizer.encode("a a"))


def remarks_on_text(tokenizer: Tokenizer, for_ollama: bool) -> list[str]:
    if tokenizer.definition["model"]["type"] != "WordPiece":
        return []
    remarks = []
    if not tokenizer.lowercases:
        remarks.append(
            "This model tells capitals apart. Ollama 0.24 and older releases of llama.cpp lower-case all WordPiece "
            "text, and so give other vectors. Use the llama.cpp of llama-cpp-python 0.3.38 or later"
        )
    elif for_ollama:
        remarks.append(
            "Ollama 0.24 has a WordPiece tokenizer of its own, which misreads accents, curly quotes, long dashes and "
            "signs such as $. For text that has those, serve the file with llama.cpp"
        )
    return remarks


def separates_pairs(tokenizer: Tokenizer) -> bool:
    """llama-server ends the query as it ends a text, and may add a separator before the passage."""
    (before, after), word = tokenizer.frame, tokenizer.settings["eos_token"]
    ids, separator = tokenizer.backend.encode(word, word).ids, [tokenizer.named_id("sep_token")]
    text = tokenizer.encode(word)
    for between in ([], separator):
        if ids == [*before, *text, *after, *between, *text, *after]:
            return bool(between)
    raise UserError("llama.cpp cannot put this tokenizer's special tokens around a query and its passage.")
