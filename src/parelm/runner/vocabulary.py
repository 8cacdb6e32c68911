"""Fits a pretrained tokenizer to a run's training text."""

from collections.abc import Iterator
from itertools import islice
from typing import Literal

from parelm.core.errors import UserError, warn_once
from parelm.data.chat.chatml import fitted_to_chats, with_chat_template
from parelm.data.chat.fixed_parts import with_fixed_parts
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.chat.schemas import TOOLS_FILE, tool_of_no_fixed_order
from parelm.data.labeled.scheme import has_scheme, scheme_of
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import items_in
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.learning import learn_tokens
from parelm.data.tokenizers.passages import Source, all_texts
from parelm.data.tokenizers.spacing import with_spaces_last
from parelm.data.tokenizers.training import TokenizerConfig
from parelm.data.tokenizers.trimming import trim_tokenizer
from parelm.recipes.schema import DataConfig

BPE_SAMPLE_CHARACTERS = 200_000_000  # The trainer holds every distinct word, and more text adds little.
_CALLS_LOOKED_AT = 1000

Trim = int | Literal["used"] | None


def fitted_to_text(tokenizer: Tokenizer, train: Split, trim: Trim, learn: int | None = None) -> Tokenizer:
    """Trimmed, and then with up to `learn` new tokens."""
    if trim is not None:
        fixed = ChatTemplate(tokenizer).fixed_texts() if train.options.layout == "chats" else []
        tokenizer = trim_tokenizer(
            tokenizer, all_texts(_sources(tokenizer, train)), None if trim == "used" else trim, fixed
        )
    if learn is None:
        return tokenizer
    if train.options.layout not in (None, "text", "lines", "chats"):
        raise UserError("data.tokenizer.learn is for a causal model's text or conversations. Drop it.")
    return learn_tokens(tokenizer, _sources(tokenizer, train), learn, guarded=not train.options.before_0_8)


def changed_as(config: TokenizerConfig, tokenizer: Tokenizer, train: Split) -> Tokenizer:
    tokenizer = fitted_to_text(tokenizer, train, config.trim, config.learn)
    if config.spaces_last:
        tokenizer = with_spaces_last(tokenizer)
    if not config.fixed_parts:
        return tokenizer
    if train.options.layout != "chats":
        raise UserError("data.tokenizer.fixed_parts is for conversations. Drop it.")
    return with_fixed_parts(tokenizer, list(items_in(train)))


def with_template_for(tokenizer: Tokenizer, train: Split, data: DataConfig) -> Tokenizer:
    chosen = with_chat_template(tokenizer, data.chat_template)
    if (tool := tool_of_no_fixed_order(islice(items_in(train), _CALLS_LOOKED_AT))) is not None:
        warn_once(
            f"The calls of '{tool}' differ in the order of their arguments, and llama-server allows only the schema's. "
            f"To learn that order, put the tools' schemas in {TOOLS_FILE} beside the data"
        )
    return fitted_to_chats(chosen, items_in(train), data.chat_template_kwargs)


def _sources(tokenizer: Tokenizer, train: Split) -> Iterator[Source]:
    if train.options.layout == "chats":
        template = ChatTemplate(tokenizer)
        return map(template.texts, items_in(train))
    reads_tags = has_scheme(tokenizer, "trees") and scheme_of(tokenizer).words == "tags"
    return train.texts_by_record(BPE_SAMPLE_CHARACTERS, reads_tags)
