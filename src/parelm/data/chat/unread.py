"""Refuses a file of conversations whose other fields show that it would be misread.

One record cannot show that: a `label` of 0 may mark a bad answer, or be the first of 77 classes.
"""

from collections import Counter
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError, warn_once
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.values import Fields
from parelm.data.readers.fields import plain

# The names of fields that judge an answer, without any `is_`. In the last two, true is what marks it as bad.
_MARKS = (
    *("label", "kto_tag", "good", "correct", "desirable", "accepted", "approved", "chosen", "preferred"),
    *("thumbs_up", "feedback", "rating", "reward", "bad", "rejected"),
)
_VERDICTS = {
    **dict.fromkeys(("true", "good", "correct", "desirable", "chosen", "accepted", "thumbs_up", "up"), True),
    **dict.fromkeys(("false", "bad", "incorrect", "undesirable", "rejected", "thumbs_down", "down"), False),
}
_NUMBERED_VERDICTS = {"1": True, "1.0": True, "0": False, "0.0": False, "-1": False, "-1.0": False}
_SAMPLE = 200  # Records.
_REPEATS = 10  # A prompt that so many records share cannot be all that they ask.


class Unread:
    """Beside two fields that the user has `named`, a column of 0 and 1 is a class's number, and no mark."""

    def __init__(self, path: Path, named: bool) -> None:
        self._path, self._verdicts = path, _VERDICTS if named else _VERDICTS | _NUMBERED_VERDICTS
        self._bad, self._first_bad, self._no_marks = Counter[str](), dict[str, str](), set[str]()
        self._prompts: list[str] = []
        self._exchanges: set[tuple[str, str]] = set()
        self._texts: dict[str, list[str]] = {}

    def add(self, fields: Fields, conversation: Conversation) -> None:
        unread = fields.unread
        for name, value in [*unread.items(), *fields.beside_answers]:
            if (mark := plain(str(name)).removeprefix("is_")) in _MARKS:
                self._add_verdict(name, value, mark in _MARKS[-2:], conversation.place)
        if len(self._prompts) < _SAMPLE:
            self._add_texts(unread, conversation)

    def _add_verdict(self, name: str, value: Any, is_inverse: bool, place: str) -> None:
        if (verdict := self._verdicts.get(plain(str(value)))) is None:
            self._no_marks.add(name)
        elif verdict == is_inverse:
            self._bad[name] += 1
            self._first_bad.setdefault(name, f"{place} has the '{name}' {value}")

    def _add_texts(self, unread: dict[str, Any], conversation: Conversation) -> None:
        said = [message["content"].strip() for message in conversation.messages]
        turn = conversation.answers[0]
        self._prompts.append(prompt := "\n".join(said[:turn]))
        self._exchanges.add((prompt, str(conversation.messages[turn])))
        lead = said[turn - 1].partition("\n")[0]
        for name, value in unread.items():
            is_text = isinstance(value, str) and (len(value.split(maxsplit=2)) > 2 or not value.isascii())
            # Many files also hold a copy of the prompt, or the conversation as one text.
            if is_text and not (lead and lead in value) and not any(value.strip() in text for text in said):
                self._texts.setdefault(name, []).append(value)

    def check(self) -> None:
        if marks := [name for name in self._bad if name not in self._no_marks]:
            raise UserError(
                f"{self._first_bad[marks[0]]}, which marks its answer as bad, and training would teach that "
                f"answer. Remove the {self._bad[marks[0]]:,} so marked. If the field means something else, rename it."
            )
        prompts = len(set(self._prompts))
        lacks_question = len(self._exchanges) > prompts and prompts <= max(1, len(self._prompts) // _REPEATS)
        for name, texts in self._texts.items():
            if 2 * len(texts) <= len(self._prompts):
                continue
            remedy = "If it is part of the prompt, rename it to 'input'"
            if lacks_question and len(set(texts)) > prompts:
                raise UserError(
                    f"{self._path} gives the same prompt different answers, and the text that differs is in the "
                    f"field '{name}', which is not read. {remedy}, and otherwise remove it."
                )
            warn_once(f"{self._path}: the text in the field '{name}' is not read. {remedy}")
