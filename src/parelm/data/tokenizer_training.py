"""Builds byte, character, word and BPE tokenizers from training text."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, Self

import tokenizers
from pydantic import Field, PositiveInt, model_validator
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from parelm.core.config import KindConfig
from parelm.data.tokenizer import Tokenizer, byte_alphabet

END_OF_TEXT = "<|endoftext|>"
END_OF_LINE = "<eos>"
UNKNOWN = "<unk>"
UNKNOWN_CHARACTER = "<|unknown|>"  # Not <unk>, which some corpora spell out.
_DEFAULT_BPE_SIZE = 4096
_SMALLEST_BPE_SIZE = 257


class TokenizerConfig(KindConfig):
    """`auto` takes the tokenizer of the recipe's pretrained model or teacher, and else trains a BPE."""

    kind: Literal["auto", "bpe", "byte", "char", "word", "model"] = "auto"
    vocab_size: int | None = Field(None, ge=3)
    source: str | None = None  # With kind `model`: whose tokenizer to take.
    trim: PositiveInt | Literal["used"] | None = None  # Cut a model's tokenizer down to this many tokens.

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind in ("auto", "bpe") and (self.vocab_size or _DEFAULT_BPE_SIZE) < _SMALLEST_BPE_SIZE:
            raise ValueError(f"a BPE holds every byte, so vocab_size must be at least {_SMALLEST_BPE_SIZE}")
        if self.source is not None and self.kind not in ("auto", "model"):
            raise ValueError("'source' names a model whose tokenizer to take, so set kind: model")
        return self


def train_tokenizer(config: TokenizerConfig, texts: Iterable[str]) -> Tokenizer:
    if config.kind == "byte":
        return _byte_tokenizer()
    if config.kind == "char":
        return _char_tokenizer(texts, config.vocab_size)
    if config.kind == "word":
        return _word_tokenizer(texts, config.vocab_size)
    return _bpe_tokenizer(texts, config.vocab_size or _DEFAULT_BPE_SIZE)


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _byte_tokenizer() -> Tokenizer:
    backend = _byte_level(models.BPE(_numbered(byte_alphabet()), merges=[]))
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(backend, {"eos_token": END_OF_TEXT})


def _bpe_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    backend = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        initial_alphabet=byte_alphabet(),
        special_tokens=[END_OF_TEXT],
        show_progress=False,
    )
    # The library would wrap a reader's error, with its file and line, in a bare Exception.
    failures: list[Exception] = []

    def until_failure() -> Iterator[str]:
        try:
            yield from texts
        except Exception as error:
            failures.append(error)

    backend.train_from_iterator(until_failure(), trainer)
    if failures:
        raise failures[0]
    return Tokenizer(backend, {"eos_token": END_OF_TEXT})


def _char_tokenizer(texts: Iterable[str], vocab_size: int | None) -> Tokenizer:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    vocabulary = _by_frequency(counts, [END_OF_TEXT, UNKNOWN_CHARACTER], vocab_size)
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges=[], unk_token=UNKNOWN_CHARACTER))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([END_OF_TEXT, UNKNOWN_CHARACTER])
    return Tokenizer(backend, {"eos_token": END_OF_TEXT})


def _word_tokenizer(texts: Iterable[str], vocab_size: int | None) -> Tokenizer:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text.split())
        counts[END_OF_LINE] += text.count("\n")
    vocabulary = _by_frequency(counts, [END_OF_LINE, UNKNOWN], vocab_size)
    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token=UNKNOWN))
    backend.normalizer = normalizers.Replace("\n", f" {END_OF_LINE} ")
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Tokenizer(backend, {"eos_token": END_OF_LINE})


def _by_frequency(counts: Counter[str], required: list[str], limit: int | None) -> dict[str, int]:
    """Frequent entries get low ids, which is what an adaptive softmax needs."""
    ranked = sorted({*counts, *required}, key=lambda entry: (-counts[entry], entry))
    optional = [entry for entry in ranked if entry not in required]
    kept = {*required, *optional[: None if limit is None else limit - len(required)]}
    return _numbered(entry for entry in ranked if entry in kept)


def _numbered(entries: Iterable[str]) -> dict[str, int]:
    return {entry: index for index, entry in enumerate(entries)}
