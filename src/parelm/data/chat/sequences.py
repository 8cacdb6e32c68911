"""Joins a conversation's rendered answers into as few sequences as hold each one after its real prompt.

Rendering every answer after all that precedes it would take quadratic time. So a long conversation is rendered in
excerpts, its opening and its latest turns, and what those add up to is compared with one rendering of the whole.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parelm.core.errors import UserError
from parelm.data.chat.conversations import Conversation, Message

_EXCERPT_ANSWERS = 8
MOST_APART = 256  # Answers of one conversation that each repeat all that precedes them.


class Row(NamedTuple):
    ids: list[int]
    trained: list[int]  # 1 for each id of an answer, with the token that ends it.
    conversation: Conversation  # Its `answers` are those that this row trains.


class Answer(NamedTuple):
    prompt: str
    written: str  # With the end token.
    end: str

    @property
    def text(self) -> str:
        return self.prompt + self.written


class _ExcerptsDiffer(Exception):
    """The template writes a turn by its place in the whole, as one that numbers them does."""


@dataclass
class _Sequence:
    ids: list[int] = field(default_factory=list)
    trained: list[int] = field(default_factory=list)
    turns: list[int] = field(default_factory=list)  # Of the answers that it trains.
    texts: list[str] = field(default_factory=list)
    last_turn: int = 0


@dataclass(frozen=True)
class Sequencer:
    conversation: Conversation
    messages: list[Message]  # Its own, as the template takes them.
    render: Callable[[list[Message]], Answer]  # The last of some messages.
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    context: float

    def rows(self) -> list[Row]:
        if len(self.conversation.answers) > _EXCERPT_ANSWERS:
            with suppress(_ExcerptsDiffer, UserError):  # A template may refuse an excerpt and take the whole.
                return self._rows(abridges=True)
        return self._rows(abridges=False)

    def _rows(self, abridges: bool) -> list[Row]:
        rows, sequence = list[Row](), _Sequence()
        for count, (turn, answer, follows) in enumerate(self._answers(abridges)):
            if not follows:
                rows += self._finished(sequence, abridges)
                sequence = _Sequence()
            # The end token before it is encoded too, since it may swallow a space.
            prompt, whole = (
                self.encode(follows + text)[bool(follows) :] for text in (answer.prompt, answer.text)
            )
            if len(sequence.ids) + len(whole) > self.context:
                break
            if (len(rows) if abridges else count) >= MOST_APART:
                raise UserError(
                    f"{self.conversation.place} has over {MOST_APART} answers, and with this chat template each "
                    "must be read with all before it. Split it into shorter conversations."
                )
            start = len(whole)
            if (written := self._written_apart(answer, prompt, whole, len(sequence.ids))) is not None:
                ids = [*sequence.ids, *prompt]
                marks = [0] * len(ids) + [1] * len(written)
                rows.append(Row(ids + written, marks, self.conversation.with_answers([turn])))
            else:  # A token that still straddles the prompt's end counts as the answer's.
                start = max(0 if follows else 1, shared_length(prompt, whole))
                sequence.turns.append(turn)
            sequence.ids += whole
            sequence.trained += [0] * start + [1] * (len(whole) - start)
            sequence.texts.append(answer.text)
            sequence.last_turn = turn
        rows += self._finished(sequence, abridges)
        return sorted(rows, key=lambda row: len(row.conversation.messages))

    def _answers(self, abridges: bool) -> Iterator[tuple[int, Answer, str]]:
        """One that continues the text of the answer before has only what it adds, and that answer's end token."""
        messages, turns = self.messages, self.conversation.answers
        roles = [message["role"] for message in messages]
        asked = roles.index("user") if "user" in roles else 0
        opening = since = next((at for at in range(asked, len(roles)) if roles[at] == "assistant"), 0)

        def in_excerpt(turn: int) -> Answer:
            return self.render([*messages[: min(opening, turn + 1)], *messages[since : turn + 1]])

        earlier = None
        for count, turn in enumerate(turns):
            if abridges and count and count % _EXCERPT_ANSWERS == 0:
                since = max(opening, turns[count - 1])
                earlier = in_excerpt(turns[count - 1])
            answer = in_excerpt(turn)
            if earlier is not None and answer.prompt.startswith(earlier.text):
                yield turn, answer._replace(prompt=answer.prompt[len(earlier.text) :]), earlier.end
            else:
                yield turn, answer if since == opening else self.render(messages[: turn + 1]), ""
            earlier = answer

    def _written_apart(
        self, answer: Answer, prompt: list[int], whole: list[int], held: int
    ) -> list[int] | None:
        """Where a token would straddle the prompt's end, the prompt keeps the ids that it has in use."""
        if whole[: len(prompt)] == prompt:
            return None
        written = self.encode(answer.written)
        fits = held + len(prompt) + len(written) <= self.context
        return written if fits and self.decode(prompt + written) == self.decode(whole) else None

    def _finished(self, sequence: _Sequence, abridges: bool) -> list[Row]:
        is_pieced = abridges and len(sequence.texts) > 1
        if is_pieced and "".join(sequence.texts) != self.render(self.messages[: sequence.last_turn + 1]).text:
            raise _ExcerptsDiffer
        if not sequence.turns:
            return []
        length = len(sequence.trained) - sequence.trained[::-1].index(1)
        conversation = self.conversation.with_answers(sequence.turns)
        return [Row(sequence.ids[:length], sequence.trained[:length], conversation)]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
