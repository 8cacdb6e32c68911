"""A teacher that runs here: a GGUF file, a folder or a hub model."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from parelm.core.errors import UserError
from parelm.data.chat.conversations import Conversation
from parelm.inference.answering import Answerer
from parelm.inference.generate import Sampling, sample
from parelm.runtimes.base import Runtime
from parelm.runtimes.opening import open_runtime
from parelm.teacher.base import CUT, Question, Receiver, Reply, Teacher

_SAMPLING = Sampling(temperature=0.9, top_p=0.95)
_NO_THINKING = {"enable_thinking": False}  # On a CPU it would take most of the time.


class LocalTeacher(Teacher):
    """It is opened for the first question, so that a repeated command need not."""

    def __init__(self, source: str, device: str) -> None:
        self._source, self._device, self._has_answered = source, device, False
        path = Path(source).expanduser()
        self.identity = path.resolve().name if path.exists() else source

    @property
    def name(self) -> str:
        return self.identity

    @cached_property
    def _runtime(self) -> Runtime:
        return open_runtime(self._source, self._device)

    @cached_property
    def _answerer(self) -> Answerer:
        return Answerer(self._runtime)

    def ask(self, questions: Sequence[Question], receive: Receiver) -> None:
        answerer, openings = self._answerer, list(map(_opening, questions))
        prompts = [
            answerer.prompt_ids(self._conversation(question), opening)
            for question, opening in zip(questions, openings, strict=True)
        ]
        fitting = [at for at, prompt in enumerate(prompts) if len(prompt) < answerer.room]
        too_long = f"prompt is longer than the {answerer.room:,} tokens that the teacher reads"
        if not (fitting or self._has_answered):
            raise UserError(f"Each {too_long}. Shorten --task or the inputs, or give another teacher.")
        self._has_answered = True
        pickers = [_Picker(questions[at], openings[at], self._runtime) for at in fitting]
        limits = [picker.most_tokens for picker in pickers]
        for row, answer in answerer.answers([prompts[at] for at in fitting], limits, pickers):
            receive(
                fitting[row], Reply(openings[fitting[row]] + answer.text, None if answer.stopped else CUT)
            )
        for at in sorted(set(range(len(questions))) - set(fitting)):
            receive(at, Reply("", f"its {too_long}"))

    def _conversation(self, question: Question) -> Conversation:
        messages = question.messages
        if messages[0]["role"] == "system" and not self._takes_system:
            joined = f"{messages[0]['content']}\n\n{messages[1]['content']}"
            messages = [messages[1] | {"content": joined}, *messages[2:]]
        return Conversation("A request to the teacher", messages, None, _NO_THINKING)

    @cached_property
    def _takes_system(self) -> bool:
        probe = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
        try:
            self._answerer.prompt_ids(Conversation("", probe))
        except UserError:
            return False
        return True


def _opening(question: Question) -> str:
    """What every right answer begins with. A small model that is given it keeps to the form."""
    if question.choices:
        shared = os.path.commonprefix(list(question.choices))  # noqa: RUF071  # They are no paths.
        return shared[: shared.rfind('"') + 1]  # Not within a word, which would get unusual tokens.
    properties = list((question.schema or {}).get("properties", ()))
    return "" if question.schema is None else f'{{"{properties[0]}":' if len(properties) == 1 else '{"'


class _Picker:
    """Samples if the question has a seed, and keeps to its choices if it has those."""

    def __init__(self, question: Question, opening: str, runtime: Runtime) -> None:
        self._generator = None if question.seed is None else torch.Generator().manual_seed(question.seed)
        rests = runtime.codec.encode_batch([choice.removeprefix(opening) for choice in question.choices])
        self._paths = [[*ids, runtime.codec.eos_id] for ids in rests]
        self.most_tokens = max(map(len, self._paths), default=question.max_tokens)

    def __call__(self, written: list[int], logits: Tensor) -> int:
        if self._paths:
            allowed = sorted({path[len(written)] for path in self._paths if path[: len(written)] == written})
            return allowed[int(logits[allowed].argmax())]
        if self._generator is None:
            return int(logits.argmax())
        return sample(logits, _SAMPLING, written, self._generator)
