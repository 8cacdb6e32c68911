"""A run's tokenizer and token stores, made once and kept in its folder."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from parelm.core.errors import UserError
from parelm.core.files import atomic
from parelm.data.splits import Split, find_splits
from parelm.data.store import TokenStore, write_store
from parelm.data.tokenizer import Tokenizer
from parelm.data.tokenizer_training import train_tokenizer
from parelm.data.tokenizer_trimming import trim_tokenizer
from parelm.models.folder import Bundle
from parelm.models.loading import load_bundle, load_tokenizer
from parelm.models.vocabulary_trimming import trim_to
from parelm.recipes.schema import DataConfig, Recipe

log = logging.getLogger(__name__)

_BPE_SAMPLE_CHARACTERS = 200_000_000  # The trainer holds every distinct word, and more text adds little.


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: TokenStore
    held_out: dict[str, TokenStore]  # `valid`, and `test` if there is one.


def splits_of(data: DataConfig) -> dict[str, Split]:
    if data.path is None:
        raise UserError("There is no text to train on. Give --data with a file, a folder or a quoted glob.")
    return find_splits(data.path, data.valid, data.test, data.text_field, data.hold_out)


def prepare_corpus(recipe: Recipe, splits: dict[str, Split], folder: Path) -> Corpus:
    if not (folder / "tokenizer").is_dir():
        made = _make_tokenizer(recipe, splits["train"])
        with atomic(folder / "tokenizer") as draft:
            draft.mkdir()
            made.save(draft)
    tokenizer = Tokenizer.load(folder / "tokenizer")
    stores = {
        name: TokenStore(folder / name)
        if (folder / name).is_dir()
        else write_store(folder / name, split, tokenizer)
        for name, split in splits.items()
    }
    sizes = ", ".join(f"{name} {len(store):,}" for name, store in stores.items())
    log.info("Tokens: %s; vocabulary %s", sizes, f"{tokenizer.vocab_size:,}")
    return Corpus(tokenizer, stores.pop("train"), stores)


def load_outside_model(recipe: Recipe, source: str, tokenizer: Tokenizer) -> Bundle:
    """A folder or hub model, cut down to the run's tokenizer if the recipe trims that."""
    bundle = load_bundle(source)
    return bundle if recipe.data.tokenizer.trim is None else trim_to(bundle, tokenizer)


def trimmed_to_text(tokenizer: Tokenizer, train: Split, trim: int | Literal["used"]) -> Tokenizer:
    texts = (piece.text for piece in train.first(_BPE_SAMPLE_CHARACTERS).pieces())
    return trim_tokenizer(tokenizer, texts, None if trim == "used" else trim)


def _make_tokenizer(recipe: Recipe, train: Split) -> Tokenizer:
    config = recipe.data.tokenizer
    source = config.source or next(iter(recipe.outside_models()), None)
    if config.kind == "model" and source is None:
        raise UserError("data.tokenizer.kind is 'model', but no model is named. Give data.tokenizer.source.")
    if config.kind in ("auto", "model") and source is not None:
        if config.kind == "model" and config.vocab_size is not None:
            raise UserError(
                f"{source} brings its own tokenizer, so drop data.tokenizer.vocab_size, or use trim."
            )
        if config.trim is None:
            return load_tokenizer(source)
        return trimmed_to_text(load_tokenizer(source), train, config.trim)
    if config.trim is not None:
        raise UserError("data.tokenizer.trim cuts a model's tokenizer. For a new one, set vocab_size.")
    if config.kind in ("auto", "bpe"):
        train = train.first(_BPE_SAMPLE_CHARACTERS)
    return train_tokenizer(config, (piece.text for piece in train.pieces()))
