"""What a run says of its rendered conversations: what the context cut, and what is trained."""

import itertools

from parelm.core.errors import UserError
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.sequences import Row
from parelm.data.tokenizers.base import Tokenizer

_MOST_LOST = 0.1  # Of the conversations.
_SHOWN_AT_EACH_END = 300  # Characters of a long run of tokens.


class Cuts:
    """`setting` names what would give a longer context, if anything would."""

    def __init__(self, context: int | None, setting: str | None = None) -> None:
        self._context = context
        self._conversations = self._cut = self._skipped = self._lost_answers = 0
        self._first = ""
        self._remedy = "Split or shorten them" + (f", or raise {setting}" if setting else "")

    def add(self, conversation: Conversation, rows: list[Row]) -> None:
        lost = len(conversation.answers) - sum(len(row.conversation.answers) for row in rows)
        self._conversations += 1
        if lost:
            self._lost_answers, self._first = self._lost_answers + lost, self._first or conversation.place
            self._cut += bool(rows)
            self._skipped += not rows

    def require_some(self, name: str) -> None:
        if self._conversations and self._skipped == self._conversations:
            raise UserError(
                f"No conversation of {name} has a first answer that ends within the context of "
                f"{self._context:,} tokens. {self._remedy}."
            )

    def require_most(self, name: str) -> None:
        self.require_some(name)
        if (lost := self._cut + self._skipped) > _MOST_LOST * self._conversations:
            raise UserError(
                f"{lost:,} of {self._conversations:,} conversations of {name} are longer than the context of "
                f"{self._context:,} tokens, and would lose answers. The first is at {self._first}. {self._remedy}."
            )

    def remark(self) -> str | None:
        if not self._lost_answers:
            return None
        return (
            f"Of {self._conversations:,} conversations, {self._cut:,} were cut at a turn and {self._skipped:,} "
            f"skipped, as longer than {self._context:,} tokens. That loses {self._lost_answers:,} answers, the "
            f"first at {self._first}. {self._remedy}"
        )


def marked(ids: list[int], trained: list[int], tokenizer: Tokenizer) -> str:
    """As the model reads it, with the trained tokens between [[ and ]]."""
    special = {index: token.encode() for token, index in tokenizer.special_tokens.items()}
    parts = []
    for is_trained, run in itertools.groupby(zip(ids, trained, strict=True), key=lambda pair: pair[1]):
        text = b"".join(special.get(index, tokenizer.token_bytes[index]) for index, _ in run).decode(
            errors="replace"
        )
        if len(text) > 3 * _SHOWN_AT_EACH_END:
            text = f"{text[:_SHOWN_AT_EACH_END]} ... {text[-_SHOWN_AT_EACH_END:]}"
        parts.append(f"[[{text}]]" if is_trained else text)
    return "".join(parts)
