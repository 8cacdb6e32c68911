"""Gives a tokenizer a token for each fixed part of some answers, such as a call's opening or a key of JSON.

Those parts are most of a structured answer, and so of the time to train and to decode it.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import tokenizers

from parelm.data.chat.conversations import Conversation
from parelm.data.chat.quotes import NUMBER_MARK, TEXT_MARK, skeleton_of
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.collate import evenly
from parelm.data.tokenizers.base import SOURCE_RULES, Tokenizer
from parelm.data.tokenizers.learning import FEWEST_USES
from parelm.data.tokenizers.passages import has_many_digits

_MOST_CONVERSATIONS = 20_000  # That are looked at.
_MOST_SKELETONS = 2000  # That are rendered.
_MOST_PARTS = 1000
_LONGEST_PART = 200  # Characters. Four times as many bytes still fit llama.cpp's buffers.
_MOST_PROMPTS = 0.01  # The share of them that may hold a part, whose words would be hidden there.
_LAST_KEY = re.compile(r'(?="[^"\n]+":[^:]*$)')


def with_fixed_parts(tokenizer: Tokenizer, conversations: Sequence[Conversation]) -> Tokenizer:
    """They come last, so no id changes. They are added tokens, since a merge cannot cross a word's end."""
    sample = [conversations[at] for at in evenly(range(len(conversations)), _MOST_CONVERSATIONS)]
    prompts = [
        "\n".join(one["content"] for one in chat.messages if one["role"] != "assistant") for chat in sample
    ]
    added = [entry["content"] for entry in tokenizer.definition["added_tokens"]]
    parts: list[str] = []
    for part, uses in _parts_of(sample, tokenizer, added).most_common(_MOST_PARTS):
        is_common = uses >= FEWEST_USES and len(part) <= _LONGEST_PART and not has_many_digits(part)
        if (
            is_common
            and len(tokenizer.encode(part)) > 1
            and tokenizer.backend.token_to_id(part) is None
            and sum(part in prompt for prompt in prompts) <= _MOST_PROMPTS * len(prompts)
            and not any(_overlap(part, other) or _overlap(other, part) for other in (*added, *parts))
        ):
            parts.append(part)
    if not parts:
        return tokenizer
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.add_tokens([tokenizers.AddedToken(part, normalized=False) for part in parts])
    return Tokenizer(
        backend, {key: value for key, value in tokenizer.settings.items() if key != SOURCE_RULES}
    )


def _parts_of(conversations: Sequence[Conversation], tokenizer: Tokenizer, added: list[str]) -> Counter[str]:
    """How many conversations have each. One that repeats a secret must not put it into the vocabulary."""
    skeletons = Counter(
        skeleton for chat in conversations for skeleton in dict.fromkeys(_spelled_skeletons(chat))
    )
    template, uses = ChatTemplate(tokenizer), Counter[str]()
    # A value keeps the space before it, as it has in the input.
    cuts = re.compile("|".join([f" ?{TEXT_MARK}| ?{NUMBER_MARK}", *map(re.escape, added)]))
    for skeleton, count in skeletons.most_common(_MOST_SKELETONS):
        pieces = cuts.split(template.answer_text(json.loads(skeleton)))
        # A key is the same token whether it comes first or later.
        for part in dict.fromkeys(part for piece in pieces for part in _LAST_KEY.split(piece, maxsplit=1)):
            uses[part] += count
    return uses


def _spelled_skeletons(conversation: Conversation) -> Iterator[str]:
    for turn in conversation.answers:
        skeleton = skeleton_of(conversation, turn)
        if "tool_calls" in skeleton:  # Some templates need an id, and each call has its own.
            skeleton["tool_calls"] = [call | {"id": NUMBER_MARK} for call in skeleton["tool_calls"]]
        yield json.dumps(skeleton)


def _overlap(left: str, right: str) -> bool:
    """Runtimes differ in which of two such tokens they take. One quote cannot both open and close a string."""
    return any(right.startswith(left[cut:]) for cut in range(1, len(left)) if left[cut:] != '"')
