"""What planning needs to know of a file of conversations."""

import time
from typing import NamedTuple

from parelm.core.errors import UserError
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.encoding import Cuts
from parelm.data.chat.rendering import ChatTemplate, shared_length
from parelm.data.collate import evenly
from parelm.data.sources.splits import Split
from parelm.data.stores.writing import items_in
from parelm.models.hf import HuggingFaceModel
from parelm.models.io.folder import Bundle

_SAMPLE = 500
_SHORT_ANSWER = 16  # Tokens a conversation.


class ChatProfile(NamedTuple):
    tokens: int  # That a model computes in an epoch.
    row_tokens: int  # The same for a typical conversation.
    seconds: float  # To render and tokenize all.
    has_short_answers: bool  # Such as labels, which are too few tokens to learn a language from.


def measure_chats(data: Split, bundle: Bundle) -> ChatProfile:
    """From a sample. An opening that all share is computed once in a packed batch, so it does not count."""
    conversations: list[Conversation] = list(items_in(data))
    sample = [conversations[index] for index in evenly(range(len(conversations)), _SAMPLE)]
    template, cuts, rows = ChatTemplate(bundle.tokenizer), Cuts(bundle.context), list[list[int]]()
    began, answer_tokens = time.monotonic(), 0
    for conversation in sample:
        found = template.rows(conversation, bundle.context)
        cuts.add(conversation, found)
        rows += [row.ids for row in found]
        answer_tokens += sum(sum(row.trained) for row in found)
    cuts.require_some(str(data))
    if not rows:
        raise UserError(f"{data} has no conversation left to train on. Give more.")
    scale, model = len(conversations) / len(sample), bundle.model
    packs = isinstance(model, HuggingFaceModel) and model.packs(max(map(len, rows)))
    shared = shared_length(min(rows), max(rows)) if packs else 0
    tokens = sum(max(1, len(row) - shared) for row in rows)
    seconds = (time.monotonic() - began) * scale
    return ChatProfile(
        int(tokens * scale), tokens // len(rows), seconds, answer_tokens < _SHORT_ANSWER * len(sample)
    )
