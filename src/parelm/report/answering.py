"""Has a run's chat models answer the held-out questions. What ships answers all of them, if they can be checked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from parelm.data.chat.conversations import Conversation
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.collate import evenly
from parelm.data.stores.examples import ExampleStore
from parelm.data.tokenizers.base import Tokenizer
from parelm.evaluation.chat_scores import Attempt, answer_scores, attempts, token_allowance
from parelm.evaluation.json_answers import as_json
from parelm.report.metric import wilson_interval
from parelm.runtimes.base import Runtime

_DECODING_BUDGET = 2.5e10  # Parameters × tokens, for a model's answers that cannot be checked.
_MOST_UNCHECKED = 100
_SAMPLE = 32  # One batch.
SHORT_ANSWER = 48  # Tokens.


class Answers:
    """One model's answers to some of the questions."""

    def __init__(self, runtime: Runtime, tokenizer: Tokenizer, questions: Sequence[Conversation]) -> None:
        self._runtime, self._template = runtime, ChatTemplate(runtime.codec, tokenizer)
        self._questions, self._tried = questions, dict[int, Attempt]()

    def extend_to(self, count: int | None = None) -> None:
        """So many from all over, or else all."""
        new = [index for index in evenly(range(len(self._questions)), count) if index not in self._tried]
        with self._runtime.ready_to_decode():
            found = attempts(self._runtime, self._template, [self._questions[index] for index in new])
        self._tried |= dict(zip(new, found, strict=True))

    @property
    def scores(self) -> dict[str, Any]:
        return answer_scores(list(self._tried.values()))


class AnswerKind(NamedTuple):
    is_checkable: (
        bool  # Whether most are JSON, tool calls or short, so that a right one equals its reference.
    )
    tokens: float  # The mean.

    @classmethod
    def of(cls, store: ExampleStore) -> "AnswerKind":
        answers = [chat.messages[turn] for chat in store.items() for turn in chat.answers]
        tokens = int((store.columns[1].ids[:] != 0).sum()) / len(answers)
        structured = sum(bool(one.get("tool_calls") or as_json(one["content"] or "")) for one in answers)
        return cls(tokens <= SHORT_ANSWER or 2 * structured >= len(answers), tokens)

    def affordable(self, parameters: int) -> int:
        """A larger model gives fewer answers. Each may run to its limit, as an untrained model's do."""
        return max(1, min(_MOST_UNCHECKED, int(_DECODING_BUDGET / parameters / token_allowance(self.tokens))))

    def first_round(self, parameters: int) -> int:
        return max(_SAMPLE if self.is_checkable else 1, self.affordable(parameters))


def answer_the_rest(original: Answers, result: Answers, has_trained: bool) -> bool:
    """After their first rounds. Returns False, and asks no more, if giving those answers is not the model's job."""
    if not (has_trained or original.scores["exact_match"]):
        return False
    result.extend_to()
    # A general model rambles, which is slow. So the original goes on only where it might be the better one.
    share, count = original.scores["exact_match"], original.scores["answers"]
    if share and wilson_interval(share, count)[1] >= result.scores["exact_match"]:
        original.extend_to()
    return True
