"""Builds byte, character, word and BPE tokenizers from training text, or opens another tool's."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

import tokenizers
from pydantic import Field, PositiveInt, model_validator
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from parelm.core.config import KindConfig, Patterns
from parelm.data.tokenizers.base import Tokenizer, byte_alphabet, numbered
from parelm.data.tokenizers.files import (
    MEAD_EXTRA_TOKENS,
    fastbpe_tokenizer,
    sentencepiece_tokenizer,
    wordpiece_tokenizer,
)
from parelm.data.tokenizers.passages import (
    FEWEST_PASSAGES,
    SPARE_MERGES,
    PassageIndex,
    Source,
    add_merges,
    all_texts,
    has_many_digits,
    passages_in,
    texts_in,
    without_long_numbers,
)

END_OF_TEXT = "<|endoftext|>"
END_OF_LINE = "<eos>"
UNKNOWN = "<unk>"
UNKNOWN_CHARACTER = "<|unknown|>"  # Not <unk>, which some corpora have as text.
_DEFAULT_BPE_SIZE = 4096
_SMALLEST_BPE_SIZE = 257
_FROM_FILES = ("fastbpe", "sentencepiece", "wordpiece")


class TokenizerConfig(KindConfig):
    kind: Literal["auto", "bpe", "byte", "char", "word", "model", "fastbpe", "sentencepiece", "wordpiece"] = (
        "auto"
    )
    """`auto` is that of the recipe's pretrained model or teacher, or else `bpe`, which is byte-level and is trained
    on the first 200 million characters. `word` sorts words by frequency, and has `<eos>` for each line end. `model`
    is the tokenizer of `source`."""
    vocab_size: int | None = Field(None, ge=3, le=1 << 24)
    """The most tokens that `bpe`, `char` or `word` learns. By default 4,096 for `bpe`."""
    source: str | None = None
    """The model whose tokenizer to take, or fastBPE's codes, SentencePiece's `.model` file or WordPiece's
    `vocab.txt`."""
    vocabulary: str | None = None
    """fastBPE's second file. Its tokens get MEAD's ids."""
    trim: PositiveInt | Literal["used"] | None = None
    """Reduces a model's vocabulary to so many tokens, or with `used` to those in the training text. Other words are
    then split into smaller pieces."""
    learn: PositiveInt | None = None
    """Adds up to so many tokens to a byte-level BPE, learned from the text. The model must be trained
    afterwards."""
    spaces_last: bool = False
    """Splits a word into the same pieces with a space before it and without, which helps a model to copy."""
    fixed_parts: bool = False
    """Makes one token of each part that at least 20 structured answers share, such as a JSON key with its
    punctuation."""
    extra_tokens: Patterns | None = None
    """Special tokens to add."""
    lowercase: bool = False
    """Lower-cases all other text, which rules out GGUF."""

    @property
    def changes_vocabulary(self) -> bool:
        return self.trim is not None or self.gains_tokens

    @property
    def gains_tokens(self) -> bool:
        return self.learn is not None or self.spaces_last or self.fixed_parts

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind in ("auto", "bpe") and (self.vocab_size or _DEFAULT_BPE_SIZE) < _SMALLEST_BPE_SIZE:
            raise ValueError(f"a BPE holds every byte, so vocab_size must be at least {_SMALLEST_BPE_SIZE}")
        if self.source is not None and self.kind not in ("auto", "model", *_FROM_FILES):
            raise ValueError("'source' names a model whose tokenizer to take, so set kind: model")
        if self.source is None and self.kind in _FROM_FILES:
            raise ValueError(f"give the {self.kind} file as 'source'")
        if (self.vocabulary is None) == (self.kind == "fastbpe"):
            raise ValueError("fastbpe, and no other kind, takes its codes as 'source' and a 'vocabulary'")
        if "" in (self.extra_tokens or ()):
            raise ValueError("an extra token cannot be empty")
        return self


def train_tokenizer(
    config: TokenizerConfig, sources: Iterable[Source], needed: Sequence[str] = (), guarded: bool = True
) -> Tokenizer:
    """`needed` are special tokens that the recipe calls for, beside the config's extra ones.

    A run from before 0.8 is not `guarded` against secrets, since it must get the vocabulary that it began with.
    """
    usual = MEAD_EXTRA_TOKENS if config.kind == "fastbpe" else ()
    extra = list(dict.fromkeys([*(usual if config.extra_tokens is None else config.extra_tokens), *needed]))
    sources = map(_lowered, sources) if config.lowercase else sources
    tokenizer = _made(config, sources, extra, guarded).with_tokens(extra)
    if config.lowercase and config.kind != "wordpiece":
        backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        steps = [normalizers.Lowercase(), *(() if backend.normalizer is None else [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)
        return Tokenizer(backend, tokenizer.settings)
    return tokenizer


def _lowered(source: Source) -> Source:
    return source.lower() if isinstance(source, str) else [text.lower() for text in source]


def _made(config: TokenizerConfig, sources: Iterable[Source], extra: list[str], guarded: bool) -> Tokenizer:
    source, vocabulary = (Path(path or "").expanduser() for path in (config.source, config.vocabulary))
    if config.kind == "fastbpe":
        return fastbpe_tokenizer(source, vocabulary, extra)
    if config.kind == "sentencepiece":
        return sentencepiece_tokenizer(source)
    if config.kind == "wordpiece":
        return wordpiece_tokenizer(source, config.lowercase)
    if config.kind == "byte":
        return _byte_tokenizer()
    if config.kind == "char":
        return _char_tokenizer(all_texts(sources), config.vocab_size)
    if config.kind == "word":
        return _word_tokenizer(sources, config.vocab_size, guarded)
    size, special = config.vocab_size or _DEFAULT_BPE_SIZE, list(dict.fromkeys([END_OF_TEXT, *extra]))
    backend = _byte_level(models.BPE())
    if guarded:
        return Tokenizer(_guarded_bpe(backend, sources, size, special), {"eos_token": END_OF_TEXT})
    _train_bpe(backend, all_texts(sources), size, special)
    return Tokenizer(backend, {"eos_token": END_OF_TEXT})


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _byte_tokenizer() -> Tokenizer:
    backend = _byte_level(models.BPE(numbered(byte_alphabet()), merges=[]))
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(backend, {"eos_token": END_OF_TEXT})


def _guarded_bpe(
    backend: tokenizers.Tokenizer, sources: Iterable[Source], size: int, special: list[str]
) -> tokenizers.Tokenizer:
    index = PassageIndex()
    texts = map(without_long_numbers, index.reading(sources))
    _train_bpe(backend, texts, size + SPARE_MERGES, special, FEWEST_PASSAGES)
    definition = json.loads(backend.to_str())
    model, unmerged = definition["model"], len({*special, *byte_alphabet()})
    model["vocab"] = {token: number for token, number in model["vocab"].items() if number < unmerged}
    model["merges"] = add_merges(model["vocab"], model["merges"], size - unmerged, index)
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


def _train_bpe(
    backend: tokenizers.Tokenizer, texts: Iterable[str], size: int, special: list[str], fewest_uses: int = 0
) -> None:
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=fewest_uses,
        initial_alphabet=byte_alphabet(),
        special_tokens=special,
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


def _char_tokenizer(texts: Iterable[str], vocab_size: int | None) -> Tokenizer:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    vocabulary = _by_frequency(counts, [END_OF_TEXT, UNKNOWN_CHARACTER], vocab_size)
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges=[], unk_token=UNKNOWN_CHARACTER))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([END_OF_TEXT, UNKNOWN_CHARACTER])
    return Tokenizer(backend, {"eos_token": END_OF_TEXT})


def _word_tokenizer(sources: Iterable[Source], vocab_size: int | None, guarded: bool) -> Tokenizer:
    counts: Counter[str] = Counter()
    passages: Counter[str] = Counter()
    for source in sources:
        for text in texts_in(source):
            counts.update(text.split())
            counts[END_OF_LINE] += text.count("\n")
        for passage in passages_in(source):
            passages.update(set(passage.split()))
    # A corpus such as WikiText has had its rare words replaced, and its scores compare only with all the others.
    if guarded and passages[UNKNOWN] < FEWEST_PASSAGES:
        for word in counts.keys() - {END_OF_LINE, UNKNOWN}:
            if passages[word] < FEWEST_PASSAGES or has_many_digits(word):
                counts[UNKNOWN] += counts.pop(word)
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
    return numbered(entry for entry in ranked if entry in kept)
