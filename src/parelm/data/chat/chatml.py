"""Gives a tokenizer the chat template that a run asks for and its data needs, or ChatML if it has none."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError, warn_once
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.rendering import CHATML_TOKENS, ChatTemplate, chatml
from parelm.data.chat.template_text import require_switches, with_switches, with_tools_as_text
from parelm.data.readers.decoding import read_blocks
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.generation import GENERATION, listed
from parelm.data.tokenizers.learning import FEWEST_USES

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


def fitted_to_chats(
    tokenizer: Tokenizer, conversations: Iterable[Conversation], switches: Mapping[str, Any]
) -> Tokenizer:
    """Its template gets those switches, and a form for tools if it has none and the conversations use them."""
    template, templates = ChatTemplate(tokenizer), tokenizer.settings["chat_template"]
    require_switches(templates, switches)
    if template.has_learned_tools and not has_one_set_of_tools(conversations):
        raise UserError(
            "This model has learned its tools, and reads none in a prompt, but the conversations differ in "
            "theirs. Start from its original."
        )
    if not template.writes_calls and any(conversation.uses_tools for conversation in conversations):
        warn_once("The chat template has no form for tools, so it gets one, with <tool_call>", logging.INFO)
        templates = with_tools_as_text(templates)
    return _with_settings(tokenizer, chat_template=with_switches(templates, switches))


def can_learn_tools(conversations: Sequence[Conversation]) -> bool:
    """Whether they are always the same, and each is called often enough to be learned without its schema."""
    answers = (message for conversation in conversations for message in conversation.messages)
    calls = Counter(call["function"]["name"] for answer in answers for call in answer.get("tool_calls", ()))
    names = (tool["function"]["name"] for first in conversations[:1] for tool in first.tools or ())
    return (
        bool(calls)
        and has_one_set_of_tools(conversations)
        and all(calls[name] >= FEWEST_USES for name in names)
    )


def has_one_set_of_tools(conversations: Iterable[Conversation]) -> bool:
    """Whether all list the same tools, in any order, or none does."""
    spelled = (
        frozenset(json.dumps(tool, sort_keys=True) for tool in conversation.tools or ())
        for conversation in conversations
    )
    first = next(spelled, None)
    return all(tools == first for tools in spelled)


def _with_settings(tokenizer: Tokenizer, **changes: object) -> Tokenizer:
    return Tokenizer(tokenizer.backend, tokenizer.settings | changes)
