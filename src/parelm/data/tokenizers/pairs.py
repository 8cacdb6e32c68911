"""How a source and its target become ids. It is kept with the tokenizer, so a model is used as it was trained."""

from typing import Any

from pydantic import Field

from parelm.core.config import Config, Patterns
from parelm.core.errors import UserError
from parelm.data.tokenizers.base import Tokenizer

_SETTING = "pairs"


class PairsConfig(Config):
    source_length: int | None = Field(None, ge=2, le=1 << 24)
    """With its special tokens. A longer source is cut on the left. By default as trained, or `data.context`."""
    target_length: int | None = Field(None, ge=3, le=1 << 24)
    """A longer target is cut on the right. By default likewise."""
    source_begin: Patterns | None = None
    """Tokens before each source. By default as trained, or none."""
    source_end: Patterns | None = None
    """Tokens after it. By default as trained, or EOS."""
    target_begin: str | None = None
    """The token before each target. By default as trained, or BOS."""
    target_end: str | None = None
    """The token after it. By default as trained, or EOS."""
    prefix: str | None = None
    """Text before each source, such as T5's instruction."""

    @property
    def tokens(self) -> list[str]:
        named = [*(self.source_begin or ()), *(self.source_end or ()), self.target_begin, self.target_end]
        return [token for token in named if token is not None]


def with_pairs(tokenizer: Tokenizer, config: PairsConfig, context: int) -> Tokenizer:
    lengths = dict.fromkeys(("source_length", "target_length"), context)
    chosen = lengths | tokenizer.settings.get(_SETTING, {}) | config.model_dump(exclude_none=True)
    changed = Tokenizer(tokenizer.backend, tokenizer.settings | {_SETTING: chosen})
    Framing(changed, context)
    return changed


class Framing:
    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        settings: dict[str, Any] = tokenizer.settings.get(_SETTING, {})
        start, end = (tokenizer.tokens[index] for index in (tokenizer.start_id, tokenizer.eos_id))

        def id_of(token: str) -> int:
            if (index := tokenizer.backend.token_to_id(token)) is None:
                raise UserError(
                    f"data.pairs names '{token}', which is no token. Add it to data.tokenizer.extra_tokens."
                )
            return index

        self.source_length: int = settings.get("source_length", context)
        self.target_length: int = settings.get("target_length", context)
        self.target_begin = id_of(settings.get("target_begin", start))
        self.target_end = id_of(settings.get("target_end", end))
        prefix = tokenizer.encode(settings.get("prefix", "").rstrip())
        # The space after a prefix belongs to the next word's token.
        self._gap = " " if settings.get("prefix", "").endswith(" ") else ""
        self._tokenizer = tokenizer
        self._before = [*map(id_of, settings.get("source_begin", [])), *prefix]
        self._after = list(map(id_of, settings.get("source_end", [end])))
        self._room = self.source_length - len(self._before) - len(self._after)
        if self._room < 1:
            raise UserError(
                "The prefix and the begin and end tokens fill data.pairs.source_length. Raise it."
            )

    def sources(self, texts: list[str]) -> tuple[list[list[int]], int]:
        """With the count of those that were too long. Such a source keeps its end, a dialogue's latest turns."""
        gap = "" if self._tokenizer.adds_leading_space else self._gap
        rows = self._tokenizer.encode_batch([gap + text for text in texts])
        framed = [[*self._before, *row[-self._room :], *self._after] or [self.target_end] for row in rows]
        return framed, sum(len(row) > self._room for row in rows)

    def targets(self, texts: list[str]) -> tuple[list[list[int]], int]:
        """With the count of those that were too long. Such a target has no end token, as it does not end there."""
        rows = [[self.target_begin, *row, self.target_end] for row in self._tokenizer.encode_batch(texts)]
        return [row[: self.target_length] for row in rows], sum(len(row) > self.target_length for row in rows)
