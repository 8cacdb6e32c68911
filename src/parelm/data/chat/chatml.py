"""Gives a tokenizer the chat template that a run asks for, or ChatML if it has none."""

import re
from pathlib import Path

from parelm.core.errors import UserError, warn_once
from parelm.data.chat.rendering import CHATML_TOKENS, ChatTemplate, chatml
from parelm.data.readers.decoding import read_blocks
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.generation import GENERATION, listed

_END_MARKER = re.compile(r"\s*(<\|[^|>]+\|>|</s>|<end_of_turn>)")


def has_template(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.settings.get("chat_template"))


def with_chat_template(tokenizer: Tokenizer, choice: str | None = None) -> Tokenizer:
    """`choice` is `chatml` or a Jinja file. The token that ends an answer becomes an end token."""
    if choice is not None and choice.lower() != "chatml":
        path = Path(choice).expanduser()
        if not path.is_file():
            raise UserError(f"data.chat_template: there is no file {choice}. Give a Jinja file, or chatml.")
        tokenizer = _with_settings(tokenizer, chat_template="".join(read_blocks(path)))
        marker = _END_MARKER.match(ChatTemplate(tokenizer).after_answer)
        if marker and len(tokenizer.encode(marker[1])) > 1:
            raise UserError(
                f"{choice} ends an answer with {marker[1]}, which is no token of this model, so answers would show it. "
                "Use the model's own end token there, or set data.chat_template=chatml."
            )
    elif choice is not None or not has_template(tokenizer):
        if choice is None:
            warn_once("The model has no chat template, so it gets ChatML, with <|im_start|> and <|im_end|>")
        tokenizer = _with_settings(tokenizer.with_tokens(CHATML_TOKENS), chat_template=chatml(tokenizer))
    turn_end = ChatTemplate(tokenizer).turn_end
    if turn_end is None or tokenizer.special_tokens[turn_end] in tokenizer.end_ids:
        return tokenizer
    generation = tokenizer.settings.get(GENERATION, {})
    ends = [turn_end, *listed(generation.get("eos_token_id")), tokenizer.settings["eos_token"]]
    return _with_settings(
        tokenizer,
        eos_token=turn_end,
        **{GENERATION: generation | {"eos_token_id": list(dict.fromkeys(ends))}},
    )


def _with_settings(tokenizer: Tokenizer, **changes: object) -> Tokenizer:
    return Tokenizer(tokenizer.backend, tokenizer.settings | changes)
