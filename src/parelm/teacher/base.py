"""What any teacher is asked, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from parelm.data.chat.conversations import Message


class Question(NamedTuple):
    messages: list[Message]
    max_tokens: int
    schema: dict[str, Any] | None = None  # Of the answer, if that is to be JSON.
    choices: Sequence[str] = ()  # All the answers that fit the schema, if they can be listed.
    seed: int | None = None  # With one the answer is sampled, and otherwise it is the likeliest.


class Reply(NamedTuple):
    text: str
    fault: str | None = None  # Why it cannot be used, whatever the text.


# Is given a question's number and its reply, as soon as that arrives, and by one thread at a time.
Receiver = Callable[[int, Reply], None]
CUT = "it did not end"


class Teacher(ABC):
    identity: str  # By which a run resumes. A server may have moved meanwhile.
    address: str | None = None  # Where the text goes, if it leaves this process.

    @property
    @abstractmethod
    def name(self) -> str:
        """With no path or address, since it is published."""

    @abstractmethod
    def ask(self, questions: Sequence[Question], receive: Receiver) -> None: ...
