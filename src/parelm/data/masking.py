"""The corruption that a masked language model learns to undo (Devlin et al., 2019)."""

from dataclasses import replace
from typing import Self

import numpy as np
import torch
from pydantic import Field, model_validator

from parelm.core.config import Config, Fraction
from parelm.core.errors import UserError
from parelm.data.batch import IGNORED, Batch
from parelm.data.tokenizers.base import MASK, Tokenizer


class MaskingConfig(Config):
    rate: Fraction = Field(0.15, gt=0)
    """The share of tokens that are selected, anew in each epoch."""
    mask: Fraction = 0.8
    """The share of those that become `[MASK]`."""
    random: Fraction = 0.1
    """The share that become a random token. The rest stay."""

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        if self.mask + self.random > 1 + 1e-9:
            raise ValueError(
                "'mask' and 'random' are shares of the selected tokens, so they add up to 1 at most"
            )
        return self


def require_mask_token(tokenizer: Tokenizer) -> int:
    if tokenizer.mask_id is None:
        raise UserError(
            f"Masked training needs a mask token, and this tokenizer has none. Add {MASK} to "
            "data.tokenizer.extra_tokens, and train a new model with it."
        )
    return tokenizer.mask_id


class Masker:
    """Special tokens and padding are never selected, and never drawn as replacements."""

    def __init__(self, config: MaskingConfig, tokenizer: Tokenizer) -> None:
        self._config = config
        self._mask_id = require_mask_token(tokenizer)
        self._is_ordinary = torch.ones(tokenizer.vocab_size, dtype=torch.bool)
        self._is_ordinary[sorted(tokenizer.special_ids)] = False
        self._ordinary = self._is_ordinary.nonzero()[:, 0]

    def __call__(self, batch: Batch, generator: np.random.Generator) -> Batch:
        config, ids = self._config, batch.inputs
        selecting, treating, drawing = torch.from_numpy(generator.random((3, *ids.shape)))
        selected = (selecting < config.rate) & self._is_ordinary[ids]
        if batch.present is not None:
            selected &= batch.present
        drawn = self._ordinary[(drawing * len(self._ordinary)).long()]
        shown = torch.where(treating < config.mask + config.random, drawn, ids)
        shown[treating < config.mask] = self._mask_id
        return replace(
            batch, inputs=torch.where(selected, shown, ids), targets=ids.masked_fill(~selected, IGNORED)
        )
