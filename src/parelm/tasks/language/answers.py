"""`predict` for a chat model: its answer to each prompt of some files."""

import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from parelm.core.errors import UserError
from parelm.core.progress import ProgressBar
from parelm.data.chat.conversations import Conversation
from parelm.data.chat.template_text import require_switches
from parelm.data.labeled.layout import Item
from parelm.data.labeled.prompts import AnyAnswers, prompt_of
from parelm.data.readers.options import ReadOptions
from parelm.data.sources.finding import list_files
from parelm.inference.answering import Answer, Answerer, calls_in
from parelm.runtimes.base import Runtime
from parelm.tasks.base import Prediction

log = logging.getLogger(__name__)

_PROMPTS_AT_ONCE = 512  # Enough to sort into batches of like lengths.


class Asking(NamedTuple):
    """What holds for each prompt that does not say otherwise."""

    max_tokens: int
    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    switches: dict[str, Any] | None = None

    def applied_to(self, conversation: Conversation) -> Conversation:
        messages = conversation.messages
        if self.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        switches = (self.switches or {}) | (conversation.switches or {})
        return Conversation(conversation.place, messages, conversation.tools or self.tools, switches)


def predict_answers(
    runtime: Runtime, data: str, options: ReadOptions, asking: Asking
) -> Iterator[Prediction]:
    answerer, options = Answerer(runtime), options.for_task("classes")
    require_switches(runtime.codec.chat_settings["chat_template"], asking.switches)
    files = dict.fromkeys(list_files(data, options, every_kind=True), options)
    return _predictions(answerer, AnyAnswers().read_to_predict(files), options, asking, data)


def _predictions(
    answerer: Answerer, items: Iterator[Item], options: ReadOptions, asking: Asking, source: str
) -> Iterator[Prediction]:
    read, cut, header = 0, 0, ""
    while some := list(itertools.islice(items, _PROMPTS_AT_ONCE)):
        prompts = [prompt_of(item, options) for item in some]
        asked = [asking.applied_to(prompt.conversation) for prompt in prompts if prompt is not None]
        answered = zip(asked, _answers(answerer, asked, asking.max_tokens), strict=True)
        for item, prompt in zip(some, prompts, strict=True):
            lead, header = "" if header else item.header, item.header
            if prompt is None:
                yield Prediction(
                    lead + item.written([]), [{"prompt": "", "text": None}] * len(item.unanswered)
                )
                continue
            conversation, answer = next(answered)
            read, cut = read + 1, cut + (not answer.stopped)
            text, calls = calls_in(answer.text.strip(), bool(conversation.tools))
            value = [call["function"] for call in calls] or text
            values = {"prompt": prompt.text, "text": text, "stopped": answer.stopped}
            written = item.written([item.examples[0]._replace(labels=[json.dumps(value)])])
            yield Prediction(lead + written, [values | ({"tool_calls": calls} if calls else {})])
    if not read:
        raise UserError(f"{source} holds no prompt. Give one on each line, or in each row.")
    if cut:
        log.warning(
            "%d of %d answers were cut at %d tokens. Raise --max-tokens", cut, read, asking.max_tokens
        )


def _answers(answerer: Answerer, conversations: Sequence[Conversation], max_tokens: int) -> list[Answer]:
    prompts = list(map(answerer.prompt_ids, conversations))
    for conversation, ids in zip(conversations, prompts, strict=True):
        if len(ids) >= answerer.room:
            raise UserError(
                f"{conversation.place} makes a prompt of {len(ids):,} tokens, and the model reads "
                f"{answerer.room:,}. Shorten it."
            )
    found: dict[int, Answer] = {}
    with ProgressBar("answering", "prompt", 0, len(prompts)) as progress:
        for row, answer in answerer.answers(prompts, [max_tokens] * len(prompts)):
            found[row] = answer
            progress.advance_to(len(found))
    return [found[row] for row in range(len(prompts))]
