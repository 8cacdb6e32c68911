"""Answers a conversation through the model's own template."""

import bisect
import codecs
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from parelm.core.errors import UserError, warn_once
from parelm.data.chat.conversations import Conversation, Message, messages_from
from parelm.data.chat.rendering import ChatTemplate
from parelm.data.chat.template_text import require_switches
from parelm.data.chat.tools import tools_from
from parelm.data.chat.values import BadRecord
from parelm.data.task_spec import spec_of
from parelm.inference.generate import Sampling, continue_ids, with_model_defaults
from parelm.runtimes.base import Runtime

log = logging.getLogger(__name__)

ANSWER_TOKENS = 512


class Chat:
    """Keeps the history in `messages`."""

    def __init__(
        self,
        runtime: Runtime,
        sampling: Sampling,
        system: str | None = None,
        tools: Sequence[Any] = (),
        switches: dict[str, Any] | None = None,
    ) -> None:
        if runtime.task != "causal":
            raise UserError(
                f"This is {spec_of(runtime.task).noun}, which cannot chat. Use `parelm generate`."
            )
        if unused := sampling.model_fields_set & {"beams", "length_penalty", "echo"}:
            raise UserError(f"A chat has no use for {min(unused)}. Leave it out.")
        require_switches(runtime.codec.chat_settings.get("chat_template"), switches)
        self._runtime, self._template = runtime, ChatTemplate(runtime.codec)
        self._sampling = with_model_defaults(sampling, runtime.codec)
        self._tools, self._switches = list(tools), switches
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.stopped = True  # Whether the model ended its last answer itself.

    def answer(self, prompt: str | Sequence[Any]) -> Iterator[str]:
        """To a user's text, or to several further messages. It yields the answer as it is made."""
        written = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        try:
            asked = Conversation(
                "The chat", [*self.messages, *messages_from(written)], tools_from(self._tools), self._switches
            )
        except BadRecord as fault:
            raise UserError(f"The chat {fault}. Correct it.") from None
        if not written or asked.messages[-1]["role"] not in ("user", "tool"):
            raise UserError(
                "There is nothing to answer. End the chat with a message of the user's or a tool's."
            )
        return self._streamed(asked.messages, self._fitting_prompt(asked))

    def _streamed(self, messages: list[Message], prompt: list[int]) -> Iterator[str]:
        ids: list[int] = []
        codec, silent = self._runtime.codec, self._template.silent_ids
        spelled = {index: token for token, index in codec.special_tokens.items() if index not in silent}

        def drawn() -> Iterator[bytes]:
            for token in continue_ids(self._runtime, prompt, self._sampling, self._template.end_ids):
                ids.append(token)
                yield spelled[token].encode() if token in spelled else codec.token_bytes[token]

        text = ""
        for piece in codecs.iterdecode(drawn(), "utf-8", "replace"):
            if piece := piece if text else piece.lstrip():
                text += piece
                yield piece
        self.messages = [*messages, {"role": "assistant", "content": text}]
        self.stopped = len(ids) < self._sampling.max_tokens

    def _fitting_prompt(self, conversation: Conversation) -> list[int]:
        """The oldest exchanges give way, and the system message stays."""
        room = self._runtime.max_context or self._runtime.context
        wanted = room - min(self._sampling.max_tokens, room // 4)
        messages = conversation.messages
        system = messages[:1] if messages[0]["role"] == "system" else []
        later_questions = [index for index, message in enumerate(messages) if message["role"] == "user"][1:]

        def from_question(start: int) -> list[int]:
            return self._template.prompt_ids(conversation._replace(messages=[*system, *messages[start:]]))

        ids = self._template.prompt_ids(conversation)
        if len(ids) > wanted and later_questions:
            warn_once(
                f"The chat has outgrown the model's {room} tokens, so it no longer reads the oldest turns"
            )
            first = bisect.bisect_left(later_questions, True, key=lambda at: len(from_question(at)) <= wanted)
            ids = from_question(later_questions[min(first, len(later_questions) - 1)])
        if len(ids) >= room and not self._runtime.carries_state:
            raise UserError(
                f"The message makes a prompt of {len(ids)} tokens, and the model reads {room}. Shorten it."
            )
        return ids

    def warn_if_cut(self) -> None:
        if not self.stopped:
            log.warning("The answer was cut at %d tokens. Raise --max-tokens", self._sampling.max_tokens)
